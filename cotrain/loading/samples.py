"""Build one sample: a given window, or the one at a position of the training stream."""

from dataclasses import dataclass

import numpy as np

from cotrain.clip import Clip
from cotrain.errors import CotrainError, DataFault
from cotrain.loading.corpus import Corpus
from cotrain.loading.excerpts import Excerpt, OpenVisits
from cotrain.loading.faults import Incident, allowed_bad_episodes
from cotrain.recipe.robot import gather
from cotrain.sampling.plan import Plan
from cotrain.steps.space import Motion
from cotrain.text.instructions import Instruction, choose_instruction
from cotrain.transforms.assembly import Inputs, Sample, assemble, markers_of
from cotrain.transforms.vectors import LATENT_COLUMNS, Masked, latent_kind

NO_POSITION = -1
_MOST_ATTEMPTS = 200


@dataclass(frozen=True)
class Built:
    sample: Sample | None  # None when the data was bad and nothing stood in for it
    incidents: list[Incident]


def window_sample(
    corpus: Corpus,
    dataset: int,
    excerpt: Excerpt,
    start: int,
    canvas: np.ndarray,
    *,
    position: int = NO_POSITION,
    rng: np.random.Generator | None = None,
) -> Built:
    """With a generator it is a training sample, and else an evaluation one."""
    source, recipe = excerpt.source, corpus.recipe
    index = source.reader.index
    number = int(index.ids[excerpt.episode])
    rows, real = excerpt.window(start)
    frame_rows = rows[:: recipe.window.frame_stride]
    incidents: list[Incident] = []
    try:
        instruction = choose_instruction(index.texts(index.span_texts[index.span_at(excerpt.episode, start)[0]]), rng)
        state, action, latents = _vectors(corpus, dataset, excerpt, rows[:-1], real[:-1], instruction)
        clips, shown, adjustments = _clips(excerpt, frame_rows, first_view=position)
        incidents += [Incident(dataset, number, message, kind) for kind, message in adjustments]
        inputs = Inputs(
            clips, real[:: recipe.window.frame_stride] & shown, instruction, state, action, real[:-1], latents
        )
        sample = assemble(source.robot.embodiment, recipe, inputs, rng, canvas, corpus.view_count)
    except DataFault as fault:
        return Built(None, [Incident(dataset, number, str(fault))])
    except CotrainError as error:
        raise CotrainError(f"{source.member.path}, episode {number}, start {start}: {error}") from None
    provenance = {"position": position, "dataset_index": dataset, "episode_index": number, "frame_index": frame_rows}
    return Built(sample | {key: np.array(value, np.int64) for key, value in provenance.items()}, incidents)


def training_sample(corpus: Corpus, plan: Plan, visits: OpenVisits, position: int, canvas: np.ndarray) -> Built:
    """A bad window gives way to the same slot of another visit, so every rank and every resumed run agree."""
    turn = plan.turn(position)
    incidents: list[Incident] = []
    for attempt in range(_MOST_ATTEMPTS):
        visit = plan.visit(turn, attempt)
        source, starts = corpus.sources[visit.dataset], visit.starts.tolist()
        excerpt = visits.excerpt((turn.visit, attempt), turn.last_position, source, visit.episode, starts)
        rng = plan.sample_generator(position)
        built = window_sample(corpus, visit.dataset, excerpt, starts[turn.slot], canvas, position=position, rng=rng)
        incidents += built.incidents
        # Past the allowance the fault log ends the run, with a better summary than this function has.
        if built.sample or len({incident.episode for incident in incidents}) > allowed_bad_episodes(
            corpus, visit.dataset
        ):
            return Built(built.sample, incidents)
    raise CotrainError(
        f"{source.name}: {_MOST_ATTEMPTS} windows in a row were bad. The last, in episode {incidents[-1].episode}: "
        f"{incidents[-1].message} `cotrain check --deep` lists them all."
    )


def filler_sample(corpus: Corpus, dataset: int, canvas: np.ndarray) -> Sample:
    """Stands in an evaluation batch that would be empty: black, every mask false, and `position` -1."""
    window = corpus.recipe.window
    embodiment = corpus.sources[dataset].robot.embodiment.with_changes(instance="ordinary")
    inputs = Inputs(
        [], np.zeros(window.frames, bool), Instruction(), Masked.absent(window.blocks), Masked.absent(window.steps)
    )
    provenance = {
        "position": NO_POSITION,
        "dataset_index": dataset,
        "episode_index": -1,
        "frame_index": [-1] * window.frames,
    }
    sample = assemble(embodiment, corpus.recipe, inputs, None, canvas, corpus.view_count)
    return sample | {key: np.array(value, np.int64) for key, value in provenance.items()}


def _vectors(
    corpus: Corpus, dataset: int, excerpt: Excerpt, rows: np.ndarray, real: np.ndarray, instruction: Instruction
) -> tuple[Masked, Masked, dict[str, np.ndarray]]:
    """The normalised state and action, and the column that replaces the action, if one does."""
    robot, window = excerpt.source.robot, corpus.recipe.window
    columns = excerpt.numbers(rows)
    blocks = {name: values.reshape(window.blocks, window.block_steps, -1) for name, values in columns.items()}
    motion = Motion(
        gather(robot.state, {name: values[:, 0] for name, values in blocks.items()}), gather(robot.action, blocks)
    )
    with np.errstate(all="ignore"):  # what is not finite is refused below
        state, action = corpus.codecs[dataset].encode(motion, real.reshape(window.blocks, -1))
        checked = [*gather(robot.state, columns).values(), *motion.action.values()]
        checked += [state.values.astype(np.float32), action.values.astype(np.float32)]
    latents = {}
    if latent := latent_kind(markers_of(robot.embodiment, instruction)):
        if (name := LATENT_COLUMNS[latent]) in columns:
            is_flat = columns[name].shape[1] > corpus.recipe.max_action_dim
            latents[name] = columns[name][0] if is_flat else columns[name]
        checked = list(latents.values())
    if not all(np.isfinite(values).all() for values in checked):
        raise DataFault(
            f"{excerpt.source.reader.file(excerpt.episode)}: NaN or infinity in rows {rows[0]} to {rows[-1]}. "
            "Mend them, or leave the episode out with `exclude_episodes`."
        )
    return state, action, latents


def _clips(
    excerpt: Excerpt, rows: np.ndarray, first_view: int
) -> tuple[list[Clip | None], np.ndarray, list[tuple[str, str]]]:
    """Each view's clip; bool [T], false where a camera lacks the frame; and each adjustment's kind and message."""
    source = excerpt.source
    views, cameras = source.robot.embodiment.listed_views, source.robot.cameras
    clips: list[Clip | None] = [None] * len(views)
    shown = np.ones(len(rows), bool)
    adjustments = []
    # Threads that work on one visit start on different cameras, and so share its decoding instead of waiting for it.
    for place in ((first_view + step) % len(views) for step in range(len(views))):
        if (camera := cameras[place]) is None:
            continue
        try:
            frames = excerpt.frames(camera, rows)
        except DataFault as fault:
            if not views[place].optional:
                raise
            adjustments.append((f"black {camera}", f"the optional view {views[place].name!r} is black. {fault}"))
            continue
        clips[place], shown = frames.clip, shown & frames.real
        if frames.adjustment:
            adjustments.append(
                (frames.adjustment, f"{source.reader.file(excerpt.episode, camera)}: {frames.adjustment}.")
            )
    if not any(clips):
        raise DataFault(f"no view can be read: {adjustments[0][1]}")
    return clips, shown, adjustments
