"""The coarser steps that real kernels take on purpose."""

from collections.abc import Iterable

from lpemu.base.checks import look_up

# Roughly the most common first.
SHORTCUTS = {
    "coarse-accumulator": "sums narrow products in an accumulator of about 13 bits",
    "prescaled-q": "multiplies Q by the scale, and rounds it again",
    "dequantized-kv": "applies K's and V's descales, and rounds them to Q's format",
    "dequantized-weights": "applies the narrow operand's scales, and rounds it to the other's format",
    "scores-16-bit": "holds the scores in 16 bits",
    "unscaled-p": "rounds P with no scale, or one too small, so that small weights underflow",
    "accumulator-16-bit": "holds its running sum in 16 bits",
    "splits-16-bit": "holds its partial results in 16 bits",
    "tf32": "rounds or cuts float32 operands to tf32",
    "tables-16-bit": "narrows the cosines and sines to x's 16-bit format",
    "products-16-bit": "rounds each product of a rotation to 16 bits",
    "p-truncated": "rounds P toward zero",
    "output-truncated": "rounds its output toward zero",
}
# These bias every value, so they never pass unasked.
TRUNCATIONS = frozenset({"p-truncated", "output-truncated"})


def allowed_shortcuts(allow: str | Iterable[str] | None) -> frozenset[str]:
    """From a name, names with commas between them, or a list of either."""
    if not (allow is None or isinstance(allow, Iterable)):
        raise TypeError(f"allow must be a shortcut's name, or several, not {allow!r}")
    names = set()
    for given in [allow] if isinstance(allow, str) else allow or ():
        for name in filter(None, map(str.strip, given.split(","))) if isinstance(given, str) else [given]:
            look_up("shortcut", name, SHORTCUTS)
            names.add(name)
    return frozenset(names)
