import json

import pytest

import lpemu as lp
from lpemu.base.atomic import replacing
from lpemu.base.records import from_plain, to_plain


@pytest.mark.parametrize("target", lp.TARGETS.values(), ids=str)
def test_every_target_survives_json(target):
    assert from_plain(lp.Target, json.loads(json.dumps(to_plain(target))), "target") == target


@pytest.mark.parametrize(
    ("unit", "message"),
    [
        ({"formats": ["fp16"]}, r"units\[0\] lacks the field 'rule'"),
        ({"formats": "fp16", "rule": {"family": "fma"}}, "formats must be a list, not 'fp16'"),
        ({"formats": ["fp16"], "rule": {"family": "exakt"}}, "did you mean 'exact'"),
        (
            {"formats": ["fp16"], "rule": {"family": "exact", "step": True}},
            "step must be a whole number, not True",
        ),
        ({"formats": ["fp16"], "rule": {"family": "fma"}, "evidense": "x"}, "did you mean 'evidence'"),
    ],
)
def test_errors_name_the_field(unit, message):
    with pytest.raises(TypeError if "must be" in message else ValueError, match=message):
        from_plain(lp.Target, {"name": "x", "units": [unit]}, "target")


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as stream:
        stream.write(b"new")
        raise KeyboardInterrupt
    assert [(entry.name, entry.read_bytes()) for entry in tmp_path.iterdir()] == [("file", b"old")]
