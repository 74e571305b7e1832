"""Runs a model on each window, as it is and under each narrowing, and compares its predictions."""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from lpemu.base import progress
from lpemu.formats.arrays import Array
from lpemu.formats.devices import Device, pieces
from lpemu.formats.narrowing import mean_of_bits
from lpemu.models import refusals
from lpemu.models.gradients import gradient_of, gradient_sums
from lpemu.models.narrowing import Narrowing
from lpemu.models.parts import Parts
from lpemu.models.record import GradientSums, ModelCost, Sums
from lpemu.models.run import Run
from lpemu.models.tally import Tally
from lpemu.models.texts import Window
from lpemu.targets.record import weakest

_TASK, _STEPS_PER_PASS = "running the model", 100
# A window has one pass for the predictions, and up to two for the gradient.
_MOST_PASSES = 3


class _Pass(NamedTuple):
    sums: Sums
    # For each layer: its part of the KL divergence, the energy of its error, and that of its output.
    layers: dict[str, tuple[float, float, float]]
    left: dict[str, None]
    tally: Tally
    gradients: GradientSums | None = None


def measure(
    model: Any, windows: list[Window], narrowings: Mapping[str, Narrowing], rank: bool, gradients: bool
) -> dict[str, ModelCost]:
    for narrowing in narrowings.values():
        refusals.check_narrowing(model, narrowing)
        refusals.check_loaded(model, narrowing, gradients)
    if (rank or gradients) and any(weight.is_inference() for weight in model.parameters()):
        raise ValueError(
            "the model was made under inference_mode, which has no backward pass; "
            + ("load it outside that mode" if gradients else "give rank=False")
        )
    draws = {label: gradients * (1 + narrowing.is_random) for label, narrowing in narrowings.items()}
    total, done = len(windows) * (1 + gradients + len(draws) + sum(draws.values())) * _STEPS_PER_PASS, 0

    def report(number: int, part: float) -> None:
        nonlocal done
        if (step := int((number + part) * _STEPS_PER_PASS)) > done:
            progress.advance(_TASK, done := step, total)

    parts, reports = Parts(model), (functools.partial(report, number) for number in itertools.count())
    passes: dict[str, list[_Pass]] = {label: [] for label in narrowings}
    with _evaluating(model), torch.inference_mode(False), torch.no_grad():
        refusals.check_causal(model, windows[0])
        for first, window in zip(itertools.count(0, _MOST_PASSES), windows):
            tokens = torch.from_numpy(window.tokens).to(model.device)
            reference = Run(parts, Narrowing(), next(reports)).logits(tokens)
            exact = gradient_of(model, Run(parts, Narrowing(), next(reports)), tokens) if gradients else ()
            for label, narrowing in narrowings.items():
                run = Run(parts, narrowing, next(reports), first, rank)
                found = _compared(run, tokens, reference, rank)
                if not run.has_narrowed and (narrowing.narrows_attention or narrowing.narrows_linear):
                    raise ValueError(f"{narrowing!r} leaves no layer to narrow; loosen only, skip or head")
                if np.isnan(found.sums.kl):
                    culprit = Narrowing() if np.isnan(found.sums.reference_loss) else narrowing
                    raise refusals.not_a_number(parts, culprit, first, tokens)
                if gradients:
                    runs = [Run(parts, narrowing, next(reports), first + 1 + n) for n in range(draws[label])]
                    sums = gradient_sums(exact, [gradient_of(model, x, tokens) for x in runs])
                    if np.isnan(sums).any():
                        raise ValueError(
                            f"with {narrowing}, the gradient holds NaN; either the backward pass overflows, or "
                            "a function of your own divides by the last token's gradients, which are all zeros"
                        )
                    found = found._replace(tally=runs[0].tally, gradients=sums)
                passes[label].append(found)
    progress.advance(_TASK, total, total)
    return {label: _cost(model, windows, narrowings[label], each, rank) for label, each in passes.items()}


@contextlib.contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def _compared(run: Run, tokens: Any, reference: Any, rank: bool) -> _Pass:
    with torch.set_grad_enabled(rank):
        logits = run.logits(tokens)
    # The KL divergence's derivative by the logits.
    slopes, sums = torch.zeros_like(logits) if rank else logits[:0], logits.new_zeros(4, dtype=torch.float64)
    for rows in pieces(len(tokens) - 1, logits.shape[1], Device(logits.device).piece(16)):
        log_p, log_q = (x[:-1][rows].double().log_softmax(-1) for x in (reference, logits))
        p, following = log_p.exp(), tokens[1:][rows, None].to(logits.device)
        figures = (
            torch.where(p == 0, 0, p * (log_p - log_q)),
            -log_p.gather(1, following),
            -log_q.gather(1, following),
            log_p.argmax(-1) != log_q.argmax(-1),
        )
        sums += torch.stack([x.sum(dtype=torch.float64) for x in figures])
        if rank:
            slopes[:-1][rows] = (log_q.exp() - p).to(slopes.dtype)
    layers = run.errors.by_layer(logits, slopes)
    return _Pass(Sums(np.array(len(tokens) - 1), *sums.cpu().numpy()), layers, run.left, run.tally)


def _cost(
    model: Any, windows: list[Window], narrowing: Narrowing, passes: list[_Pass], rank: bool
) -> ModelCost:
    texts = [window.text for window in windows]
    owners = texts if any(texts) else range(len(windows))

    def by_piece(by_window: Any) -> Array:
        return np.bincount(owners, by_window)

    names = dict.fromkeys(name for one in passes for name in one.layers)
    layers = {name: np.array([one.layers.get(name, (0, 0, 0)) for one in passes]).T for name in names}
    evidence = set[Any]().union(*(one.tally.evidence for one in passes))
    # These are squares of a mean over the window. As those of its sum, each token counts the same.
    gradients = [np.multiply(one.gradients, one.sums.tokens**2) for one in passes if one.gradients]
    place = model.device.type
    dtype = torch.get_autocast_dtype(place) if torch.is_autocast_enabled(place) else model.dtype
    return ModelCost(
        model=model.name_or_path or type(model).__name__,
        dtype=str(dtype).removeprefix("torch."),
        narrowing=str(narrowing),
        evidence=weakest(list(evidence)) if evidence else None,
        widened=tuple(dict.fromkeys(name for one in passes for name in one.tally.widened)),
        bits=mean_of_bits(sum((one.tally.values for one in passes), Counter()).items()),
        gradient_sums=GradientSums(*map(by_piece, zip(*gradients, strict=True))) if gradients else None,
        texts=texts[-1] + 1,
        window=max(len(window.tokens) for window in windows),
        left=tuple(dict.fromkeys(name for one in passes for name in one.left)),
        sums=Sums(*map(by_piece, zip(*(one.sums for one in passes), strict=True))),
        layer_parts={name: by_piece(x[0]) for name, x in layers.items()} if rank else {},
        layer_errors={name: float(np.sqrt(x[1].sum() / (x[2].sum() or 1))) for name, x in layers.items()},
    )
