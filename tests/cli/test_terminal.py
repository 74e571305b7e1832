from lpemu.cli import terminal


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
