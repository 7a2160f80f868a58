"""The resumable training loop."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from tiepoint.core.atomic import atomic_path
from tiepoint.core.errors import InputError
from tiepoint.training.muon import Muon

MUON_RATE = 0.01
ADAM_RATE = 0.004
WARMUP_STEPS = 40
DECAY_SHARE = 0.6  # the rate falls linearly to zero over this last part of the run
CHECKPOINT_STEPS = 100

# A network and a batch to the loss, and the share of points that are matched right.
Loss = Callable[[Any, dict[str, torch.Tensor]], tuple[torch.Tensor, torch.Tensor]]


@dataclass(frozen=True)
class Progress:
    """`matched` is the share of training points whose mutual nearest neighbour is the true one.

    `validation`, every so often, is that share on pictures that are not trained on.
    """

    step: int
    loss: float
    matched: float
    validation: float | None = None


@dataclass(frozen=True)
class Batches(Dataset):
    """A batch depends only on the seed and the step, so a resumed run repeats exactly."""

    sample: Callable[[np.random.Generator], dict[str, np.ndarray]]
    size: int
    seed: int

    def __getitem__(self, step: int) -> dict[str, torch.Tensor]:
        rng = np.random.default_rng([self.seed, step])
        return default_collate([self.sample(rng) for _ in range(self.size)])


def _quiet_worker(_: int) -> None:
    cv2.setNumThreads(0)


@torch.no_grad()
def validate(
    network: torch.nn.Module, objective: Loss, batches: list[dict[str, torch.Tensor]]
) -> float:
    """The mean share of points that are matched right."""
    device = next(network.parameters()).device
    network.eval()
    shares = [
        objective(network, {key: value.to(device) for key, value in batch.items()})[1].item()
        for batch in batches
    ]
    network.train()
    return float(np.mean(shares))


def fit(
    network: torch.nn.Module,
    objective: Loss,
    batches: Batches,
    steps: int,
    checkpoint: Path,
    run: str,
    workers: int = 0,
    pace: float = 1,
) -> Iterator[Progress]:
    """Train `network` in place up to `steps`, going on from `checkpoint` if that exists.

    `run` describes the data and settings; a checkpoint of another run is refused. `pace`
    scales the learning rates.
    """
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    network.to(device).train()
    free = [p for p in network.parameters() if p.requires_grad]
    kernels = [p for p in free if p.ndim > 1 and min(p.shape[:2]) > 1]
    others = [p for p in free if all(p is not kernel for kernel in kernels)]
    optimizers = {
        Muon(kernels, MUON_RATE, weight_decay=0.03): MUON_RATE,
        torch.optim.AdamW(others, ADAM_RATE, betas=(0.9, 0.99), weight_decay=0): ADAM_RATE,
    }
    done = 0
    if checkpoint.exists():
        state = torch.load(checkpoint, map_location=device, weights_only=True)
        if state["run"] != run:
            runs = f"{state['run']}; this is {run}"
            raise InputError(f"{checkpoint} is of another run ({runs}): choose another folder")
        network.load_state_dict(state["network"])
        for optimizer, saved in zip(optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        done = state["step"]
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=range(done, steps),
        num_workers=workers,
        worker_init_fn=_quiet_worker,
        # Forking a process whose thread pools have run can deadlock.
        multiprocessing_context="spawn" if workers else None,
    )
    for step, batch in enumerate(loader, done + 1):
        torch.set_flush_denormal(True)  # sharp softmaxes are full of them, and they are slow
        loss, matched = objective(network, {key: value.to(device) for key, value in batch.items()})
        network.zero_grad()
        loss.backward()
        torch.set_flush_denormal(False)
        schedule = min(1, step / WARMUP_STEPS, (steps + 1 - step) / (DECAY_SHARE * steps))
        for optimizer, rate in optimizers.items():
            optimizer.param_groups[0]["lr"] = rate * pace * schedule
            optimizer.step()
        if step % CHECKPOINT_STEPS == 0 or step == steps:
            saved = [optimizer.state_dict() for optimizer in optimizers]
            state = {"network": network.state_dict(), "optimizers": saved, "step": step, "run": run}
            with atomic_path(checkpoint) as path:
                torch.save(state, path)
        yield Progress(step, loss.item(), matched.item())
