import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="the limit on memory needs Linux")
def test_a_few_cases_of_every_fuzzing_target():
    script = Path(__file__).parents[2] / "scripts/fuzz.py"
    run = subprocess.run([sys.executable, script, "--cases", "25"], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "rlds-shard: 25 cases" in run.stdout
