"""The attention recipes that `identify` tries, and its samples of an attention problem."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from lpemu.core.space import Change, Sample, Space, every
from lpemu.formats.arrays import Array
from lpemu.formats.blocks import Quantized
from lpemu.formats.convert import to_float32
from lpemu.formats.record import FP16
from lpemu.kinds.attention.emulate.plan import is_biased, make_plan
from lpemu.kinds.attention.emulate.run import run_plan
from lpemu.kinds.attention.problem import Attention, heads_first
from lpemu.kinds.attention.recipe import ResolvedAttention
from lpemu.kinds.attention.splitting import MOST_SPLITS
from lpemu.targets.record import Target

_ROWS = 32
_WIDE_WORK = 1 << 29
_KEY_TILES = (64, 128, 32, 256, 16, 48, 80, 96, 112, 144, 160, 176, 192, 224, 512)
_ORDERS = ("ascending", "descending")
_FORMS = ("fused", "separate", "difference")
_ROUNDINGS = ("nearest_even", "toward_zero", "nearest_away")
# (lanes, run) in the accumulator layouts of WMMA, MFMA and mma.sync, and in plainer ones.
_SUM_LAYOUTS = ((2, 8), (2, 4), (4, 2), (4, 4), (1, 8), (2, 1), (4, 1), (8, 1), (16, 1), (32, 1))


def quantized_axes(problem: Attention) -> dict[str, int]:
    return {"q": 3, "k": 3, "v": problem.layout.index("s")}


def judged(problem: Attention) -> Array:
    """Everything but the rows of padding."""
    live = np.zeros(problem.out_shape, bool)
    for batch, queries, _ in problem.sequences:
        heads_first(live, problem.out_layout)[batch, :, queries.slice] = True
    return live


def by_row(problem: Attention, array: Array) -> Array:
    """A view of an array in the output's shape whose leading axes are those of LSE."""
    return heads_first(array, problem.out_layout)


def sample(problem: Attention, outputs: Mapping[str, Array], wanted: Array, wide: bool) -> Sample:
    """Rows of the head that has the most wanted outputs, or for a wide sample rows of several heads."""
    values, lse = outputs["out"], outputs.get("lse")
    counts = by_row(problem, wanted).sum(axis=-1)
    batch, head = map(int, np.unravel_index(counts.sum(axis=-1).argmax(), counts.shape[:2]))
    wanted_rows = np.flatnonzero(counts[batch, head])
    room = max(_WIDE_WORK // (problem.key_columns * (problem.dim + problem.v_dim)), _ROWS) if wide else _ROWS
    # Under a causal mask the last rows see the most keys.
    end = int(wanted_rows[-1]) + 1
    first, group = max(end - room, 0), problem.heads // problem.kv_heads
    kv_heads = min(room // (end - first) // group, problem.kv_heads) if wide else 0
    heads = slice(0, kv_heads * group) if kv_heads else slice(head, head + 1)
    part = _heads_of(problem.widened, batch, heads)
    live = by_row(problem, judged(problem))[batch, heads, first:end, 0]

    def choose_rows(start: int, count: int) -> range:
        return range(max(start, first), min(start + count, end))

    def chosen(out: Array, logs: Array | None) -> Array:
        columns = [out] if logs is None or lse is None else [out, logs[..., None]]
        return np.concatenate([x[:, first:end][live] for x in columns], axis=-1)

    def emulate(recipe: ResolvedAttention) -> Array:
        result = run_plan(make_plan(part, recipe), choose_rows)
        assert result.lse is not None
        return chosen(to_float32(by_row(part, result.out)[0]), result.lse[0])

    return Sample(
        emulate, chosen(by_row(problem, values)[batch, heads], None if lse is None else lse[batch, heads])
    )


def _heads_of(problem: Attention, batch: int, heads: slice) -> Attention:
    """The problem of some heads of one entry of the tensors' batch axis."""
    entry, group = slice(batch, batch + 1), problem.heads // problem.kv_heads
    sequences = entry if problem.mode == "batch" else slice(None)
    kv_heads = slice(heads.start // group, -(-heads.stop // group))

    def cut(tensor: Array, own: slice) -> Array:
        return heads_first(heads_first(tensor, problem.layout)[entry, own], problem.layout)

    fields: dict[str, Any] = {}
    for name, own in zip("qkv", (heads, kv_heads, kv_heads), strict=True):
        x, descale = getattr(problem, name), getattr(problem, f"{name}_descale")
        is_mx = isinstance(x, Quantized)
        fields[name] = (
            dataclasses.replace(x, codes=cut(x.codes, own), scales=cut(x.scales, own))
            if is_mx
            else cut(x, own)
        )
        if descale is not None and descale.ndim:
            fields[f"{name}_descale"] = descale[entry if descale.ndim == 3 else sequences, own]
    if problem.sink is not None:
        fields["sink"] = problem.sink[heads]
    if problem.alibi is not None:
        fields["alibi"] = problem.alibi[sequences, heads]
    if problem.bias is not None:
        fields["bias"] = np.broadcast_to(problem.bias, (*problem.lse_shape, problem.key_columns))[
            entry, heads
        ]
    for name in ("q_lengths", "kv_lengths"):
        fields[name] = getattr(problem, name) and getattr(problem, name)[sequences]
    return dataclasses.replace(problem, **fields)


def moves(problem: Attention, targets: list[Target]) -> list[list[Change]]:
    """Sets of changes: first those that decide how P is rounded, then those that move only last bits."""
    keys = max(sequence.keys.length for sequence in problem.sequences)
    walks = every(key_tile=_KEY_TILES, key_order=_ORDERS)
    scalings: list[Change] = []
    if problem.formats[2].bits <= 8:
        scalings = [
            *every(p_scaling=("none", "fixed", "offset"), p_factor=(None,)),
            *every(p_scaling=("fixed", "offset"), p_factor=(64.0, 128.0, 256.0)),
            *every(p_scaling=("group",), p_group=(32, 16, 64, 128), p_factor=(None,)),
        ]
    row_sums = [
        {"sum_lanes": lanes, "sum_run": run} | rest
        for lanes, run in _SUM_LAYOUTS
        for rest in every(
            sum_carry=("per_tile", "running", "per_lane"),
            sum_tree=("far_first", "near_first"),
            fuse_row_sum=(True, False),
        )
    ]
    scales = {"default_scale": ("float32", "float64")} if problem.scale is None else {}
    details = every(row_tile=(64, 128, 16, 32, 256)) + [
        change | math
        for change in every(flush_subnormals=(True, False), exp2_subnormals=(False, True))
        for math in (
            {"lse_formula": "rounded", "merge_functions": "rounded", "merge_sums": "rising"},
            {"lse_formula": "flash", "merge_functions": "cuda", "merge_sums": "flash"},
        )
    ]
    details += every(
        multiplier_order=("in_turn", "descales_first", "log2e_last", "scale_first"),
        scale_scores=(False, True),
    )
    details += every(pv_sum=("chain", "promoted", "fused")) + every(fuse_offset=(False, True))
    if problem.mask is not None:
        details += every(skips_hidden_tiles=(True, False))
    if is_biased(problem):
        details += every(fuse_bias=("neither", "score", "bias"))
    if problem.descales == "bs":
        details += every(
            q_block_descale=("multiplier", "scores"),
            v_block_descale=("e8m0", "per_tile"),
            fuse_v_descale=(True, False),
        )
    splits = [
        split | {"splits": count, "split_by": "tiles"}
        for split in every(key_tile=_KEY_TILES[:4], key_order=_ORDERS)
        for count in _counts(-(-keys // split["key_tile"]))
    ]
    splits += [
        {"key_tile": tile, "key_order": "ascending", "splits": count, "split_by": "turns"}
        for tile in _KEY_TILES[:2]
        for count in (2, 4, 8, 16, 32, 64, 128)
        if count * tile < keys
    ]
    halves = ("fp32", "fp16" if FP16 in (problem.formats[0], problem.out_format) else "bf16")
    shortcuts = [
        *every(sum_of=("unrounded", "rounded", "both"), sink_joins=("first", "last")),
        *every(prescale_q=("none", "scale", "scale_log2e")),
        *every(dequantize_kv=(False, True)),
        *every(score_format=halves),
        *every(accumulator_format=halves),
        *every(split_format=halves),
    ]
    splits += every(splits=range(2, 17), split_by=("keys",))
    # A kernel splits the keys where its rows are too few to fill the GPU, and each count rounds P afresh.
    is_decode = max(sequence.queries.length for sequence in problem.sequences) <= _ROWS
    return [
        walks,
        splits * is_decode,
        scalings,
        every(p_rounding=_ROUNDINGS, out_rounding=_ROUNDINGS),
        every(lazy_rescale=(None, 0.0, 4.0, 8.0)),
        shortcuts,
        every(target=targets),
        every(p_exponent=_FORMS, rescale_exponent=_FORMS, **scales),
        every(finish=("folded", "reciprocal", "division"), approximate_reciprocal=(False, True)),
        details,
        row_sums,
        [
            walk | change
            for walk in every(key_tile=_KEY_TILES[:4], key_order=_ORDERS)
            for change in scalings or every(lazy_rescale=(None, 8.0))
        ],
        splits * (not is_decode),
    ]


def _counts(tiles: int) -> list[int]:
    """The counts that leave no split without a tile."""
    return [
        count for count in range(1, min(tiles, MOST_SPLITS) + 1) if (count - 1) * -(-tiles // count) < tiles
    ]


SPACE = Space[Attention, ResolvedAttention](moves, sample, quantized_axes, judged, by_row)
