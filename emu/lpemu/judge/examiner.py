"""Examines one output under any shortcuts, a run of rows at a time."""

from collections.abc import Callable, Container, Iterator, Sequence

import numpy as np

from lpemu.base import progress
from lpemu.core.prediction import Prediction
from lpemu.formats.arrays import Array
from lpemu.formats.devices import pieces
from lpemu.judge.elements import Observed
from lpemu.judge.predictor import Predictor, Taken
from lpemu.judge.shortcuts import SHORTCUTS
from lpemu.judge.statistics import Examination

# Whether an error has some pattern shows in this many values.
_TELLING_VALUES = 1 << 18
_REPLAYED_AT_ONCE = 1 << 17


class Examiner:
    def __init__(self, predictor: Predictor, observed: Observed) -> None:
        self.predictor, self.observed, self.rows = predictor, observed, predictor.rows
        self._done: dict[tuple[tuple[Taken, bool], ...], Examination] = {}

    def __call__(self, taken: Sequence[Taken] = (), trusted: Container[str] = SHORTCUTS) -> Examination:
        key = tuple((one, one.form.exact or one.form.shortcut in trusted) for one in taken)
        if key not in self._done:
            # Few are asked for again: the careful kernel's, and the latest.
            self._done = dict([*self._done.items()][:1] + [*self._done.items()][1:][-1:])
            self._done[key] = Examination(self.observed, self._runs(taken, trusted, None))
        return self._done[key]

    def of_another(
        self, output: Callable[[Prediction], Array], taken: Sequence[Taken], trusted: Container[str]
    ) -> Examination:
        """The same tests, of an output that is made from the prediction."""
        return Examination(self.observed._replace(summary=None), self._runs(taken, trusted, output))

    def _runs(
        self, taken: Sequence[Taken], trusted: Container[str], output: Callable[[Prediction], Array] | None
    ) -> Iterator[tuple[Observed, Prediction]]:
        columns, is_replayed = self.observed.values.shape[1], not all(one.form.exact for one in taken)

        def runs(band: slice) -> Iterator[tuple[Observed, Prediction]]:
            predicted, observed = self.predictor.by_runs(taken, band, trusted), self.observed.rows(band)
            # A replay's error is worked in on the host, with many arrays at once.
            for at in pieces(
                len(observed.values), columns, _REPLAYED_AT_ONCE if is_replayed else observed.values.size
            ):
                seen, prediction = observed.rows(at), predicted(at)
                yield seen._replace(values=output(prediction), summary=None) if output else seen, prediction

        bands = pieces(len(self.rows), columns, self.predictor.errors.values_at_once)
        for band in progress.counted("judging the output", bands) if len(bands) > 1 else bands:
            yield from runs(band)

    def enough_of(self, flags: Array | None = None) -> Array:
        """The places of the flagged rows, or of all. Where these are many, evenly spread ones stand for them."""
        places = np.arange(len(self.rows)) if flags is None else np.flatnonzero(flags)
        count = max(_TELLING_VALUES // self.observed.values.shape[1], 64)
        return places if len(places) <= count else places[np.linspace(0, len(places) - 1, count).astype(int)]
