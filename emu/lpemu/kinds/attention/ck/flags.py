"""The flags of Composable Kernel's `tile_example_fmha_fwd`, from the flags alone or a pasted command line."""

import dataclasses
import itertools
import re
import shlex
from dataclasses import dataclass
from typing import Any

from lpemu.base.checks import unknown
from lpemu.base.records import field_types
from lpemu.core.ck_fills import DEFAULT_SEED

Lengths = tuple[int, ...]


@dataclass(frozen=True)
class CkFlags:
    """The flags that can change a result, with CK's names and defaults."""

    v: int = 1
    mode: bool = False
    b: int = 2
    h: int = 8
    h_k: int = -1
    s: Lengths = (3328,)
    s_k: Lengths = (-1,)
    s_qpad: Lengths = (-1,)
    s_kpad: Lengths = (-1,)
    q_eff_lens: Lengths = (-1,)
    kv_eff_lens: Lengths = (-1,)
    d: int = 128
    d_v: int = -1
    scale_s: float = 0.0
    logits_soft_cap: float = 0.0
    prec: str = "fp16"
    qscale: str = "n"
    iperm: bool = True
    operm: bool = True
    vlayout: str = "r"
    bias: str = "n"
    mask: str = "0"
    init_sink: int = 0
    # Empty asks for inputs on which faults show. CK's own default is "uf".
    init: str = ""
    seed: int = DEFAULT_SEED
    num_splits: int = 1
    page_block_size: int = 0

    def __str__(self) -> str:
        """The flags that differ from the defaults, in one order and spelling."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return " ".join(f"-{name}={_spelled(x)}" for name, x in values.items() if x != getattr(CkFlags, name))


# LSE is always stored, packing GQA heads changes no row's arithmetic, and the rest report or serve a feature below.
_WITHOUT_EFFECT = (
    *("lse", "pack_gqa", "kname", "warmup", "repeat", "timer", "json", "jsonfile"),
    *("drop_seed", "drop_offset", "drop_prefs", "rotary_interleaved"),
)
_UNSUPPORTED_UNLESS_ZERO = {
    "p_drop": "dropout",
    "cache_batch_idx": "an indexed KV cache",
    "s_knew": "appending to a KV cache",
    "rotary_dim": "rotary embedding inside attention",
}
_UNSUPPORTED_QSCALES = {
    "kvbs": "per-page descales",
    "3": "per-page descales",
    "5": "it varies by branch; write ph",
}
_FLAG = re.compile(r"[-–−]{1,2}(\w+)=(.*)", re.DOTALL)
_END_OF_COMMAND = re.compile(r"\d?[<>]|[|&;]")
_BOOLEANS = {"0": False, "false": False, "1": True, "true": True}
_WANTED = {
    int: "a whole number",
    float: "a number",
    bool: "0 or 1",
    Lengths: "whole numbers with commas between",
}


def parse_ck_flags(command: str) -> CkFlags:
    """As in CK, the last of a repeated flag counts. Every flag that lpemu cannot honour is named at once."""
    if not isinstance(command, str):
        raise TypeError(
            f"CK's flags must be text such as '-prec=fp8bf16 -s=512', not {type(command).__name__}"
        )
    types, values, unsupported = field_types(CkFlags), {}, []
    for name, text in _flags(command).items():
        if name in types:
            values[name] = _value(name, text, types[name])
        elif name in _UNSUPPORTED_UNLESS_ZERO:
            number = _value(name, text, bool if name == "cache_batch_idx" else float)
            if number > 0 or (number < 0 and name != "rotary_dim"):
                unsupported.append(f"-{name}={text} ({_UNSUPPORTED_UNLESS_ZERO[name]})")
        elif name not in _WITHOUT_EFFECT:
            known = [*types, *_WITHOUT_EFFECT, *_UNSUPPORTED_UNLESS_ZERO]
            raise unknown("CK flag", f"-{name}", (f"-{flag}" for flag in known))
    flags = CkFlags(**values)
    if flags.qscale in _UNSUPPORTED_QSCALES:
        unsupported.append(f"-qscale={flags.qscale} ({_UNSUPPORTED_QSCALES[flags.qscale]})")
    if flags.num_splits < 1:
        unsupported.append(f"-num_splits={flags.num_splits} (the count then depends on the GPU; give it)")
    if flags.seed == 0:
        unsupported.append("-seed=0 (a new seed for each run; give one)")
    if unsupported:
        raise ValueError(f"lpemu does not support CK's {', '.join(unsupported)}")
    return flags


def _flags(command: str) -> dict[str, str]:
    try:
        words = shlex.split(re.sub(r"\\\s|[^\S\n]", " ", command), comments=True)
    except ValueError as error:
        raise ValueError(f"CK's flags cannot be split into words: {str(error).lower()}") from None
    # A prompt, variables and a launcher with flags of its own may come before the program.
    programs = [
        n
        for n, word in enumerate(words)
        if "=" not in word and re.search(r"tile_example|fmha|\$\{?EXE", word)
    ]
    first_flag = next((n for n, word in enumerate(words) if _FLAG.fullmatch(word)), 0)
    is_name = not any(
        x.startswith("-") or x.partition("=")[0] in field_types(CkFlags) for x in words[:first_flag]
    )
    start = programs[0] + 1 if programs else first_flag * is_name
    if programs and "bwd" in words[programs[0]].rpartition("/")[2]:
        raise ValueError(
            f"{words[programs[0]]} is the backward pass; lpemu takes tile_example_fmha_fwd's flags"
        )
    flags = {}
    for word in itertools.takewhile(lambda word: not _END_OF_COMMAND.match(word), words[start:]):
        if not (match := _FLAG.fullmatch(word)):
            raise ValueError(
                f"CK's flags are written -name=value, with no spaces inside, and {word!r} is not"
            )
        flags[match[1]] = match[2]
    if (static := flags.pop("squant", None)) is not None:
        # Before -qscale, -squant=1 asked for descales per tensor, and so did "auto" for fp8.
        is_fp8 = flags.get("prec", "").startswith("fp8")
        flags.setdefault(
            "qscale", "pt" if (is_fp8 if static == "auto" else _value("squant", static, bool)) else "n"
        )
    return flags


def _value(name: str, text: str, hint: Any) -> Any:
    try:
        if hint == Lengths:
            return tuple(int(part) for part in (text or "-1").rstrip(",").split(","))
        return _BOOLEANS[text.lower()] if hint is bool else hint(text.rstrip(",") if hint is int else text)
    except (ValueError, KeyError):
        raise ValueError(f"CK's -{name} must be {_WANTED[hint]}, not {text!r}") from None


def _spelled(value: Any) -> str:
    return (
        ",".join(map(str, value))
        if isinstance(value, tuple)
        else str(int(value) if type(value) is bool else value)
    )
