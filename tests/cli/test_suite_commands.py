import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import lpemu as lp

NAMES = [f"seed{n}" for n in range(5)]


@pytest.fixture
def suite(lpemu):
    Path("small.toml").write_text(
        'recipe = "ck-gfx1250"\nseeds = 5\noptions = { queries = 9, keys = 40, dim = 32 }'
    )
    assert "5 written" in lpemu("suite small.toml -o golden").out
    Path("outputs").mkdir()
    goldens = [lp.load(f"golden/{name}.safetensors") for name in NAMES]
    for name, golden in zip(NAMES, goldens, strict=True):
        np.save(f"outputs/{name}.npy", golden.out)
    return goldens


def test_a_suite_is_listed_resumed_verified_and_exported(lpemu, suite):
    assert [line.split()[0] for line in lpemu("suite small.toml --list").out.splitlines()] == NAMES
    again = lpemu("suite small.toml -o golden").out
    assert "0 written, 5 already done" in again
    assert "assumed" in again
    assert lpemu("verify golden").status == lpemu("export golden -o raw").status == 0
    assert Path("raw/seed3/expected_out.bin").read_bytes() == suite[3].out.tobytes()


@pytest.mark.parametrize("source", ["golden", "golden/manifest.json", "small.toml"])
def test_missing_wrong_and_unreadable_outputs_are_counted_apart(lpemu, suite, source):
    run = lpemu(f"check {source} outputs --exact")
    assert run.status == 0
    assert "5 assumed" in run.out
    Path("outputs/seed0.npy").unlink()
    np.save("outputs/seed1.npy", -suite[1].out)
    Path("outputs/seed2.npy").unlink()
    Path("outputs/seed2.txt").write_text("<\x01&\n")
    (suite[3].lse + 1).tofile("outputs/seed3.lse.bin")
    run = lpemu(f"check {source} outputs --json --junit junit.xml")
    report = json.loads(run.out)
    assert run.status == 1
    assert [case["status"] for case in report["cases"]] == ["missing", "fail", "unreadable", "fail", "pass"]
    assert report["counts"] == {"pass": 1, "fail": 2, "blind": 0, "missing": 1, "unreadable": 1}
    junit = ElementTree.parse("junit.xml").find("testsuite")
    assert [junit.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["5", "2", "2", "0"]
    assert [error.get("type") for error in junit.iter("error")] == ["missing", "unreadable"]
    assert "1 pass, 2 fail, 0 blind, 1 missing, 1 unreadable" in lpemu(f"check {source} outputs").out


def test_nothing_passes_for_want_of_outputs(lpemu, suite):
    Path("outputs/seed0.npy").unlink()
    assert [lpemu(f"check golden outputs {option}").status for option in ("", "--allow-missing")] == [1, 0]
    assert lpemu("check golden golden --allow-missing").status == 1
    suite[1].out.tofile("outputs/seed1.bin")
    run = lpemu("check golden outputs --allow-missing")
    assert run.status == 2
    assert "keep one" in run.out


def test_a_folder_that_strays_from_its_manifest_is_refused(refused, suite):
    assert "exists and is not from an export" in refused("export golden/seed0.safetensors -o golden")
    assert "not a folder" in refused("check golden outputs/seed0.npy")
    assert "not both" in refused("suite small.toml -o golden --jobs 2 --scheduler ''")
    assert "must be an address" in refused("suite small.toml -o golden --scheduler tcp://127.0.0.1:x")
    assert "did you mean 'ck-matrix'" in refused("suite ck-matrics -o golden")
    Path("golden/seed1.safetensors").write_bytes(Path("golden/seed0.safetensors").read_bytes())
    assert "not the file that the manifest lists" in refused("check golden outputs")
    manifest = Path("golden/manifest.json")
    manifest.write_text(manifest.read_text().replace('"seed0.safetensors"', '"../seed0.safetensors"'))
    assert "not a case's name and file" in refused("verify golden")
