from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lpemu as lp
from lpemu.cli.main import main
from lpemu.kinds.rope.generate import random_rope

TABLE = "dst_accum_mode 1\n" + "".join(f"cb {index} Float16_b\n" for index in (0, 1, 2, 3, 4, 5, 16))
X = random_rope(tokens=5, head_dim=64).x


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rope.cbtable").write_text(TABLE)
    Path("wide.cbtable").write_text(
        TABLE.replace("2 Float16_b", "2 Float32").replace("3 Float16_b", "3 Float32")
    )
    np.save("x.npy", X.view(np.uint16))
    np.save("cos.npy", np.ones((5, 64), np.float32))
    np.save("sin.npy", np.zeros((5, 64), np.float32))


def golden(options):
    assert main(["golden", "rope", "-o", "case.safetensors", *options.split()]) == 0
    return lp.load("case.safetensors")


def test_a_cbtable_gives_a_golden_file_that_checks_and_explains(capsys):
    case = golden("--cbtable rope.cbtable --target wormhole --first-position 4096 --reader-tile-bytes 2048")
    report = capsys.readouterr().out
    assert (
        report.count("Float16_b  32x32  2048") == 7
        and "HiFi4, 32-bit Dst" in report
        and "simulator" in report
    )
    Path("rope.cbtable").unlink()
    assert_array_equal(case.out, lp.emulate(random_rope(first_position=4096), "rope-wormhole").out)
    np.save("right.npy", case.out.view(np.uint16))
    np.save("wrong.npy", lp.emulate(case.problem, case.recipe.replace(dst_bits=16)).out.view(np.uint16))
    assert main(["verify", "case.safetensors"]) == main(["check", "case.safetensors", "right.npy"]) == 0
    assert main(["check", "case.safetensors", "wrong.npy"]) == 1
    main(["explain", "case.safetensors", "wrong.npy"])
    assert "1. dst-16-bit" in capsys.readouterr().out


def test_generated_tensors_take_the_formats_of_their_buffers():
    case = golden("--cbtable wide.cbtable --reader-tile-bytes 0=2048,2=4096")
    assert [format.name for format in case.problem.formats] == ["bf16", "fp32", "fp32"]
    assert case.evidence == "assumed"


def test_a_tensix_target_brings_its_recipe():
    case = golden("--target wormhole-hifi2")
    assert (case.recipe.rule.fidelity, case.evidence) == (2, "simulator")


def test_activations_from_a_file_get_tables():
    case = golden("--inputs x.npy --cbtable rope.cbtable --head-dim 64 --first-position 9 --theta 5e5")
    assert_array_equal(case.problem.x, X, strict=True)
    assert_array_equal(case.problem.sin, lp.rope_tables(np.arange(9, 14), 64, 5e5)[1], strict=True)


def test_tables_from_files():
    case = golden("--inputs . --format bf16 --head-dim 64 --pairing interleaved --recipe rope-stepwise")
    assert_array_equal(case.out, X, strict=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            "--cbtable wide.cbtable --reader-tile-bytes 2048",
            "wide.cbtable, line 4: cb 2 (cos) has Float32 tiles",
        ),
        ("--cbtable rope.cbtable --writer-tile-bytes 4096", "line 8"),
        ("--cbtable rope.cbtable --reader-tile-bytes two", "must be like 2048"),
        ("--cbtable rope.cbtable --recipe rope-float32", "cannot be combined"),
        ("--cbtable rope.cbtable --pairing interleaved", "needs pairing 'half'"),
        ("--cbtable rope.cbtable -o rope.cbtable", "one of the inputs"),
        ("--cbtable missing.cbtable", "missing.cbtable"),
        ("--writer-tile-bytes 2048", "needs --cbtable"),
        ("--recipe ck-gfx1250", "for rope use rope-float32"),
        ("--rotated 256", "rotated must be from 2 to 128"),
        ("--inputs x.npy --format bf16", "give --head-dim"),
        ("--inputs x.npy --format bf16 --tokens 3", "--tokens cannot be combined"),
        ("--inputs x.npy --inputs cos.npy --format bf16 --head-dim 64", "both cos and sin"),
        ("--inputs . --format bf16 --head-dim 64 --theta 5", "--theta cannot be combined"),
    ],
)
def test_bad_input(options, message, capsys):
    assert main(["golden", "rope", "-o", "case.safetensors", *options.split()]) == 2
    assert message in capsys.readouterr().err
    assert not Path("case.safetensors").exists()


def test_a_cbtable_is_a_recipe():
    options = "rope.cbtable --target wormhole --reader-tile-bytes 2048"
    assert golden(f"--recipe {options}").recipe == golden(f"--cbtable {options}").recipe
    assert lp.get_recipe("rope.cbtable") == lp.read_cbtable("rope.cbtable")
