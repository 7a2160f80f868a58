"""Where tasks run: in this process, in local ones, or on a Dask cluster."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import (
    FIRST_COMPLETED,
    BrokenExecutor,
    CancelledError,
    Executor,
    ThreadPoolExecutor,
    wait,
)
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tiepoint.collection.tasks import recent
from tiepoint.core.errors import InputError, check_count
from tiepoint.core.extras import require
from tiepoint.core.threads import thread_count

SMALL_JOB = 16  # photos
CLUSTER_BACKLOG = 1000
CONNECT_SECONDS = 10
PATIENCE_SECONDS = 3
IDLE_SECONDS = 20  # after which a worker ends, even if this process was killed
_ONE_THREAD = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")


@dataclass(frozen=True)
class Workers:
    """An `executor`, or None for this process, that is given up to `backlog` tasks at a time.

    `check` is called whenever no task has finished for a while.
    """

    executor: Executor | None
    backlog: int = 0
    check: Callable[[], None] = lambda: None

    def run(self, task: Callable[..., Any], calls: Iterable[tuple]) -> Iterator[tuple[tuple, Any]]:
        """Each of the argument lists `calls` with its result, in any order."""
        if self.executor is None:
            yield from ((arguments, task(*arguments)) for arguments in calls)
            return
        pending: dict = {}

        def finished() -> Iterator[tuple[tuple, Any]]:
            while not (done := wait(pending, PATIENCE_SECONDS, FIRST_COMPLETED).done):
                self.check()
            for future in done:
                yield pending.pop(future), future.result()

        for arguments in calls:
            pending[self.executor.submit(task, *arguments)] = arguments
            if len(pending) >= self.backlog:
                yield from finished()
        while pending:
            yield from finished()


@contextmanager
def open_workers(
    count: int | None, scheduler: str | None, small: bool = False
) -> Iterator[Workers]:
    """`count` local workers, by default one a core; or those of the Dask `scheduler`.

    By default a `small` job, which processes would not repay the start of, gets threads.
    """
    threaded = small and count is None
    count = thread_count() if count is None else check_count("workers", count, 1)
    if scheduler is not None:
        with _cluster(scheduler) as crew:
            yield crew
    elif count == 1 or threaded:
        try:
            with ThreadPoolExecutor(count) as threads:
                yield Workers(threads if count > 1 else None, 2 * count)
        finally:
            recent.images.clear()
    else:
        # Unlike the standard pool, it needs no `__main__` guard and can send any function.
        from loky import ProcessPoolExecutor

        limits = dict.fromkeys(_ONE_THREAD, "1")
        pool = ProcessPoolExecutor(
            min(count, 4 * (os.cpu_count() or 1)), timeout=IDLE_SECONDS, env=limits
        )
        try:
            yield Workers(pool, 4 * count)
        except BrokenExecutor as error:
            cause = "a worker died, perhaps for lack of memory"
            raise InputError(f"{cause}: run again to go on, with fewer workers") from error
        finally:
            pool.shutdown(kill_workers=True)


@contextmanager
def _cluster(scheduler: str) -> Iterator[Workers]:
    require("cluster")
    from distributed import Client, KilledWorker
    from distributed.client import ClosedClientError
    from distributed.comm import CommClosedError

    try:
        client = Client(scheduler, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach the scheduler {scheduler}: {error}") from error
    lost, waiting = f"lost the scheduler {scheduler}: run again to go on", False

    def check() -> None:
        nonlocal waiting
        if client.status != "running":
            raise InputError(lost)
        said, waiting = waiting, not client.nthreads()
        if waiting and not said:
            logging.getLogger("tiepoint").warning(
                "tiepoint: waiting for a worker to join the scheduler %s", scheduler
            )

    with client:
        try:
            check()
            yield Workers(client.get_executor(pure=False), CLUSTER_BACKLOG, check)
        except (CancelledError, ClosedClientError, CommClosedError) as error:
            raise InputError(lost) from error
        except KilledWorker as error:
            raise InputError(
                "one task killed several workers, perhaps for lack of memory"
            ) from error
