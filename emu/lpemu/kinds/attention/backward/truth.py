"""The gradients in float64, a band of rows at a time so that memory stays linear in the length."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from lpemu.base import progress
from lpemu.core.result import Result
from lpemu.formats.arrays import Array
from lpemu.formats.devices import Device, Tensor, library_of, on_host
from lpemu.kinds.attention.backward.problem import AttentionBackward
from lpemu.kinds.attention.problem import heads_first
from lpemu.kinds.attention.shortcuts import Softmax, softmax
from lpemu.kinds.attention.truth import Band, bands


class Step(NamedTuple):
    """What a kernel recomputes for a band. The band's queries are of one head."""

    # Counted through [batch, heads, queries].
    rows: Array
    band: Band
    # Its q holds the scale.
    state: Softmax
    dout: Tensor
    dp: Tensor
    # rowsum(dO·O), and the sink's weight, as [rows, 1].
    delta: Tensor
    sink_weight: Tensor
    # The weights, times the slope of any soft cap.
    slope: Tensor
    # K times the scale.
    k: Tensor

    @property
    def ds(self) -> Tensor:
        return self.slope * (self.dp - self.delta)


def steps(problem: AttentionBackward, device: Device, member: int | None = None) -> Iterator[Step]:
    """With `member`, only that one of each KV head's query heads."""
    attention = problem.attention
    group, live = attention.heads // attention.kv_heads, attention.sequence_of_rows >= 0
    douts, done = heads_first(problem.dout, attention.out_layout), 0
    for own in range(group) if member is None else [member]:
        rows = np.flatnonzero(live & (np.arange(attention.heads) % group == own)[:, None])
        for band in bands(attention, rows, device):
            state, chosen = softmax(attention, band, {}, device), rows[band.places]
            xp, dout = library_of(state.lse), device.put(douts[np.unravel_index(chosen, live.shape)])
            dp, slope = state.v.dots(dout), state.weights
            if attention.softcap is not None:
                slope = slope / xp.cosh(state.k.dots(state.q) / attention.softcap) ** 2
            # Summed over the keys, so that a row with one key has a dS of exactly zero.
            delta = (state.weights * dp).sum(axis=1, keepdims=True)
            sink_weight = xp.nan_to_num(xp.exp(band.sink - state.lse), nan=0)
            yield Step(
                chosen,
                band,
                state,
                dout,
                dp,
                delta,
                sink_weight,
                slope,
                state.k.whole() * attention.softmax_scale,
            )
            done += len(chosen)
            if len(rows) > len(chosen) and member is None:
                progress.advance("computing the gradients", done, len(rows) * group)


class Sums(dict[str, Array]):
    """For each gradient, an array [batch, heads, length, width] that bands add to. dsink's is [1, 1, 1, heads]."""

    def __init__(self, problem: AttentionBackward, width: int | None = None) -> None:
        codes = zip("qkv", problem.attention.codes, strict=True)
        super().__init__({f"d{name}": np.zeros((*x.shape[:3], width or x.shape[3])) for name, x in codes})
        self["dsink"] = np.zeros((1, 1, 1, problem.attention.heads))

    def place(self, name: str, step: Step) -> tuple[Array | int, ...]:
        rows = np.unravel_index(step.rows, self["dq"].shape[:3])
        return rows if name == "dq" else (0, 0, 0, int(rows[1][0])) if name == "dsink" else step.band.keys

    def add(self, step: Step, **parts: Tensor) -> None:
        # A sequence without keys has one that stands in, and that belongs nowhere.
        for name, part in parts.items() if len(step.band.keys[2]) else ():
            self[name][self.place(name, step)] += on_host(part)

    def add_gradients(self, step: Step, p: Tensor, ds: Tensor, delta: Tensor) -> None:
        self.add(
            step,
            dq=ds @ step.k,
            dk=ds.T @ step.state.q,
            dv=p.T @ step.dout,
            dsink=-(step.sink_weight * delta).sum(),
        )


def as_outputs(problem: AttentionBackward, sums: Mapping[str, Array]) -> Result:
    return Result.of(
        {
            name: np.ascontiguousarray(heads_first(sums[name], problem.layout)).reshape(output.shape)
            for name, output in problem.outputs.items()
        }
    )


def truth(problem: AttentionBackward) -> Result:
    sums = Sums(problem)
    for step in steps(problem, Device()):
        sums.add_gradients(step, step.state.weights, step.ds, step.delta)
    return as_outputs(problem, sums)
