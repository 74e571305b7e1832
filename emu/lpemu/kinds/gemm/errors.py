"""The errors of GEMM kernels: a careful one's, and each shortcut's. docs/verdict.md derives the formulas."""

import functools
import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, get_args

import numpy as np

from lpemu.core.prediction import Form, Grid, Prediction, Statement, by_shortcut
from lpemu.core.rounding import KernelRounding
from lpemu.formats.arrays import Array, dtype_of
from lpemu.formats.blocks import Quantized
from lpemu.formats.devices import Device, Tensor, library_of, on_host, step
from lpemu.formats.operands import is_wide, wide_format
from lpemu.formats.record import BF16, FP32, TF32, Format, get_format
from lpemu.judge import constants
from lpemu.judge.noise import finite, flip_share, independent_gain, prints_of, row_sums
from lpemu.judge.sums import (
    Accumulator,
    NarrowSum,
    aligned_rule,
    coarse_error,
    coarse_forms,
    coarse_statement,
    cut_by_matrix_unit,
    product_and_running,
    sixteen_bit_formats,
)
from lpemu.kinds.gemm.emulate import unit_for
from lpemu.kinds.gemm.problem import Gemm
from lpemu.kinds.gemm.recipe import ResolvedGemm
from lpemu.kinds.gemm.tiles import BAND, Lines, Tile, sums_of_squares, tiles
from lpemu.native.cpu import round_up
from lpemu.native.spread import spread
from lpemu.targets.rules import AlignedSum

# Not a shortcut: the 16-bit sums that a recipe states, whose size counts but which its emulation replays.
_STATED_SUMS = "stated sums"
_NARROW_SUMS = ("accumulator-16-bit", "splits-16-bit", _STATED_SUMS)
# The ways of splitting K that are tried, and the corner of the output that picks the best of them.
_TILES, _MOST_SPLITS, _CORNER, _FINALISTS = (16, 32, 64, 128, 256), 64, 16, 3
_OVERFLOW = 2.0**127
_SAMPLED_PRODUCTS, _SAMPLED_COLUMNS = 256, 8
_FLOAT32_ROUNDING = constants.ROUNDING_RMS * FP32.epsilon

T = TypeVar("T")


def grid(problem: Gemm, recipe: ResolvedGemm | None) -> Grid:
    def locate(group: int, row: int, column: int) -> tuple[int, ...]:
        entry = map(int, np.unravel_index(group, problem.batch)) if problem.batch else ()
        return (*entry, *((row, column) if problem.layout[2] == "r" else (column, row)))

    def edges(extent: int) -> dict[str, list[int]]:
        return {f"a tile of {size}": list(range(size, extent, size)) for size in (128, 16)}

    return Grid(
        arrange=lambda out: problem.rows_first(out).reshape(-1, problem.m, problem.n),
        locate=locate,
        group_name=lambda group: f"matrix {group}" if problem.batch else "the matrix",
        sequences=problem.group_of_rows[None] if problem.group_sizes else None,
        sequence_noun="group",
        row_edges=({"a group": np.cumsum(problem.group_sizes[:-1]).tolist()} if problem.group_sizes else {})
        | edges(problem.m),
        column_edges=edges(problem.n),
    )


def statement(problem: Gemm, recipe: ResolvedGemm) -> Statement:
    unit, share = unit_for(problem, recipe)[0], -(-problem.k // recipe.splits)
    held = (
        (recipe.accumulator, unit.rule.step),
        (recipe.total_format, recipe.promote_every or min(share, problem.descale_block)),
        *((format, share) for format in (recipe.split_format, recipe.merge_format) if share < problem.k),
    )
    sums = [NarrowSum(get_format(format), run, True, True) for format, run in held if format != "fp32"]
    forms = [Form(_STATED_SUMS, min(sums, key=lambda narrow: narrow.run))] if sums else []
    accepts = frozenset(["splits-16-bit"] * recipe.may_split_otherwise)
    stated = Statement(recipe.out_rounding, tuple(forms), accepts)
    if not _is_narrow(problem.formats):
        return stated
    stated = coarse_statement(stated, unit, recipe.promote_every or share)
    if recipe.may_split_otherwise and not recipe.promote_every and isinstance(unit.rule, AlignedSum):
        # Each split is a chain of its own.
        shares = (round_up(-(-problem.k // count), unit.rule.step) for count in (2, 3, 4, 6, 8, 16, 32))
        unknown = tuple(Accumulator(unit.rule, run).form for run in shares)
        return stated._replace(accepts=accepts, unknown=unknown)
    return stated


def _is_narrow(formats: Iterable[Format]) -> bool:
    return all(format.bits <= 8 for format in formats)


class GemmErrors:
    def __init__(self, problem: Gemm, device: Device) -> None:
        self.problem, self.device = problem, device
        self.formats = [
            x.format if isinstance(x, Quantized) else FP32 if x.itemsize > 2 else problem.formats[n]
            for n, x in enumerate((problem.a, problem.b))
        ]
        self.values_at_once = max(device.piece(BAND), 16 * problem.n)

    def _by_tiles(
        self, rows: Array, how: Mapping[str, Any], work: Callable[[Lines, Lines], T]
    ) -> Iterator[tuple[tuple[slice, slice], T]]:
        problem, device = self.problem, self.device

        def done(tile: Tile) -> tuple[tuple[slice, slice], T]:
            return tile.at, work(tile.a, Lines(problem, "b", tile.entry, tile.at[1], device, how))

        def size(tile: Tile) -> int:
            return (
                0
                if device.place
                else (tile.at[1].stop - tile.at[1].start) * max(len(tile.a.values), problem.k // 4)
            )

        return spread(done, tiles(problem, rows, device, how), size)

    def replay(self, forms: Sequence[Form], rows: Array) -> tuple[Array, None]:
        how, out = by_shortcut(forms), np.empty((len(rows), self.problem.n))

        def replayed(a: Lines, b: Lines) -> Array:
            narrow = [how[name] for name in _NARROW_SUMS[:2] if name in how]
            product = narrow[-1].product(a.values, b.values.T)[0] if narrow else a.values @ b.values.T
            for accumulator in (x for x in how.values() if isinstance(x, Accumulator)):
                product = product + self._coarse_error(a, b, accumulator)
            return on_host(product * a.scale * b.scale.T)

        for at, product in self._by_tiles(rows, how, replayed):
            out[at] = product
        return self._finished(out, rows), None

    def _finished(self, product: Tensor, rows: Array) -> Tensor:
        problem, put = self.problem, Device.holding(product).put
        return (
            problem.alpha * product + put(np.add(*problem.addends(rows))) if problem.has_epilogue else product
        )

    def _coarse_error(self, a: Lines, b: Lines, accumulator: Accumulator) -> Tensor:
        problem = self.problem
        # bf16 holds any narrow element with its block scale.
        held = (BF16, BF16) if problem.descales == "mx" else (self.formats[0], self.formats[1])
        held = (TF32, TF32) if FP32 in held else held
        block = problem.k if a.blocks is None and b.blocks is None else problem.descale_block
        total: Tensor = 0
        for index, k in enumerate(range(0, problem.k, block)):
            left, right = (x.elements[:, k : k + block] for x in (a, b))
            error = self.device.put(coarse_error(left, right.T, held, accumulator))
            error = error if a.blocks is None else error * a.blocks[:, index, None]
            total = total + (error if b.blocks is None else error * b.blocks[:, index])
        return total

    def predict(self, forms: Sequence[Form], rows: Array) -> Prediction:
        problem, how, put = self.problem, by_shortcut(forms), self.device.put
        has_narrow, replayed = bool(how.keys() & _NARROW_SUMS), bool(how.keys() & _NARROW_SUMS[:2])
        terms = [self.device.empty(len(rows), problem.n) for _ in range(3 + has_narrow)]
        prints, alike, of_columns = [], 1, []
        for at, (tile, a, columns) in self._by_tiles(rows, how, lambda a, b: self._terms(a, b, how)):
            for whole, part in zip(terms, tile, strict=True):
                whole[at] = part
            of_columns.append(columns)
            if at[1].stop == problem.n:
                prints.append(prints_of(a.values))
                alike = max(alike, int(np.unique(np.concatenate(of_columns), return_counts=True)[1].max()))
                of_columns.clear()
        centre, variance, drift = terms[:3]
        if problem.has_epilogue:
            # A kernel may start its sums from the addends.
            size = put(finite(np.add(*map(np.abs, problem.addends(rows)))))
            centre, steps = self._finished(centre, rows), 0 if problem.is_exact else problem.k
            variance = variance * problem.alpha**2 + _FLOAT32_ROUNDING**2 * (steps + 4) * size**2
            drift = drift * abs(problem.alpha) + constants.CUT_PER_PRODUCT * size * steps / 4
        share, roundings = 1.0, put(np.zeros((len(rows), 1)))
        if has_narrow:
            narrow = terms[3] * problem.alpha**2
            roundings = finite(row_sums(narrow) / row_sums(finite(variance + narrow)))
            if replayed:
                flips = flip_share(*(on_host(row_sums(finite(x))) for x in (variance + drift**2, narrow)))
                share, narrow = put(np.minimum(flips, 1)), narrow * put(np.maximum(flips, 1))
            variance = variance + narrow
        gain = independent_gain(centre, variance, alike, math.prod(problem.out_shape) // problem.n)
        along = (lambda places, _: np.full((len(places), 1), alike)) if alike > 1 else None
        return Prediction(
            centre,
            variance,
            drift,
            gain,
            variance,
            put(np.concatenate(prints)),
            share,
            roundings,
            replayed,
            variance_along=along,
        )

    def _terms(self, a: Lines, b: Lines, how: Mapping[str, Any]) -> tuple[list[Tensor], Lines, Array]:
        """The centre, its variance and drift, and any variance of 16-bit sums; A again; and a print of each column."""
        left, right = a.values, b.values.T
        xp, k, scale = library_of(left), self.problem.k, a.scale * b.scale.T
        product, running = product_and_running(left, right)
        squares = sums_of_squares(a, b)
        # Each product, or each step of a chain, is rounded to float32.
        variance = _FLOAT32_ROUNDING**2 * (k + 4) * (running**2 + squares * 0.5)
        drift = cut_by_matrix_unit(running, squares, k)
        if self.problem.is_exact and self.problem.descales != "block":
            # Integers are summed exactly, and only the steps that follow are rounded.
            is_scaled = self.problem.descales != "none" or self.problem.has_epilogue
            variance, drift = _FLOAT32_ROUNDING**2 * 4 * is_scaled * product**2, 0 * drift
        # Operands that tf32 holds exactly lose nothing by going through a matrix unit.
        if FP32 in self.formats and "tf32" not in how and not (a.is_tf32 and b.is_tf32):
            # These sums round to nearest. They drift only where one product is added again and again, or is too small.
            drift = drift * self.device.put(np.minimum(4 * a.repeats[:, None] * b.repeats + 2 / k, 1))
            drift = drift + running * _absorbed(a.values, b.values, running)
        narrow = []
        for name in how.keys() & _NARROW_SUMS:
            total, of_sums = how[name].product(left, right)
            product, narrow = product if name == _STATED_SUMS else total, [finite(of_sums * scale**2)]
        largest, variance = xp.clip(scale, 1, np.inf), variance * scale**2
        if not math.sqrt(k * squares.max()) * largest.max() < _OVERFLOW:
            # Where float32 may overflow on the way, a careful kernel can give anything.
            overflows = xp.sqrt(k * squares) * largest >= _OVERFLOW
            variance = xp.where(xp.isfinite(squares), xp.where(overflows, np.inf, variance), 0)
        drift = finite(drift * scale + k * FP32.min_normal * largest * (squares > 0))
        return [product * scale, variance, drift, *narrow], a, prints_of(right[:: -(-k // 256)].T, 1)[:, 0]

    def forms(self, rows: Array, values: Array, among: Container[str]) -> Iterable[Form]:
        problem = self.problem
        if FP32 in self.formats:
            yield from (Form("tf32", rounding) for rounding in reversed(get_args(KernelRounding)))
            # Three tf32 products can stand for a float32 one, but their sums are still a matrix unit's.
            yield from (
                Form("tf32", Accumulator(aligned_rule(gpu, "tf32")), False) for gpu in ("sm80", "sm90")
            )
        if _is_narrow(self.formats):
            yield from coarse_forms(self.problem.k)
        halves = sixteen_bit_formats(self.problem.out_format, *self.formats)
        if is_wide(problem.a) != is_wide(problem.b) and problem.descales != "none":
            yield Form("dequantized-weights", wide_format(problem.a, problem.b))
        if problem.has_epilogue:
            # A separate kernel for the epilogue reads a product that was rounded already.
            yield from (Form("splits-16-bit", NarrowSum(half, problem.k, True, False)) for half in halves)
            values = (values - sum(problem.addends(rows))) / (problem.alpha or 1)
        if problem.is_exact:
            return
        if halves and any(name in among for name in _NARROW_SUMS):
            yield from self._likeliest_sums(rows, values, halves)
        for half in halves if self.problem.k > 2 * _TILES[0] else ():
            yield Form("splits-16-bit", NarrowSum(half, -(-self.problem.k // 4), True, True), False)
            yield Form("accumulator-16-bit", NarrowSum(half, 32, False, True), False)

    def _likeliest_sums(self, rows: Array, values: Array, halves: list[Format]) -> Iterator[Form]:
        """Of all the usual ways to split K, those whose replay lies closest to a corner of the output."""
        k, (_, a, entry) = self.problem.k, next(tiles(self.problem, rows[:_CORNER], Device(), {}))
        b = Lines(self.problem, "b", entry, slice(_CORNER), Device(), {})
        scale, totals = a.scale * b.scale.T, np.cumsum(a.values.T[:, :, None] * b.values.T[:, None], axis=0)
        seen = values[: totals.shape[1], :_CORNER]
        shares = {
            -(-k // (count * tile)) * tile for count in range(2, _MOST_SPLITS + 1) for tile in (1, 8, *_TILES)
        }
        ways = [(run, 0) for run in {*shares, *_TILES}] + list(
            itertools.product(_TILES[1:4], (2, 3, 4, 8, 16))
        )
        ways = [(run, turns) for run, turns in ways if _TILES[0] <= run < k / max(turns, 1)]
        steps, misses = step(finite(seen), self.problem.out_format) + step(totals[-1] * scale, halves[-1]), {}
        for run, turns in ways:
            runs = list(
                np.diff(totals[[*range(run - 1, k - 1, run), k - 1]], axis=0, prepend=0).astype(np.float32)
            )
            for half, rounds in itertools.product(halves, ((True, False), (False, True), (True, True))):
                narrow = NarrowSum(half, run, *rounds, turns)
                misses[narrow] = np.fmin(
                    np.abs(narrow.total(runs, functools.partial(_through, half)) * scale - seen) / steps,
                    4,
                ).sum()
        for narrow in sorted(misses, key=misses.__getitem__)[:_FINALISTS]:
            is_chain = narrow.rounds_total and not narrow.turns and narrow.run in _TILES[:4]
            yield Form("accumulator-16-bit" if is_chain else "splits-16-bit", narrow)


def _absorbed(a: Tensor, b: Tensor, running: Tensor) -> Tensor:
    """The share of each sum that lies in products below half of its last place, which an addition rounds away.

    It is sampled: for each row against a few columns, and for each column against a row of ones.
    """
    k, columns = a.shape[1], slice(None, None, -(-len(b) // _SAMPLED_COLUMNS))
    some = Device.holding(a).put(np.random.default_rng(0).permutation(k)[:_SAMPLED_PRODUCTS])

    def share(products: Tensor, sums: Tensor) -> Tensor:
        is_lost = abs(products) < FP32.epsilon / 2 * sums[..., None]
        return finite(k * abs(library_of(a).where(is_lost, products, 0).mean(axis=-1)) / sums)

    of_rows = share(a[:, None, some] * b[columns][:, some], running[:, columns]).mean(axis=1, keepdims=True)
    one_signed = finite(abs(row_sums(a[:, some])) / row_sums(abs(a[:, some])))
    return of_rows + one_signed * share(b[:, some], abs(b.sum(axis=1)))


def _through(format: Format, x: Array) -> Array:
    return x.astype(dtype_of(format)).astype(np.float32)
