"""What set-up says of a dataset that a setting serves badly."""

from collections.abc import Iterator

from cotrain.errors import listing
from cotrain.formats.index import EpisodeIndex
from cotrain.recipe.robot import Robot
from cotrain.sampling.windows import Starts
from cotrain.text.instructions import usable_instructions
from cotrain.text.paraphrases import Paraphrases, wording_key

_MUCH = 0.2  # of a dataset's rows


def window_notes(training: Starts, robot: Robot, fps: float) -> Iterator[str]:
    shape, window = training.shape, training.shape.window
    if training.short_share > _MUCH and window.short == "drop" and (window.min_blocks or window.blocks) > 1:
        yield (
            f"{training.short_share:.0%} of its rows are in episodes or instruction spans that are too short for a "
            "window, and are left out. With `window.min_blocks: 1`, a window may start wherever one block remains."
        )
    if shape.falls_between_rows and not window.interpolate and any(part.absolute for part in robot.embodiment.action):
        yield (
            f"{robot.steps_per_second:g} steps a second do not divide its {fps:g} fps. Each step takes the nearest "
            "row, so smooth motion advances unevenly. Set `window.interpolate: true`, or a rate that divides the fps."
        )


def paraphrase_notes(paraphrases: Paraphrases, index: EpisodeIndex) -> Iterator[str]:
    if not paraphrases:
        return
    usable = (one for text in range(len(index.text_offsets) - 1) for one in usable_instructions(index.texts(text)))
    texts = dict.fromkeys(one.text for one in usable if one.text)
    if not any(wording_key(text) in paraphrases for text in texts):
        yield f"`paraphrases` has none for any of its instructions, such as: {listing(map(repr, texts), 3)}."
