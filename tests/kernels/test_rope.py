import json

import pytest

from lpemu.cli.main import main
from lpemu.kernels.build import build
from lpemu.kernels.listing import resources
from lpemu.kernels.planted import PLANTED


@pytest.fixture
def fuzz(tmp_path, capsys):
    def fuzz(*options):
        status = main(["fuzz", "rope", "--json", "--shrink-seconds", "0", "-o", str(tmp_path), *options])
        return status, json.loads(capsys.readouterr().out)

    return fuzz


def test_the_kernel_gives_the_emulations_bits(device, fuzz):
    status, report = fuzz("--arch", device[0], "--backend", device[1], "--examples", "40")
    assert status == 0, report
    assert report["counts"]["exact"] >= 35


@pytest.mark.parametrize("fault", PLANTED["rope"])
def test_a_planted_fault_is_found_and_named(fault, compiler, fuzz):
    compiler("host")
    status, report = fuzz("--inject", fault)
    assert (status, report["failure"]["suspects"][0]) == (1, fault)


def test_it_builds_for_gfx1250_without_spills(compiler):
    compiler("amd")
    (entry,) = resources(build("rope", "gfx1250", "amd"))
    assert entry.spilled_bytes == 0
