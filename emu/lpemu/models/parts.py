"""A model's modules and matrices, which are found once for all its passes."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any


class Parts:
    def __init__(self, model: Any) -> None:
        self.model, self.modules = model, dict(model.named_modules())
        head = model.get_output_embeddings()
        self.head = next((name for name, module in self.modules.items() if module is head), "")
        # Holding the parameters keeps their ids their own.
        self._parameters = dict(model.named_parameters(remove_duplicate=False))
        # The layers of each matrix, by its id; tied weights have several. And the layers that each module holds.
        self.layers: dict[int, list[str]] = defaultdict(list)
        self.owned: dict[str, list[str]] = defaultdict(list)
        for name, matrix in self._parameters.items():
            is_matrix = matrix.ndim == 2 or sum(extent > 1 for extent in matrix.shape) > 1
            if is_matrix and not name.endswith("bias"):
                self.layers[id(matrix)].append(layer := name.removesuffix(".weight"))
                self.owned[name.rpartition(".")[0]].append(layer)

    @contextlib.contextmanager
    def calling(self, around: Callable[..., Any]) -> Iterator[None]:
        """Meanwhile each module's `forward` is `around(name, its place from 0 to 1, forward, ...)`.

        torch's hooks would take almost as much Python as the model's whole pass, and on a GPU that is the limit.
        """
        modules = self.modules.values()
        # Such as accelerate's, for a model on several devices.
        own = [vars(module).get("forward") for module in modules]
        try:
            for number, (name, module) in enumerate(self.modules.items()):
                forward = module.forward
                vars(module)["forward"] = call = functools.partial(around, name, number / len(own), forward)
                # Models look at the signatures of their modules.
                vars(call)["__wrapped__"] = forward
            yield
        finally:
            for module, forward in zip(modules, own, strict=True):
                vars(module).pop("forward", None)
                if forward is not None:
                    vars(module)["forward"] = forward
