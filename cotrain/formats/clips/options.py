"""What a recipe's `options` can say of a video folder."""

from typing import Literal

from cotrain.recipe.section import Section


class ClipOptions(Section):
    """Paths start from the dataset's folder."""

    list: str | Literal[False] | None = None
    """The list of clips. With false, every video is a clip. By default it is looked for."""
    captions: str | None = None
    """The file whose lines go with those of a list such as videos.txt."""
    video_folder: str | None = None
    """Where the list's paths start. By default that is the list's own folder."""
    strip_prefix: str | None = None
    """What to take off the front of the list's paths, such as the dataset's folder on another machine."""
    allow_outside: bool = False
    """Let the list name files outside the dataset."""
    path_column: str | None = None
    text_column: str | Literal[False] | None = None
    """With false, the clips have no captions."""
    caption_from: Literal["folder", "file"] | None = None
    """Take each caption from the name of the video's folder, or of the video."""
    start_column: str | Literal[False] | None = None
    """With false, the clips are whole files."""
    stop_column: str | Literal[False] | None = None
    """With false, a clip lasts until the next start in its video."""
    length_column: str | None = None
    """In place of a stop."""
    unit: Literal["seconds", "milliseconds", "frames"] | None = None
    """Of the start and the stop. By default their columns' names tell."""
    stop_is_last_frame: bool | None = None
    """Whether a stop in frames is the last frame, rather than one past it."""
