"""The error of a careful backward kernel. docs/verdict.md derives the formulas.

It takes rowsum(dO·O) from the rounded output, and rounds P and dS to the operands' format. It may make dS from
the rounded P, as xformers' kernel in SDPA does, and may round each query head's dk and dv before it adds a group's.
"""

import functools
import itertools
import math
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lpemu.base import progress
from lpemu.core.prediction import Errors, Form, Gain, Grid, Prediction, by_shortcut
from lpemu.formats.arrays import Array
from lpemu.formats.devices import Device, Tensor, library_of, rounded, step
from lpemu.formats.record import FP32, Format
from lpemu.judge import constants
from lpemu.judge.noise import finite, row_sums, sigmas
from lpemu.judge.sums import cut_by_matrix_unit
from lpemu.kinds.attention.backward.problem import AttentionBackward
from lpemu.kinds.attention.backward.truth import Step, Sums, steps
from lpemu.kinds.attention.errors import weight_errors
from lpemu.kinds.attention.problem import heads_first
from lpemu.kinds.attention.shortcuts import norms, weight_format

# Two careful kernels are replayed. The second holds P and dS times a factor, so that it rounds them otherwise.
_SAMPLE_FACTORS = (1.0, math.sqrt(2))
_PRINT_WIDTH, _SUM_TILES = 32, (32, 64, 128, 256)


class _Noise(NamedTuple):
    """Variances: of each P and each dS, and of each row's rowsum(dO·O), which all its dS share."""

    p: Tensor
    ds: Tensor
    delta: Tensor
    # [rows, 1]: the relative error that float32 gives a weight.
    logit_error: Tensor


def _sums(x: Tensor) -> Tensor:
    return x.sum(axis=1, keepdims=True)


def _rounding(x: Tensor, format: Format, least: float) -> Tensor:
    """The variance of x's rounding, where values below `least` underflow."""
    underflow = library_of(x).clip(abs(x), 0, least / math.sqrt(12))
    return (constants.ROUNDING_RMS * format.epsilon * x) ** 2 + underflow**2


class _Analysis:
    """All gradients' errors at once, as they share their sums."""

    def __init__(self, problem: AttentionBackward, device: Device) -> None:
        self.problem, self.device, attention = problem, device, problem.attention
        self.format, group = weight_format(attention, {}), attention.heads // attention.kv_heads
        self.centre, self.variance, self.squares, self.of_groups = (Sums(problem) for _ in range(4))
        self.samples, self.logit_error = [Sums(problem) for _ in _SAMPLE_FACTORS], 0.0
        self._in_16_bits: dict[int, Sums] = {}
        for member in range(group):
            own = Sums(problem)
            for one in steps(problem, device, member):
                own.add_gradients(one, one.state.weights, one.ds, one.delta)
                self._add_errors(one)
            for name, gradient in own.items():
                self.centre[name] += gradient
                if group > 1 and name in ("dk", "dv"):
                    self.of_groups[name] += np.minimum(step(gradient, self.format) ** 2 / 12, gradient**2)
            progress.advance("predicting the error", member + 1, group)

    def _noise(self, one: Step) -> _Noise:
        attention, state, format = self.problem.attention, one.state, self.format
        xp, out = library_of(one.dp), state.v.after(state.weights)
        forward, logit_error, _ = weight_errors(attention, state, {})
        # The sum behind dP is as exact as the one behind a logit.
        of_dp = constants.LOGIT_ERROR**2 * (
            _sums(one.dout**2) * state.v.mapped(norms).whole().T ** 2 + attention.v_dim * one.dp**2
        )
        of_out = xp.minimum(step(out, attention.out_format) ** 2 / 12, out**2)
        of_sums = cut_by_matrix_unit(
            abs(one.delta), _sums((one.dout * out) ** 2), len(state.v) + attention.v_dim
        )
        # A kernel may apply the scale before it rounds dS.
        least = max(format.min_positive / min(attention.softmax_scale, 1), FP32.min_normal)
        of_p = _rounding(state.weights, format, max(format.min_positive, FP32.min_normal))
        of_p += (state.weights * logit_error) ** 2
        return _Noise(
            p=of_p,
            ds=_rounding(one.ds, format, least) + of_p * (one.dp - one.delta) ** 2 + one.slope**2 * of_dp,
            delta=_sums((forward * one.dp) ** 2)
            + _sums(one.dout**2 * of_out)
            + (logit_error * one.delta) ** 2
            + of_sums**2,
            logit_error=logit_error,
        )

    def _add_errors(self, one: Step) -> None:
        noise, state, format, ds = self._noise(one), one.state, self.format, one.ds
        q, k, dout, p = state.q**2, one.k**2, one.dout**2, state.weights
        self.logit_error = max(self.logit_error, float(noise.logit_error.max()))
        self.variance.add(
            one,
            dq=noise.ds @ k + noise.delta * (one.slope @ one.k) ** 2,
            dk=(noise.ds + noise.delta * one.slope**2).T @ q,
            dv=noise.p.T @ dout,
            dsink=(one.sink_weight**2 * noise.delta).sum(),
        )
        terms = (one.sink_weight * one.delta) ** 2
        self.squares.add(one, dq=ds**2 @ k, dk=(ds**2).T @ q, dv=(p**2).T @ dout, dsink=terms.sum())
        largest = library_of(p).nan_to_num(library_of(p).exp(state.peak - state.lse), posinf=1)
        for sample, factor in zip(self.samples, _SAMPLE_FACTORS, strict=True):
            forward = rounded(p / largest * factor, format) * (largest / factor)
            delta = _sums(one.dout * rounded(state.v.after(forward), self.problem.attention.out_format))
            held_p, held_ds = (
                rounded(x * factor, format) / factor for x in (p, one.slope * (one.dp - delta))
            )
            sample.add_gradients(one, held_p - p, held_ds - ds, delta - one.delta)

    def in_16_bits(self, tile: int) -> Sums:
        """What a kernel gives that rounds its running sums after each tile of one head's queries, or for dq of keys."""
        if tile in self._in_16_bits:
            return self._in_16_bits[tile]
        sums = self._in_16_bits[tile] = Sums(self.problem)
        attention = self.problem.attention
        owners = attention.sequence_of_rows.ravel()
        members = range(attention.heads // attention.kv_heads)
        for one in itertools.chain(*(steps(self.problem, self.device, member) for member in members)):
            queries = attention.sequences[owners[one.rows[0]]].queries
            done = one.rows % sums["dq"].shape[2] + 1 - queries.start
            ds, p = (rounded(x, self.format) for x in (one.ds, one.state.weights))
            dq: Tensor = 0
            for first in range(0, len(one.k), tile):
                dq = rounded(dq + ds[:, first : first + tile] @ one.k[first : first + tile], self.format)
            sums.add(one, dq=dq)
            ends = np.flatnonzero((done % tile == 0) | (done == queries.length)) + 1
            for first, end in itertools.pairwise([0, *ends.tolist(), len(ds)]):
                part = slice(first, end)
                sums.add(one, dk=ds[part].T @ one.state.q[part], dv=p[part].T @ one.dout[part])
                for name in ("dk", "dv") if end in ends else ():
                    sums[name][one.band.keys] = rounded(sums[name][one.band.keys], self.format)
        return sums

    def variance_along(self, units: Mapping[str, Array]) -> Sums:
        """Of each row's product with its vector in `units`. Columns err together where K, Q or dO have a mean."""
        along = Sums(self.problem, 1)
        for one in steps(self.problem, self.device):
            if not len(one.band.keys[2]):
                continue
            noise = self._noise(one)
            for name, all_units in units.items():
                unit = self.device.put(all_units[along.place(name, one)])
                if name == "dq":
                    seen = unit @ one.k.T
                    along.add(one, dq=_sums(noise.ds * seen**2) + noise.delta * _sums(one.slope * seen) ** 2)
                elif name == "dk":
                    along.add(
                        one, dk=_sums((noise.ds + noise.delta * one.slope**2).T * (unit @ one.state.q.T) ** 2)
                    )
                else:
                    along.add(one, dv=_sums(noise.p.T * (unit @ one.dout.T) ** 2))
        for name, unit in units.items():
            along[name] += self.equal_columns(name) * (unit**2 * self.of_groups[name]).sum(
                axis=-1, keepdims=True
            )
        return along

    def equal_columns(self, name: str) -> int:
        """As from a dO of ones. They round alike."""
        totals = self.centre[name].sum(axis=(0, 1, 2)).astype(np.float32)
        return int(np.unique(totals, return_counts=True)[1].max())

    @functools.cached_property
    def directions(self) -> dict[str, Array]:
        """Columns count by how little they err, so that the error that they share does not pass for a gain."""
        directions = {}
        for name, x in self.centre.items():
            weighted = finite(
                x / (self.variance[name] + (constants.ROUNDING_RMS * self.format.epsilon * x) ** 2)
            )
            directions[name] = finite(weighted / (weighted * x).sum(axis=-1, keepdims=True))
        return directions

    @functools.cached_property
    def gain_variance(self) -> Sums:
        along = self.variance_along({name: self.directions[name] for name in ("dq", "dk", "dv")})
        along["dsink"] = (self.directions["dsink"] ** 2 * self.variance["dsink"]).sum(axis=-1, keepdims=True)
        return along


class _GradientErrors(NamedTuple):
    analysis: _Analysis
    name: str

    @property
    def values_at_once(self) -> int:
        """All of them, since any row's `variance_along` costs a pass over the whole problem."""
        return self.analysis.centre[self.name].size

    def _rows(self, sums: Mapping[str, Array], rows: Array) -> Array:
        return sums[self.name].reshape(-1, sums[self.name].shape[-1])[rows]

    def forms(self, rows: Array, values: Array, among: Container[str]) -> Iterable[Form]:
        is_narrow = self.analysis.format.bits == 16 and self.name != "dsink"
        tiles = [tile for tile in _SUM_TILES if is_narrow and tile < max(self._terms, 2 * _SUM_TILES[0])]
        # A kernel whose terms differ in a last bit rounds each running sum otherwise than the replay.
        grain = constants.ROUNDING_RMS * self.analysis.format.epsilon * math.sqrt(2 * self._terms)
        return [Form("accumulator-16-bit", tile, False, grain / math.sqrt(tile)) for tile in tiles]

    def replay(self, forms: Sequence[Form], rows: Array) -> tuple[Array, None]:
        tile = by_shortcut(forms).get("accumulator-16-bit")
        return self._rows(
            self.analysis.centre if tile is None else self.analysis.in_16_bits(tile), rows
        ), None

    @property
    def _terms(self) -> int:
        """The most products in one sum."""
        attention = self.analysis.problem.attention
        queries = max(sequence.queries.length for sequence in attention.sequences)
        return attention.key_columns if self.name == "dq" else queries * attention.heads // attention.kv_heads

    def predict(self, forms: Sequence[Form], rows: Array) -> Prediction:
        analysis, format = self.analysis, self.analysis.format
        centre, direction = self._rows(analysis.centre, rows), self._rows(analysis.directions, rows)
        formula = self._rows(analysis.variance, rows) + self._rows(analysis.of_groups, rows)
        samples = [self._rows(sample, rows) for sample in analysis.samples]
        # Equal values round alike, so their errors add up. A sample shows that where it is well above the formula.
        ratio = np.max([finite(x**2 / formula).mean(axis=1, keepdims=True) for x in samples], axis=0)
        coherence = np.where(ratio > 3, 2 * ratio, 1)
        z, sigma = sigmas(len(rows)), np.sqrt(coherence * self._rows(analysis.gain_variance, rows))
        # Each row's weights share the error of its LSE.
        bias = constants.ROUNDING_BIAS * format.epsilon**2 + constants.FAST_EXP_ERROR * (format.bits <= 16)
        gain_drift = np.full_like(sigma, bias + z * analysis.logit_error)
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (centre.shape[1], _PRINT_WIDTH))

        def variance_along(places: Array, unit: Array) -> Array:
            units = np.zeros_like(analysis.centre[self.name])
            units.reshape(-1, unit.shape[1])[rows[places]] = unit
            return coherence[places] * self._rows(analysis.variance_along({self.name: units}), rows[places])

        return Prediction(
            centre=centre,
            variance=formula * coherence,
            drift=cut_by_matrix_unit(np.abs(centre), self._rows(analysis.squares, rows), self._terms),
            gain=Gain(
                centre,
                direction,
                sigma,
                constants.WORST_BINADE * z * sigma,
                gain_drift,
                row_sums(direction, samples[0]),
            ),
            expected=formula * np.where(ratio > 9, ratio, 1),
            prints=np.hstack([finite(x / np.sqrt(formula)) @ signs for x in samples]),
            # The RMS of a sum that runs from zero to the centre.
            unknown_products=np.sqrt(centre**2 / 3 + self._rows(analysis.squares, rows) / 2),
            equal_columns=analysis.equal_columns(self.name),
            variance_along=None if self.name == "dsink" else variance_along,
        )


def _grid(problem: AttentionBackward, name: str) -> Grid:
    attention = problem.attention
    if name == "dsink":
        return Grid(lambda x: x.reshape(1, 1, -1), lambda _, __, head: (head,), "vector", lambda _: name)
    batch_size, heads, extent, dim = attention.codes["qkv".index(name[1])].shape
    owners = attention.sequence_of_rows
    if name != "dq":
        owners = np.full((batch_size, heads, extent), -1)
        for index, (batch, _, keys) in enumerate(attention.sequences):
            owners[batch, :, keys.slice] = index

    def locate(group: int, row: int, column: int) -> tuple[int, ...]:
        batch, head = divmod(group, heads)
        index = (batch, head, row, column) if problem.layout == "bhsd" else (batch, row, head, column)
        return index[problem.layout == "thd" :]

    return Grid(
        arrange=lambda x: heads_first(x, problem.layout).reshape(-1, extent, dim),
        locate=locate,
        group_noun="head",
        group_name=lambda group: f"head {group % heads}" + f" of batch {group // heads}" * (batch_size > 1),
        sequences=owners.reshape(-1, extent),
        row_edges={f"a tile of {size}": list(range(size, extent, size)) for size in (128, 32)},
    )


def predictions(problem: AttentionBackward, device: Device) -> dict[str, tuple[Grid, Errors]]:
    analysis = _Analysis(problem, device)
    return {name: (_grid(problem, name), _GradientErrors(analysis, name)) for name in problem.outputs}
