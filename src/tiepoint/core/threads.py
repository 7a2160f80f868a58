"""Running independent pieces of work side by side."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import cv2

T = TypeVar("T")
U = TypeVar("U")


def thread_count() -> int:
    """As many as OpenCV may use, which honours CPU affinity and container quotas."""
    return max(1, min(cv2.getNumThreads(), os.cpu_count() or 1))


def parallel_map(function: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """`map` on threads that end with the call, so that forking and concurrent callers are safe."""
    workers = min(thread_count(), len(items))
    if workers < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(function, items))
