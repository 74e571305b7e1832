"""The names of scalings, which are the same for every kind of problem."""

from collections.abc import Collection

from lpemu.base.checks import unknown

# Composable Kernel's users type these.
CK_SPELLINGS = {"pt": "tensor", "ph": "head", "bs": "block"}


def plain_scaling(name: object, choices: Collection[str]) -> str:
    plain = CK_SPELLINGS.get(name, name) if isinstance(name, str) else name
    if not isinstance(plain, str) or plain not in choices:
        raise unknown("kind of scales", name, choices)
    return plain
