"""Spreads pieces of numpy's work over the cores, in order and in bounded memory."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, TypeVar

from lpemu.native.float_mode import ieee_mode
from lpemu.native.threads import thread_count, threads

# numpy holds Python's lock for too much of a pass over fewer values; and the threads' arrays together hold no more.
_LEAST_SHARED_VALUES, _MOST_SHARED_VALUES = 1 << 15, 1 << 21

T = TypeVar("T")
R = TypeVar("R")


@functools.cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def spread(function: Callable[[T], R], items: Iterable[T], size: Callable[[T], int]) -> Iterator[R]:
    """`map`, for array code. `size` counts the values in an item's arrays, or is 0 where threads would not help."""
    items = iter(items)
    first = list(itertools.islice(items, 2))
    items, workers = itertools.chain(first, items), thread_count()
    if len(first) < 2 or workers == 1:
        yield from map(function, items)
        return
    del first

    @ieee_mode
    def alone(item: T) -> R:
        with threads(1):
            return function(item)

    running: collections.deque[tuple[Future[R], int]] = collections.deque()
    with ExitStack() as stack:
        pool = None
        for item in items:
            values = size(item)
            is_shared = _LEAST_SHARED_VALUES <= values <= _MOST_SHARED_VALUES // 2
            while running and (
                not is_shared
                or len(running) > 2 * workers
                or values + sum(held for _, held in running) > _MOST_SHARED_VALUES
            ):
                yield running.popleft()[0].result()
            if not is_shared:
                yield function(item)
                continue
            if pool is None:
                stack.enter_context(_blas().limit(limits=1))
                pool = stack.enter_context(ThreadPoolExecutor(workers))
            running.append((pool.submit(alone, item), values))
        yield from (future.result() for future, _ in running)
