"""Tests that `run` and `apply` read the same labels after post-processing."""

import numpy as np
import pytest
from scipy import ndimage

import segeval
from tests.support.helpers import CUBE, make_block
from tests.tuning.test_apply import ISLAND, KEEP_LARGEST, load_array, score_without_raw


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "structures",
    [{"a": "*"}, {"a": [1, 2], "b": [2, 3]}, {"a": [1, 2, 3], "b": [2, 3]}],
    ids=["single", "overlapping", "nested"],
)
def test_instance_labels_of_the_output_equal_those_of_the_run(study, structures, seed):
    noise = np.random.default_rng(seed).normal(size=(4, 12, 11, 10))
    fields = ndimage.gaussian_filter(noise, (0, 1, 1, 1))
    fields[0] += 0.1
    prediction = fields.argmax(axis=0).astype(np.uint8)
    study.add(prediction, np.roll(prediction, 1, axis=0))
    plain = {
        "structures": structures,
        "lesions": {"instances": "labels", "erase_voxels": seed},
        "metrics": ["pq", "lesion_f1"],
        "include_background": True,
    }
    protocol = plain | {"postprocess": {"smooth_mm": 1, "close_mm": 2, "keep_largest": 1}}
    assert segeval.apply(study.predictions, protocol, study.out)["complete"]
    expected = score_without_raw(study.out, study.references, plain)
    assert score_without_raw(*study.directories, protocol) == expected


def test_threshold_adds_an_instance_to_an_empty_prediction(study):
    study.add((0.4 * CUBE).astype(np.float32), CUBE)
    protocol = {
        "prediction": {"kind": "probabilities"},
        "lesions": {"instances": "labels"},
        "structures": {"a": 1},
        "metrics": ["pq"],
    }
    results = segeval.run(*study.directories, protocol | {"postprocess": {"threshold": 0.3}})
    assert results.flat()["pq"] == 1
    assert segeval.tune(*study.directories, protocol, metric="pq")["held_out"]["before"] == 0


def test_removed_label_does_not_join_lesions(study):
    lesions = make_block(np.s_[1:3, 1:3, 1:3]) + make_block(np.s_[7:9, 1:3, 1:3])
    bridge, largest = make_block(np.s_[3:7, 1, 1]), make_block(np.s_[1:4, 8:11, 8:11])
    study.add(lesions + 2 * (bridge + largest), lesions + 2 * largest)
    structures = {
        "a": {"reference": 1, "lesions": {"joined_by": 2}},
        "b": {"reference": 2} | KEEP_LARGEST,
    }
    protocol = {"structures": structures, "metrics": ["lesion_f1"]}
    assert [row["lesion_f1"] for row in segeval.run(*study.directories, protocol).rows] == [1, 1]


def test_structures_are_numbered_by_the_reference_names(study):
    study.add(2 * (CUBE + ISLAND), 3 * CUBE)
    protocol = KEEP_LARGEST | {
        "structures": {"organ": "liver"},
        "reference": {"names": {3: "liver"}},
        "prediction": {"names": {2: "liver"}},
    }
    assert segeval.run(*study.directories, protocol).flat()["dice"] == 1
    segeval.apply(study.predictions, protocol, study.out)
    assert np.array_equal(load_array(study.out / "a.nii.gz"), 2 * CUBE)


def test_apply_reports_structures_without_label_numbers(study):
    study.add(CUBE + ISLAND, CUBE)
    protocol = KEEP_LARGEST | {"structures": {"organ": "liver"}}
    applied = segeval.apply(study.predictions, protocol, study.out)
    assert not applied["written"] and "prediction.names" in applied["findings"][0]["message"]


def test_steps_assign_no_label_that_relabel_replaces(study):
    study.add(CUBE + 2 * ISLAND, CUBE + 2 * ISLAND)
    plain = {"structures": {"a": [1, 2], "b": [2, 3]}, "prediction": {"relabel": {3: 1}}}
    protocol = plain | KEEP_LARGEST
    segeval.apply(study.predictions, protocol, study.out)
    expected = score_without_raw(study.out, study.references, plain)
    assert score_without_raw(*study.directories, protocol) == expected
