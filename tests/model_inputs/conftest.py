import json
import os

import pytest

from cotrain import CotrainError
from cotrain.text.tokenizer import load_tokenizer


@pytest.fixture(scope="session")
def t5_small():
    try:
        return load_tokenizer("google-t5/t5-small")
    except CotrainError as error:
        pytest.skip(f"needs the tokenizer google-t5/t5-small: {error}")


@pytest.fixture(scope="session")
def umt5_folder():
    if not os.environ.get("COTRAIN_TEST_UMT5"):
        pytest.skip("set COTRAIN_TEST_UMT5 to a folder that holds the UMT5 tokenizer")
    return os.environ["COTRAIN_TEST_UMT5"]


@pytest.fixture(scope="session")
def umt5(umt5_folder):
    return load_tokenizer(umt5_folder)


@pytest.fixture(scope="session")
def cases(shared):
    lines = (shared / "reference/transform/cases.jsonl").read_text(encoding="utf-8").splitlines()
    return {case["name"]: case for case in map(json.loads, lines)}


@pytest.fixture(scope="session")
def prompts(shared):
    return json.loads((shared / "reference/prompts.json").read_text(encoding="utf-8"))
