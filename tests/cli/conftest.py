import shlex
from typing import NamedTuple

import pytest

from lpemu.cli.main import main


class Run(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def lpemu(capsys, tmp_path, monkeypatch):
    """Runs a command line in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        capsys.readouterr()
        return Run(main(shlex.split(line)), *capsys.readouterr())

    return run


@pytest.fixture
def refused(lpemu, tmp_path):
    """Gives the one line with which a command is refused, having seen that it changed no file."""

    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def run(line):
        before, (status, out, err) = files(), lpemu(line)
        errors = [line for line in err.splitlines() if not line.endswith("%") and "compil" not in line]
        assert (status, out, len(errors)) == (2, "", 1), err
        assert files() == before
        return errors[0]

    return run
