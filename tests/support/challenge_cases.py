"""Seeded cohorts for the official evaluators. benchmarks/official.py records their values."""

import json
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np
from scipy import ndimage

import segeval
from segeval.metrics.plugins import load_plugins

RECORDED_DIRECTORY = Path(__file__).parents[1] / "recorded"
CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"
SPACINGS = [(1, 1, 1), (0.75, 0.5, 2), (1.5, 1, 0.625)]
TOOTHFAIRY_LABELS = [*range(1, 19), *range(21, 29), *range(31, 39), *range(41, 49)]


class CohortSpec(NamedTuple):
    """Parameters of a generated cohort. `blobs` is the number of ellipsoids per case."""

    labels: list
    shape: tuple = (30, 26, 20)
    blobs: int = 9
    spacings: list = SPACINGS
    cases: int = 12


BRATS_SPEC = CohortSpec([1, 2, 3], (64, 56, 48), 22)
COHORT_SPECS = {
    **dict.fromkeys(
        ["brats2023-gli", "brats2023-men", "brats2023-met", "brats2024-ssa"], BRATS_SPEC
    ),
    **dict.fromkeys(["brats2024-gli", "brats2024-ped"], BRATS_SPEC._replace(labels=[1, 2, 3, 4])),
    "brats2024-met": CohortSpec([1, 2, 3, 4], (40, 36, 30), 30, SPACINGS[:1]),
    **dict.fromkeys(["isles22", "isles24", "autopet", "panoptica"], CohortSpec([1])),
    **dict.fromkeys(["picai", "picai-softmax"], CohortSpec([2, 3], blobs=3, cases=30)),
    **dict.fromkeys(["hecktor", "wmh17", "nnunet"], CohortSpec([1, 2])),
    "kits23": CohortSpec([1, 2, 3]),
    "totalsegmentator": CohortSpec([1, 2, 3], spacings=[(1.5, 1.5, 1.5)]),
    "toothfairy2": CohortSpec(TOOTHFAIRY_LABELS, blobs=30, cases=3),
    "flare22": CohortSpec(list(range(1, 14)), blobs=16, cases=6),
    "synapse": CohortSpec(list(range(1, 9)), cases=6),
}


def _fill_ellipsoid(labels, label, centre, radii):
    grid = np.ogrid[tuple(map(slice, labels.shape))]
    labels[sum(((g - c) / r) ** 2 for g, c, r in zip(grid, centre, radii, strict=True)) <= 1] = (
        label
    )


def make_random_pair(rng, spec):
    """Return `(prediction, reference)` label maps of clustered ellipsoids.

    The prediction has translated, rescaled, missed, split and false-positive ellipsoids.
    """
    prediction, reference = np.zeros((2, *spec.shape), np.uint8)
    centre = rng.integers(spec.shape)
    for _ in range(spec.blobs):
        is_near = rng.random() < 0.55
        centre = centre + rng.integers(-5, 6, 3) if is_near else rng.integers(spec.shape)
        label, radii, error_sample = rng.choice(spec.labels), rng.uniform(0.7, 5, 3), rng.random()
        if error_sample > 0.15:
            _fill_ellipsoid(reference, label, centre, radii)
        if error_sample < 0.85:
            _fill_ellipsoid(
                prediction, label, centre + rng.integers(-1, 2, 3), radii * rng.uniform(0.7, 1.3)
            )
        if 0.6 < error_sample < 0.8:
            prediction[centre[0] % spec.shape[0]] = 0
    return prediction, reference


def make_detection_map(rng, mask):
    """Assign each 26-connected component of `mask` a random confidence from 0.05 to 1."""
    components, component_count = ndimage.label(mask, np.ones((3, 3, 3)))
    return np.append(0, rng.integers(1, 21, component_count) / 20).astype(np.float32)[components]


def save_case(directory, name, prediction, reference, spacing):
    for side, array in (("prediction", prediction), ("reference", reference)):
        (directory / side).mkdir(parents=True, exist_ok=True)
        nib.save(
            nib.Nifti1Image(array, np.diag([*spacing, 1.0])), directory / side / f"{name}.nii.gz"
        )


def write_cohort(name, directory, seed=0):
    """Write the cohort of challenge `name`, and return its prediction and reference directories.

    In cohorts of more than 6 cases, except wmh17, case 0 has an empty prediction, case 1 an empty
    reference, and case 2 both.
    """
    spec, rng = COHORT_SPECS[name], np.random.default_rng([seed, *name.encode()])
    for index in range(spec.cases):
        prediction, reference = make_random_pair(rng, spec)
        if spec.cases > 6 and name != "wmh17":
            prediction *= index not in (0, 2)
            reference *= index not in (1, 2) and not ("picai" in name and index % 3 == 1)
        if name == "picai":
            prediction = make_detection_map(rng, prediction)
        elif name == "wmh17":  # its thresholds work only on floats, which its references are
            reference = reference.astype(np.float32)
        elif name == "picai-softmax":
            prediction = ndimage.gaussian_filter(make_detection_map(rng, prediction), 0.8)
        save_case(
            directory,
            f"c{index:02}",
            prediction,
            reference,
            spec.spacings[index % len(spec.spacings)],
        )
    return directory / "prediction", directory / "reference"


def run_segeval(name, predictions, references):
    """Run segeval with the preset, or the plug-in and protocol file, of challenge `name`."""
    if (plugin := CONFIG_DIRECTORY / f"{name}.py").exists():
        with load_plugins([plugin]):
            return segeval.run(
                predictions, references, plugin.with_suffix(".yaml"), jobs=1, cache=False
            )
    froc_metrics = ["lesion_recall_at_0.1fp", "lesion_recall_at_0.5fp"]
    picai_protocol = {
        "preset": "picai",
        "metrics": [*segeval.load_protocol(preset="picai").metrics, *froc_metrics],
    }
    matching_metrics = [
        "matched_dice",
        "matched_hd95",
        "pq",
        "sq",
        "rq",
        "lesion_tp",
        "lesion_fp",
        "lesion_fn",
    ]
    protocol = {
        "picai": picai_protocol,
        "picai-softmax": picai_protocol | {"prediction": {"candidates": "peaks"}},
        "panoptica": {"preset": name, "metrics": matching_metrics},
    }.get(name, {"preset": name})
    return segeval.run(predictions, references, protocol, jobs=1, cache=False)


def compute_differences(results, official):
    """Map `(case, structure, metric)` to official − segeval, or to inf if only one value is None."""
    rows = {(row["case"], row["structure"]): row for row in results.rows}
    for name, structure_statistics in results.statistics.structures.items():
        rows["cohort", name] = {
            metric: estimate.value
            for metric, estimate in (structure_statistics.cohort or {}).items()
        }
    deltas = {}
    for case, structures in official.items():
        for name, values in structures.items():
            for metric, expected in values.items():
                actual = rows[case, name][metric]
                is_one_sided = (actual is None) != (expected is None)
                deltas[case, name, metric] = (
                    np.inf if is_one_sided else (expected or 0) - (actual or 0)
                )
    return deltas


def load_recorded(name):
    """Load the official values that benchmarks/official.py recorded for `name`."""
    return json.loads((RECORDED_DIRECTORY / f"{name}.json").read_bytes())


def make_lesion_example():
    """Return `(prediction, reference)` with a shifted, a missed and a tiny lesion, and one FP voxel."""
    prediction, reference = np.zeros((2, 40, 40, 40), np.uint8)
    reference[4:10, 4:10, 4:10] = reference[25:30, 25:30, 25:30] = reference[4:6, 30:32, 30:32] = 3
    prediction[5:11, 4:10, 4:10] = prediction[35, 5, 5] = prediction[4:6, 30:32, 30:32] = 3
    return prediction, reference


def make_softmax_example(seed=0, channels=4, shape=(14, 12, 9)):
    """Return probabilities of shape `(channels, *shape)`, and the labels they are correlated with."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(channels, size=shape).astype(np.uint8)
    odds = np.exp(
        rng.normal(size=(channels, *shape)) + 2 * np.moveaxis(np.eye(channels)[labels], -1, 0)
    )
    return (odds / odds.sum(axis=0)).astype(np.float32), labels
