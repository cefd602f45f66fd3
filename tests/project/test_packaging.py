import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def python(*words, **options):
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_is_whole_and_runs_the_demo_from_another_folder(tmp_path, source):
    if source == "wheel":
        python("-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)  # by way of the source archive
        (requirement,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        requirement = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("needs a git checkout")
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", site, requirement)

    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"}}
    configs = Path(python("-c", "from cotrain.recipe.loading import CONFIGS; print(CONFIGS)", **options).strip())
    assert configs == site / "cotrain/configs"
    assert all(
        (site / "cotrain" / name).is_file()
        for name in ("py.typed", "tools/preview/page.html", "configs/embodiments/aloha.yaml")
    )
    if source == "wheel":  # pip makes a wheel of the clone too
        assert "after 2 steps" in python(
            site / "bin/cotrain", "demo", "--steps", 2, "--trials", 1, "num_workers=0", **options
        )
