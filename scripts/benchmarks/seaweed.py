"""A SeaweedFS server on loopback, from a `weed` on PATH."""

import json
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

KEY, SECRET = "benchmark-key", "benchmark-secret"

_SERVICES = ("master.port", "volume.port", "filer.port", "s3.port")
_START_S = 120


class Seaweed:
    def __init__(self, folder: Path) -> None:
        if not shutil.which("weed"):
            sys.exit("There is no `weed` on PATH. Install conda-forge's seaweedfs, or give --endpoint.")
        (folder / "data").mkdir(parents=True)
        user = {"name": "benchmark", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        self._folder = folder
        self._ports = dict(zip([*_SERVICES, *(f"{one}.grpc" for one in _SERVICES)], _free_ports(8), strict=True))
        self.endpoint = f"http://127.0.0.1:{self._ports['s3.port']}"
        self.start()

    def start(self) -> None:
        settings = {
            "dir": self._folder / "data",
            "ip": "127.0.0.1",  # or it binds the machine's outward address
            "s3.config": self._folder / "s3.json",
            "s3.port.iceberg": 0,
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 32,
        }
        with (self._folder / "log").open("a") as log:
            flags = [f"-{name}={value}" for name, value in (settings | self._ports).items()]
            self._process = subprocess.Popen(["weed", "server", "-s3", *flags], stdout=log, stderr=log)
        deadline = time.monotonic() + _START_S
        while not _listens(self._ports["s3.port"]):
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                sys.exit(f"SeaweedFS did not start:\n{(self._folder / 'log').read_text()[-2000:]}")
            time.sleep(0.2)

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
