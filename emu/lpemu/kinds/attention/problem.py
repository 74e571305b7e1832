"""The attention problem: softmax(scale·Q·Kᵀ + bias, with a mask and a sink)·V."""

import functools
import math
import numbers
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from lpemu.base.checks import unknown, whole_number
from lpemu.core.problem import Output
from lpemu.formats.arrays import Array, as_array, format_of
from lpemu.formats.blocks import Quantized
from lpemu.formats.record import BF16, FP32, Format, FormatLike, get_format
from lpemu.kinds.attention.alibi import alibi_slopes
from lpemu.kinds.attention.mask import Mask, parse_mask
from lpemu.kinds.attention.sequences import Sequence, as_lengths, batch_spans, group_spans
from lpemu.native.float_mode import ieee_mode

LAYOUTS = ("bhsd", "bshd")
# Key positions must be exact in float32, as ALiBi uses them.
LONGEST_SEQUENCE = 1 << 24
WIDEST_HEAD = 4096
_LSE_NAMES = ("softmax_lse", "logsumexp", "lse_out", "out_lse")

Descales = Literal["none", "pt", "ph", "bs", "mx"]


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Attention:
    """q is [batch, heads, length, dim]; k and v may have fewer heads, and v another dim.

    The real value of an element is its code's value times its descale. A descale is a scalar, an array
    [batch, heads], or [batch, heads, blocks] with a block every `q_block` queries or `kv_block` keys.
    For MX attention, q, k and v are results of `quantize`: q and k along dim, v along the keys.

    `sink` holds one logit per head (gpt-oss), which is not multiplied by `scale`. `bias` broadcasts to
    [batch, heads, queries, keys]. `alibi` is True or slopes [heads] or [batch, heads]. `softcap` replaces
    each scaled score s by softcap·tanh(s / softcap), before the bias.

    In batch mode, `q_lengths` and `kv_lengths` shorten the entries. In group mode the batch axis has
    extent 1, and sequences of those lengths lie end to end, each in a slot of its padded length. Masks,
    ALiBi and descale blocks restart in each sequence, and the columns of `bias` count from its first key.
    Rows of padding come out as zeros with an LSE of −Inf, and checks ignore them.

    The problem keeps copies of its tensors, so a kernel may overwrite those that it was made from.
    """

    kind: ClassVar[str] = "attention"

    q: Array | Quantized
    k: Array | Quantized
    v: Array | Quantized
    scale: float | None
    mask: Mask | None
    sink: Array | None
    bias: Array | None
    q_descale: Array | None
    k_descale: Array | None
    v_descale: Array | None
    q_block: int
    kv_block: int
    out_format: Format
    alibi: Array | None
    softcap: float | None
    layout: str
    out_layout: str
    mode: str
    q_lengths: tuple[int, ...] | None
    kv_lengths: tuple[int, ...] | None
    q_padded_lengths: tuple[int, ...] | None
    kv_padded_lengths: tuple[int, ...] | None

    @ieee_mode
    def __init__(
        self,
        q: Any,
        k: Any,
        v: Any,
        scale: float | None = None,
        mask: Mask | str | None = None,
        sink: Any = None,
        bias: Any = None,
        q_descale: Any = None,
        k_descale: Any = None,
        v_descale: Any = None,
        q_block: int = 128,
        kv_block: int = 32,
        out_format: FormatLike | None = None,
        *,
        alibi: Any = None,
        softcap: float | None = None,
        layout: str = "bhsd",
        out_layout: str | None = None,
        mode: str = "batch",
        q_lengths: Any = None,
        kv_lengths: Any = None,
        q_padded_lengths: Any = None,
        kv_padded_lengths: Any = None,
    ) -> None:
        assign = vars(self).update
        assign(
            q=_tensor("q", q),
            k=_tensor("k", k),
            v=_tensor("v", v),
            scale=_positive("scale", scale),
            softcap=_positive("softcap", softcap),
            mask=parse_mask(mask),
            q_block=whole_number("q_block", q_block, 1),
            kv_block=whole_number("kv_block", kv_block, 1),
            layout=_one_of("layout", layout, LAYOUTS),
            out_layout=_one_of("out_layout", out_layout or layout, LAYOUTS),
            mode=_one_of("mode", mode, ("batch", "group")),
            q_lengths=as_lengths("q_lengths", q_lengths),
            kv_lengths=as_lengths("kv_lengths", kv_lengths),
            q_padded_lengths=as_lengths("q_padded_lengths", q_padded_lengths),
            kv_padded_lengths=as_lengths("kv_padded_lengths", kv_padded_lengths),
        )
        self._check_shapes()
        count = len(self.sequences)
        assign(
            out_format=self._out_format(out_format),
            q_descale=self._descale("q", q_descale),
            k_descale=self._descale("k", k_descale),
            v_descale=self._descale("v", v_descale),
            sink=_logits("sink", sink, (self.heads,), "[heads]"),
            bias=_logits("bias", bias, (*self.lse_shape, self.key_columns), "[batch, heads, queries, keys]"),
            alibi=_logits("alibi", _slopes(alibi, self.heads), (count, self.heads), "[batch, heads]"),
        )
        if self.bias is not None and self.alibi is not None:
            raise ValueError("bias and alibi are both given; a kernel applies one or the other")
        self._check_block_scales()

    def __repr__(self) -> str:
        return f"Attention({self.describe()})"

    def describe(self) -> str:
        types = dict.fromkeys(
            str(x.format if isinstance(x, Quantized) else _type_name(x)) for x in self.inputs
        )
        q_lengths = dict.fromkeys(str(sequence.queries.length) for sequence in self.sequences[:4])
        kv_lengths = dict.fromkeys(str(sequence.keys.length) for sequence in self.sequences[:4])
        parts = [
            f"{'/'.join(types)} to {self.out_format}",
            f"{self.mode} of {len(self.sequences)}",
            f"heads {self.heads}/{self.kv_heads}",
            f"queries {'|'.join(q_lengths)}, keys {'|'.join(kv_lengths)}",
            f"dim {self.dim}" + (f"/{self.v_dim}" if self.v_dim != self.dim else ""),
            f"descales {self.descales}",
            f"mask {self.mask or 'none'}",
            *(name for name in ("sink", "bias", "alibi", "softcap") if getattr(self, name) is not None),
            *([f"{self.layout} to {self.out_layout}"] if "bshd" in (self.layout, self.out_layout) else []),
        ]
        return ", ".join(parts)

    @property
    def inputs(self) -> tuple[Array | Quantized, ...]:
        return self.q, self.k, self.v

    @functools.cached_property
    def codes(self) -> tuple[Array, ...]:
        """The elements of q, k and v, viewed as [batch, heads, length, dim]."""
        return tuple(
            heads_first(x.codes if isinstance(x, Quantized) else x, self.layout) for x in self.inputs
        )

    @functools.cached_property
    def formats(self) -> tuple[Format, ...]:
        """The formats of q, k and v. float64 inputs have a truth, but no format."""
        named = zip("qkv", self.inputs, strict=True)
        return tuple(x.format if isinstance(x, Quantized) else format_of(x, name) for name, x in named)

    @property
    def heads(self) -> int:
        return int(self.codes[0].shape[1])

    @property
    def kv_heads(self) -> int:
        return int(self.codes[1].shape[1])

    @property
    def dim(self) -> int:
        return int(self.codes[0].shape[3])

    @property
    def v_dim(self) -> int:
        return int(self.codes[2].shape[3])

    @property
    def key_columns(self) -> int:
        """The extent of the bias along the keys."""
        return max(self.kv_lengths or ()) if self.mode == "group" else int(self.codes[1].shape[2])

    @property
    def lse_shape(self) -> tuple[int, ...]:
        return tuple(self.codes[0].shape[:3])

    @property
    def outputs(self) -> dict[str, Output]:
        return {
            "out": Output(self.out_shape, self.out_format),
            "lse": Output(self.lse_shape, FP32, True, _LSE_NAMES),
        }

    @property
    def out_shape(self) -> tuple[int, ...]:
        batch, heads, rows = self.lse_shape
        return (
            (batch, heads, rows, self.v_dim)
            if self.out_layout == "bhsd"
            else (batch, rows, heads, self.v_dim)
        )

    @property
    def softmax_scale(self) -> float:
        return self.scale or 1 / math.sqrt(self.dim)

    @property
    def descales(self) -> Descales:
        """CK's name for the finest descale given: per tensor, per head, per block, or MX."""
        if isinstance(self.q, Quantized):
            return "mx"
        ranks = [x.ndim for x in (self.q_descale, self.k_descale, self.v_descale) if x is not None]
        return "none" if not ranks else "bs" if 3 in ranks else "ph" if 2 in ranks else "pt"

    @functools.cached_property
    def sequences(self) -> tuple[Sequence, ...]:
        (batch, _, rows, _), keys = self.codes[0].shape, self.codes[1].shape[2]
        if self.mode == "batch":
            if self.q_padded_lengths or self.kv_padded_lengths:
                raise ValueError(
                    "padded lengths belong to mode='group'; in batch mode the tensors' length pads"
                )
            q_spans = batch_spans("q_lengths", self.q_lengths, batch, rows)
            return tuple(
                map(Sequence, range(batch), q_spans, batch_spans("kv_lengths", self.kv_lengths, batch, keys))
            )
        if batch != 1:
            raise ValueError(f"group mode packs sequences into a batch axis of extent 1, not {batch}")
        q_spans = group_spans("q_lengths", self.q_lengths, self.q_padded_lengths, rows, self.q_block)
        k_spans = group_spans("kv_lengths", self.kv_lengths, self.kv_padded_lengths, keys, self.kv_block)
        if len(q_spans) != len(k_spans):
            raise ValueError(f"q_lengths lists {len(q_spans)} sequences, but kv_lengths {len(k_spans)}")
        return tuple(Sequence(0, *spans) for spans in zip(q_spans, k_spans, strict=True))

    def descale_shape(self, name: str) -> tuple[int, int, int]:
        """The shape of a per-block descale for "q", "k" or "v"."""
        batch, heads, extent, _ = self.codes["qkv".index(name)].shape
        block = self.q_block if name == "q" else self.kv_block
        lengths = (self.q_lengths if name == "q" else self.kv_lengths) if self.mode == "group" else None
        return batch, heads, sum(-(-length // block) for length in lengths or [extent])

    def descale_along(self, name: str, index: int) -> Array:
        """The descale of each position of sequence `index` in "q", "k" or "v", as [heads, length]."""
        descale, sequence = getattr(self, f"{name}_descale"), self.sequences[index]
        span, block = (sequence.queries, self.q_block) if name == "q" else (sequence.keys, self.kv_block)
        along = np.empty((self.heads if name == "q" else self.kv_heads, span.length), np.float32)
        if descale is None or descale.ndim == 0:
            along[...] = 1 if descale is None else descale
        elif descale.ndim == 2:
            along[...] = descale[index, :, None]
        else:
            along[...] = descale[sequence.batch][:, span.first_block + np.arange(span.length) // block]
        return along

    def _check_shapes(self) -> None:
        q, k, v = (codes.shape for codes in self.codes)
        given = (
            f"q, k and v have shapes {', '.join(str(x.shape) for x in self.inputs)} in layout {self.layout}"
        )
        if not q[0] == k[0] == v[0]:
            raise ValueError(f"{given}; their batch sizes must be equal")
        if k[1:3] != v[1:3]:
            raise ValueError(f"{given}; k and v must have the same heads and length")
        if q[3] != k[3]:
            raise ValueError(f"{given}; q and k must have the same dim")
        if q[1] % k[1]:
            raise ValueError(f"{given}; q's {q[1]} heads must be a multiple of k's {k[1]}")
        if max(q[2], k[2]) > LONGEST_SEQUENCE or max(q[3], v[3]) > WIDEST_HEAD:
            raise ValueError(f"{given}; lengths may reach {LONGEST_SEQUENCE} and dims {WIDEST_HEAD}")

    def _out_format(self, given: FormatLike | None) -> Format:
        if given is None:
            q = self.codes[0]
            return BF16 if q.itemsize == 1 else FP32 if q.itemsize > 2 else self.formats[0]
        format = get_format(given, "out_format")
        if not (format.signed and format.subnormals):
            raise ValueError(
                f"out_format {format} cannot hold zero and negative values; use fp8, fp16, bf16 or fp32"
            )
        return format

    def _descale(self, name: str, given: Any) -> Array | None:
        if given is None:
            return None
        what = f"{name}_descale"
        descale = as_array(given, what).astype(np.float32)
        per_block = self.descale_shape(name)
        per_head = (len(self.sequences), per_block[1])
        wrong = descale[~((descale >= 0) & (descale < np.inf))]
        if wrong.size:
            raise ValueError(f"{what} holds {wrong[0]}; descales must be finite and not negative")
        if descale.ndim <= 1 and descale.size == 1:
            return descale.reshape(())
        shape = per_block if descale.ndim == 3 else per_head
        if not _broadcasts(descale.shape, shape) or descale.shape[2:] != shape[2:]:
            block = f"q_block={self.q_block}" if name == "q" else f"kv_block={self.kv_block}"
            raise ValueError(
                f"{what} has shape {descale.shape}; give a scalar, {per_head} per head, or {per_block} with {block}"
            )
        return descale if descale.shape == shape else np.broadcast_to(descale, shape).copy()

    def _check_block_scales(self) -> None:
        if not any(isinstance(x, Quantized) for x in self.inputs):
            return
        axes = (3, 3, self.layout.index("s"))
        for name, x, axis in zip("qkv", self.inputs, axes, strict=True):
            if not isinstance(x, Quantized) or x.axis != axis or x.tensor_scale is not None:
                raise ValueError(
                    f"for MX attention {name} must come from lp.quantize with axis={axis} and one level"
                )
            if getattr(self, f"{name}_descale") is not None:
                raise ValueError(f"{name} has block scales of its own, so it takes no {name}_descale")
            if name == "v" and any(sequence.keys.start % x.block for sequence in self.sequences):
                raise ValueError(
                    f"with MX values each sequence must start at a multiple of {x.block}; pad the keys"
                )


def heads_first(tensor: Array, layout: str) -> Array:
    """A view as [batch, heads, length, dim]. Applied to such an array, it gives the layout back."""
    return tensor if layout == "bhsd" else tensor.swapaxes(1, 2)


def _type_name(array: Array) -> str:
    return "float64" if array.dtype == np.float64 else format_of(array).name


def _tensor(what: str, given: Any) -> Array | Quantized:
    tensor = (given if isinstance(given, Quantized) else as_array(given, what)).copy()
    if len(tensor.shape) != 4 or 0 in tensor.shape:
        raise ValueError(
            f"{what} has shape {tensor.shape}; it must be [batch, heads, length, dim], none of them 0"
        )
    if (
        not isinstance(tensor, Quantized)
        and tensor.dtype != np.float64
        and not format_of(tensor, what).signed
    ):
        raise TypeError(f"{what} has the scale format {format_of(tensor)}; give it fp8, fp16, bf16 or fp32")
    return tensor


def _one_of(what: str, value: str, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise unknown(what, value, choices)
    return value


def _positive(what: str, value: Any) -> float | None:
    if value is None:
        return None
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be None or a number, not {value!r}")
    if not 2.0**-126 <= float(value) < 2.0**127:
        raise ValueError(f"{what} must be None or a positive number within float32's range, not {value!r}")
    return float(value)


def _slopes(alibi: Any, heads: int) -> Any:
    return alibi_slopes(heads) if alibi is True else None if alibi is False else alibi


def _broadcasts(given: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    return len(given) <= len(shape) and all(
        a in (1, b) for a, b in zip(given[::-1], shape[::-1], strict=False)
    )


def _logits(what: str, given: Any, shape: tuple[int, ...], axes: str) -> Array | None:
    """float32 terms of the logits. A bias keeps axes of extent 1, so that it costs no more than was given."""
    if given is None:
        return None
    array = as_array(given, what)
    if array.dtype == bool:
        raise TypeError(f"{what} holds booleans; give logits as numbers, with -inf for no weight")
    if len(shape) == 4 and array.dtype.kind in "iu" and array.ndim and np.isin(array, (0, 1)).all():
        raise TypeError(
            f"{what} holds the integers 0 and 1, as a mask does, but it is added to the logits; "
            "give a mask as floats with 0 for a key that is seen and -inf for one that is not"
        )
    if not _broadcasts(array.shape, shape):
        raise ValueError(f"{what} has shape {array.shape}, which does not broadcast to {axes} = {shape}")
    array = array.reshape((1,) * (len(shape) - array.ndim) + array.shape)
    if len(shape) == 4:
        array = array[tuple(slice(None if stride else 1) for stride in array.strides)]
    terms = np.array(array if len(shape) == 4 else np.broadcast_to(array, shape), np.float32, order="C")
    if terms.size and not terms.max() < np.inf:
        raise ValueError(f"{what} holds {terms.max()}; its values must be finite or -inf")
    return terms
