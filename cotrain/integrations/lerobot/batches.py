"""A recipe's samples as a LeRobot policy takes them: at its offsets, under its keys, and with its padding flags."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from lerobot.utils.constants import ACTION, IMAGENET_STATS, OBS_IMAGE, OBS_IMAGES, OBS_STATE
from torch.nn import functional

from cotrain.errors import CotrainError, listing
from cotrain.loader.stream import CotrainStream
from cotrain.mixture.dataset import BoundDataset
from cotrain.mixture.mixture import BoundMixture
from cotrain.recipe.loading import MixtureLike, load_mixture
from cotrain.recipe.mixture import Mixture
from cotrain.samples.collate import Batch
from cotrain.steps.normalize import places_in
from cotrain.steps.space import KINDS, Kind

# With these, each of LeRobot's ways to normalise leaves a number as it is. cotrain has normalised it, by embodiment.
_UNCHANGING = {"mean": 0, "std": 1, "min": -1, "max": 1, "q01": -1, "q99": 1, "q10": -1, "q90": 1}
_MASKING = ("act", "fastwam", "longwam", "smolvla")  # whose action loss leaves out what `action_is_pad` flags


@dataclass(frozen=True)
class Features:
    """How a mixture's cameras and vectors map to a policy's features. Plain values, which a checkpoint holds."""

    cameras: list[str]  # LeRobot's keys
    names: list[str]  # of the views that they stand for
    views: dict[str, list[int]]  # by dataset, for each camera: which of its views, or one that is black
    state_dim: int
    action_dim: int

    @classmethod
    def of(cls, mixture: BoundMixture, config: Any, earlier: "Features | None") -> Self:
        """The first dataset with the most views names the cameras. The others' go by name, or else in order."""
        widest, is_tiled = max(mixture.datasets, key=lambda one: len(one.robot.cameras)), mixture.recipe.video.tile
        names = ["image"] if is_tiled else _view_names(widest)
        own = (None,) if is_tiled else widest.robot.cameras
        cameras = [
            _camera_key(name, key if own.count(key) == 1 else None, config)
            for name, key in zip(names, own, strict=True)
        ]
        widths = [_width(mixture, config, kind, getattr(earlier, f"{kind}_dim", None)) for kind in KINDS]
        if earlier:
            if len(earlier.names) < len(names):
                raise CotrainError(
                    f"{widest.name} has more views than the policy's: {listing(earlier.names)}.", "List fewer."
                )
            cameras, names = earlier.cameras, earlier.names
        return cls(cameras, names, {one.name: _matched(_view_names(one), names) for one in mixture.datasets}, *widths)

    def observation(self, batch: Batch, datasets: list[str]) -> Batch:
        """Pictures uint8 [B, T, 3, H, W], the state [B, K, width], and the task."""
        pictures = batch["view_images"] if "view_images" in batch else batch["images"][:, None]
        if (absent := len(self.cameras) - pictures.shape[1]) > 0:
            pictures = torch.cat([pictures, pictures.new_zeros(len(pictures), absent, *pictures.shape[2:])], dim=1)
        chosen, rows = torch.tensor([self.views[name] for name in datasets]), torch.arange(len(datasets))
        keys = {key: pictures[rows, chosen[:, nth]].movedim(4, 2) for nth, key in enumerate(self.cameras)}
        state = {OBS_STATE: _fitted(batch["state"], self.state_dim)} if self.state_dim else {}
        return keys | state | {"task": batch["instruction"]}


def _camera_key(view: str, own: str | None, config: Any) -> str:
    """By the view's name where the policy has that, and else the dataset's own key where that is one of LeRobot's."""
    named = f"{OBS_IMAGES}.{view}"
    return own if own and own.startswith(OBS_IMAGE) and named not in config.image_features else named


def _view_names(dataset: BoundDataset) -> list[str]:
    return [view.name for view in dataset.robot.embodiment.listed_views]


def _matched(own: list[str], names: list[str]) -> list[int]:
    """A batch's views past a dataset's own are black, and so stand for the cameras that it lacks."""
    if len(names) == 1:
        return [0]
    others = (nth for nth in range(len(names)) if nth >= len(own) or own[nth] not in names)
    return [own.index(name) if name in own else next(others) for name in names]


def _width(mixture: BoundMixture, config: Any, kind: Kind, trained: int | None) -> int:
    """The policy's, if it has one; else the recipe's, if that is written; else the widest robot's."""
    recipe, key = mixture.recipe, "proprio_dim" if kind == "state" else "action_dim"
    used = max(int(places_in(recipe, one.chain.output, kind).max(initial=-1)) + 1 for one in mixture.datasets)
    if kind == "action":
        labels = [one.schema.columns[name].width for one in mixture.datasets for name in one.pseudo_action_columns]
        used = min(max([used, *labels]), recipe.max_action_dim)
    if trained is not None:
        if trained < used:
            cause = f"The mixture's {kind} is {used} wide, and the policy was trained with {trained}."
            raise CotrainError(cause, f"Use fewer parts, or train it again with a larger `max_{kind}_dim`.")
        return trained
    if given := getattr(config, "proprio_dim", None) and getattr(config, key, None):
        if given < used:
            raise CotrainError(
                f"The mixture's {kind} is {used} wide, and the policy's {given}.", f"Add --policy.{key}={used}."
            )
        return int(given)
    return getattr(recipe, f"max_{kind}_dim") if f"max_{kind}_dim" in recipe.model_fields_set else used


def _fitted(values: torch.Tensor, width: int) -> torch.Tensor:
    return functional.pad(values, (0, width - values.shape[-1]))


def _offsets(config: Any) -> dict[str, list[int] | None]:
    """None where the policy takes the present step alone, with no axis for time."""

    def observed(kind: str) -> list[int] | None:
        own = getattr(config, f"{kind}_observation_delta_indices", None)
        return config.observation_delta_indices if own is None else own

    return {"frames": observed("image"), "states": observed("state"), "actions": config.action_delta_indices}


def recipe_for(source: MixtureLike, config: Any, overrides: dict[str, Any]) -> Mixture:
    """With the policy's window. Where the recipe is silent, views are apart and text is left as it is."""
    keys = load_mixture(source, overrides).model_dump(mode="json", exclude_unset=True)
    offsets: dict[str, Any] = {kind: steps for kind, steps in _offsets(config).items() if steps is not None}
    offsets |= {f"skip_{end}": getattr(config, f"drop_n_{end}_frames", 0) for end in ("first", "last")}
    window = {key: value for key, value in keys.get("window", {}).items() if key in ("rate", "interpolate")}
    if keys.get("batching") == "by_shape":
        raise CotrainError("A LeRobot policy takes one shape.", "Remove `batching` from the recipe.")
    is_cropped = keys.get("video", {}).get("augment", True) or keys.get("fine_tune_from")
    video = {"tile": False, **({} if is_cropped else {"crop": 1})}
    keys |= {
        "window": window | {"offsets": offsets},
        "video": video | keys.get("video", {}),
        "text": {"lowercase": False, **keys.get("text", {}), "strings": True},
        "tokenizer": None,
    }
    return load_mixture(keys)


class PolicyBatches(Iterator[Batch]):
    """One rank's training batches for a LeRobot policy, without end.

    Args:
        recipe: As for `CotrainStream`. Without `video.height` and `width`, views have the size of its first camera.
        config: The policy's, whose offsets take the place of the recipe's window.
        earlier: The `features` of the run that made the policy, whose cameras and widths it keeps.
        rank, world_size, together, state, overrides: As for `CotrainStream`.

    Attributes:
        stream: The `CotrainStream` behind it.
        meta: What LeRobot's factories take as a dataset's metadata.
    """

    def __init__(
        self,
        recipe: MixtureLike,
        config: Any,
        *,
        earlier: Features | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        together: bool | None = None,
        state: dict[str, Any] | None = None,
        **overrides: Any,
    ) -> None:
        _refuse_own_steps(config)
        loaded, ranks = (
            recipe_for(recipe, config, overrides),
            {"rank": rank, "world_size": world_size, "together": together},
        )
        self.stream = CotrainStream(loaded, **ranks, **_picture_size(loaded, ranks, state), state=state)  # type: ignore[arg-type]
        mixture = self.stream.mixture
        _refuse_unmasked(mixture, config)
        self.features, self._offsets = Features.of(mixture, config, earlier), _offsets(config)
        self._real_dimensions = torch.tensor(
            [sum(one.real for one in dataset.chain.output.dimensions("action")) for dataset in mixture.datasets]
        )
        self.meta = _metadata(mixture, self.features)
        self.num_frames, self.num_episodes = self.meta.total_frames, self.meta.total_episodes
        self.image_transforms = None

    def __next__(self) -> Batch:
        return self.converted(next(self.stream))

    def converted(self, batch: Batch) -> Batch:
        """A batch of the stream. An action is flagged as padding wherever any of its robot's numbers is masked."""
        names, features = self.stream.dataset_names, self.features
        keys = features.observation(batch, [names[number] for number in batch["dataset_index"].tolist()])
        keys[ACTION] = _fitted(batch["action"], features.action_dim)
        is_pseudo = batch["is_lapa_instance"] | batch["is_dream_instance"]
        needed = (self._real_dimensions[batch["dataset_index"]] * ~is_pseudo).clamp_min(1)
        has_action = (batch["action_mask"].sum(dim=2) >= needed[:, None]) & batch["has_real_action"].reshape(-1, 1)
        real = {
            **dict.fromkeys(features.cameras, ("frames", batch["frame_mask"])),
            **({OBS_STATE: ("states", batch["state_mask"].any(dim=2))} if features.state_dim else {}),
            ACTION: ("actions", has_action),
        }
        for key, (kind, is_real) in real.items():
            keys |= {key: keys[key][:, 0]} if self._offsets[kind] is None else {f"{key}_is_pad": ~is_real}
        passed = ("episode_index", "dataset_index", "embodiment_id", "position")
        return keys | {key: batch[key] for key in passed} | {"frame_index": batch["start"]}


def _picture_size(recipe: Mixture, ranks: dict[str, Any], state: dict[str, Any] | None) -> dict[str, Any]:
    """As an override, where neither the recipe nor an earlier run gives one."""
    if recipe.video.tile or recipe.fine_tune_from or recipe.video.model_fields_set >= {"height", "width"}:
        return {}
    if state:
        video = next(iter(state["processors"].values()))["sample_format"]["video"]
        return {"video": {key: video[key] for key in ("height", "width")}}
    dataset = CotrainStream(recipe, **ranks).mixture.datasets[0]
    camera, frames = next(iter(dataset.frame_formats.items()))
    view = dataset.robot.embodiment.listed_views[dataset.robot.cameras.index(camera)]
    turns = view.rotate // 90 if view.rotate or view.flip else frames.upright.quarter_turns
    height, width = (frames.width, frames.height) if turns % 2 else (frames.height, frames.width)
    given = recipe.video.model_fields_set
    scale = recipe.video.height / height if "height" in given else recipe.video.width / width if "width" in given else 1
    return {"video": {"height": round(height * scale), "width": round(width * scale)}}


def _refuse_own_steps(config: Any) -> None:
    for key in ("use_relative_actions", "toggle_action_dimensions"):
        if getattr(config, key, None):
            cause = f"The policy's `{key}` would work on numbers that are already normalised."
            raise CotrainError(cause, "Turn it off, and give the embodiment a step that does the same.")


def _refuse_unmasked(mixture: BoundMixture, config: Any) -> None:
    """A policy that does not mask would learn zeros for the actions that are absent."""
    if config.type in _MASKING or getattr(config, "do_mask_loss_for_padding", False):
        return
    if lacking := [dataset.name for dataset in mixture.datasets if _lacks_actions(dataset)]:
        can_mask = hasattr(config, "do_mask_loss_for_padding")
        raise CotrainError(
            f"{listing(lacking)}: some samples have no action, and {config.type} is not known to mask those.",
            "Add --policy.do_mask_loss_for_padding=true."
            if can_mask
            else f"Leave that out, or use one of: {listing(_MASKING)}.",
        )


def _lacks_actions(dataset: BoundDataset) -> bool:
    robot, columns = dataset.robot, dataset.schema.columns
    sources = [piece.column for pieces in robot.action.values() for piece in pieces] + dataset.pseudo_action_columns
    has_gaps = any(
        part.valid or (part.sparse and not part.ahead) for part in (*robot.embodiment.state, *robot.embodiment.action)
    )
    return (
        not sources
        or has_gaps
        or any(columns[name].is_sparse for name in sources)
        or robot.embodiment.instance == "segmentation"
    )


def _metadata(mixture: BoundMixture, features: Features) -> SimpleNamespace:
    video, datasets = mixture.recipe.video, mixture.datasets
    picture = {"dtype": "video", "shape": (video.height, video.width, 3), "names": ["height", "width", "channels"]}
    widths = {key: width for key, width in ((OBS_STATE, features.state_dim), (ACTION, features.action_dim)) if width}
    colours = {name: torch.tensor(values) for name, values in IMAGENET_STATS.items()}
    return SimpleNamespace(
        features=dict.fromkeys(features.cameras, picture)
        | {key: {"dtype": "float32", "shape": (width,), "names": None} for key, width in widths.items()},
        stats={key: dict(colours) for key in features.cameras}
        | {
            key: {name: np.full(width, value, np.float32) for name, value in _UNCHANGING.items()}
            for key, width in widths.items()
        },
        camera_keys=features.cameras,
        depth_keys=[],
        fps=datasets[0].robot.steps_per_second,
        repo_id="cotrain",
        robot_type=listing(dict.fromkeys(dataset.robot.embodiment.name for dataset in datasets)),
        tasks=SimpleNamespace(index=[]),
        total_episodes=sum(int((~dataset.held_out).sum()) for dataset in datasets),
        total_frames=sum(dataset.training.steps for dataset in datasets),
    )
