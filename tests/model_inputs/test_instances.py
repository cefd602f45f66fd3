"""LAPA, DREAM, cotrain and segmentation instances, in bare arrays and in datasets."""

import numpy as np
import pytest

from cotrain import CotrainError, DreamTransform
from tests.model_inputs.generated import arm, arrays, dataset_of, first, motion_columns

KINDS = [("lapa", "lapa_action", 27), ("dream", "dream_actions", 31)]
FLAGS = ("is_lapa_instance", "is_dream_instance", "is_cotrain_instance", "has_lapa_action", "has_real_action")


def flags(sample):
    return {flag for flag in FLAGS if sample[flag]}


def latent(*shape):
    return np.random.default_rng(1).uniform(-1, 1, shape).astype(np.float32)


def check_latent(sample, kind, number, values, width, state_width):
    """`values` are the real steps."""
    assert flags(sample) == {f"is_{kind}_instance", "has_real_action"}
    assert sample["embodiment_id"] == number
    assert not (sample["state"].any() or sample["lapa_action"].any() or sample["lapa_action_mask"].any())
    assert sample["state_mask"][0].sum() == state_width
    action, mask = np.zeros_like(sample["action"]), np.zeros_like(sample["action_mask"])
    action[: len(values), : values.shape[1]], mask[: len(values), :width] = values, True
    np.testing.assert_array_equal(sample["action"], action)
    np.testing.assert_array_equal(sample["action_mask"], mask)


@pytest.mark.parametrize(("kind", "column", "number"), KINDS)
@pytest.mark.parametrize("by_marker", [True, False])
@pytest.mark.parametrize("is_flat", [True, False])
@pytest.mark.parametrize("has_motion", [True, False])
class TestLatentActions:
    def test_in_arrays(self, kind, column, number, by_marker, is_flat, has_motion):
        values = latent(48, 32 if is_flat else 5)
        given = {column: values.ravel() if is_flat else values} | (
            {} if has_motion else {"state": None, "action": None}
        )
        transform = DreamTransform({"extends": "yam", "instance": "ordinary" if by_marker else kind})
        sample = transform(arrays(f"<{kind.upper()}>go" if by_marker else "go", **given))
        width = 14 if is_flat and has_motion and kind == "dream" else values.shape[1]
        check_latent(sample, kind, number, values, width, 14 * has_motion)
        assert sample["text"] == DreamTransform("yam")(arrays("go"))["text"]

    def test_in_a_dataset(self, tmp_path, small_data, kind, column, number, by_marker, is_flat, has_motion):
        values = latent(20, 12 * 32 if is_flat else 5)
        columns = {column: values} | (motion_columns(rows=20) if has_motion else {})
        root = dataset_of(tmp_path, columns, task=f"<{kind.upper()}>go" if by_marker else "go")
        embodiment = {"name": "video"} if by_marker and not has_motion else arm()
        data = small_data({"path": root, "embodiment": embodiment, "instance": None if by_marker else kind})
        for start, steps in ((3, 12), (13, 7)):  # the second runs past the episode's end
            real = (values[start].reshape(12, 32) if is_flat else values[start:])[:steps]
            width = 3 if is_flat and has_motion and kind == "dream" else real.shape[1]
            check_latent(first(data.sample(0, 0, start)), kind, number, real, width, 3 * has_motion)


@pytest.mark.parametrize(
    ("text", "given", "message"),
    [
        ("<LAPA>go", {}, "has no 'lapa_action'"),
        ("<DREAM>go", {"lapa_action": latent(1536)}, "has no 'dream_actions'"),
        ("<LAPA>go", {"lapa_action": latent(1535)}, "one vector of 1536"),
        ("<DREAM>go", {"dream_actions": latent(48, 33)}, "at most 32"),
        ("<LAPA><DREAM>go", {}, "both LAPA and DREAM"),
        ("<LAPA>go", {"lapa_action": np.full(1536, 1.5)}, "reaches 1.5"),
    ],
)
def test_a_bad_latent_sample_is_named(text, given, message):
    with pytest.raises(CotrainError, match=message) as raised:
        DreamTransform("yam")(arrays(text, **given))
    assert text in str(raised.value)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({}, "episode 0, start 4.*has no 'lapa_action'"),
        ({"lapa_action": latent(30, 40)}, "shape"),
        ({"lapa_action": latent(30, 2) * 9}, "reaches"),
    ],
)
def test_a_bad_latent_window_is_named(tmp_path, small_data, columns, message):
    root = dataset_of(tmp_path, motion_columns() | columns, task="<LAPA>go")
    with pytest.raises(CotrainError, match=message):
        small_data({"path": root, "embodiment": arm()}).sample(0, 0, 4)


@pytest.mark.parametrize(("kind", "column", "number"), KINDS)
def test_the_replaced_state_and_action_may_be_nan(tmp_path, small_data, kind, column, number):
    columns = {name: values * np.nan for name, values in motion_columns().items()} | {column: latent(30, 12 * 32)}
    data = small_data({"path": dataset_of(tmp_path, columns), "embodiment": arm(), "instance": kind})
    check_latent(
        first(data.sample()), kind, number, columns[column][0].reshape(12, 32), 3 if kind == "dream" else 32, 3
    )


def test_a_latent_action_without_its_marker_is_ignored():
    sample = DreamTransform("yam")(arrays(lapa_action=latent(1536)))
    assert flags(sample) == {"has_real_action"}
    np.testing.assert_array_equal(sample["action"], DreamTransform("yam")(arrays())["action"])


def test_latent_ids_can_be_overridden():
    transform = DreamTransform("yam", lapa_embodiment_id=5, dream_embodiment_id=0)
    given = {"lapa_action": latent(1536), "dream_actions": latent(1536)}
    assert [transform(arrays(text, **given))["embodiment_id"] for text in ("<LAPA>", "<DREAM>", "")] == [5, 0, 32]


@pytest.mark.parametrize(("text", "instance"), [("<COTRAIN>go", "ordinary"), ("go", "cotrain")])
def test_cotrain_changes_only_its_flag(tmp_path, small_data, text, instance):
    sample = DreamTransform({"extends": "yam", "instance": instance})(arrays(text))
    np.testing.assert_equal(sample, DreamTransform("yam")(arrays("go")) | {"is_cotrain_instance": True})
    root = dataset_of(tmp_path, motion_columns(), task=text)
    window = first(small_data({"path": root, "embodiment": arm(), "instance": instance}).sample())
    assert flags(window) == {"is_cotrain_instance", "has_real_action"}
    assert window["state"].any()


def test_segmentation_in_a_dataset(tmp_path, small_data):
    columns = motion_columns(state=44, action=5)
    root = dataset_of(tmp_path, columns, cameras=["observation.images.ego_view"])
    sample = first(small_data({"path": root, "embodiment": "gr1_unified_segmentation"}).sample(0, 0, 7))
    assert (flags(sample), sample["embodiment_id"]) == (set(), 14)
    target = [*sample["segmentation_target"], *sample["segmentation_target_mask"]]
    assert target == pytest.approx(columns["action"][7, 2:])


def test_segmentation_needs_its_three_numbers():
    with pytest.raises(CotrainError, match="two numbers and its mask"):
        DreamTransform("gr1_unified_segmentation")(arrays(views=1, action=np.zeros((24, 2))))
