"""The attention problem that a `tile_example_fmha_fwd` command line describes."""

import dataclasses
from typing import Any

import numpy as np

from lpemu.base.checks import look_up, whole_number
from lpemu.core.ck_fills import INIT_METHODS, Mersenne, fill, integer_fill, scale_fill, uniform_fill
from lpemu.core.random_numbers import portable_log
from lpemu.formats.arrays import Array, codes_of
from lpemu.formats.blocks import Quantized
from lpemu.formats.convert import cast, decode
from lpemu.formats.record import E8M0, FP32, Format, FormatLike, Rounding, get_format
from lpemu.kinds.attention.caches import paged
from lpemu.kinds.attention.ck.flags import CkFlags, Lengths, parse_ck_flags
from lpemu.kinds.attention.generate import MOST_SEQUENCES, random_attention
from lpemu.kinds.attention.problem import LONGEST_SEQUENCE, Attention
from lpemu.native.float_mode import ieee_mode

# The formats of the inputs and the output. "fp8" is the target's own e4m3.
_PRECISIONS = {
    "fp32": ("fp32", "fp32"),
    "fp16": ("fp16", "fp16"),
    "bf16": ("bf16", "bf16"),
    "fp8": ("fp8", "fp8"),
    "fp8bf16": ("fp8", "bf16"),
    "fp8fp32": ("fp8", "fp32"),
    "mxfp8": ("fp8", "fp32"),
    "mxfp4": ("e2m1", "fp32"),
}
_QSCALES = {
    "n": "none",
    "0": "none",
    "pt": "pt",
    "1": "pt",
    "ph": "ph",
    "bs": "bs",
    "2": "bs",
    "mx": "mx",
    "4": "mx",
}
# Whatever rank is asked for, the example makes one plane of bias, and the same slopes for every sequence.
_BIASES = {
    **dict.fromkeys(("n", "0"), "none"),
    **dict.fromkeys(("e", "1", "elementwise", "e:0", "e:1", "e:2"), "elementwise"),
    **dict.fromkeys(("a", "2", "alibi", "a:0", "a:1"), "alibi"),
}
# CK's descales make each tensor's real values reach this.
_REAL_PEAK = np.float32(3)


@ieee_mode
def ck_attention(
    command: str | CkFlags,
    *,
    format: FormatLike = "e4m3fn",
    q_block: int = 128,
    kv_block: int = 32,
    v_powers_of_two: bool = True,
    bf16_rounding: Rounding = "nearest_even",
) -> Attention:
    """With `-init`, the inputs are CK's own; without it they are `random_attention`'s, drawn from `-seed`.

    The keywords describe the build, gfx1250's by default: what "fp8" means, the descale blocks, and how the
    host rounds to bf16. `-num_splits` belongs to the recipe, and is not applied here.
    """
    flags = command if isinstance(command, CkFlags) else parse_ck_flags(command)
    in_format, out_format = (
        get_format(format if name == "fp8" else name) for name in look_up("-prec", flags.prec, _PRECISIONS)
    )
    descales: Any = look_up("-qscale", flags.qscale, _QSCALES)
    if (descales == "mx") != flags.prec.startswith("mx"):
        raise ValueError(
            f"-qscale=mx and -prec=mxfp8 or mxfp4 go together, not {flags.qscale} and {flags.prec}"
        )
    look_up("-vlayout", flags.vlayout, dict.fromkeys("rc"))
    method = flags.init and look_up("-init", flags.init, INIT_METHODS)
    if descales != "none" and method not in ("", "3") and flags.v:
        raise ValueError(
            f"-qscale={flags.qscale} needs -init=3, as in CK: under -init={flags.init} its descales would leave "
            "logits and outputs near zero. Without -init, lpemu makes inputs on which faults show"
        )
    engine = Mersenne(flags.seed)
    problem = random_attention(
        flags.seed,
        format=in_format,
        out_format=out_format,
        descales=descales,
        heads=whole_number("-h", flags.h, 1),
        kv_heads=None if flags.h_k < 0 else whole_number("-h_k", flags.h_k, 1),
        dim=flags.d,
        v_dim=None if flags.d_v < 0 else flags.d_v,
        mask=flags.mask,
        sink=flags.init_sink != 0,
        bias=look_up("-bias", flags.bias, _BIASES),
        layout="bhsd" if flags.iperm else "bshd",
        out_layout="bhsd" if flags.operm else "bshd",
        scale=flags.scale_s or None,
        softcap=flags.logits_soft_cap or None,
        q_block=q_block,
        kv_block=kv_block,
        v_powers_of_two=v_powers_of_two,
        **_lengths(flags, engine),
    )
    if not flags.mode:
        problem = dataclasses.replace(
            problem,
            q_lengths=_repeated(flags.q_eff_lens, flags.b),
            kv_lengths=_repeated(flags.kv_eff_lens, flags.b) or problem.kv_lengths,
        )
    if method:
        rounding = bf16_rounding if in_format.name == "bf16" else "nearest_even"
        problem = _filled_as_ck(problem, method, flags.vlayout == "c", engine, v_powers_of_two, rounding)
    if not flags.page_block_size:
        return problem
    return paged(problem, whole_number("-page_block_size", flags.page_block_size, 1), flags.seed)


def _repeated(given: Lengths, count: int) -> Lengths | None:
    """A flag's list, cut to `count` or lengthened with its last entry. −1 means none."""
    return None if given[0] < 0 else (*given, *given[-1:] * count)[:count]


def _lengths(flags: CkFlags, engine: Mersenne) -> dict[str, Any]:
    batch = whole_number("-b", flags.b, 1, MOST_SEQUENCES)
    queries = list(flags.s[: batch if flags.mode else 1])
    keys = [q if k < 0 else k for q, k in zip(queries, (*flags.s_k, *flags.s_k[-1:] * batch), strict=False)]
    for name, lengths in (("-s", queries), ("-s_k", keys)):
        for length in lengths:
            whole_number(name, length, 0 if flags.mode or name == "-s_k" else 1, LONGEST_SEQUENCE)
    if not flags.mode:
        return {"batch": batch, "queries": queries[0], "keys": keys[0]}
    listed, missing = len(queries), batch - len(queries)
    q_slots, kv_slots = (
        _repeated(slots[:listed], batch) if slots[0] > 0 else None for slots in (flags.s_qpad, flags.s_kpad)
    )
    whole_number("-b × the sequences' length", missing * max(queries[-1], keys[-1]), 0, LONGEST_SEQUENCE)
    queries += _drawn_lengths(missing, queries[-1], queries[-1], engine)
    keys += _drawn_lengths(missing, keys[-1], kv_slots[-1] if kv_slots else 0, engine)
    slots = {"q_padded_lengths": q_slots, "kv_padded_lengths": kv_slots}
    return {"mode": "group", "queries": queries, "keys": keys, **slots}


def _drawn_lengths(count: int, average: int, most: int, engine: Mersenne) -> list[int]:
    """CK starts with equal lengths, and moves one token at a time between random sequences."""
    most = most if most > 0 else LONGEST_SEQUENCE
    lengths = [min(max(average, 1), most)] * count
    for _ in range(average * (count // 2)):
        giver = engine.below(count)
        if lengths[giver] > 1:
            taker = (giver + 1 + engine.below(count - 1)) % count
            if lengths[taker] < most:
                lengths[giver] -= 1
                lengths[taker] += 1
    return lengths


def _filled_as_ck(
    problem: Attention,
    method: str,
    v_by_columns: bool,
    engine: Mersenne,
    v_powers_of_two: bool,
    rounding: Rounding,
) -> Attention:
    format, length_axis = problem.formats[0], problem.layout.index("s")

    def next_seed() -> int:
        return 0 if method == "tf" else engine.word()

    # The rotary table takes the first seed, and the new keys and values of a KV cache one each, used or not.
    engine.word()
    q_seed, k_seed, _, v_seed, _, bias_seed = (next_seed() for _ in range(6))
    swap = (length_axis, 3) if v_by_columns else (3, 3)
    filled: dict[str, Any] = {
        "q": fill(method, problem.q.shape, format, q_seed, rounding),
        "k": fill(method, problem.k.shape, format, k_seed, rounding),
        "v": fill(method, _swapped(problem.v.shape, *swap), format, v_seed, rounding).swapaxes(*swap),
    }
    if problem.bias is not None:
        bias_format = format if format.bits == 16 else FP32
        filled["bias"] = fill(
            "uf" if method == "3" else method, problem.bias.shape, bias_format, bias_seed, rounding
        )
    largest = _REAL_PEAK / np.float32(format.max)
    for name in "qkv":
        tensor, descale = getattr(problem, name), getattr(problem, f"{name}_descale")
        if isinstance(tensor, Quantized):
            scales = _mx_scales(name, tensor, format, engine.word())
            codes = np.ascontiguousarray(codes_of(filled[name]))
            filled[name] = dataclasses.replace(tensor, codes=codes, scales=scales)
        elif problem.descales == "pt":
            filled[f"{name}_descale"] = largest
        elif problem.descales == "bs" and name == "v" and v_powers_of_two:
            codes = scale_fill(descale.shape, E8M0, float(largest / 8), float(largest), engine.word())
            filled["v_descale"] = decode(codes, E8M0)
        elif descale is not None:
            least = largest * np.float32(0.8)
            filled[f"{name}_descale"] = uniform_fill(
                descale.shape, float(least), float(largest), engine.word()
            )
    if problem.sink is not None:
        filled["sink"] = uniform_fill(problem.sink.shape, -1, 1, engine.word())
    return dataclasses.replace(problem, **filled)


def _mx_scales(name: str, tensor: Quantized, format: Format, seed: int) -> Array:
    """Powers of two around 1 / the format's largest value."""
    middle = np.float32(-portable_log(np.array(format.max)) / portable_log(np.array(2.0)))
    reach = 1 if name == "v" and format.bits < 8 else 3
    shape, blocks = _swapped(tensor.scales.shape, tensor.axis, 3), tensor.scales.shape[tensor.axis]
    # CK gives each batch entry of V room for the blocks of all of them.
    room = blocks * shape[0] if name == "v" else blocks
    exponents = integer_fill((*shape[:3], room), float(middle - reach), float(middle + reach), seed)
    scales = cast(np.ldexp(1.0, exponents[..., :blocks].astype(np.int32)), E8M0)
    return np.ascontiguousarray(codes_of(scales).swapaxes(tensor.axis, 3))


def _swapped(shape: tuple[int, ...], first: int, second: int) -> tuple[int, ...]:
    return tuple(shape[{first: second, second: first}.get(axis, axis)] for axis in range(len(shape)))
