"""Unmodified DICOM exports from treatment planning systems."""

import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import segeval
from tests.support.exports import (
    AUTOMATIC,
    MANUAL,
    SERIES_UID,
    VOXEL_ML,
    get_counts,
    make_box,
    save_ct,
    write_patient,
)
from tests.support.helpers import join_messages, make_block, run_cli, save_nifti
from tests.support.try_lines import approx_dice, parse_tries, run_with_fixes
from tests.support.writers import AFFINE, FRAME_UID, SHAPE, write_structure_set

SHIFTED_COUNTS = [(48, 16, 16)]


def write_pair(prediction=AUTOMATIC, reference=MANUAL, **options):
    write_patient("preds/p1", {"cord": prediction}, **options)
    write_patient("refs/p1", {"cord": reference}, **options)


def run_pair(**protocol):
    return segeval.run("preds", "refs", protocol)


def test_patient_directories_are_scored_without_pixel_data():
    write_pair()
    write_patient("preds/p2", {"cord": MANUAL}, frame=FRAME_UID + ".8")
    write_patient("refs/p2", {"cord": MANUAL}, frame=FRAME_UID + ".8")
    with mock.patch.object(pydicom, "dcmread", wraps=pydicom.dcmread) as read:
        results = segeval.run("preds", "refs", jobs=1)
    assert get_counts(results) == [*SHIFTED_COUNTS, (64, 0, 0)]
    assert results.rows[0]["ref_volume_ml"] == approx(64 * VOXEL_ML)
    assert {Path(call.args[0]).name for call in read.call_args_list} == {"1.2.840.0"}
    assert not [finding for finding in results.findings if finding.level != "info"]


def test_one_patient_and_nested_series_directories():
    for side, contours in (("preds", AUTOMATIC), ("refs", MANUAL)):
        save_ct(f"{side}/study/CT")
        Path(f"{side}/study/RT").mkdir()
        write_structure_set(f"{side}/study/RT/IM0", {"cord": contours})
    assert get_counts(run_pair()) == SHIFTED_COUNTS
    assert get_counts(segeval.run("preds/study", "refs/study")) == SHIFTED_COUNTS


def test_directories_pair_by_frame_of_reference():
    for name, reference_name, frame, prediction in (
        ("x", "b", ".7", AUTOMATIC),
        ("y", "a", ".8", MANUAL),
    ):
        write_patient(f"preds/{name}", {"cord": prediction}, frame=FRAME_UID + frame)
        write_patient(f"refs/{reference_name}", {"cord": MANUAL}, frame=FRAME_UID + frame)
    assert approx_dice(run_with_fixes()) == [1, 0.75]


def test_export_against_label_maps_and_organ_directory():
    write_patient("refs/p1", {"cord": MANUAL, "eye": MANUAL})
    mask = make_block(np.s_[3:7, 2:6, 2:6], (*SHAPE[:2], 12))
    save_nifti(Path("preds/p1.nii.gz"), mask, AFFINE)
    assert get_counts(run_pair(structures={"cord": 1})) == SHIFTED_COUNTS
    for name in ("cord", "eye"):
        save_nifti(Path(f"organs/{name}.nii.gz"), mask, AFFINE)
    assert approx_dice(run_with_fixes("organs", "refs/p1")) == [0.75, 0.75]


def test_referenced_series_is_used():
    write_pair()
    other_series_tags = {"SeriesInstanceUID": FRAME_UID + ".77", "PixelSpacing": [3, 3]}
    save_ct("refs/p1", np.arange(30) / 2, name="PET{}", **other_series_tags)
    assert get_counts(run_pair()) == SHIFTED_COUNTS


@pytest.mark.parametrize(
    "planes",
    [
        [0, 1, 2, 3, 4, 5, 6, 9, 10, 11],
        [-7.5, -5, -2.5, 0, 1, 2, 3, 4, 5, 6, 7, 9.5, 12, 14.5, 17, 19.5, 22, 24.5, 27, 29.5],
        [0, 1, 2, 4, 5, 6, 7],
    ],
)
def test_irregular_slices_outside_contours_are_harmless(planes):
    write_pair(planes=planes)
    assert get_counts(run_pair()) == SHIFTED_COUNTS


def test_uneven_slices_affect_only_their_organ():
    planes = [0, 1, 2, 3, 4, 5, 6, 7.5, 9, 10.5]
    for side, cord in (("preds", AUTOMATIC), ("refs", MANUAL)):
        write_patient(f"{side}/p1", {"cord": cord, "eye": make_box([7.5, 9, 10.5])}, planes=planes)
    results = run_pair()
    assert [(row["structure"], row["status"]) for row in results.rows] == [
        ("cord", "ok"),
        ("eye", "error"),
    ]
    assert get_counts(results) == SHIFTED_COUNTS and not results.complete
    assert "eye" in join_messages(results, "bad_input")
    assert run_pair(structures=["cord"]).complete


@pytest.mark.parametrize("side", ["preds", "refs"])
def test_invalid_roi_matters_only_if_scored(side):
    write_patient("preds/p1", {"cord": AUTOMATIC, "ring": MANUAL})
    write_patient("refs/p1", {"cord": MANUAL, "ring": MANUAL})
    cord = AUTOMATIC if side == "preds" else MANUAL
    write_patient(f"{side}/p1", {"cord": cord, "ring": make_box([2.5, 3.5])})
    assert not run_pair(structures=["cord"]).fixes and run_pair(structures=["cord"]).complete
    for command in ("check", "run"):
        result = run_cli(command, "preds", "refs")
        assert result.code == 3 and "'ring' has contours" in result.err
    rows = segeval.load_results("segeval-results").rows
    worst = 0 if side == "preds" else None
    assert [(row["status"], row["dice"]) for row in rows] == [("ok", 0.75), ("error", worst)]


@settings(max_examples=12)
@given(st.integers(2, 5), st.integers(0, 3), st.integers(3, 5), st.booleans())
def test_sparse_contour_gaps_are_filled(tmp_path_factory, step, first, number, has_ct):
    root, drawn_slices = tmp_path_factory.mktemp("nth"), range(first, first + step * number, step)
    full_range = range(drawn_slices[0], drawn_slices[-1] + 1)
    planes = range(26) if has_ct else ()
    write_patient(root / "preds/p1", {"cord": make_box(full_range)}, planes=planes)
    write_patient(root / "refs/p1", {"cord": make_box(drawn_slices)}, planes=planes)
    results = segeval.run(root / "preds", root / "refs")
    assert results.rows[0]["dice"] == 1
    assert "cord" in join_messages(results, "skipped_slices") or not has_ct


def test_drawn_slices_extent():
    write_pair(make_box(range(9)), [*make_box([0, 4], x=3), *make_box([8], x=3)])
    assert get_counts(run_pair(extent="drawn_slices")) == [(36, 12, 12)]
    assert get_counts(run_pair(structures={"cord": {"extent": "drawn_slices"}})) == [(36, 12, 12)]
    write_patient("refs/p1", {"SC": make_box([0, 4, 8], x=3)})
    renamed = run_pair(
        structures=["cord"], extent="drawn_slices", reference={"relabel": {"SC": "cord"}}
    )
    assert get_counts(renamed) == [(36, 12, 12)]


def test_multi_part_structure_is_not_joined():
    parts = [*make_box([0]), *make_box([2], x=9), *make_box([4]), *make_box([6], x=9)]
    write_pair(parts, parts)
    results = run_pair()
    assert get_counts(results) == [(64, 0, 0)] and not join_messages(results, "skipped_slices")


def test_two_sets_without_ct():
    write_pair(planes=())
    results = run_pair()
    (row,) = results.rows
    assert (row["dice"], row["hd"], row["ref_volume_ml"]) == approx((0.75, 0.5, 64 * VOXEL_ML))
    assert "0.5 mm pixels" in join_messages(results, "no_scan")


SET_TAGS = {
    "label": [{"StructureSetLabel": text} for text in ("Mark", "Plan1")],
    "manufacturer": [{"Manufacturer": text} for text in ("Acme", "Zenith")],
    "date": [{"StructureSetDate": text} for text in ("20260101", "20260302")],
    "file": [{}, {}],
}


@pytest.mark.parametrize("key", SET_TAGS)
def test_suggestion_selects_between_two_sets(key):
    small = {"cord": make_box(range(2, 6), width=2)}
    for name in ("p1", "p2"):
        write_patient(
            f"all/{name}", (small, SET_TAGS[key][0]), ({"cord": MANUAL}, SET_TAGS[key][1])
        )
    result = run_cli("run", "all", "all")
    assert result.code == 3 and f"prediction.set.{key}" in result.err
    actual_counts = [get_counts(run_with_fixes("all", "all", steps=1, choice=n))[0] for n in (0, 1)]
    assert sorted(actual_counts) == [(32, 0, 32), (32, 32, 0)]


@pytest.mark.parametrize(
    "rules",
    [
        {"label": "appr*"},
        {"manufacturer": "Zenith"},
        {"date": "newest"},
        {"date": "2026-03"},
        {"file": "*.2"},
    ],
)
def test_set_selection_among_several(rules):
    set_tags = {
        "StructureSetLabel": "Approved",
        "Manufacturer": "Zenith",
        "StructureSetDate": "20260302",
    }
    draft_tags = {"StructureSetLabel": "Draft", "StructureSetDate": "20260101"}
    write_patient(
        "refs/p1",
        ({"cord": AUTOMATIC}, draft_tags),
        {"cord": AUTOMATIC},
        ({"cord": MANUAL}, set_tags),
    )
    write_patient("preds/p1", {"cord": AUTOMATIC})
    assert get_counts(run_pair(reference={"set": rules})) == SHIFTED_COUNTS
    assert get_counts(run_with_fixes(steps=1)) == SHIFTED_COUNTS
    assert "'Approved' by Zenith" in join_messages(
        run_pair(reference={"set": {"label": "x"}}), "bad_input"
    )


def test_model_set_is_detected_and_never_reference():
    model = ({"cord": make_box(range(2, 6), width=2)}, {"StructureSetLabel": "AutoContour"})
    write_patient("all/p1", ({"cord": MANUAL}, {"StructureSetLabel": "Approved"}), model)
    results = run_with_fixes("all", "all")
    assert get_counts(results) == [(32, 0, 32)]
    assert results.protocol.prediction.set.label == "AutoContour"
    write_patient("all/p2", model)
    results = segeval.run("all", "all")
    assert [row["status"] for row in results.rows] == ["ok", "error"]
    by_age = {"reference": {"set": {"date": "newest"}}, "prediction": {"set": {"date": "oldest"}}}
    assert segeval.run("all/p2", "all/p2", by_age).summary["cases"]["error"] == 1


@pytest.mark.parametrize(
    ("manual", "automatic", "steps"),
    [("{}", "{}_AI", 0), ("{} manual", "AI {}", 0), ("{}", "{}_limb", 1), ("{}_MBS", "{}_DL", 1)],
)
def test_both_sides_in_one_set(manual, automatic, steps):
    rois = {manual.format(name): MANUAL for name in ("cord", "eye")}
    rois |= {automatic.format(name): make_box(range(2, 6), width=2) for name in ("cord", "eye")}
    write_patient("all/p1", rois)
    assert bool(parse_tries(run_cli("run", "all", "all"))) == bool(steps)
    assert get_counts(run_with_fixes("all", "all", steps=steps)) == [(32, 0, 32)]
    settings = [f"prediction.masks={automatic.format('*')}"]
    settings += [f"reference.masks={manual.format('*')}"] * (manual != "{}")
    options = [argument for setting in settings for argument in ("--set", setting)]
    assert get_counts(run_with_fixes("all", "all", *options), "eye") == [(32, 0, 32)]


def test_added_set_is_detected_on_resume():
    write_pair()
    assert approx_dice(run_with_fixes()) == [0.75]
    Path("preds/p1/1.2.840.0").unlink()
    write_structure_set("preds/p1/new", {"cord": MANUAL}, series=SERIES_UID)
    assert approx_dice(run_with_fixes()) == [1]


def test_patient_without_set_stays_in_cohort():
    write_pair()
    shutil.copytree("preds/p1", "preds/p2")
    save_ct("refs/p2")
    results = run_pair()
    assert "no structure set" in join_messages(results, "bad_input")
    assert results.summary["cases"]["error"] == 1


def test_edited_set_is_not_model_set():
    labels = [{"StructureSetLabel": text} for text in ("RTstruct", "AI edited")]
    write_patient("all/p1", ({"cord": AUTOMATIC}, labels[0]), ({"cord": MANUAL}, labels[1]))
    assert run_cli("run", "all", "all").code == 3


def test_ambiguous_series_is_not_guessed():
    write_patient("preds/p1", {"cord": AUTOMATIC})
    write_patient("refs/p1", {"cord": MANUAL}, planes=())
    save_ct("refs/p1", np.arange(24) / 2, name="A{}", SeriesInstanceUID=FRAME_UID + ".77")
    save_ct("refs/p1", name="B{}", SeriesInstanceUID=FRAME_UID + ".78")
    assert "several series" in join_messages(run_pair(), "no_scan")


def test_invalid_roi_keeps_other_lesion_metrics():
    write_patient("refs/p1", {"cord": MANUAL, "eye": MANUAL})
    write_patient("preds/p1", {"cord": AUTOMATIC, "eye": make_box([2.5])})
    lesions = run_pair(metrics=["lesion_f1"]).summary["lesions"]
    assert (lesions["cord"]["f1"], lesions["eye"]["f1"]) == (1, None)


@pytest.mark.parametrize("step_mm", [3.27, 1.25])
@pytest.mark.parametrize("has_ct", [True, False])
def test_rounded_positions_keep_their_slices(step_mm, has_ct):
    planes = (np.arange(40) * step_mm).round(1) / 2
    write_pair(make_box(planes[:20]), make_box(planes), planes=planes if has_ct else ())
    (row,) = run_pair().rows
    assert (row["recall"], row["precision"]) == (0.5, 1)
    assert row["ref_volume_ml"] == approx(40 * 16 * VOXEL_ML * step_mm / 2, rel=2e-3)


@pytest.mark.parametrize("side", ["prediction", "reference"])
def test_no_contour_is_dropped_without_ct(side):
    contours = {side: make_box([*range(20), *np.arange(20.5, 35)])}
    write_pair(
        **{"prediction": make_box(range(20)), "reference": make_box(range(20))} | contours,
        planes=(),
    )
    assert run_pair().rows[0]["status"] == "error"


@pytest.mark.parametrize("step", [0.7, 1.25, 2])
def test_organ_thickness_ignores_other_slices(step):
    distant_positions = 11 + step * np.arange(1, 9)
    rois = {"cord": make_box(range(11)), "eye": make_box(distant_positions[3:6])}
    for side in ("preds", "refs"):
        write_patient(f"{side}/p1", rois, planes=[*range(12), *distant_positions])
    assert [row["status"] for row in run_pair().rows] == ["ok", "error"]
    assert run_pair(structures=["eye"]).rows[0]["ref_volume_ml"] == approx(48 * VOXEL_ML * step)


def test_distant_islands_are_not_joined():
    write_pair(make_box([2, 25, 55]), make_box([2]), planes=range(60))
    assert get_counts(run_pair()) == [(16, 32, 0)]


def test_region_gaps_are_filled_for_any_extent():
    write_patient("refs/p1", {"cord": make_box([2, 4, 6, 8]), "BODY": make_box([0, 3, 6, 9])})
    write_patient("preds/p1", {"cord": make_box([6])})
    assert get_counts(run_pair(extent="drawn_slices", region="BODY")) == [(16, 0, 48)]


def test_same_rule_on_both_sides_is_self_comparison():
    write_patient("all/p1", *(({"cord": MANUAL}, tags) for tags in SET_TAGS["date"]))
    rules = {"set": {"date": "newest"}}
    results = segeval.run("all", "all", {"reference": rules, "prediction": rules})
    assert "itself" in join_messages(results, "same_input")


def test_mixed_patient_directory_is_not_self_compared():
    Path("heap").mkdir()
    for frame in ("7", "8"):
        for tags in SET_TAGS["label"]:
            write_structure_set(
                f"heap/{frame}{tags['StructureSetLabel']}.dcm",
                {"cord": MANUAL},
                FRAME_UID + frame,
                **tags,
            )
    rules = {"reference": {"set": {"label": "Mark"}}, "prediction": {"set": {"label": "Plan1"}}}
    assert segeval.run("heap", "heap", rules).summary["cases"]["scored"] == 0
    save_ct("heap", frame=FRAME_UID + "7")
    assert "to a separate directory" in run_cli("run", "heap", "heap").err


def test_rois_of_one_set_match_by_full_name():
    write_patient(
        "all/p1", {"cord": MANUAL, "cord_AI": AUTOMATIC, "eye": MANUAL, "eye_AI": AUTOMATIC}
    )
    write_patient("all/p2", {"cord": MANUAL, "eye": MANUAL})
    structures = {"cord": {"reference": "cord", "prediction": "cord_AI"}, "eye": "eye"}
    with pytest.raises(segeval.UsageError, match="eye would be scored against itself"):
        segeval.run("all", "all", {"structures": structures})
    for protocol in ({"structures": structures, "prediction": {"masks": "*_AI"}}, None):
        results = segeval.run("all", "all", protocol)
        assert approx_dice(results) == [0.75, 0.75, 0, 0] and results.complete


@pytest.mark.parametrize("raters", ["ab", "ba"])
def test_second_rater_set_needs_no_ct(raters):
    write_patient("a/p1", {"cord": MANUAL})
    write_patient("b/p1", {"cord": AUTOMATIC}, planes=())
    assert run_cli("agreement", *raters, "--set", "metrics=[dice]", "--out", "out").code == 0
    assert "0.75" in Path("out/pairwise.csv").read_text()


MODEL_SET = {"cord": AUTOMATIC}, {"StructureSetLabel": "AutoContour"}


def test_model_set_among_references_is_skipped():
    for name, label, frame in (("p1", "STX", ".7"), ("p2", "ENT", ".8")):
        write_patient(
            f"refs/{name}",
            MODEL_SET,
            ({"cord": MANUAL}, {"StructureSetLabel": label}),
            frame=FRAME_UID + frame,
        )
        write_patient(f"preds/{name}", MODEL_SET, frame=FRAME_UID + frame)
    results = run_pair()
    assert get_counts(results) == SHIFTED_COUNTS * 2 and "'ENT'" in join_messages(
        results, "shared_file"
    )
    assert get_counts(run_pair(prediction={"set": {"label": "Auto*"}})) == SHIFTED_COUNTS * 2
    assert run_cli("init", "refs").code == 0 and "cord" in Path("protocol.yaml").read_text()


def test_raters_without_scan_share_another_scan():
    write_patient("a/p1", {"cord": MANUAL, "body": MANUAL})
    for directory, contours in (("b", MANUAL), ("c", MANUAL), ("model", AUTOMATIC)):
        Path(directory, "p1").mkdir(parents=True)
        write_structure_set(
            Path(directory, "p1/rs.dcm"), {"cord": contours, "body": MANUAL}, FRAME_UID, SERIES_UID
        )
    protocol = {"structures": ["cord"], "metrics": ["dice"]}
    study = segeval.agreement(["a", "b", "c"], protocol, model="model", out="out")
    assert study["complete"] and [row["model"] for row in study["model"]] == [0.75]
    assert [path.name for path in Path("out/consensus/majority/p1").iterdir()] == ["cord.nii.gz"]
    for first, *other_names in ("abc", "bca"):
        assert (
            get_counts(segeval.run("model", first, protocol, raters=other_names)) == SHIFTED_COUNTS
        )


def test_omitted_interior_slice_is_reported():
    write_pair(reference=make_box([2, 3, 4, 6, 7, 8]))
    results = run_pair()
    assert results.rows[0]["ref_volume_ml"] == approx(6 * 16 * VOXEL_ML)
    assert "no contour on a slice within cord" in join_messages(results, "skipped_slices")
