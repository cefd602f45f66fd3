from pathlib import Path

import numpy as np
import torch

from cotrain import CotrainDataModule, Processor
from tests.formats.clip_files import write_files


def test_init_check_preview_and_serving(cotrain, tmp_path, recipe_file):
    listed = "video,text\n0.mp4,wave hello\n1.mp4,nod"
    root = write_files(tmp_path / "clips", {"0.mp4": 0, "1.mp4": 1, "list.csv": listed})
    assert cotrain("init", root, "-o", "human.yaml").code == 0
    entry = {"path": root, "embodiment": Path("human.yaml").absolute()}
    recipe = recipe_file(entry, video={"height": 24, "width": 32})
    assert cotrain("check", recipe, "--deep").code == 0
    assert cotrain("preview", recipe, "-o", "preview.html").code == 0
    assert "wave hello" in Path("preview.html").read_text(encoding="utf-8")

    assert cotrain("export", recipe, "-o", "processors").code == 0
    (saved,) = Path("processors").rglob("processor.json")
    sample = CotrainDataModule(recipe).sample(0, 0, 2)
    served = Processor.load(saved.parent).encode({"video": np.asarray(sample["images"][0]), "task": "wave hello"})
    for key in ("images", "text", "embodiment_id"):
        assert torch.equal(served[key], sample[key]), key

    (root / "1.mp4").write_bytes((root / "1.mp4").read_bytes()[:-200])
    checked = cotrain("check", recipe, "--json")
    assert checked.code == 1
    assert "1.mp4: the file is cut" in checked.out


def test_a_missing_clip_is_not_called_short(cotrain, tmp_path, recipe_file):
    root = write_files(tmp_path / "clips", {"a.mp4": 0, "clips.csv": "video,caption\na.mp4,stir\nb.mp4,pour\n"})
    codes = {finding["code"] for finding in cotrain("check", recipe_file(root), "--json").json["findings"]}
    assert "bad_table" in codes
    assert "short_episodes" not in codes
