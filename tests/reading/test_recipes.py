"""Recipe files: keys, paths, overrides and `extends`."""

import pytest

from cotrain import CotrainDataModule, CotrainError
from cotrain.recipe.loading import load_embodiment, load_mixture


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """Writes a recipe in one folder, to be read from another."""
    monkeypatch.chdir(tmp_path)

    def write(text, name="mix.yaml"):
        path = tmp_path / "recipes" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        return path

    return write


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("datasets: [a]\nbatchsize: 2", "unknown key 'batchsize'; did you mean 'batch_size'"),
        ("datasets: [a]\nwindow: {block: 2}", "window: unknown key 'block'; did you mean 'blocks'"),
        ("datasets: [{path: a, wieght: 2}]", "datasets.0: unknown key 'wieght'; did you mean 'weight'"),
        ("datasets: [{path: a, embodiment: {veiws: [a]}}]", "did you mean 'views'"),
        ("datasets: [{path: a, embodiment: oxe_driod}]", "Did you mean 'oxe_droid'"),
        ("seed: 1", "datasets: this key is required"),
        ("datasets: [a]\nseed: 1\nseed: 2", "line 3: the key 'seed' appears twice"),
        ("datasets:\n\t- a", "not valid YAML.*line 2"),
        ("datasets: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("datasets: [a]\nseed: !!bool maybe", "not valid YAML"),
        ("datasets: [a]\nseed: !!timestamp soon", "not valid YAML"),
        ("datasets: ['${COTRAIN_TEST_UNSET}/a']", "COTRAIN_TEST_UNSET, which is not set"),
        ("", "a recipe is a mapping"),
    ],
)
def test_a_mistake_is_named(recipe, text, message):
    with pytest.raises(CotrainError, match=rf"mix\.yaml.*{message}"):
        CotrainDataModule.from_yaml(recipe(text))


def test_paths_start_from_the_recipes_folder(recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("DATA", str(tmp_path / "mount"))
    recipe("id: 5", "robots/arm.yaml")
    text = """
        datasets:
          - {path: a, embodiment: robots/arm.yaml, exclude_episodes: bad.yaml}
          - ~/b
          - ${DATA}/c
          - hf://owner/name
        tokenizer: ./words
        statistics: {file: stats.json}
    """
    mixture, folder = CotrainDataModule.from_yaml(recipe(text).relative_to(tmp_path)).recipe, tmp_path / "recipes"
    paths = [f"{folder}/a", f"{tmp_path}/home/b", f"{tmp_path}/mount/c", "hf://owner/name"]
    assert [entry.path for entry in mixture.datasets] == paths
    assert (mixture.datasets[0].embodiment.id, mixture.datasets[0].exclude_episodes) == (5, f"{folder}/bad.yaml")
    assert (mixture.tokenizer, mixture.statistics.file) == (f"{folder}/words", f"{folder}/stats.json")


def test_values_mean_what_they_look_like(recipe):
    text = """
        datasets:
          - {path: 2024-01-31, episodes: [10:20, 000017, 3], exclude_episodes: 1:30, weight: 1e-3}
          - {path: 2024_01_31, name: 007}
          - path: 010
        batches_per_epoch: 10_000
        video: {crop: .5, augment: no}
    """
    mixture = load_mixture(recipe(text))
    first, second, _ = mixture.datasets
    assert [entry.path.rpartition("/")[2] for entry in mixture.datasets] == ["2024-01-31", "2024_01_31", "010"]
    assert (first.episodes, first.exclude_episodes, first.weight) == (("10:20", 17, 3), ("1:30",), 0.001)
    assert (second.name, mixture.batches_per_epoch) == ("007", 10_000)
    assert (mixture.video.crop, mixture.video.augment) == (0.5, False)


def test_a_section_with_its_lines_commented_out_has_the_defaults(recipe):
    assert load_mixture(recipe("datasets: [a]\nwindow:\n  # blocks: 2\n")).window.blocks == 4


def test_an_override_changes_only_what_it_names(recipe):
    path = recipe("datasets: [a, b]\nbatch_size: 2\nvideo: {height: 64, width: 96}")
    mixture = CotrainDataModule.from_yaml(path, video={"width": 32}, global_batch_size=8).recipe
    assert (mixture.video.height, mixture.video.width) == (64, 32)
    assert (mixture.batch_size, mixture.global_batch_size) == (None, 8)
    assert [entry.weight for entry in load_mixture(path, {"datasets": {1: {"weight": 3}}}).datasets] == [None, 3]
    with pytest.raises(CotrainError, match="did you mean 'seed'"):
        CotrainDataModule.from_yaml(path, sead=1)


def test_what_an_override_replaces_need_not_exist(recipe, tmp_path):
    path = recipe("datasets: ['${COTRAIN_TEST_UNSET}/a']\ntokenizer: ${COTRAIN_TEST_UNSET}")
    mixture = CotrainDataModule.from_yaml(path, datasets=["here"], tokenizer="owner/name").recipe
    assert (mixture.datasets[0].path, mixture.tokenizer) == (f"{tmp_path}/here", "owner/name")


def test_extends_fills_in_what_a_recipe_leaves_out(recipe):
    recipe("extends: oxe_droid\nid: 70\nnormalize: min_max", "robots/base.yaml")
    robot = load_embodiment(recipe("extends: robots/base.yaml\nid: 71", "mine.yaml"))
    assert (robot.name, robot.id, robot.normalize.default) == ("mine", 71, "min_max")
    assert robot.views == load_embodiment("oxe_droid").views


def test_extends_in_a_circle(recipe):
    recipe("extends: b.yaml", "a.yaml")
    with pytest.raises(CotrainError, match="circle"):
        load_embodiment(recipe("extends: a.yaml", "b.yaml"))
