"""Selection of the model's structure set, and the slices that its contours cover."""

from contextlib import suppress
from itertools import combinations
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import segeval
from segeval.dataset.dicom_roles import infer_prediction_set_rules, select_mask_file
from segeval.errors import InputError
from segeval.io.file_roles import is_automatic
from segeval.masks.segmentation import Side
from tests.support.exports import MANUAL, get_counts, make_box, write_patient
from tests.support.helpers import join_messages, run_cli
from tests.support.try_lines import parse_tries, run_with_fixes

NARROW_BOX = make_box(range(2, 6), width=2)


def make_set(label, contours=MANUAL, manufacturer=""):
    return {"cord": contours}, {"StructureSetLabel": label, "Manufacturer": manufacturer}


@pytest.mark.parametrize(
    "text",
    ["Dr DL", "DL", "*_DL", "DLC*", "Dr AI", "AI Smith", "CNN", "Model", "Out", "*_out", "Results",
     "Auto save", "Segmented", "Dr Limbus", "AI edited", "Tuned", "RTstruct", ""],
)  # fmt: skip
def test_initials_and_weak_words_are_not_automatic(text):
    assert not is_automatic(text)


@pytest.mark.parametrize(
    "text",
    ["AutoContour", "AUTOCONTOUR_HN", "auto-seg", "nnUNet", "nnU-Net v2", "*_pred", "*_AI", "AI *",
     "AI contours", "Limbus AI", "MVision", "TheraPanacea", "AI-Rad Companion"],
)  # fmt: skip
def test_explicit_words_are_automatic(text):
    assert is_automatic(text)


@pytest.mark.parametrize("label", ["Dr DL", "DL", "Dr AI", "Results"])
def test_weak_label_is_refused_with_both_sets_listed(label):
    write_patient("all/p1", make_set(label), make_set("RS1", NARROW_BOX))
    result = run_cli("run", "all", "all")
    assert result.code in (2, 3) and f"'{label}'" in result.err and "'RS1'" in result.err
    assert get_counts(segeval.run("all", "all")) in ([], [(None, None, None)])
    if label.startswith("Dr"):  # the first suggestion keeps the clinician as the reference
        assert get_counts(run_with_fixes("all", "all", steps=1)) == [(32, 0, 32)]


def test_initials_as_roi_suffix_do_not_select_the_prediction():
    write_patient(
        "all/p1", {"cord": NARROW_BOX, "cord_DL": MANUAL, "eye": NARROW_BOX, "eye_DL": MANUAL}
    )
    result = run_cli("run", "all", "all")
    assert "same_input" in result.err and parse_tries(result)


def test_reference_is_independent_of_model_rule_source():
    kinds = [
        ("AutoContour", "Acme"), ("nnUNet", "Acme"), ("RS", "Limbus"), ("Approved", "Limbus"),
        ("RS", "Acme"), ("Plan1", "Acme"),
    ]  # fmt: skip
    directories = [
        write_patient(
            f"p{size}-{index}", *(make_set(a, MANUAL, b) for a, b in kind_subset), planes=()
        )
        for size in (1, 2, 3)
        for index, kind_subset in enumerate(combinations(kinds, size))
    ]
    inferred = {
        rules.model_dump_json(): rules
        for rules in filter(None, map(infer_prediction_set_rules, directories))
    }
    protocols = [segeval.load_protocol({})] + [
        segeval.load_protocol({"prediction": {"set": rules.model_dump(exclude_none=True)}})
        for rules in inferred.values()
    ]
    assert len(protocols) == 5

    def find_reference(directory, protocol):
        with suppress(InputError):
            return select_mask_file(directory, Side.REFERENCE, protocol, True).path

    for directory in directories:
        assert len({find_reference(directory, protocol) for protocol in protocols}) == 1, directory


def test_prediction_rule_does_not_choose_among_separate_references():
    write_patient("preds/p1", make_set("RS1"))
    write_patient("refs/p1", make_set("RS1"), make_set("RS2", NARROW_BOX))
    results = segeval.run("preds", "refs", {"prediction": {"set": {"label": "RS1"}}})
    assert "could be the reference" in join_messages(results, "bad_input")


def test_prediction_rule_cannot_select_the_reference():
    write_patient("all/p1", make_set("Approved"), make_set("AutoContour", NARROW_BOX))
    results = segeval.run("all", "all", {"prediction": {"set": {"label": "Approved"}}})
    assert "selects the same one" in join_messages(results, "bad_input")


def test_suggestion_for_two_models_selects_both_sides():
    write_patient("all/p1", make_set("nnUNet"), make_set("AutoContour", NARROW_BOX))
    assert get_counts(run_with_fixes("all", "all", steps=1)) in ([(32, 0, 32)], [(32, 32, 0)])


@settings(max_examples=10)
@given(st.sets(st.integers(0, 11), min_size=1))
@example(set(range(0, 12, 2)))
@example({0, 3, 6, 9})
def test_prediction_counts_only_its_drawn_slices(tmp_path_factory, slices):
    root = Path(tmp_path_factory.mktemp("gaps"))
    write_patient(root / "preds/p1", {"cord": make_box(sorted(slices))})
    write_patient(root / "refs/p1", {"cord": make_box(range(12))})
    results = segeval.run(root / "preds", root / "refs")
    assert get_counts(results) == [(16 * len(slices), 0, 16 * (12 - len(slices)))]


def test_sparse_sides_suggest_drawn_slices_until_it_is_set():
    for directory in ("preds", "refs"):
        write_patient(f"{directory}/p1", {"cord": make_box([0, 3, 6, 9])})
    results = segeval.run("preds", "refs")
    assert get_counts(results) == [(64, 0, 96)]
    assert "If the reference skips the same slices" in join_messages(results, "skipped_slices")
    results = segeval.run("preds", "refs", {"extent": "drawn_slices"})
    assert get_counts(results) == [(64, 0, 0)] and not join_messages(results, "skipped_slices")
