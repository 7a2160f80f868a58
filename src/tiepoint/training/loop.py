"""The resumable training loop."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tiepoint.core.atomic import atomic_path
from tiepoint.core.errors import InputError
from tiepoint.training.batches import POOL_SHARE, Batch, Batches, fresh, replayed
from tiepoint.training.muon import Muon

MUON_RATE = 0.01
ADAM_RATE = 0.004
WARMUP_STEPS = 40
DECAY_SHARE = 0.7  # the rate falls linearly to zero over this last part of the run
CHECKPOINT_SECONDS = 30
EAGER_STEPS = 3  # before a step is recorded, so that all its state exists

Result = tuple[torch.Tensor, torch.Tensor]
# A network and a batch to the loss, and the share of points that are matched right.
Loss = Callable[[Any, Batch], Result]


@dataclass(frozen=True)
class Effort:
    """A run ends after `steps` or `minutes`, whichever comes first. `workers` processes make its
    pairs. `pace` scales the learning rates."""

    steps: int
    minutes: float = np.inf
    workers: int = 0
    pace: float = 1


@dataclass(frozen=True)
class Progress:
    """`done` is the share of the run. `matched` is the share of training points whose mutual
    nearest neighbour is the true one; `validation`, every so often, that of held-out pictures."""

    step: int
    done: float
    loss: float
    matched: float
    validation: float | None = None


@torch.no_grad()
def validate(network: torch.nn.Module, objective: Loss, batches: list[Batch]) -> float:
    """The mean share of points that are matched right."""
    device = next(network.parameters()).device
    network.eval()
    shares = [
        objective(network, {key: value.to(device) for key, value in batch.items()})[1].item()
        for batch in batches
    ]
    network.train()
    return float(np.mean(shares))


class _Recorded:
    """A step as one CUDA graph: its kernels are so short that launching them takes longer."""

    def __init__(self, step: Callable[[Batch], Result]) -> None:
        self.step, self.calls = step, 0
        self.graph, self.stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def __call__(self, batch: Batch) -> Result:
        self.calls += 1
        if self.calls <= EAGER_STEPS:
            torch.cuda.synchronize()
            with torch.cuda.stream(self.stream):
                self.result = self.step(batch)
            torch.cuda.synchronize()
            return self.result
        if self.calls == EAGER_STEPS + 1:
            self.batch = batch
            with torch.cuda.graph(self.graph, None, self.stream, "thread_local"):
                self.result = self.step(batch)
        for key, values in batch.items():
            self.batch[key].copy_(values)
        self.graph.replay()
        return self.result


def _optimizers(network: torch.nn.Module, device: torch.device) -> dict[Any, float]:
    """Each with its rate. The rates are tensors, so that a recorded step follows them."""
    free = [p for p in network.parameters() if p.requires_grad]
    kernels = [p for p in free if p.ndim > 1 and min(p.shape[:2]) > 1]
    others = [p for p in free if all(p is not kernel for kernel in kernels)]
    rates = [torch.zeros((), device=device) for _ in range(2)]
    adam = torch.optim.AdamW(
        others, rates[1], (0.9, 0.99), weight_decay=0, capturable=device.type == "cuda"
    )
    return {Muon(kernels, rates[0], weight_decay=0.03): MUON_RATE, adam: ADAM_RATE}


def fit(
    network: torch.nn.Module,
    objective: Loss,
    batches: Batches,
    effort: Effort,
    checkpoint: Path,
    run: str,
    static: bool = False,
) -> Iterator[Progress]:
    """Train `network` in place, on the device that it is on, going on from `checkpoint`.

    `run` describes the data and settings; a checkpoint of another run is refused. `static` says
    that `objective` never leaves the device. Pairs may differ in shape only in batches of one.
    """
    device = next(network.train().parameters()).device
    optimizers, step, seconds = _optimizers(network, device), 0, 0.0
    if checkpoint.exists():
        state = torch.load(checkpoint, map_location=device, weights_only=True)
        if state["run"] != run:
            runs = f"{state['run']}; this is {run}"
            raise InputError(f"{checkpoint} is of another run ({runs}): choose another folder")
        network.load_state_dict(state["network"])
        for optimizer, saved in zip(optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        step, seconds = state["step"], state["seconds"]

    def learn(batch: Batch) -> Result:
        torch.set_flush_denormal(True)  # sharp softmaxes are full of them, and they are slow
        network.zero_grad()
        loss, matched = objective(network, batch)
        loss.backward()
        torch.set_flush_denormal(False)
        for optimizer in optimizers:
            optimizer.step()
        return loss.detach(), matched.detach()

    def share() -> float:
        return min(1, max(step / effort.steps, seconds / 60 / effort.minutes))

    if share() == 1:
        return
    gpu = device.type == "cuda"
    take_step = _Recorded(learn) if gpu and static else learn
    feed = fresh(batches, step, effort.workers, device)
    if gpu and batches.size > 1:
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("high")
        room = int(POOL_SHARE * torch.cuda.mem_get_info()[0])
        feed = replayed(batches, step, effort.workers, device, room)
    start, saved_at = time.monotonic() - seconds, seconds
    with closing(feed):
        batch = next(feed)
        while share() < 1:
            schedule = min(1, (step + 1) / WARMUP_STEPS, (1 - share()) / DECAY_SHARE)
            for optimizer, rate in optimizers.items():
                optimizer.param_groups[0]["lr"].fill_(rate * effort.pace * schedule)
            result, batch = take_step(batch), next(feed)  # the next is fetched while a GPU works
            loss, matched = (value.item() for value in result)
            if not np.isfinite(loss):
                raise FloatingPointError(f"the loss of step {step + 1} is {loss}")
            step, seconds = step + 1, time.monotonic() - start
            if seconds >= saved_at + CHECKPOINT_SECONDS or share() == 1:
                state = {"step": step, "seconds": (saved_at := seconds), "run": run}
                state["optimizers"] = [optimizer.state_dict() for optimizer in optimizers]
                with atomic_path(checkpoint) as path:
                    torch.save(state | {"network": network.state_dict()}, path)
            yield Progress(step, share(), loss, matched)
