"""A transfer moves bits, so it has no tolerance."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lpemu.core.kind import Comparison
from lpemu.formats.arrays import Array
from lpemu.kinds.transfer.memory import as_memory
from lpemu.kinds.transfer.problem import Transfer, check


def compare(transfer: Transfer, outputs: Mapping[str, Any]) -> dict[str, Comparison]:
    """The output is the tile that was read or, after a write, the bytes of the memory."""
    checked = check(transfer, outputs["out"])
    if transfer.tile is None:
        found = transfer.access.element.codes(outputs["out"], "observed")[
            tuple(map(slice, checked.wrong.shape))
        ]
    else:
        found = as_memory(outputs["out"]).data
    return {"out": Comparison(found, checked.wrong, "; ".join(map(str, checked.mismatches)))}


def idle(transfer: Transfer) -> dict[str, Array]:
    return {"out": np.zeros_like(transfer.result()) if transfer.tile is None else transfer.memory.data}
