"""The entry point for a model's cost. It imports torch only when it is called."""

from collections.abc import Mapping
from typing import Any, TypeAlias, overload

from lpemu.base.checks import of_type, switch
from lpemu.models.narrowing import Narrowing
from lpemu.models.record import ModelCost, ModelCosts
from lpemu.models.texts import windows_of

Several: TypeAlias = list[Narrowing] | tuple[Narrowing, ...] | Mapping[str, Narrowing]


@overload
def model_cost(
    model: Any,
    text: Any,
    narrowing: Narrowing,
    *,
    tokenizer: Any = None,
    window: int | None = None,
    max_tokens: int | None = None,
    rank: bool | None = None,
) -> ModelCost: ...
@overload
def model_cost(
    model: Any,
    text: Any,
    narrowing: Several,
    *,
    tokenizer: Any = None,
    window: int | None = None,
    max_tokens: int | None = None,
    rank: bool | None = None,
) -> ModelCosts: ...
def model_cost(
    model: Any,
    text: Any,
    narrowing: Narrowing | Several,
    *,
    tokenizer: Any = None,
    window: int | None = None,
    max_tokens: int | None = None,
    rank: bool | None = None,
) -> ModelCost | ModelCosts:
    """How far a narrowing moves a causal language model's predictions on `text`, and which layers move them most.

    `model` is a transformers model, which is left as it was, or the name or folder of one. `text` is a string, token
    ids, a list of either, or what a tokenizer returns. The first `max_tokens` of each text are read in windows of
    `window` tokens: by default 512, or fewer if the model takes fewer.

    A list of narrowings, or a dict of them by label, gives `ModelCosts`, side by side. `rank` finds the layers that
    cost most, at the time and memory of a backward pass. By default a single narrowing is ranked, and several are not.

    A layer that should be narrowed, and cannot be, raises a ValueError that names it.
    """
    narrowings = _labelled(narrowing)
    is_single = isinstance(narrowing, Narrowing)
    rank = is_single if rank is None else switch("rank", rank)

    from lpemu.models.loading import loaded

    model, tokenizer = loaded(model, tokenizer)

    from lpemu.models.measure import measure

    costs = measure(model, windows_of(text, model, tokenizer, window, max_tokens), narrowings, rank)
    return costs.popitem()[1] if is_single else ModelCosts(costs)


def _labelled(given: Any) -> dict[str, Narrowing]:
    is_several = isinstance(given, list | tuple | Mapping)
    each = list(given.values() if isinstance(given, Mapping) else given) if is_several else [given]
    if not each:
        raise ValueError("there is nothing to compare; give at least one narrowing")
    for one in each:
        of_type("narrowing", one, Narrowing, "such as lp.Narrowing(cache='e4m3'), or a list or dict of those")
    labels = [str(label) for label in (given if is_several else each)]
    return {
        label if labels.count(label) == 1 else f"{label} #{number}": one
        for number, (label, one) in enumerate(zip(labels, each, strict=True), 1)
    }
