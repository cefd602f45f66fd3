"""For each built-in embodiment, serving a dataset's raw frames gives what training saw."""

import json

import av
import numpy as np
import pytest
import torch

from cotrain.recipe.loading import builtin_embodiments, load_embodiment
from tests.model_inputs.generated import dataset_of

YAM = (46, 46, ["top_camera-images-rgb", "left_camera-images-rgb", "right_camera-images-rgb"])
# The widths of state and action, and the cameras.
LAYOUTS = {
    "oxe_droid": (14, 28, ["exterior_image_1_left", "exterior_image_2_left", "wrist_image_left"]),
    "oxe_bridge": (7, 7, ["image_0", "image_1"]),
    "agibot": (20, 22, ["top_head", "hand_left", "hand_right"]),
    "yam": YAM,
    "xdof": YAM,
    "gr1_unified": (44, 44, ["ego_view_freq20"]),
    "gr1_unified_segmentation": (44, 5, ["ego_view"]),
    "mecka_hands": (2, 2, ["ego_view_freq20", "other"]),
    "libero_sim": (8, 7, ["image", "wrist_image"]),
    "libero_sim_side_by_side": (8, 7, ["image", "wrist_image"]),
    "so101": (6, 6, ["wrist", "front"]),
    "aloha": (14, 14, ["cam_left_wrist", "cam_high", "cam_right_wrist", "cam_low"]),
}
# The action column's numbers that reach the model, in its order.
YAM_ORDER = [*range(34, 40), 32, *range(40, 46), 33]
ORDERS = {
    "oxe_droid": [*range(14, 21), 12],
    "yam": YAM_ORDER,
    "xdof": YAM_ORDER,
    "gr1_unified": [*range(7), *range(22, 29), *range(7, 13), *range(29, 35), 41, 42, 43],
}
MODALITIES = {"agibot": "AgiBot", "yam": "YAM", "gr1_unified": "GR1_unified", "libero_sim": "LIBERO"}


def decoded_frames(root, camera):
    with av.open(str(next(root.rglob(f"{camera}/*.mp4")))) as container:
        return np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def check_serving(root, small_data, name, modality=None):
    state_width, action_width, cameras = LAYOUTS[name]
    rng, cameras = np.random.default_rng(0), [f"observation.images.{camera}" for camera in cameras]
    state, action = (rng.normal(size=(24, width)).astype(np.float32) for width in (state_width, action_width))
    columns = {"observation.state": state, "action": action}
    dataset_of(root, columns, task="Open it", cameras=cameras, size=(32, 48), modality=modality)
    frames = {camera: decoded_frames(root, camera) for camera in cameras}
    # Unclamped, so that every action can come back.
    embodiment = {"extends": name} | ({} if "segmentation" in name else {"normalize": "q01_q99"})
    data = small_data({"path": root, "embodiment": embodiment}, video={"crop": 0.95, "augment": True})
    processor, starts = data.processor(), (2, 9)
    samples = [data.sample(0, 0, start) for start in starts]
    seen = [
        {camera: video[start : start + 13 : 3] for camera, video in frames.items()}
        | {"observation.state": state[[start, start + 6]], "task": "Open it"}
        for start in starts
    ]
    together = {key: np.stack([one[key] for one in seen]) for key in seen[0]}
    expected = {key: torch.cat([sample[key] for sample in samples]) for key in samples[0]}

    for observation, rows in ((seen[0], slice(1)), (together, slice(2))):
        inputs = processor.encode(observation)
        assert inputs.keys() >= {"images", "state", "state_mask", "text", "text_negative", "embodiment_id", "view_mask"}
        torch.testing.assert_close(inputs, {key: expected[key][rows] for key in inputs}, rtol=0, atol=0)
    if name == "mecka_hands":
        assert not (expected["state_mask"].any() or expected["action_mask"].any())
        return
    order = ORDERS.get(name, list(range(action_width)))
    raw = np.stack([action[start : start + 12] for start in starts])
    parts = processor.decode(expected["action"], together)
    np.testing.assert_allclose(np.concatenate(list(parts.values()), axis=-1), raw[..., order], rtol=0, atol=1e-5)
    flat = processor.flat_action(processor.decode(expected["action"][0], seen[0]))
    np.testing.assert_allclose(flat, np.where(np.isin(range(action_width), order), raw[0], np.nan), rtol=0, atol=1e-5)


# Those with poses have tests of their own.
@pytest.mark.parametrize(
    "name", [name for name in builtin_embodiments() if not any(part.pose for part in load_embodiment(name).state)]
)
def test_without_modality_json(tmp_path, small_data, name):
    check_serving(tmp_path, small_data, name)


@pytest.mark.parametrize("name", MODALITIES)
def test_with_the_names_of_public_copies(tmp_path, small_data, shared, name):
    modality = json.loads((shared / f"datasets/_metadata/{MODALITIES[name]}_modality.json").read_text())
    del modality["annotation"]
    check_serving(tmp_path, small_data, name, modality)


def test_wrist_cameras_go_last(tmp_path, small_data):
    columns = {"observation.state": np.eye(20, 14), "action": np.eye(20, 14)}
    root = dataset_of(tmp_path, columns, cameras=[f"observation.images.{name}" for name in LAYOUTS["aloha"][2]])
    views = small_data({"path": root, "embodiment": "aloha"}).processor().split_views(np.zeros((4, 4, 3)))
    assert list(views) == ["cam_high", "cam_low", "cam_left_wrist", "cam_right_wrist"]
