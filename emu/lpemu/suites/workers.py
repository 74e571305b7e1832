"""Runs a function over many jobs: here, in processes on this machine, or on a Dask cluster.

Jobs and results travel by value, in order, and only a few at a time. So workers need none of our files, and
memory does not grow with the number of jobs.
"""

import collections
import functools
import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from lpemu import __version__
from lpemu.base import progress
from lpemu.base.checks import is_refusal, whole_number
from lpemu.native.threads import thread_count, threads

J = TypeVar("J")
R = TypeVar("R")

MOST_JOBS = 256
_JOBS_AHEAD_PER_WORKER = 3
_SECONDS_TO_CONNECT = 10


class Workers(NamedTuple):
    # Takes a function and its argument, and gives a future. None runs each job in this thread.
    submit: Callable[..., Any] | None = None
    # How many there are now.
    size: Callable[[], int] = lambda: 0

    def map(self, function: Callable[[J], R], jobs: Iterable[J | R], job_type: type[J]) -> Iterator[R]:
        """Results in the order of `jobs`. An item that is no `job_type` is a result already, and keeps its place."""
        waiting: collections.deque[Callable[[], Any]] = collections.deque()
        for job in jobs:
            if not isinstance(job, job_type):
                waiting.append(functools.partial(lambda result: result, job))
            elif self.submit is None:
                waiting.append(functools.partial(function, job))
            else:
                waiting.append(functools.partial(_result, self.submit(function, job)))
            while len(waiting) > _JOBS_AHEAD_PER_WORKER * self.size():
                yield waiting.popleft()()
        while waiting:
            yield waiting.popleft()()


class _Refusal(NamedTuple):
    """Bad input, as a worker reports it. An exception would lose the traceback that tells it from a slip."""

    message: str


def _result(future: Any) -> Any:
    if isinstance(result := future.result(), _Refusal):
        raise ValueError(result.message)
    return result


@contextmanager
def workers(jobs: int | None = None, scheduler: str | None = None) -> Iterator[Workers]:
    if scheduler is not None and jobs is not None:
        raise ValueError("give jobs for this machine or a scheduler for a cluster, not both")
    if scheduler is not None:
        yield from _cluster(scheduler)
    elif jobs is not None and whole_number("jobs", jobs, 1, MOST_JOBS) > 1:
        yield from _processes(jobs)
    else:
        yield Workers()


def _run(function: Callable[[J], R], job: J, thread_limit: int, version: str) -> R | _Refusal:
    if version != __version__:
        return _Refusal(
            f"a worker has lpemu {__version__}, and this machine {version}; install the same release"
        )
    try:
        with threads(thread_limit):
            return function(job)
    except (ValueError, TypeError) as error:
        if not is_refusal(error):
            raise
        return _Refusal(str(error))


def _end_with_parent() -> None:
    """A pool's workers would otherwise wait for ever after their parent is killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    # Ctrl-C reaches the whole process group, and the parent alone answers it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _processes(count: int) -> Iterator[Workers]:
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _end_with_parent)
    each = max(1, thread_count() // count)
    try:
        yield Workers(
            lambda function, job: pool.submit(_run, function, job, each, __version__), lambda: count
        )
    except BrokenProcessPool:
        raise OSError(
            "a worker process died, perhaps out of memory; run again to resume, with fewer jobs"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _cluster(address: str) -> Iterator[Workers]:
    try:
        from distributed import Client, KilledWorker
        from distributed.comm import get_address_host_port
        from distributed.utils import silence_logging_cmgr
    except ImportError:
        raise ValueError("a scheduler needs Dask: pip install 'dask[distributed]'") from None
    try:
        get_address_host_port(address)
    except (ValueError, NotImplementedError):
        raise ValueError(
            f"the scheduler must be an address such as tcp://HOST:8786, not {address!r}"
        ) from None
    # Dask logs a traceback for each lost connection, which the errors below say in a line.
    with (
        silence_logging_cmgr(logging.CRITICAL),
        Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False) as client,
    ):

        def count() -> int:
            found = sum(client.nthreads().values())
            if not found:
                progress.note(f"waiting for a worker to join {address}")
            return max(found, 1)

        try:
            yield Workers(
                lambda function, job: client.submit(_run, function, job, 1, __version__, pure=False), count
            )
        except ImportError as error:
            raise ValueError(f"a worker cannot run lpemu ({error}); install it on each") from None
        except (KilledWorker, CancelledError, RuntimeError) as error:
            reason = str(error).partition("\n")[0]
            raise OSError(f"the cluster at {address} failed; run again to resume: {reason}") from None
