"""Shows progress on stderr."""

import functools
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, ParamSpec, Self, TypeVar

from lpemu.base import progress
from lpemu.base.progress import Listener

P = ParamSpec("P")
T = TypeVar("T")

_QUIET_SECONDS = 1.0
_SECONDS_BETWEEN_LOG_LINES = 2.0


def shown(activity: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """For an entry point in Python: it reports if a person is watching, at a terminal or in a notebook."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def watched(*args: P.args, **kwargs: P.kwargs) -> T:
            __tracebackhide__ = True
            if progress.is_heard() or not (
                "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())
            ):
                return function(*args, **kwargs)
            with TerminalListener() as listener, progress.listening(listener):
                listener.keep_talking(activity)
                return function(*args, **kwargs)

        return watched

    return decorate


class TerminalListener(Listener):
    """Reports on stderr once a task has lasted a second: a bar on a terminal, and occasional lines in a log."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._next_report = 0.0
        self._bar: Any = None
        self._task = self._activity = ""
        self._started = self._last_spoke = time.monotonic()
        self._ended = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._close_bar()

    def note(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._say(message)

    def keep_talking(self, activity: str) -> None:
        def fill_silences() -> None:
            while not self._ended.wait(_QUIET_SECONDS / 4):
                now = time.monotonic()
                if self._bar is None and now > self._last_spoke + _SECONDS_BETWEEN_LOG_LINES:
                    self._say(f"{self._task or self._activity}, after {now - self._started:.0f} s")

        if not self._activity:
            threading.Thread(target=fill_silences, daemon=True).start()
        self._activity = activity

    def _say(self, message: str) -> None:
        self._last_spoke = time.monotonic()
        sys.stderr.write(f"lpemu: {message}\n")

    def advance(self, task: str, done: int, total: int) -> None:
        # Work that runs inside the task on show, such as one case of a suite, is not shown.
        if self._task and task != self._task:
            return
        if not self._task:
            self._next_report = max(self._next_report, time.monotonic() + _QUIET_SECONDS)
        self._task = task if done < total else ""
        if done >= total:
            self._close_bar()
        elif time.monotonic() < self._next_report:
            return
        elif sys.stderr.isatty():
            self._show_bar(task, done, total)
        else:
            self._say(f"{task}: {100 * done // total}%")
            self._next_report = time.monotonic() + _SECONDS_BETWEEN_LOG_LINES

    def _show_bar(self, task: str, done: int, total: int) -> None:
        if self._bar is None:
            from rich.console import Console
            from rich.progress import Progress

            self._bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
            self._bar.add_task(task, total=total)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=done, total=total)

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None
