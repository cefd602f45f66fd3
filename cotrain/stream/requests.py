"""One sample on its way from its description to its images, with what stands in for it if its data is bad."""

from collections.abc import Callable

import numpy as np

from cotrain.errors import CotrainError, DataFault, Outage
from cotrain.recipe.mixture import Mixture
from cotrain.render.pool import Promise
from cotrain.samples.assembly import Sample
from cotrain.samples.describing import Description
from cotrain.samples.shot import Shot
from cotrain.stream.faults import FaultLog

Candidates = Callable[[int], Description]  # by attempt: the sample itself, and then its stand-ins
Submit = Callable[[Shot, bool], Promise]  # the second argument says whether a batch is waiting for it

_MOST_ATTEMPTS = 200


class Request:
    """Nothing is raised or reported until the sample is due, so how far the stream reads ahead changes nothing."""

    def __init__(self, candidates: Candidates, submit: Submit, canvas: np.ndarray) -> None:
        self._candidates, self._submit, self._canvas = candidates, submit, canvas
        self._first = self._begun(attempt=0)
        self.was_replaced = False

    def sample(self, faults: FaultLog) -> Sample:
        for attempt in range(_MOST_ATTEMPTS):
            try:
                return self._finished(self._begun(attempt) if attempt else self._first, faults)
            except DataFault as fault:
                last, self.was_replaced = fault, True
            faults.lose(last)
        raise CotrainError(
            f"{last.dataset}: {_MOST_ATTEMPTS} windows in a row were bad. The last, in episode {last.episode}: {last}",
            "`cotrain check --deep` lists them all.",
            dataset=last.dataset,
        )

    def _begun(self, attempt: int) -> tuple[Description, Promise] | Exception:
        try:
            description = self._candidates(attempt)
        except Outage:  # or each sample that is read ahead would wait as long again
            raise
        except Exception as error:  # noqa: BLE001 - raised when the sample is due
            return error
        return description, self._submit(description.shot, attempt > 0)

    def _finished(self, begun: tuple[Description, Promise] | Exception, faults: FaultLog) -> Sample:
        if isinstance(begun, Exception):
            raise begun
        return _painted(*begun, self._canvas, faults)


def empty_canvas(recipe: Mixture) -> np.ndarray:
    return np.empty((recipe.window.frames, recipe.video.height, recipe.video.width, 3), np.uint8)


def lone_sample(recipe: Mixture, candidates: Candidates, faults: FaultLog) -> Sample:
    """Rendered here and now."""
    canvas = empty_canvas(recipe)
    return Request(candidates, lambda shot, _: _here(shot, canvas), canvas).sample(faults)


def exact_sample(recipe: Mixture, description: Description, faults: FaultLog) -> Sample:
    """Rendered here and now, with no stand-in: bad data is a `DataFault`."""
    canvas = empty_canvas(recipe)
    return _painted(description, _here(description.shot, canvas), canvas, faults)


def _here(shot: Shot, canvas: np.ndarray) -> Promise:
    from cotrain.render.renderer import render  # numba, which a process with workers never needs

    return lambda: render(shot, canvas)


def _painted(description: Description, promise: Promise, canvas: np.ndarray, faults: FaultLog) -> Sample:
    try:
        shown = promise()
    except CotrainError as error:
        raise description.provenance.blame(error) from None
    faults.tolerate(description.provenance, shown)
    return description.sample(canvas, shown)
