import struct
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import lpemu as lp
from lpemu.cli.formats import app
from lpemu.formats.codec import ROUNDINGS
from lpemu.formats.export import export_formats
from reference import rounding as slow

PUBLISHED = Path(__file__).parents[2] / "formats"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def records(path):
    return [fields for line in path.read_text().splitlines() if (fields := line.split("//")[0].split())]


def as_float(text):
    return struct.unpack(">f" if len(text) == 8 else ">d", bytes.fromhex(text))[0]


def test_the_published_folder_has_not_drifted(tmp_path):
    assert CliRunner().invoke(app, ["export", "-o", str(tmp_path)]).exit_code == 0
    fresh, published = contents(tmp_path), contents(PUBLISHED)
    stale = [name for name in fresh | published if fresh.get(name) != published.get(name)]
    assert not stale, "run `lpemu formats export` in the checkout"


@pytest.mark.parametrize("name", lp.FORMATS)
def test_the_published_tables_match_the_reference(name):
    format = lp.FORMATS[name]
    table, vectors = records(PUBLISHED / f"{name}.codes.txt"), records(PUBLISHED / f"{name}.rounding.txt")
    assert len(vectors) > len(table) >= min(2**format.bits, 100)
    for code, bits in table:
        np.testing.assert_equal(as_float(bits), float(slow.decode(int(code, 16), format)))
    for bits, word, *codes in vectors:
        expected = [
            slow.encode(as_float(bits), format, rounding, saturate, int(word, 16))
            for saturate in (False, True)
            for rounding in ROUNDINGS
        ]
        assert [int(code, 16) for code in codes] == expected, bits


def test_a_users_format_in_full(tmp_path):
    export_formats(tmp_path, [lp.Format("e4m5", 4, 5, 7)], full=True)
    assert len(records(tmp_path / "e4m5.codes.txt")) == 1024
    with pytest.raises(ValueError, match="to name its files"):
        export_formats(tmp_path, [lp.Format("../e4m5", 4, 5, 7)])


def test_only_an_earlier_export_is_overwritten(tmp_path):
    assert export_formats(tmp_path / "new", ["e2m1"]) == export_formats(tmp_path / "new", ["e2m1"])
    (tmp_path / "README.md").write_text("Mine")
    with pytest.raises(ValueError, match="not from an earlier export"):
        export_formats(tmp_path, ["e2m1"])
    assert (tmp_path / "README.md").read_text() == "Mine"
    assert not (tmp_path / "e2m1.codes.txt").exists()


def test_listings():
    rows = [" ".join(line.split()) for line in CliRunner().invoke(app, []).output.splitlines()]
    assert "e4m3fnuz 1+4+3 8 240 2^-7 2^-10 none 80 +0" in rows
    assert "ue5m3 0+5+3 15 114688 2^-14 2^-17 none FF +0" in rows
    assert "bf16-truncate " in CliRunner().invoke(app, ["ck"]).output
