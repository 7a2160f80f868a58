"""Running independent pieces of work side by side."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import cv2
from threadpoolctl import ThreadpoolController

_PROCESSORS = os.cpu_count() or 1


def thread_count() -> int:
    """As many as OpenCV may use, which honours CPU affinity and container quotas."""
    return max(1, min(cv2.getNumThreads(), _PROCESSORS))


@cache
def _helpers(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "tiepoint")


def parallel_map[T, U](function: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """`map`, by this thread and by whichever of the shared helper threads are free."""
    count = min(thread_count(), len(items)) - 1
    results: list[Any] = [None] * len(items)
    faults: dict[int, BaseException] = {}
    numbers = iter(range(len(items)))

    def work() -> None:
        for k in numbers:
            try:
                results[k] = None if faults else function(items[k])
            except BaseException as fault:
                faults[k] = fault

    helping = []
    with suppress(RuntimeError):  # no thread can be started while Python exits
        for _ in range(count):
            helping.append(_helpers(thread_count() - 1).submit(work))
    work()
    wait([future for future in helping if not future.cancel()])
    if faults:
        raise faults[min(faults)]
    return results


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


_blas_owner = threading.Lock()


@contextmanager
def plain_blas() -> Iterator[None]:
    """Within this, BLAS starts no threads: they spin long after each product, on cores we need.

    The limit is the whole process's, and only the thread that set it can lift it. So the first
    thread to enter does both, and the others do nothing.
    """
    owner = _blas_owner
    if not owner.acquire(blocking=False):
        yield
        return
    try:
        with _blas().limit(limits=1):
            yield
    finally:
        owner.release()


def _forget_threads() -> None:
    global _blas_owner
    _blas_owner = threading.Lock()
    _helpers.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)  # they do not survive a fork


def split_products[U](scan: Callable[[slice], U], count: int, others: int) -> list[U]:
    """`scan` of runs of `count` rows, each to be multiplied with `others` rows, side by side.

    The runs do not depend on the number of threads, and so neither does any rounding.
    """
    parts = 1 if count * others < 1e6 else 2 if count * others < 8e6 else 4
    with plain_blas():
        return parallel_map(
            scan, [slice(count * k // parts, count * (k + 1) // parts) for k in range(parts)]
        )
