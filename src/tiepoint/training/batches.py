"""Batches of training pairs: made by the processor's cores, and on a GPU drawn more than once."""

import itertools
import queue
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

Batch = dict[str, torch.Tensor]

CHUNK = 16  # pairs that a worker hands over at once
MAX_REUSE = 16  # draws for each pair that has been made
POOL_SHARE = 0.2  # of the GPU's free memory


@dataclass(frozen=True)
class Batches(Dataset):
    """A batch depends only on the seed and the step, so a resumed run repeats exactly."""

    sample: Callable[[np.random.Generator], dict[str, np.ndarray]]
    size: int
    seed: int

    def __getitem__(self, step: int) -> Batch:
        rng = np.random.default_rng([self.seed, step])
        return default_collate([self.sample(rng) for _ in range(self.size)])


def _load(batches: Batches, steps: Iterable[int], workers: int, **options: bool) -> Iterator[Batch]:
    threads = cv2.getNumThreads()
    cv2.setNumThreads(0)  # its pool of threads would not survive a fork
    # Forked workers share the pictures; spawned ones each get a copy.
    context = ("fork" if sys.platform == "linux" else "spawn") if workers else None
    loader = DataLoader(
        batches,
        None,
        sampler=steps,
        num_workers=workers,
        multiprocessing_context=context,
        **options,  # type: ignore[arg-type]
    )
    started = iter(loader)
    cv2.setNumThreads(threads)
    return started


def fresh(batches: Batches, done: int, workers: int, device: torch.device) -> Generator[Batch]:
    """Each batch once, in order, after the first `done`."""
    for batch in _load(batches, itertools.count(done), workers):
        yield {key: value.to(device) for key, value in batch.items()}


def replayed(
    batches: Batches, done: int, workers: int, device: torch.device, pool_bytes: int
) -> Generator[Batch]:
    """Batches drawn at random from the latest pairs, which are kept on the device.

    A GPU trains on pairs several times faster than the cores can make them.
    """
    chunks = _load(
        replace(batches, size=CHUNK),
        itertools.count(done * batches.size),
        workers,
        pin_memory=device.type == "cuda",
        in_order=False,
    )
    first, stop = next(chunks), threading.Event()
    arrived: queue.SimpleQueue[Batch | Exception] = queue.SimpleQueue()
    room = threading.Semaphore(64)
    arrived.put(first)

    def receive() -> None:
        try:
            while room.acquire() and not stop.is_set():
                arrived.put(next(chunks))
        except Exception as error:  # a worker's: the training thread raises it
            arrived.put(error)

    capacity = CHUNK * max(1, pool_bytes // sum(value.nbytes for value in first.values()))
    pool = {k: v.new_empty((capacity, *v.shape[1:]), device=device) for k, v in first.items()}
    (thread := threading.Thread(target=receive, daemon=True)).start()
    made = 0
    try:
        for drawn in itertools.count(batches.size, batches.size):
            while made < batches.size or drawn > MAX_REUSE * made or not arrived.empty():
                if isinstance(chunk := arrived.get(), Exception):
                    raise chunk
                for key, values in chunk.items():
                    pool[key].narrow(0, made % capacity, CHUNK).copy_(values, non_blocking=True)
                made += CHUNK
                room.release()
            rows = torch.randint(min(made, capacity), (batches.size,), device=device)
            yield {key: values[rows] for key, values in pool.items()}
    finally:
        stop.set()
        room.release()
        thread.join()
