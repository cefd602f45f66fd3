"""Start the scripts in tests/programs as real jobs on loopback, and see that they end."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
PROGRAMS = ROOT / "tests" / "programs"
HANG_S = 300  # far past any honest run, on however busy a machine


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(port, *options):
    return ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}", *options]


class Job(contextlib.AbstractContextManager):
    """A Python command in a session of its own, so that a signal to the job reaches nothing else."""

    def __init__(self, *arguments, **variables):
        self._seen, self._log = set(), tempfile.TemporaryFile("w+")  # noqa: SIM115
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (ROOT, PROGRAMS))), "OMP_NUM_THREADS": "1"}
        self._process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=environment | {name: str(value) for name, value in variables.items()},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def finish(self):
        """The exit code and the output, once no process of the job is left."""
        deadline = time.monotonic() + HANG_S
        while self._processes() and time.monotonic() < deadline:
            time.sleep(0.2)
        self._log.seek(0)
        output = self._log.read()
        assert not self._processes(), f"the job hangs:\n{output}"
        return self._process.wait(), output

    def __exit__(self, *exception):
        for process in self._processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
        self._log.close()

    def _processes(self):
        """The living ones of its session, orphans included, and the ranks that torchrun puts in other sessions."""
        for process in psutil.process_iter():
            with contextlib.suppress(ProcessLookupError, PermissionError, psutil.NoSuchProcess):
                if os.getsid(process.pid) == self._process.pid:
                    self._seen.update([process, *process.children(recursive=True)])
        return [process for process in self._seen if _is_alive(process)]


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
