"""Recipes and metadata, however an editor saved them."""

import codecs
import json
import os
import subprocess
import sys

import pytest
import yaml

from cotrain import CotrainDataModule, CotrainError
from tests.painted import SMALL
from tests.reading.editing import write_lines
from tests.reading.expecting import assert_same_batch

TASK = "posez le café\u2028près du bol"
SAVED_AS = {
    "byte-order mark": lambda text: codecs.BOM_UTF8 + text.encode(),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n  \n")).encode(),
    "trailing spaces": lambda text: text.replace("\n", "  \n").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
}


@pytest.fixture
def text_files(v2, tokenizer):
    """The recipe first."""
    root = v2.rename(v2.with_name("mes données"))
    write_lines(root / "meta/tasks.jsonl", [{"task_index": 0, "task": TASK}])
    write_lines(root / "meta/step_filter.jsonl", [{"episode_index": at, "step_indices": [0, 1, 2]} for at in range(3)])
    modality = {"state": {"épaule": {"start": 1, "end": 3}}, "action": {"arm": {"start": 0, "end": 2}}}
    (root / "meta/modality.json").write_text(json.dumps(modality, indent=2, ensure_ascii=False), encoding="utf-8")
    keys = SMALL | {"datasets": [root.name], "tokenizer": tokenizer}
    (recipe := root.with_name("mix.yaml")).write_text(yaml.safe_dump(keys, allow_unicode=True), encoding="utf-8")
    return [recipe, *sorted(root.glob("meta/*"))]


def batch_of(recipe):
    return CotrainDataModule.from_yaml(recipe).sample_at(range(6))


@pytest.mark.parametrize("form", SAVED_AS)
def test_the_batches_are_those_of_the_clean_files(text_files, form):
    clean = batch_of(text_files[0])
    for path in text_files:
        path.write_bytes(SAVED_AS[form](path.read_text(encoding="utf-8")))
    assert_same_batch(batch_of(text_files[0]), clean)


def test_files_joined_with_their_byte_order_marks(text_files):
    clean = batch_of(text_files[0])
    for path in (path for path in text_files if path.suffix == ".jsonl"):
        path.write_bytes(b"".join(codecs.BOM_UTF8 + line for line in path.read_bytes().splitlines(keepends=True)))
    assert_same_batch(batch_of(text_files[0]), clean)


@pytest.mark.parametrize("name", ["mix.yaml", "modality.json", "tasks.jsonl"])
def test_a_legacy_encoding_is_named(text_files, name):
    path = next(path for path in text_files if path.name == name)
    path.write_bytes(path.read_text(encoding="utf-8").encode("cp1252", errors="ignore"))
    with pytest.raises(CotrainError, match=f"{name}.*UTF-8"):
        batch_of(text_files[0])


def test_a_broken_line_is_named(text_files):
    with text_files[1].open("a") as file:
        file.write('{"episode_index": 3, "len')
    with pytest.raises(CotrainError, match=r"episodes\.jsonl, line 4: not valid JSON"):
        batch_of(text_files[0])


def test_a_c_locale(text_files):
    program = """
import json, sys
import numpy as np
from cotrain.formats.detect import open_dataset
from cotrain.recipe.loading import load_mixture
dataset = open_dataset(load_mixture(sys.argv[1]).datasets[0].path)
reader = dataset.reader(cameras=[], columns=[], texts=["task_index"])
frames = reader.track(0, "observation.images.front").read(np.arange(3))
print(json.dumps([reader.index.texts(0), list(dataset.schema.state_parts), len(frames.clip)]))
"""
    environment = os.environ | {"LC_ALL": "C"}
    output = subprocess.check_output([sys.executable, "-c", program, text_files[0]], env=environment)
    assert json.loads(output) == [[TASK], ["épaule"], 3]


def test_a_locale_forced_to_ascii_is_named(text_files):
    program = "import sys; from cotrain.recipe.loading import load_mixture; load_mixture(sys.argv[1])"
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0"}
    done = subprocess.run([sys.executable, "-c", program, text_files[0]], env=environment, capture_output=True)
    assert b"CotrainError" in done.stderr and b"Set PYTHONUTF8=1" in done.stderr
