"""Spreads independent outputs over the cores. No sum is ever split, so the thread count changes no bit."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from lpemu.base import progress
from lpemu.base.checks import whole_number
from lpemu.native.float_mode import ieee_mode

# Work is counted in multiply-adds, about 10^11 a second. Starting a thread costs about 10^7 of them.
_LEAST_SHARED_WORK = 3e7
# A slice is short enough for progress and Ctrl-C, and slices are many enough to even out the load.
_MOST_SLICE_WORK = 4e9
_SLICES_PER_THREAD = 16
_MOST_THREADS = 1024

_chosen: ContextVar[int | None] = ContextVar("threads", default=None)


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Use `count` threads inside the block. The default is LPEMU_THREADS, or else every core."""
    token = _chosen.set(whole_number("the thread count", count, 1, _MOST_THREADS))
    try:
        yield
    finally:
        _chosen.reset(token)


def thread_count() -> int:
    if chosen := _chosen.get():
        return chosen
    if text := os.environ.get("LPEMU_THREADS", "").strip():
        return whole_number("LPEMU_THREADS", int(text) if text.isdecimal() else text, 1, _MOST_THREADS)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def share(
    count: int,
    work: float,
    make_worker: Callable[[], Callable[[int, int], None]],
    task: str = "",
    stopped: threading.Event | None = None,
    most_threads: int | None = None,
) -> None:
    """Cover `range(count)` with calls `worker(start, stop)`; each thread makes a worker of its own.

    `work` is the cost of the whole range in multiply-adds. With a `task`, progress is reported under that name.
    `stopped` is set when a thread fails or is interrupted, for workers that can end a slice early.
    """
    if count == 0:
        return
    if work < _LEAST_SHARED_WORK:
        ieee_mode(make_worker())(0, count)
        return
    workers = max(1, min(most_threads or thread_count(), count, int(2 * work / _LEAST_SHARED_WORK)))
    slices = max(workers * _SLICES_PER_THREAD if workers > 1 else 1, int(work / _MOST_SLICE_WORK))
    size = max(1, count // slices)
    starts = iter(range(0, count, size))
    failures: list[BaseException] = []
    stopped = stopped or threading.Event()

    @ieee_mode
    def take_slices(report: bool) -> None:
        try:
            worker = make_worker()
            for start in starts:
                if stopped.is_set():
                    break
                worker(start, min(start + size, count))
                if report:
                    progress.advance(task, start, count)
        except BaseException as failure:
            failures.append(failure)
            stopped.set()

    # Threads live for one call, so a forked child inherits none.
    others = [threading.Thread(target=take_slices, args=(False,)) for _ in range(workers - 1)]
    for thread in others:
        thread.start()
    take_slices(bool(task))
    try:
        for thread in others:
            thread.join()
    finally:
        stopped.set()
        for thread in others:
            thread.join()
    if failures:
        raise failures[0]
    if task:
        progress.advance(task, count, count)
