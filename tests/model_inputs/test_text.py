"""From instruction columns to a prompt."""

from collections import Counter

import numpy as np
import pytest

from cotrain import CotrainError, DreamTransform
from tests.model_inputs.generated import arrays

BARE = {"prompt": "{instruction}"}
DEFAULT = "perform the default behavior."


def prompt(text, **options):
    return DreamTransform(BARE, **options)(arrays(text))["text"]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        *((empty, DEFAULT) for empty in (None, "", "  ", "not provided", "Not Provided.", "N/A", "...", "?!", "-", [])),
        *((empty, DEFAULT) for empty in ("[]", "['']", "['N/A']", "<COTRAIN>", "<COTRAIN> n/a", "。")),
        (["First", "second"], "first"),
        (np.array([["First", "second"]]), "first"),
        (np.array("First"), "first"),
        (b"Caf\xc3\xa9", "café"),
        ("['First', 'second']", "first"),
        ('["it\'s", "b"]', "it's"),
        ("['First' 'second']", "first"),  # as numpy prints
        ("<COTRAIN>['First', 'second']", "first"),
        ("[urgent] stop", "[urgent] stop"),
        ("[1, 2]", "[1, 2]"),
        ("1, 2", "1, 2"),
        ("'quoted'", "'quoted'"),
        ("cafÃ©", "café"),
        ("<b>a</b> &amp;amp; b", "<b>a</b> & b"),
        ("  Two\t\n words ", "two words"),
        ("{instruction} {0} {", "{instruction} {0} {"),
        ("pick <COTRAIN> up", "pick up"),
        ("<lapa> is no marker", "<lapa> is no marker"),
    ],
)
def test_instructions(given, expected):
    assert prompt(given) == expected


def test_formalizing_follows_the_repair():
    assert prompt("CafÃ© &amp; top-drawer_2, 杯子!", formalize_language=True) == "café topdrawer_2 杯子"


def test_a_task_index_is_refused():
    with pytest.raises(CotrainError, match="must be text"):
        prompt(np.array([3]))


def test_training_draws_among_usable_columns_and_evaluation_takes_the_first():
    columns = {"a": "N/A", "b": "one", "c": "", "d": "two", "human": {"validity": "valid"}}
    sample = arrays(None, annotation=columns)
    transform = DreamTransform(BARE)
    drawn = Counter(transform(sample)["text"] for _ in range(200))
    assert drawn.keys() == {"one", "two"}
    assert min(drawn.values()) > 80
    assert DreamTransform(BARE, training=False)(sample)["text"] == "one"


def test_dropout_never_changes_what_a_sample_is():
    transform = DreamTransform(BARE, language_dropout_prob=0.25)
    samples = [transform(arrays("<LAPA><COTRAIN>go", lapa_action=np.zeros(1536))) for _ in range(200)]
    assert np.mean([sample["text"] == DEFAULT for sample in samples]) == pytest.approx(0.25, abs=0.07)
    assert all(sample["is_lapa_instance"] and sample["is_cotrain_instance"] for sample in samples)


def test_evaluation_ignores_dropout_but_not_the_fixed_default():
    assert prompt("go", training=False, language_dropout_prob=1) == "go"
    assert prompt("go", training=False, always_use_default_instruction=True) == DEFAULT


def test_a_worded_template_follows_the_picture():
    transform = DreamTransform({"views": ["cam_high", {"name": "b", "label": "left hand"}, "right_wrist"]})
    expected = (
        "A multi-view video shows that a robot go The video is split into four views: The top-left view shows the "
        "high camera, the top-right view shows the right wrist camera, the bottom-left view shows the left hand, and "
        "the bottom-right view is a black screen. The robot go"
    )
    assert transform(arrays("Go"))["text"] == expected
    two_views = expected.replace("shows the right wrist camera", "is a black screen")
    assert transform(arrays("Go", views=2))["text"] == two_views
    assert DreamTransform("so101")(arrays("Go", views=1))["text"] == "A single view video shows that a robot go"
