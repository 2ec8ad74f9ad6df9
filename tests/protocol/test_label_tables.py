"""Label tables, label ranges and wildcards in protocols."""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

import segeval
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    join_messages,
    make_block,
    require_dataset,
    run_cli,
)
from tests.support.try_lines import run_with_fixes, save_array

SECOND_ORGAN = make_block(np.s_[8:11, 8:11, 8:11])
EXPECTED_DICE = {"Left-Kidney": 0.75, "liver": 1}


def write_label_table(directory, kind, names):
    """Name the labels of a.nii.gz in `directory`, in the label table format `kind`."""
    texts = {
        "FreeSurferColorLUT.txt": "#No. Label Name: R G B A\n\n0 Unknown 0 0 0 0\n"
        + "".join(f"{n:<4}{name:<30}10 20 30 0\n" for n, name in names.items()),
        "dseg.tsv": "index\tname\tcolor\n"
        + "".join(f'{n}\t"{name}"\t#00ff00\n' for n, name in names.items()),
        "labels.txt": '# ITK-SnAP Label Description File\n 0 0 0 0 0 0 0 "Clear Label"\n'
        + "".join(f'  {n}  255 0 0  1 1 1  "{name}"\n' for n, name in names.items()),
    }
    if kind in texts:
        return Path(directory, kind).write_text(texts[kind])
    xml = "".join(
        f'<Label Key="{n}" Red="0.0"><![CDATA[{name}]]></Label>\n' for n, name in names.items()
    )
    for path in Path(directory).glob("*.nii.gz"):
        image = nib.load(path)
        image = nib.Nifti1Image(np.asarray(image.dataobj), image.affine)
        content = (
            f"<CaretExtension><VolumeInformation Index='0'><LabelTable>{xml}</LabelTable></CaretExtension>"
            + " " * 200
        )
        image.header.extensions.append(nib.nifti1.Nifti1Extension(0, content.encode()))
        nib.save(image, path)
    return None


def get_dice_by_structure(results):
    return {row["structure"]: row["dice"] for row in results.rows}


def write_pair(prediction_labels=(1, 2)):
    save_array(
        "preds/a.nii.gz",
        prediction_labels[0] * CUBE_SHIFTED_X + prediction_labels[1] * SECOND_ORGAN,
    )
    save_array("refs/a.nii.gz", CUBE + 2 * SECOND_ORGAN)


TABLE_KINDS = ["FreeSurferColorLUT.txt", "dseg.tsv", "labels.txt", "header"]


@pytest.mark.parametrize("kind", TABLE_KINDS)
def test_table_names_labels_in_run_gate_and_init(kind):
    write_pair()
    write_label_table("refs", kind, {1: "Left-Kidney", 2: "liver", 9: "unused"})
    assert get_dice_by_structure(run_with_fixes()) == EXPECTED_DICE
    assert (
        run_cli(
            "gate", "segeval-results", "--set", "gates={metric: dice, structure: liver, min: 0.9}"
        ).code
        == 0
    )
    assert run_cli("init", "refs").code == 0
    assert get_dice_by_structure(segeval.run("preds", "refs", "protocol.yaml")) == EXPECTED_DICE
    assert get_dice_by_structure(segeval.run("preds", "refs", {"reference": {"names": {}}})) == {
        "1": 0.75,
        "2": 1,
    }


@pytest.mark.parametrize("kind", TABLE_KINDS)
@pytest.mark.parametrize(
    "structures",
    [None, {"Left-Kidney": None, "liver": {"tolerance_mm": 1}}, {"Left-Kidney": 1, "liver": 2}],
)
def test_two_numberings_pair_by_name(kind, structures):
    write_pair(prediction_labels=(2, 7))
    write_label_table("refs", kind, {1: "Left-Kidney", 2: "liver"})
    write_label_table("preds", kind, {2: "left_kidney", 7: "Liver", 1: "lung"})
    results = segeval.run("preds", "refs", {"structures": structures}, out="out")
    assert get_dice_by_structure(results) == EXPECTED_DICE
    assert segeval.run("preds", "refs", "out/protocol.yaml").rows == results.rows


def test_label_table_conflict_scores_zero():
    write_pair()
    write_label_table("refs", "dseg.tsv", {1: "kidney", 2: "liver"})
    write_label_table("preds", "dseg.tsv", {1: "lung", 5: "kidney", 2: "liver"})
    results = segeval.run("preds", "refs")
    assert get_dice_by_structure(results) == {"kidney": 0, "liver": 1}
    assert "lung" in join_messages(results, "unused_labels")


def test_duplicate_name_and_unlisted_label():
    write_pair()
    for directory in ("preds", "refs"):
        write_label_table(directory, "dseg.tsv", {1: "hippo", 2: "hippo"})
    assert get_dice_by_structure(run_with_fixes()) == {"hippo 1": 0.75, "hippo 2": 1}
    write_pair(prediction_labels=(5, 2))
    write_label_table("refs", "dseg.tsv", {1: "kidney"})
    write_label_table("preds", "dseg.tsv", {5: "kidney"})
    assert get_dice_by_structure(run_with_fixes()) == {"kidney": 0.75, "2": 1}


def test_prediction_table_alone_is_unused():
    write_pair()
    write_label_table("preds", "dseg.tsv", {1: "liver", 2: "kidney"})
    assert get_dice_by_structure(run_with_fixes()) == {"1": 0.75, "2": 1}


def test_inconsistent_numbering_is_error():
    write_pair()
    write_label_table("refs", "header", {1: "kidney", 2: "liver"})
    save_array("more/b.nii.gz", 2 * CUBE)
    save_array("preds/b.nii.gz", CUBE)
    write_label_table("more", "header", {2: "kidney", 1: "liver"})
    Path("more/b.nii.gz").rename("refs/b.nii.gz")
    assert segeval.run("preds", "refs").statistics.unscored == ["b"]


def test_conflicting_tables_get_one_suggestion_each():
    write_pair()
    write_label_table("refs", "dseg.tsv", {1: "Left-Kidney", 2: "liver"})
    write_label_table("refs", "labels.txt", {1: "a", 2: "b"})
    assert get_dice_by_structure(run_with_fixes(steps=1)) == EXPECTED_DICE
    assert get_dice_by_structure(run_with_fixes(steps=1, choice=1)) == {"a": 0.75, "b": 1}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("index\tname\n1\ta\n1\tb\n", "both 'a' and 'b'"),
        ("1 a b c\n", "an unknown format"),
        ("", "names no label"),
    ],
)
def test_invalid_table_is_named(text, cause):
    Path("t.tsv").write_text(text)
    with pytest.raises(segeval.ProtocolError, match=f"t.tsv.*{cause}"):
        segeval.load_protocol({"reference": {"names": "t.tsv"}})


def test_table_path_is_relative_to_protocol():
    Path("study").mkdir()
    Path("study/t.csv").write_text(
        "\ufeffLabels of 2026\r\n\r\nName;ID\r\nliver;3\r\n;\r\n", "utf-8"
    )
    Path("study/p.yaml").write_text("reference: {names: t.csv}")
    assert segeval.load_protocol("study/p.yaml").reference.names == {3: "liver"}


def test_organ_files_against_named_label_map():
    save_array("refs/a.nii.gz", CUBE + 2 * SECOND_ORGAN)
    write_label_table("refs", "header", {1: "Left-Kidney", 2: "liver"})
    save_array("preds/a/left_kidney.nii.gz", CUBE_SHIFTED_X)
    save_array("preds/a/liver.nii.gz", SECOND_ORGAN)
    assert get_dice_by_structure(run_with_fixes()) == EXPECTED_DICE
    assert get_dice_by_structure(segeval.run("preds/a", "refs/a.nii.gz")) == EXPECTED_DICE


def test_totalsegmentator_table():
    directory = require_dataset("small-ct")
    named = get_dice_by_structure(segeval.run(directory / "prediction", directory / "reference"))
    prediction, reference = (
        np.asarray(nib.load(next((directory / side).iterdir())).dataobj) == 5
        for side in ("prediction", "reference")
    )
    assert named["liver"] == pytest.approx(
        2 * (prediction & reference).sum() / (prediction.sum() + reference.sum())
    )


def test_label_ranges():
    protocol = segeval.load_protocol({"structures": {"vertebrae": "1-10", "some": ["2-3", 7]}})
    assert [s.reference for s in protocol.structures.values()] == [tuple(range(1, 11)), (2, 3, 7)]
    assert list(segeval.load_protocol({"structures": "3-5"}).structures) == ["3", "4", "5"]
    for text in ("5-1", "1-999999999"):
        with pytest.raises(segeval.ProtocolError, match="should be ascending"):
            segeval.load_protocol({"structures": {"a": text}})


def test_wildcards_and_custom_names_in_organ_directories():
    for side, mask in (("preds", CUBE_SHIFTED_X), ("refs", CUBE)):
        for name, organ in {
            "Parotid-Lt": mask,
            "Lens-Lt": SECOND_ORGAN,
            "Parotid-Rt": 1 - CUBE,
            "Brain": mask,
        }.items():
            save_array(f"{side}/a/{name}.nii.gz", organ)
    results = segeval.run(
        "preds", "refs", {"structures": {"left": "*Lt*", "brain": {"tolerance_mm": 0.5}}}
    )
    assert get_dice_by_structure(results) == {"brain": 0.75, "left": pytest.approx(75 / 91)}
    assert results.statistics.structures["brain"].tolerance_mm == 0.5


def test_dataset_json_supplies_missing_structure_label():
    write_pair()
    Path("dataset.json").write_text(
        json.dumps({"labels": {"background": 0, "kidney": 1, "all": [1, 2]}})
    )
    keys = {"structures": {"kidney": {"tolerance_mm": 1}, "all": None, "2": {"tolerance_mm": 3}}}
    assert get_dice_by_structure(segeval.run("preds", "refs", keys)) == {
        "kidney": 0.75,
        "all": pytest.approx(75 / 91),
        "2": 1,
    }
