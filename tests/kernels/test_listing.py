"""What clang really emits for the three AMD GPUs, which a host build cannot show."""

import re

import pytest

from lpemu.kernels.archs import ARCHS
from lpemu.kernels.build import build
from lpemu.kernels.listing import disassemble, resources

SOURCES = ["attention", "gemm", "convert"]
SCALED = {"gfx1250": "v_wmma_scale_f32_16x16x128_f8f6f4", "gfx950": "v_mfma_scale_f32_16x16x128_f8f6f4"}
FP8 = {"gfx1250": "v_wmma_f32_16x16x64", "gfx950": "v_mfma_f32_16x16x32", "gfx942": "v_mfma_f32_16x16x32"}
HALF = {"gfx1250": "v_wmma_f32_16x16x32", "gfx950": "v_mfma_f32_16x16x32", "gfx942": "v_mfma_f32_16x16x16"}
# A correctly rounded float32 division has this many multiply-adds beside its v_div_fmas.
FMAS_PER_DIVISION = 5


@pytest.fixture(scope="module", params=["gfx1250", "gfx950", "gfx942"])
def arch(request, compiler):
    compiler("amd")
    return request.param


def listing(source, arch, **options):
    return disassemble(build(source, arch, "amd", **options))


def opcodes(instructions):
    """Both halves of a dual-issue instruction count."""
    return [half.split()[0] for instruction in instructions for half in instruction.split("::")]


def matrix_opcodes(instructions):
    return {opcode for opcode in opcodes(instructions) if re.match("v_(wmma|mfma)", opcode)}


def fmas_outside_divisions(instructions):
    names = opcodes(instructions)
    fused = [name for name in names if re.match(r"[vs]_(dual_|pk_)?(fma|mad|mac)\w*_(f32|f16|mix)", name)]
    return (
        len(fused) + sum("pk_" in name for name in fused) - FMAS_PER_DIVISION * names.count("v_div_fmas_f32")
    )


def test_each_gemm_uses_its_one_matrix_instruction(arch):
    entries = listing("gemm", arch)
    assert len(entries) == {"gfx1250": 36, "gfx950": 31, "gfx942": 10}[arch]
    for entry, instructions in entries.items():
        _, a, b, scaling = entry.split("_")
        if a in ("FP16", "BF16"):
            wanted = f"{HALF[arch]}_{'f16' if a == 'FP16' else 'bf16'}"
        elif scaling == "Unscaled" or arch not in SCALED:
            wanted = "_".join([FP8[arch], *({"E4M3": "fp8", "E5M2": "bf8"}[name] for name in (a, b))])
        else:
            wanted = SCALED[arch].replace("scale", "scale16" if scaling.endswith("x16") else "scale")
        assert matrix_opcodes(instructions) == {wanted}, entry


def test_attention_uses_the_matrix_unit_and_the_bare_exp2(arch):
    instructions = listing("attention", arch)["attention"]
    assert matrix_opcodes(instructions) == {f"{FP8[arch]}_fp8_fp8", SCALED.get(arch)} - {None}
    names = " ".join(opcodes(instructions))
    assert "v_exp_f32" in names and "v_cvt_pk_fp8_f32" in names
    # The library's exp2 scales its result with an ldexp.
    assert "v_ldexp_f32" not in names


def test_conversions_use_the_conversion_instructions(arch):
    entries = {entry: " ".join(opcodes(code)) for entry, code in listing("convert", arch).items()}
    for name, mnemonic in {"E4M3": "fp8", "E5M2": "bf8"}.items():
        assert f"v_cvt_pk_{mnemonic}_f32" in entries[f"encode_{name}"]
        assert f"v_cvt_f32_{mnemonic}" in entries[f"decode_{name}"]
    if arch in SCALED:
        for name, mnemonic in {
            "E4M3": "fp8",
            "E5M2": "bf8",
            "E2M3": "fp6",
            "E3M2": "bf6",
            "E2M1": "fp4",
        }.items():
            assert re.search(rf"v_cvt_scalef32_\w+_{mnemonic}_f32", entries[f"quantize_{name}"])


def scale_operands(instructions):
    scaled = [line for line in instructions if re.match("v_(wmma|mfma)_scale", line)]
    return [operand.split()[0] for line in scaled for operand in line.split(", ")[4:6]]


@pytest.mark.parametrize("source", ["attention", "gemm"])
def test_scales_are_in_vector_registers(arch, source):
    operands = [operand for code in listing(source, arch).values() for operand in scale_operands(code)]
    assert bool(operands) == (arch in SCALED)
    assert all(re.fullmatch(r"v\d+|v\[\d+:\d+\]", operand) for operand in operands), operands


@pytest.mark.parametrize("source", SOURCES)
def test_no_multiply_add_is_fused_unless_the_source_says_so(arch, source):
    per_lane = 16 * 16 // ARCHS[arch].wave
    # Attention fuses the exponent of each score and of the rescale, and the updates of both row sums, and the sink's.
    # A GEMM fuses the multiplication by block descales.
    intended = {"attention": 8 * per_lane + 4, "gemm": per_lane, "convert": 0}[source]
    counts = {entry: fmas_outside_divisions(code) for entry, code in listing(source, arch).items()}
    assert counts == dict.fromkeys(counts, intended)


def test_that_count_sees_the_compilers_own_fusions(compiler):
    compiler("amd")
    instructions = listing("attention", "gfx942", flags=["-ffp-contract=fast"])["attention"]
    assert fmas_outside_divisions(instructions) > 16 * 128 // 64 + 2


@pytest.mark.parametrize("source", SOURCES)
def test_nothing_spills_to_memory(arch, source):
    reports = resources(build(source, arch, "amd"))
    assert [report.entry for report in reports] == list(listing(source, arch))
    for report in reports:
        assert report.spilled_bytes == 0 and 0 < report.vector_registers <= 256 and report.scalar_registers
        assert (0 < report.lds_bytes <= 65536) == (source != "convert")


@pytest.mark.parametrize("source", SOURCES)
def test_the_same_sources_build_with_nvcc(compiler, source):
    compiler("cuda")
    reports = resources(build(source, "sm90", "cuda"))
    assert len(reports) == {"attention": 1, "gemm": 10, "convert": 19}[source]
    assert all(0 < report.vector_registers <= 255 and report.spilled_bytes == 0 for report in reports)
