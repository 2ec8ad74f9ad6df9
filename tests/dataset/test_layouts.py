"""Dataset layouts: organ directories, patterns, manifests and nnU-Net folds."""

import json
import shutil

import numpy as np
import pytest
from pytest import approx

import segeval
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    EMPTY,
    join_messages,
    make_affine,
    make_block,
    require_dataset,
    run_cli,
    save_nifti,
)

MANIFEST = "case,patient,site\n007,p1,north\nb,p1,south\nc,p2,south\n"


def write_organs(directory, **masks):
    for name, mask in masks.items():
        save_nifti(directory / "a" / f"{name}.nii.gz", mask)


def get_status_and_dice(results):
    return {row["structure"]: (row["status"], row["dice"]) for row in results.rows}


def test_overlaps_are_kept(study):
    for directory in study.directories:
        write_organs(directory, a=CUBE, b=CUBE_SHIFTED_X)
    assert get_status_and_dice(study.run()) == {"a": ("ok", 1), "b": ("ok", 1)}


def test_missing_reference_file_differs_from_empty(study):
    write_organs(study.references, Left_Lung=CUBE, empty=EMPTY, forgotten=CUBE)
    write_organs(study.predictions, **{"left-lung": CUBE}, empty=CUBE, extra=CUBE)
    assert get_status_and_dice(study.run()) == {
        "Left_Lung": ("ok", 1),
        "empty": ("spurious", 0),
        "extra": ("not_annotated", None),
        "forgotten": ("missed", 0),
    }


def test_aliases_and_unions_against_label_map(study):
    single_voxel = make_block(np.s_[9, 9, 9])
    write_organs(study.references, Hepar=CUBE, tumour=single_voxel)
    study.add(CUBE + 2 * single_voxel, None)
    with pytest.raises(segeval.UsageError, match="structures"):
        study.run()
    rows = study.run(structures={"liver": [1, "hepar"], "tumour": 2, "whole": [1, 2]}).rows
    assert [(row["dice"], row["tp"]) for row in rows] == [(1, 64), (1, 1), (1, 65)]


def test_real_organ_directories_equal_label_map():
    directories = (
        require_dataset("head-neck-per-organ/prediction"),
        require_dataset("head-neck-per-organ/reference"),
    )
    merged = require_dataset("head-neck/prediction"), require_dataset("head-neck/reference")
    keys = {"structures": {"Cochlea-Rt": 21}}  # the highest id, which no other overwrites
    expected = [
        row
        for row in segeval.run(*merged, keys).rows
        if row["case"] in ("0522c0014", "TCGA-CV-5977")
    ]
    for predictions in (directories[0], merged[0]):  # NIfTI stores the spacing as float32
        rows = segeval.run(predictions, directories[1], keys).rows
        assert rows == [approx(row) for row in expected]


@pytest.mark.parametrize(
    ("pattern", "path"),
    [
        ("{case}/segmentation.nii.gz", "s1_t2/segmentation.nii.gz"),
        ("{case}/{case}-seg.nii.gz", "s1_t2/s1_t2-seg.nii.gz"),
        ("sub-{sub}/ses-{ses}/*/sub-{sub}_*dseg.nii.gz", "sub-s1/ses-t2/anat/sub-s1_x_dseg.nii.gz"),
    ],
)
def test_filename_patterns(study, pattern, path):
    save_nifti(study.references / path, CUBE)
    save_nifti((study.references / path).with_name("imaging.nii.gz"), CUBE * 0.3)
    (row,) = segeval.run(
        study.add(CUBE_SHIFTED_X, None, "s1_t2").predictions, study.references / pattern
    ).rows
    assert (row["case"], row["dice"]) == ("s1_t2", 0.75)


def run_with_manifest(study, text, **protocol):
    study.add(CUBE, CUBE, "007").add(CUBE_SHIFTED_X, CUBE, "b").add(EMPTY, CUBE, "c").add(
        EMPTY, CUBE, "unlisted"
    )
    (study.root / "m.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return segeval.run(*study.directories, protocol, manifest=study.root / "m.csv")


@pytest.mark.parametrize(
    "text",
    [
        MANIFEST,
        "\ufeff" + MANIFEST.replace(",", ";").replace("\n", "\r\n"),
        "Cohort, 2026\n\n" + MANIFEST.replace(",", "\t").replace("case", "Case ID") + "\t\t\n",
        "sep=;\n"
        + MANIFEST.replace(",", " ; ").replace("007", '="007"').replace("p2 ; south", "p2;South;"),
        MANIFEST.replace("\nb,", "\nb.nii.gz,").replace("\n", "\r"),
    ],
)
def test_manifest_selects_and_groups(study, text):
    results = run_with_manifest(study, text, aggregate={"subgroups": "site"})
    assert [(row["case"], row["patient"], row["site"]) for row in results.rows] == [
        ("007", "p1", "north"),
        ("b", "p1", "south"),
        ("c", "p2", "south"),
    ]
    assert {
        site: group["macro"]["dice"] for site, group in results.summary["groups"]["site"].items()
    } == {"north": 1, "south": 0.375}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("case\n7\n", "drop the zeros of '007'"),
        ("case\nb\nb\n", "line 3: repeats case 'b'"),
        ("name,site\nb,x\n", "no column headed 'case'"),
        ("case,site\nb,x,y\n", "under no heading"),
        ("case,dice\nb,1\n", "Rename it"),
        ("case,site\nb,Zürich\n".encode("cp1252"), "CSV UTF-8"),
    ],
)
def test_invalid_manifests(study, text, cause):
    with pytest.raises(segeval.UsageError, match=cause):
        run_with_manifest(study, text)


def test_manifest_lists_files(study):
    text = "case,prediction,reference\nx,b.nii.gz,refs/007.nii.gz\ny,,refs/c.nii.gz\n"
    assert [(row["status"], row["dice"]) for row in run_with_manifest(study, text).rows] == [
        ("ok", 0.75),
        ("missing", 0),
    ]


DATASET_JSON = {"labels": {"background": 0, "whole": [1, 2], "core": [2], "rim": 1, "ignore": 3}}


def test_reference_dataset_json_defines_structures(study):
    (study.root / "dataset.json").write_text(json.dumps(DATASET_JSON))
    study.add(
        2 * CUBE_SHIFTED_X, 2 * CUBE + 3 * (CUBE_SHIFTED_X & ~CUBE) + make_block(np.s_[0, 0, 0])
    )
    result = study.run_cli("--nnunet-summary")
    results = segeval.load_results(study.out)
    assert [(row["structure"], row["tp"], row["fp"]) for row in results.rows] == [
        ("core", 48, 0),
        ("rim", 0, 0),
        ("whole", 48, 0),
    ]
    assert "3 regions and the ignore label 3" in result.err
    summary = json.loads((study.out / "nnunet_summary.json").read_text())
    assert list(summary["mean"]) == ["(1, 2)", "(2,)", "1"]
    assert summary["metric_per_case"][0]["metrics"]["(2,)"] == {
        "Dice": 96 / 112,
        "FN": 16,
        "FP": 0,
        "IoU": 0.75,
        "TN": 12**3 - 80,
        "TP": 48,
        "n_pred": 48,
        "n_ref": 64,
    }
    assert summary["foreground_mean"]["Dice"] == approx((96 / 112 + 96 / 113) / 3)
    assert study.run_cli("--nnunet-summary").code == 0
    assert study.run(structures={"mine": 1}).table.structures == ["mine"]


def test_prediction_dataset_json_only_supplies_names(study):
    (study.predictions / "dataset.json").write_text(json.dumps(DATASET_JSON))
    results = study.add(CUBE, CUBE + 3 * make_block(np.s_[9, 9, 9])).run()
    assert get_status_and_dice(results) == {"rim": ("ok", 1), "3": ("missed", 0)}
    assert results.protocol.ignore_label is None


@pytest.fixture
def nnunet_study(study):
    for fold, names in {"0": "ab", "1": "cd", "all": "abcd"}.items():
        for name in names:
            save_nifti(
                study.predictions / f"fold_{fold}/validation/{name}.nii.gz",
                CUBE_SHIFTED_X if fold == "1" else CUBE,
            )
            study.add(None, CUBE, name)
    return study


def test_folds_are_combined(nnunet_study):
    results = nnunet_study.run()
    assert [(row["fold"], row["dice"]) for row in results.rows] == [
        ("0", 1),
        ("0", 1),
        ("1", 0.75),
        ("1", 0.75),
    ]
    assert results.summary["groups"]["fold"]["1"]["macro"]["dice"] == 0.75
    save_nifti(nnunet_study.predictions / "fold_1/validation/a.nii.gz", CUBE)
    with pytest.raises(segeval.UsageError, match="both claim case 'a'"):
        nnunet_study.run()


def test_single_fold_covers_only_its_cases(nnunet_study):
    fold = nnunet_study.predictions / "fold_1"
    assert segeval.run(fold, nnunet_study.references).summary["cases"]["missing"] == 2
    splits = nnunet_study.root / "splits_final.json"
    splits.write_text(json.dumps([{"val": ["a", "b"]}, {"val": ["c", "d"]}]))
    (fold / "validation/d.nii.gz").unlink()
    for directory in (fold, fold / "validation"):
        assert [row["status"] for row in segeval.run(directory, nnunet_study.references).rows] == [
            "ok",
            "missing",
        ]
    splits.write_text(json.dumps([{"val": ["c", "d"]}, {"val": ["a", "b"]}]))
    with pytest.raises(segeval.UsageError, match="does not hold out c"):
        segeval.run(fold, nnunet_study.references)


def test_init_writes_runnable_protocol_without_overwriting(study):
    study.add(CUBE, CUBE + 4 * make_block(np.s_[9, 9, 9]), spacing=(1, 1, 2.5)).add(CUBE, CUBE, "b")
    assert run_cli("init", study.references).code == 0
    text = (study.root / "protocol.yaml").read_text("utf-8")
    assert "1 × 1 × 2.5" in text and "in 1 case" in text
    assert segeval.run(*study.directories, "protocol.yaml").rows == study.run().rows
    assert run_cli("init", study.references).code == 2
    assert (study.root / "protocol.yaml").read_text("utf-8") == text


def test_check_lists_all_problems(study):
    study.add(CUBE, CUBE, "fine", (2, 2, 2)).add(None, CUBE, "lonely", (2, 2, 2)).add(
        CUBE, None, "extra"
    )
    study.add(CUBE * 1.5, np.ones_like(CUBE), "soft", (2, 2, 3)).add(9 * CUBE, EMPTY, "blank").add(
        CUBE, CUBE, "moved", (3, 3, 3)
    )
    save_nifti(study.predictions / "moved.nii.gz", CUBE, make_affine((3, 3, 3), (50, 0, 0)))
    shallow = {(f.case, f.code) for f in segeval.check(*study.directories)}
    assert shallow == {
        ("lonely", "missing_prediction"),
        ("extra", "no_reference"),
        ("moved", "bad_input"),
        ("blank", "placeholder_spacing"),
    }
    assert {(f.case, f.code) for f in segeval.check(*study.directories, deep=True)} - shallow == {
        ("soft", "bad_input"),
        ("soft", "cut_by_edge"),
        ("blank", "empty_reference"),
        ("blank", "stray_labels"),
    }
    assert run_cli("check", *study.directories).code == 3
    save_nifti(study.predictions / "fine.nii", CUBE)
    result = run_cli("check", *study.directories)
    assert (result.code, "both claim" in result.err, "origins differ" in result.err) == (
        2,
        True,
        True,
    )
    assert not join_messages(segeval.run(study.references, study.references), "bad_input")


def test_misplaced_nnunet_directories(tmp_path):
    for directory in ("raw/labelsTr", "raw/imagesTr", "model/fold_0/validation", "preds"):
        save_nifti(tmp_path / directory / "a.nii.gz", CUBE)
    assert "was given as the references" in run_cli("run", "raw/labelsTr", "model").err
    assert "root of an nnU-Net data set" in run_cli("run", "preds", "raw").err
    assert "Check the order" in run_cli("run", "raw/labelsTr", "preds").err


def test_missing_file_is_not_resolved_beside_manifest(study):
    study.add(CUBE_SHIFTED_X, CUBE, "a").add(None, CUBE, "b")
    manifest = study.references / "m.csv"
    manifest.write_text("case,prediction,reference\na,a.nii.gz,a.nii.gz\nb,b.nii.gz,b.nii.gz\n")
    assert [row["dice"] for row in segeval.run(*study.directories, manifest=manifest).rows] == [
        0.75,
        0,
    ]
    (study.predictions / "a.nii.gz").unlink()
    with pytest.raises(segeval.UsageError, match="the prediction is the reference"):
        segeval.run(*study.directories, manifest=manifest)


def test_skipped_reference_kinds_are_reported(study):
    study.add(CUBE, CUBE, "a")
    for name in ("a.npy", "b.npy"):
        np.save(study.references / name, CUBE)
    save_nifti(study.references / "c" / "liver.nii.gz", CUBE)
    message = join_messages(study.run(), "passed_over")
    assert ("a.npy" in message, "b.npy" in message, f"{study.references / 'c'}." in message) == (
        False,
        True,
        True,
    )


def test_model_directory_with_one_fold_is_incomplete(nnunet_study):
    (nnunet_study.root / "splits_final.json").write_text(
        '[{"val": ["a", "b"]}, {"val": ["c", "d"]}]'
    )
    shutil.rmtree(nnunet_study.predictions / "fold_1")
    assert [row["status"] for row in nnunet_study.run().rows] == ["ok", "ok", "missing", "missing"]
    assert segeval.run(nnunet_study.predictions / "fold_0", nnunet_study.references).complete


def test_unfinished_folds_are_missing(tmp_path):
    for case in "abc":
        save_nifti(tmp_path / "data/gt_segmentations" / f"{case}.nii.gz", CUBE)
    (tmp_path / "data/splits_final.json").write_text(
        json.dumps([{"val": [case]} for case in "abc"])
    )
    save_nifti(tmp_path / "model/fold_0/validation/a.nii.gz", CUBE)
    (tmp_path / "model/fold_1").mkdir()
    for _ in range(2):
        rows = segeval.run("model", "data/gt_segmentations").rows
        assert [(row["fold"], row["status"]) for row in rows] == [
            ("0", "ok"),
            ("1", "missing"),
            ("2", "missing"),
        ]
        (tmp_path / "model/fold_1/validation").mkdir(exist_ok=True)


def test_unicode_variants_are_one_patient(study):
    results = run_with_manifest(study, "case,patient\n007,Ren\u00e9\nb,rene\u0301\nc,Rene\n")
    assert [row["patient"] for row in results.rows] == ["René", "René", "Rene"]
