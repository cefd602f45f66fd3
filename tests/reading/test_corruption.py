"""A short run of scripts/corrupt.py, and proof that it would notice a failure."""

import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"


def test_corrupted_datasets_end_in_nothing_but_our_errors():
    done = subprocess.run([sys.executable, SCRIPTS / "corrupt.py", "60"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "refused at set-up" in done.stdout and "but for some windows" in done.stdout


@pytest.mark.parametrize(
    ("job", "argument", "timeout_s", "report"),
    [
        (time.sleep, 600, 0.1, "hung"),
        (signal.raise_signal, signal.SIGKILL, 600, "crashed with exit code -9"),
        (int, "text", 600, "ValueError"),
    ],
)
def test_the_supervisor_notices(monkeypatch, job, argument, timeout_s, report):
    monkeypatch.syspath_prepend(SCRIPTS)
    from corrupt import Supervisor

    with closing(Supervisor(job)) as supervisor:
        passed, result = supervisor.run(argument, timeout_s=timeout_s)
    assert not passed and report in result
