from pathlib import Path

import yaml

from tests.formats.rlds_writing import write_rlds
from tests.formats.test_rlds import SHARD, painted


def test_init_check_and_preview(cotrain, tmp_path, recipe_file):
    root = write_rlds(tmp_path / "1.0.0", [painted(number) for number in range(4)])
    assert "stores no frame rate" in cotrain("init", root, "-o", "robot.yaml").err
    assert cotrain("init", root, "-o", "robot.yaml", "datasets.0.fps=5").code == 0
    robot = yaml.safe_load(Path("robot.yaml").read_text())
    assert (robot["instructions"], robot["state"][0]["column"]) == (["language_instruction"], "observation.state")

    recipe = recipe_file({"path": root, "fps": 5, "embodiment": robot})
    assert cotrain("check", recipe, "--deep").code == 0
    assert cotrain("preview", recipe, "-o", "preview.html").code == 0
    assert "task " in Path("preview.html").read_text(encoding="utf-8")

    (shard := root / SHARD.format(1)).write_bytes(shard.read_bytes()[:-20])
    checked = cotrain("check", recipe, "--json")
    assert checked.code == 1
    assert "episode 3 cannot be read: the file is cut" in checked.out
