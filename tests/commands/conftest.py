import json
import logging
from dataclasses import dataclass

import pytest

from cotrain.cli.main import main


@dataclass
class Run:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cotrain(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, from an empty folder."""
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    logger = logging.getLogger("cotrain")
    monkeypatch.setattr(logger, "handlers", [])
    level = logger.level

    def run(*words):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(word) for word in words])
        return Run(stopped.value.code, *capsys.readouterr())

    yield run
    logger.setLevel(level)


@pytest.fixture
def recipe_file(tmp_path, small_recipe):
    """Writes a small recipe."""

    def write(*datasets, **overrides):
        (path := tmp_path / "mix.yaml").write_text(json.dumps(small_recipe(*datasets, **overrides)))
        return path

    return write
