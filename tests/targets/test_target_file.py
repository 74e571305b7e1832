import json
from pathlib import Path

import numpy as np
import pytest

import lpemu as lp
from lpemu.cli.main import main
from lpemu.targets.record import Exp2, Unit
from lpemu.targets.rules import AlignedSum, LateC
from lpemu.targets.target_file import read_target_file

VERSION_1 = Path(__file__).parents[2] / "reference/golden/target-v1.json"
TEXT = VERSION_1.read_text(encoding="utf-8")


def holds_all_of(written, old):
    """Later versions may add fields, but lose and change none."""
    if isinstance(old, dict):
        return all(key in written and holds_all_of(written[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(written) == len(old) and all(map(holds_all_of, written, old))
    return written == old


def test_a_version_1_file_opens_whole(tmp_path):
    content = read_target_file(VERSION_1)
    assert content.target.units[2].rule == AlignedSum(32, 13, result_bits=13)
    assert [finding.checked for finding in content.findings[:6]] == [1_003_520] * 6
    lp.save_target(tmp_path / "again.json", content)
    old = {key: value for key, value in json.loads(TEXT).items() if key != "version"}
    assert holds_all_of(json.loads((tmp_path / "again.json").read_text(encoding="utf-8")), old)


@pytest.mark.parametrize("name", lp.TARGETS)
def test_every_target_survives_a_file(tmp_path, name):
    lp.save_target(tmp_path / "target.json", lp.get_target(name))
    assert lp.get_target(tmp_path / "target.json") == lp.get_target(name)


def test_a_path_goes_wherever_a_name_does(tmp_path, capsys):
    path, x = str(VERSION_1), lp.cast(np.random.default_rng(0).normal(size=(64, 64)), "e4m3fn")
    assert lp.matmul(x, x, target=path).tobytes() == lp.matmul(x, x, target="sm90").tobytes()
    assert lp.exp2(x, path).tobytes() == lp.exp2(x, "sm90").tobytes()
    (tmp_path / "mine.toml").write_text(f'base = "ck-gfx1250"\ntarget = {json.dumps(path)}')
    assert lp.get_recipe(tmp_path / "mine.toml").target == lp.get_target(path)
    assert (
        main(
            [
                "golden",
                "attention",
                "--target",
                path,
                "--ck",
                "-b=1 -h=1 -s=32 -d=16",
                "-o",
                str(tmp_path / "g.safetensors"),
            ]
        )
        == 0
    )
    assert lp.load(tmp_path / "g.safetensors").recipe.target == lp.get_target(path)
    assert main(["targets", path]) == 0 and "measured: a probe of NVIDIA H200" in capsys.readouterr().out


def test_check_narrows_its_allowance_on_a_probed_target(tmp_path):
    probed = lp.probe(lambda a, b, c: lp.dot(a, b, c, "gfx1250"), "e4m3fn", k=64, fresh=1, base="gfx1250")
    lp.save_target(tmp_path / "mi450.json", probed)
    problem = lp.Attention(
        *lp.cast(np.random.default_rng(0).normal(size=(3, 1, 2, 128, 128)), "e4m3fn"), out_format="fp32"
    )
    assumed = lp.get_recipe("ck-gfx1250")
    measured = assumed.replace(target=tmp_path / "mi450.json")
    floors = Unit(("e4m3fn",), AlignedSum(128, 11, "down", "nearest_even", late_c=LateC()))
    coarse = lp.emulate(problem, assumed.replace(target=lp.Target("floors", (floors,), Exp2("rdna")))).out
    assert lp.check(problem, lp.emulate(problem, assumed).out, measured).ok
    assert (lp.check(problem, coarse, assumed).status, lp.check(problem, coarse, measured).status) == (
        "pass",
        "fail",
    )


def test_a_file_as_windows_saves_it(tmp_path):
    (tmp_path / "target.json").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    assert read_target_file(tmp_path / "target.json") == read_target_file(VERSION_1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT[:2000], "not JSON"),
        ("[" * 100_000, "not JSON"),
        (" " * (2 << 20), "at most 1048576 bytes"),
        ("[1]", 'lacks "format": "lpemu-target"'),
        ('{"format": "lpemu-target", "version": 1}', "lacks the field 'target'"),
        (TEXT.replace('"version": 1', '"version": 2'), "version 2, and this lpemu reads version 1"),
        (TEXT.replace('"bits": 13', '"bits": 99'), "bits must be from 2 to 40, not 99"),
        (TEXT.replace('"bits": 13', '"bits": "13"'), r"units\[2\].rule.bits must be a whole number"),
        (TEXT.replace('"bits": 13', '"bitz": 13'), "did you mean 'bits'"),
        (TEXT.replace('"aligned"', '"magic"'), "family 'magic'"),
        (TEXT.replace('"measured"', '"proven"'), "evidence 'proven'"),
        (TEXT.replace('"bf16"', '"bf17"'), "unknown format 'bf17'"),
    ],
    ids=lambda value: value[:20],
)
def test_a_malformed_file_is_a_clear_error(tmp_path, text, message):
    (tmp_path / "bad.json").write_text(text, encoding="utf-8")
    with pytest.raises(ValueError, match=f"target file .*bad.json: .*{message}"):
        lp.get_target(str(tmp_path / "bad.json"))


def test_a_missing_file_is_named():
    with pytest.raises(ValueError, match=r"target file missing\.json: it does not exist"):
        lp.get_target("missing.json")
