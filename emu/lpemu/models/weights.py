"""Follows a model's matrices of weights to the products that use them, whatever kind of module holds them."""

from typing import Any, NamedTuple

from lpemu.kinds.attention.torch_recorder import ById, tensors_among
from lpemu.models.parts import Parts

# A matrix that meets the activations in one of these is a table, a bias or a gain, and no linear layer.
_NO_PRODUCTS = {
    *("embedding", "add", "sub", "mul", "div", "addcmul", "cat"),
    *("conv1d", "layer_norm", "group_norm", "rms_norm"),
}
_GROUPED = {"grouped_mm", "grouped_mm_fallback"}


def is_within(layer: str, module: str) -> bool:
    return f"{layer}.".startswith(f"{module}.")


class Product(NamedTuple):
    """x[..., K] @ weight[..., N, K]ᵀ + bias. If `is_transposed`, the model computes the transpose of that."""

    layer: str
    x: Any
    weight: Any
    bias: Any = None
    # Where each expert's rows end.
    ends: Any = None
    is_transposed: bool = False


class Weights:
    def __init__(self, parts: Parts) -> None:
        # What is computed from weights alone has their names.
        self._names, self._owned = ById(parts.layers), parts.owned
        self._last_use: dict[str, str] = {}
        self._understood: set[str] = set()
        self.not_linear: dict[str, None] = {}

    def enter(self, module: str) -> None:
        for layer in self._owned.get(module, ()):
            self._last_use.setdefault(layer, "code outside torch")

    def unfollowed(self) -> dict[str, str]:
        """The layers whose weights were used, but reached nothing known; and the last operation on each."""
        return {layer: use for layer, use in self._last_use.items() if layer not in self._understood}

    def among(self, values: Any) -> list[Any]:
        """The weights among an operation's arguments. It runs for every operation of a model."""
        found = []
        for x in values:
            if id(x) in self._names:
                found.append(x)
            elif type(x) in (list, tuple):
                found += self.among(x)
        return found

    def product_in(
        self, module: str, operation: str, args: Any, kwargs: Any, weights: list[Any]
    ) -> Product | None:
        """Is shown every operation on weights before it runs, with the innermost module that is running."""
        if len(weights) > 1 or operation in _NO_PRODUCTS:
            return None
        layer = self._layer(weights[0], module)
        if product := self._product(layer, operation, tensors_among(*args, *kwargs.values()), kwargs):
            self._understood.add(layer)
        return product

    def follow(
        self, module: str, operation: str, args: Any, kwargs: Any, weights: list[Any], result: Any
    ) -> None:
        """Is shown those that were no product, after they ran."""
        if not (results := tensors_among(result)):
            return
        tensors, layers = tensors_among(*args, *kwargs.values()), [self._layer(x, module) for x in weights]
        self._last_use |= dict.fromkeys(layers, operation)
        if operation != "embedding" and (
            (operation in ("to", "type_as") and args[0] is weights[0])
            or all(id(x) in self._names or not x.is_floating_point() or x.ndim == 0 for x in tensors)
        ):
            for x in results:
                self._names.note(x, self._names[id(weights[0])])
        elif operation in _NO_PRODUCTS:
            self._understood.update(layers)
            self.not_linear |= dict.fromkeys(layers if operation != "embedding" else ())

    def _layer(self, weight: Any, module: str) -> str:
        names = self._names[id(weight)]
        return (
            names[0]
            if len(names) == 1
            else next((name for name in names if is_within(name, module)), names[0])
        )

    def _product(self, layer: str, operation: str, tensors: list[Any], kwargs: Any) -> Product | None:
        if operation == "addmm" and not kwargs and tensors[0].ndim == 1:
            operation, tensors = "linear", [tensors[1], tensors[2].mT, tensors[0]]
        elif len(tensors) < 2 or id(tensors[1]) not in self._names:
            is_product = (
                len(tensors) == 2
                and operation in ("matmul", "mm", "bmm")
                and min(x.ndim for x in tensors) > 1
            )
            return Product(layer, tensors[1].mT, tensors[0], is_transposed=True) if is_product else None
        x, weight, *rest = tensors
        if weight.ndim < 2 or not weight.is_floating_point() or weight.element_size() < 2:
            return None
        if operation == "linear":
            return Product(layer, x, weight, *rest)
        if operation in ("matmul", "mm", "bmm") and not rest:
            return Product(layer, x, weight.mT)
        if operation in _GROUPED and len(rest) == 1 and (x.ndim, weight.ndim) == (2, 3):
            return Product(layer, x, weight.mT, ends=rest[0])
        return None
