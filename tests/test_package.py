import os
import subprocess
import sys

import pytest

import lpemu as lp
from lpemu.cli.main import COMMANDS, main


@pytest.mark.parametrize("name", lp.__all__)
def test_every_public_name_exists_and_is_no_module(name):
    assert not isinstance(getattr(lp, name), type(sys))


@pytest.mark.parametrize(
    "command", [*COMMANDS, "golden attention", "golden gemm", "golden rope", "golden quantize"]
)
def test_every_command_has_help(command, capsys):
    assert main([*command.split(), "--help"]) == 0
    assert f"Usage: lpemu {command}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"), [(["chek"], "did you mean 'check'"), (["faults", "--nope"], "--nope")]
)
def test_a_mistyped_command_gets_one_line(arguments, cause, capsys):
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_help_imports_no_numerics():
    program = (
        "import sys; from lpemu.cli.main import main; main(['--help']); assert 'numpy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)


def test_the_demo_passes_one_output_and_names_the_fault_in_the_other(tmp_path, capsys):
    assert main(["demo", "-o", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert printed.index("PASS") < printed.index("FAIL") < printed.index("1. descale-index-drift")
    assert lp.load(tmp_path / "case.safetensors").out.shape == (1, 4, 1024, 128)


@pytest.mark.parametrize("command", ["faults", "targets"])
def test_a_closed_pipe_is_not_taken_for_a_verdict(command):
    reader, writer = os.pipe()
    os.close(reader)
    run = subprocess.run([sys.executable, "-m", "lpemu", command], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (run.returncode, run.stderr) == (141, b"")


def test_what_is_no_problem_is_told_all_that_check_takes():
    with pytest.raises(TypeError, match="Attention, Gemm, Rope, Quantize, Transfer, not int"):
        lp.check(1, 1)
