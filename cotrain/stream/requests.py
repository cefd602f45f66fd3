"""One sample on its way from its description to its images, with what stands in for it if its data is bad."""

from collections.abc import Callable

import numpy as np

from cotrain.errors import CotrainError, DataFault, Outage
from cotrain.recipe.mixture import Mixture
from cotrain.render.pool import Promise
from cotrain.samples.assembly import Sample
from cotrain.samples.describing import Description
from cotrain.samples.shot import Shot, Shown
from cotrain.samples.transforms import Transforms
from cotrain.stores.opening import Stores
from cotrain.stream.faults import FaultLog

Candidates = Callable[[int], Description]  # by attempt: the sample itself, and then its stand-ins
Submit = Callable[[Description, bool], Promise]  # the second argument says whether a batch is waiting for it

_MOST_ATTEMPTS = 200


class Request:
    """Bad data is neither raised nor reported until the sample is due, so reading ahead changes nothing."""

    def __init__(self, candidates: Candidates, submit: Submit, memory: np.ndarray, row: int = 0) -> None:
        self._candidates, self._submit, self._memory, self._row = candidates, submit, memory, row
        self._first = self._begun(attempt=0)
        self.was_replaced = False

    def sample(self, faults: FaultLog, transforms: Transforms) -> Sample:
        for attempt in range(_MOST_ATTEMPTS):
            try:
                begun = self._begun(attempt) if attempt else self._first
                if isinstance(begun, Exception):
                    raise begun
                description, shown = begun[0], _shown(*begun, faults)
            except DataFault as fault:
                last, self.was_replaced = fault, True
            else:
                return transforms(description.sample(shown, self._memory, self._row), description.transform_seed)
            _drop_tracebacks(last)
            faults.lose(last)
        raise CotrainError(
            f"{last.dataset}: {_MOST_ATTEMPTS} windows in a row were bad. The last, in episode {last.episode}: {last}",
            "`cotrain check --deep` lists them all.",
            dataset=last.dataset,
        )

    def _begun(self, attempt: int) -> tuple[Description, Promise] | Exception:
        found = described(self._candidates, attempt)
        return found if isinstance(found, Exception) else (found, self._submit(found, attempt > 0))


def described(candidates: Candidates, attempt: int) -> Description | Exception:
    try:
        return candidates(attempt)
    except Outage:  # or each sample that is read ahead would wait as long again
        raise
    except Exception as error:  # noqa: BLE001 - raised when the sample is due
        return error


def memory_shape(recipe: Mixture, samples: int) -> tuple[int, ...]:
    """Of the uint8 that a batch's pictures are painted into."""
    return samples, recipe.window.frames + recipe.window.context_frames, recipe.video.height, recipe.video.width, 3


def lone_sample(recipe: Mixture, candidates: Candidates, faults: FaultLog, stores: Stores) -> Sample:
    """Rendered, or read from the store of latents, here and now."""
    memory = np.empty(memory_shape(recipe, 1), np.uint8)

    def submit(description: Description, urgent: bool) -> Promise:
        return stores.latents.submit(description) if stores.latents else _here(description.shot, memory)

    return Request(candidates, submit, memory).sample(faults, Transforms.of(recipe.transforms))


def exact_sample(recipe: Mixture, description: Description, faults: FaultLog) -> Sample:
    """Rendered here and now, with no stand-in: bad data is a `DataFault`."""
    memory = np.empty(memory_shape(recipe, 1), np.uint8)
    sample = description.sample(_shown(description, _here(description.shot, memory), faults), memory)
    return Transforms.of(recipe.transforms)(sample, description.transform_seed)


def _here(shot: Shot, memory: np.ndarray) -> Promise:
    from cotrain.render.renderer import render  # numba, which a process with workers never needs

    return lambda: render(shot, memory)


def _shown(description: Description, promise: Promise, faults: FaultLog) -> Shown:
    try:
        shown = promise()
    except CotrainError as error:
        raise description.provenance.blame(error) from None
    faults.tolerate(description.provenance, shown)
    return shown


def _drop_tracebacks(error: BaseException | None) -> None:
    """Their frames hold both the error and its batch's memory, which would then wait for the garbage collector."""
    while error:
        error.__traceback__, error = None, error.__cause__ or error.__context__
