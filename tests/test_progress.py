import io
import time

import pytest

from lpemu.base import terminal_progress as terminal


def test_only_a_task_that_has_itself_lasted_a_second_shows_progress(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(terminal.time, "monotonic", lambda: now[0])
    listener = terminal.TerminalListener()
    for now[0], task, done in (
        (20, "short", 1),
        (20.1, "short", 4),
        (21, "long", 1),
        (22.5, "long", 2),
        (23, "long", 3),
    ):
        listener.advance(task, done, 4)
    assert capsys.readouterr().err == "lpemu: long: 50%\n"


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_call_from_python_speaks_only_to_a_terminal(is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.delitem(terminal.sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(terminal, "_QUIET_SECONDS", 0.01)
    monkeypatch.setattr(terminal, "_SECONDS_BETWEEN_LOG_LINES", 0)

    @terminal.shown("pondering")
    def ponder():
        any(time.sleep(0.01) or stream.getvalue() for _ in range(3000 if is_terminal else 10))

    ponder()
    assert stream.getvalue().startswith("lpemu: pondering, after") == is_terminal
