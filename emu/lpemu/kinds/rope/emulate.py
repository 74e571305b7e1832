"""Emulates RoPE, as a GPU kernel or the Tensix kernel computes it."""

import functools
from typing import NamedTuple

import numpy as np

from lpemu.core.result import Result
from lpemu.core.rounding import round_output
from lpemu.formats.arrays import Array, dtype_of
from lpemu.formats.codec import ROUNDINGS, codec_for
from lpemu.formats.convert import cast, to_float32
from lpemu.formats.record import BF16, FP32, Format
from lpemu.kinds.rope.job import OnGpu, OnTensix, Rotation, Rows, Source, Staging
from lpemu.kinds.rope.problem import Rope
from lpemu.kinds.rope.recipe import INPUTS, OUTPUT, ROLES, STAGING, ResolvedRope
from lpemu.native.cpu import LANES, round_up
from lpemu.native.routine import Routine, scratch
from lpemu.targets.product import tensix_mode
from lpemu.targets.record import Evidence, weakest
from lpemu.targets.tensix.buffers import BFP_BITS, ELEMENT_BITS, TILE, DataFormat
from lpemu.targets.tensix.elementwise import multiply_in_mode
from lpemu.targets.tensix.packer import pack, pack_dst, written_by_host

_ROUTINES = "lpemu.kinds.rope.rotate_routine"
_ON_GPU, _ON_TENSIX = Routine(_ROUTINES, "on_gpu"), Routine(_ROUTINES, "on_tensix")
# The cost of one output, in the multiply-adds by which work is shared out.
_GPU_WORK, _TENSIX_WORK = 60, 200
_ALL_BITS, _TF32_BITS, _BF16_BITS = -1, -1 << 13, -1 << 16
_DATA_FORMATS: dict[Format, DataFormat] = {BF16: "Float16_b", FP32: "Float32"}


class Pairs(NamedTuple):
    """For each rotated feature: the feature that is multiplied by its sine, and whether that is negated."""

    partners: Array
    negated: Array


def emulate(problem: Rope, recipe: ResolvedRope) -> Result:
    return rotate(problem, recipe, Pairs(problem.partners, problem.leads))


def rotate(problem: Rope, recipe: ResolvedRope, pairs: Pairs) -> Result:
    return (_on_tensix if recipe.arithmetic == "tensix" else _on_gpu)(problem, recipe, pairs)


def staged_products(problem: Rope, recipe: ResolvedRope) -> tuple[Array, Array]:
    """x·cos and ±partner·sin as they reach the addition: float64 [tokens, heads, rotated]."""
    on_tensix = recipe.arithmetic == "tensix"
    inputs = [problem.x, *problem.inputs]
    if on_tensix:
        formats = buffer_formats(problem, recipe)
        inputs = [_cut(source.codes, source.kept) for source in _sources(problem, recipe, formats)]
    x, partner, cos, sin = map(to_float32, inputs)
    factors = (
        (problem.by_head(x)[..., : problem.rotated], cos[:, None]),
        (problem.by_head(partner)[..., problem.partners], np.where(problem.leads, -sin, sin)[:, None]),
    )
    products = []
    for index, (a, b) in zip(STAGING, factors, strict=True):
        if on_tensix:
            dst = multiply_in_mode(tensix_mode(recipe.rule), a, b)
            product = _cut(pack(dst, formats[index]), _unpacked_bits(recipe, formats))
        elif recipe.arithmetic == "stepwise":
            product = round_output(a * b, problem.working_format, recipe.rounding)
        else:
            fused = (recipe.fuse != "neither") & (_fuses_sin(problem, recipe) == (index == STAGING[1]))
            product = np.where(fused, a.astype(np.float64) * b, a * b)
        products.append(product.astype(np.float64))
    return products[0], products[1]


def buffer_formats(problem: Rope, recipe: ResolvedRope) -> dict[int, DataFormat]:
    """The format of each circular buffer. A problem that the Tensix kernel cannot take is refused here."""
    for name, format in zip(
        ("x", "cos", "sin", "out_format"), (*problem.formats, problem.out_format), strict=True
    ):
        if format not in _DATA_FORMATS:
            raise ValueError(f"{name} is {format}, and recipe {recipe} on Tensix takes bf16 or fp32")
    if problem.pairing != "half" or problem.head_dim % TILE or problem.rotated % (2 * TILE):
        raise ValueError(
            f"the Tensix kernel pairs whole tiles, so it needs pairing 'half', head_dim a multiple of {TILE} and "
            f"rotated a multiple of {2 * TILE}; not {problem.pairing!r}, {problem.head_dim} and {problem.rotated}"
        )
    if not recipe.buffers:
        x, cos, sin = (_DATA_FORMATS[format] for format in problem.formats)
        return dict(zip(ROLES, (x, x, cos, sin, x, x, _DATA_FORMATS[problem.out_format]), strict=True))
    formats = {buffer.index: buffer.format for buffer in recipe.buffers}
    if formats[OUTPUT] == "Float32" and problem.out_format != FP32:
        raise ValueError(
            f"cb {OUTPUT} is Float32, so the problem needs out_format fp32, not {problem.out_format}"
        )
    return formats


def _by_feature(values: Array) -> Array:
    return np.pad(values.astype(np.int32), (0, -len(values) % LANES))


def _rotation(problem: Rope, sources: list[Source], pairs: Pairs) -> Rotation:
    x, partner, cos, sin = sources
    partners = _by_feature(pairs.partners)
    return Rotation(
        heads=problem.heads,
        head_dim=problem.head_dim,
        rotated=problem.rotated,
        x=x,
        partner=partner,
        cos=cos,
        sin=sin,
        partners=partners,
        partners_are_runs=bool((np.diff(partners.reshape(-1, LANES)) == 1).all()),
        flips=_by_feature(pairs.negated) << 31,
        out=np.empty(problem.out_shape, np.float32),
    )


def _rows(problem: Rope) -> Rows:
    return Rows._make(scratch(round_up(problem.head_dim, LANES), np.int32) for _ in Rows._fields)


def _fuses_sin(problem: Rope, recipe: ResolvedRope) -> Array:
    return ~problem.leads if recipe.fuse == "first" else np.full(problem.rotated, recipe.fuse == "sin")


def _on_gpu(problem: Rope, recipe: ResolvedRope, pairs: Pairs) -> Result:
    x, cos, sin = (
        Source(array, codec_for(format), _ALL_BITS)
        for array, format in zip(problem.inputs, problem.formats, strict=True)
    )
    rotation, step = _rotation(problem, [x, x, cos, sin], pairs), problem.working_format
    stepwise = recipe.arithmetic == "stepwise" and step != FP32
    job_with = functools.partial(
        OnGpu,
        rotation=rotation,
        fused=recipe.fuse != "neither",
        fuses_sin=_by_feature(_fuses_sin(problem, recipe)),
        stepwise=stepwise,
        step_codec=codec_for(step),
        step_rounding=ROUNDINGS.index(recipe.rounding),
    )
    _ON_GPU.run(lambda: job_with(rows=_rows(problem)), problem.tokens, problem.x.size * _GPU_WORK, "rotating")
    total = rotation.out
    if stepwise and problem.out_format != step:
        total = to_float32(round_output(total, step, recipe.rounding))
    out = round_output(total, problem.out_format, recipe.rounding)
    return Result(out, None, total, recipe.evidence)


def _written(array: Array, format: DataFormat, kept: int) -> Source:
    """An input as the host writes it into a buffer, and as the unpacker then cuts it."""
    if format in BFP_BITS:
        array = written_by_host(array, format)
    elif format == "Float16_b" and array.dtype == np.float32:
        array = cast(array, BF16)
    return Source(array, codec_for(FP32 if array.dtype == np.float32 else BF16), kept)


def _unpacked_bits(recipe: ResolvedRope, formats: dict[int, DataFormat]) -> int:
    """A Float32 buffer is unpacked as tf32 only if Dst is 32-bit and no buffer has another format."""
    return _TF32_BITS if recipe.rule.dst_bits == 32 and set(formats.values()) == {"Float32"} else _BF16_BITS


def _cut(array: Array, kept: int) -> Array:
    return (to_float32(array).view(np.int32) & kept).view(np.float32)


def _sources(problem: Rope, recipe: ResolvedRope, formats: dict[int, DataFormat]) -> list[Source]:
    inputs, kept = (problem.x, *problem.inputs), _unpacked_bits(recipe, formats)
    return [_written(array, formats[index], kept) for index, array in zip(INPUTS, inputs, strict=True)]


def _on_tensix(problem: Rope, recipe: ResolvedRope, pairs: Pairs) -> Result:
    formats, mode = buffer_formats(problem, recipe), tensix_mode(recipe.rule)
    rotation, kept = (
        _rotation(problem, _sources(problem, recipe, formats), pairs),
        _unpacked_bits(recipe, formats),
    )
    first, second = (Staging(ELEMENT_BITS[formats[index]], kept) for index in STAGING)
    work = problem.x.size * _TENSIX_WORK
    _ON_TENSIX.run(
        lambda: OnTensix(rotation, _rows(problem), mode, first, second), problem.tokens, work, "rotating"
    )
    out = pack_dst(rotation.out, formats[OUTPUT], mode.dst_bits).astype(
        dtype_of(problem.out_format), copy=False
    )
    # The simulator ran the whole sequence with Float16_b buffers alone.
    buffers: Evidence = "simulator" if {formats[index] for index in ROLES} == {"Float16_b"} else "assumed"
    evidence = weakest([recipe.evidence, recipe.target.evidence, buffers])
    return Result(out, None, rotation.out, evidence)
