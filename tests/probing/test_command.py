"""`lpemu probe` from the kernels to a target file."""

import re

import pytest

import lpemu as lp
from lpemu.cli.main import main
from lpemu.kernels.build import build, find_compiler
from lpemu.kernels.errors import Unavailable
from lpemu.kernels.listing import disassemble, resources
from lpemu.kernels.probe import INSTRUCTIONS, ProbeKernel
from lpemu.probing.design import batch
from lpemu.probing.experiment import operands
from lpemu.targets.matmul import multiply
from lpemu.targets.target_file import read_target_file


@pytest.fixture
def needs(require):
    def needs(backend):
        try:
            find_compiler(backend)
        except Unavailable as missing:
            require(False, str(missing))

    return needs


@pytest.mark.parametrize("arch", ["gfx1250", "gfx950"])
def test_every_entry_gives_the_emulators_bits_on_the_host(needs, arch):
    needs("host")
    kernel = ProbeKernel(arch)
    for experiment in kernel.experiments():
        formats = map(lp.get_format, (experiment.a_format, experiment.b_format))
        scale_formats = (lp.get_format(experiment.scale_format),) * 2 if experiment.scale_block else ()
        unit = lp.get_target(arch).unit(
            *formats, scale_block=experiment.scale_block, scale_formats=scale_formats
        )
        tiles = batch(experiment, 0, 0).take(slice(20))
        expected = multiply(unit, *operands(experiment, tiles), tiles.c)
        for instructions in INSTRUCTIONS[arch].values():
            assert kernel.multiply(instructions, experiment, tiles).tobytes() == expected.tobytes(), (
                experiment
            )


@pytest.mark.parametrize(
    ("arch", "entry", "instruction"),
    [
        ("gfx1250", "deep_E4M3_E5M2", "v_wmma_f32_16x16x128_fp8_bf8"),
        ("gfx1250", "layer_E4M3_E4M3", "v_wmma_f32_16x16x64_fp8_fp8"),
        ("gfx1250", "E8M0x32_E4M3_E2M1", "v_wmma_scale_f32_16x16x128_f8f6f4"),
        ("gfx950", "layer_BF16_BF16", "v_mfma_f32_16x16x32_bf16"),
        ("gfx950", "E8M0x32_E2M1_E2M1", "v_mfma_scale_f32_16x16x128_f8f6f4"),
    ],
)
def test_the_gpu_builds_hold_the_bare_instruction(needs, arch, entry, instruction):
    needs("amd")
    binary = build("probe", arch, "amd")
    lines = disassemble(binary)[entry]
    assert any(line.startswith(instruction) for line in lines)
    assert not any(re.match(r"v_(pk_)?(add|mul|fma|fmac)_f32", line) for line in lines)
    assert not any(report.spilled_bytes for report in resources(binary))


def test_capturing_and_fitting_are_separate_steps(needs, tmp_path, monkeypatch, capsys):
    needs("host")
    monkeypatch.chdir(tmp_path)
    command = ["probe", "--backend", "host", "--format", "e4m3", "--fresh", "1", "--stepping", "B0"]
    assert main([*command, "--capture-only"]) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["probed.capture.npz"]
    assert main(command) == 2 and "holds an earlier capture" in capsys.readouterr().err
    assert main(["probe", "--fit", "probed.capture.npz"]) == 0 and "rehearsal" in capsys.readouterr().out

    content, fp8, e8m0 = read_target_file("probed.json"), lp.get_format("e4m3fn"), lp.get_format("e8m0")
    assert (content.device.arch, content.device.stepping) == ("gfx1250", "B0") and content.device.compiler
    scaled = content.target.unit(fp8, fp8, scale_block=32, scale_formats=(e8m0, e8m0))
    assert (scaled.rule.family, scaled.partial_k, scaled.scaling) == ("fma", 32, "a_then_b")
    # The CPU is no witness of silicon, and what was not probed stays as it was.
    assert (scaled.evidence, content.target.unit(*[lp.get_format("bf16")] * 2).evidence) == (
        "simulator",
        "assumed",
    )
    assert content.target.exp2.model == "rdna"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--backend metal", "unknown back end 'metal'"),
        ("--backend host --arch sm90", "not for sm90"),
        ("--backend host --instructions wgmma", "choose from wmma, wmma-k64"),
        ("--backend host --format tf32", "unknown format of gfx1250 'tf32'"),
        ("--backend host --fresh 0", "fresh dot products must be from 1"),
        ("--backend host -o nowhere/x.json", "does not exist"),
        ("--backend host -o x.json --capture x.json", "different paths"),
        ("--backend host --fit x.npz", "takes only --output"),
        ("--fit x.npz", "x.npz: No such file"),
    ],
)
def test_bad_arguments_are_named(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main(["probe", *arguments.split()]) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())
