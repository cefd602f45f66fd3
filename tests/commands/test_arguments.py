import json
import subprocess
import sys

import pytest

from cotrain.cli.arguments import parse_overrides
from cotrain.testing import write_dataset
from tests.painted import FAST, RAW, painted_dataset, painted_episode


def test_help_loads_no_heavy_library():
    code = (
        "import sys, cotrain; from cotrain.cli.main import main\n"
        "try: main(['--help'])\n"
        "finally: print('loaded:', sorted({'torch', 'transformers', 'numpy', 'pydantic'} & set(sys.modules)))"
    )
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "loaded: []" in out
    assert all(command in out for command in ("demo", "fit", "init", "check", "stats", "preview", "bench", "export"))


def test_overrides_are_nested_yaml():
    words = ["video.height=320", "video.augment=false", "datasets.0.episodes=[1, 2]", "tokenizer=a=b"]
    assert parse_overrides(words) == {
        "video": {"height": 320, "augment": False},
        "datasets": {"0": {"episodes": [1, 2]}},
        "tokenizer": "a=b",
    }


def test_an_override_reaches_one_dataset(cotrain, tmp_path):
    root = painted_dataset(tmp_path / "data")
    numbers = cotrain("stats", root, "datasets.0.episodes=[1]", "--json").json["datasets"]["data"]["statistics"]
    assert numbers["state"]["state"]["mean"][:2] == [19.5, 1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["stats", "nowhere"], "nowhere: no such file or folder"),
        (["stats", "DATA", "batchsize=2"], "did you mean 'batch_size'"),
        (["stats", "DATA", "batch_size"], "Write KEY=VALUE"),
        (["stats", "DATA", "--embodiment", "oxe_droi"], "Did you mean 'oxe_droid'"),
        (["stats", "DATA", "--embodiment", "oxe_droid"], "observation.images.front"),
        (["stats", "robot.yaml"], "this is an embodiment recipe"),
        (["fit", "DATA", "--tokenizer", "./missing"], "tokenizer.json"),
        (["fit", "DATA", "--resume", "missing.ckpt"], "no such checkpoint"),
        (["fit", "DATA", "--resume", "robot.yaml"], "is not a checkpoint"),
        (["stats", "DATA", "-o", "robot.yaml"], "is not a file of statistics"),
        (["stats", "DATA", "-o", "."], "is not a file of statistics"),
        (["stats", "DATA", "-o", "s.json", "statistics.file=s.json"], "the recipe reads this file"),
        (["stats", "DATA", "datasets.0.name=.."], "choose another `name`"),
        (["stats", "nowhere*"], "matches no folder"),
        (["check", "DATA", "--bad-episodes", "robot.yaml"], "neither a list of episodes"),
        (["check", "DATA*", "--bad-episodes", "DATA/bad.yaml"], "never writes"),
        (["init", "DATA", "-o", ".", "--force"], "not a regular file"),
        (["--import", "./missing.py", "stats", "DATA"], "missing.py"),
        (["--import", "json.py", "stats", "DATA"], "another module is called 'json'"),
        (["--import", ".", "stats", "DATA"], "is not a module"),
        (["preview", "DATA", "-o", "look.gif"], ".html, .png or .mp4"),
        (["preview", "DATA", "-o", "robot.yaml/look.png"], "robot.yaml"),
        (["preview", "DATA", "-o", "DATA/look.png"], "never writes"),
        (["init", "DATA", "-o", "DATA/meta/robot.yaml"], "never writes"),
        (["export", "DATA", "-o", "DATA/.."], "never writes"),
        (["--import", "no_such_module", "stats", "DATA"], "no_such_module"),
    ],
)
def test_bad_input_gets_one_message(cotrain, tmp_path, words, message):
    root = painted_dataset(tmp_path / "data")
    before = sorted(root.rglob("*"))
    (tmp_path / "here/robot.yaml").write_text("views: [front]")
    (tmp_path / "here/json.py").touch()
    run = cotrain(*(word.replace("DATA", str(root)) for word in words))
    assert run.code == 1
    assert run.err.count("error: ") == 1
    assert message in run.err
    assert sorted(root.rglob("*")) == before
    assert (tmp_path / "here/robot.yaml").read_text() == "views: [front]"


def test_a_linked_folder_is_part_of_its_dataset(cotrain, tmp_path):
    root = painted_dataset(tmp_path / "data")
    (root / "videos").symlink_to((root / "videos").rename(tmp_path / "elsewhere"))
    assert "never writes" in cotrain("stats", root, "-o", root / "videos/statistics.json").err


def test_an_output_that_is_a_link_stays_one(cotrain, tmp_path):
    root, link, target = painted_dataset(tmp_path / "data"), tmp_path / "link.json", tmp_path / "target.json"
    cotrain("stats", root, "datasets.0.episodes=[0]", "-o", target)
    link.symlink_to(target)
    run = cotrain("stats", root, "-o", link, "--json")
    assert link.is_symlink()
    assert json.loads(target.read_text()) == run.json


def test_names_stay_text_in_the_terminal(cotrain, tmp_path):
    root = write_dataset(tmp_path / "data", [painted_episode(0, 20)], encoding=FAST, robot_type="[red]\x1b[2Jarm[/red]")
    assert "[red]\\x1b[2Jarm[/red]" in cotrain("stats", root).out


def test_import_registers_a_step(cotrain, tmp_path, recipe_file):
    (tmp_path / "here/my_tenfold.py").write_text(
        "from cotrain.steps import PartStep, register_step\n"
        "@register_step('tenfold')\n"
        "class Tenfold(PartStep):\n"
        "    def encode(self, values): return values * 10\n"
        "    def decode(self, values): return values / 10\n"
    )
    embodiment = RAW | {"steps": [{"step": "tenfold", "parts": ["state"], "only": "state"}]}
    path = recipe_file({"path": painted_dataset(tmp_path / "data"), "embodiment": embodiment})
    assert "--import MODULE" in cotrain("stats", path).err
    numbers = cotrain("--import", "./my_tenfold.py", "stats", path, "--json").json["datasets"]["data"]["statistics"]
    assert numbers["state"]["state"]["max"][0] == 390
