"""Time each scoring feature on one core: python benchmarks/features.py [--peers] [DATA ...]

DATA is as for speed.py. Times are milliseconds per case from files to numbers, with no cache.
With --peers, the features that exacta has are timed beside it, and the values must agree.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import generated
import numpy as np
import peers
from jobs import JOBS, SHARED_METRICS
from speed import (
    check_agreement,
    list_pairs,
    measure_best_time,
    print_heading,
    print_row,
    time_segeval,
    use_one_core,
)

import segeval

COHORT_METRICS = [
    f"volume_{name}" for name in ("icc", "bias_ml", "loa_low_ml", "loa_high_ml", "cv")
]
SWEEP = [0.1, 0.3, 0.4, 0.6, 0.7]
FEATURES = {
    "Default metrics": {},
    "Overlap only": {"metrics": ["dice"]},
    "`surfel`": {"surface": {"method": "surfel"}},
    "`mesh`": {"surface": {"method": "mesh"}},
    "`corner`": {"surface": {"method": "corner"}},
    "`band`": {"surface": {"method": "band"}},
    "`slice_axis: 2`": {"surface": {"slice_axis": 2}},
    "`boundary_iou`": {"metrics": ["boundary_iou"]},
    "`apl`": {"metrics": ["apl"]},
    "`cldice`": {"metrics": ["cldice"]},
    "Lesion F1, Dice and HD95": {"metrics": ["lesion_f1", "lesion_dice", "lesion_hd95"]},
    "`lesion_nsd`": {"metrics": ["lesion_nsd"]},
    "The Betti errors": {"metrics": ["betti0_error", "betti1_error", "betti2_error"]},
    "Shifts and `signed_assd`": {"metrics": ["shift_superior", "face_superior", "signed_assd"]},
    "`extent: reference_range`": {"extent": "reference_range"},
    "Dice and the five cohort metrics": {"metrics": ["dice", *COHORT_METRICS]},
    "A plug-in of the counts": {"metrics": ["tversky"]},
    "A plug-in of the dense arrays": {"metrics": ["dense_dice"]},
    "`keep_largest` and `fill_holes`": {"postprocess": {"keep_largest": 1, "fill_holes": True}},
    "`close_mm: 3`": {"postprocess": {"close_mm": 3}},
    "`smooth_mm: 1`": {"postprocess": {"smooth_mm": 1}},
}
PROBABILITY_FEATURES = {
    "One channel of probabilities": {"prediction": {"kind": "probabilities"}},
    "`ece` and `brier`": {"prediction": {"kind": "probabilities"}, "metrics": ["ece", "brier"]},
    "`lesion_ap`": {"prediction": {"kind": "probabilities"}, "metrics": ["lesion_ap"]},
    "A sweep of 5 thresholds": {"prediction": {"kind": "probabilities", "sweep": SWEEP}},
}
# Feature → (exacta's function, the metrics that it defines as the feature's protocol does).
PEERS = {
    "Default metrics": JOBS["default"].peers["exacta"],
    "Overlap only": (peers.score_dice_with_exacta, ["dice"]),
    "`surfel`": JOBS["deepmind"].peers["exacta"],
    "`mesh`": (JOBS["mesh"].peers["exacta"][0], ["dice"]),
    "`cldice`": (peers.score_cldice_with_exacta, ["cldice"]),
    "One channel of probabilities": (peers.score_probabilities_with_exacta, SHARED_METRICS),
    "`ece` and `brier`": (peers.score_calibration_with_exacta, ["ece", "brier"]),
    "`lesion_ap`": (peers.score_detection_with_exacta, []),
    "A sweep of 5 thresholds": (
        partial(peers.score_probabilities_with_exacta, sweep=SWEEP),
        SHARED_METRICS,
    ),
}


@segeval.metric(better="higher", range=(0, 1))
def tversky(pair):
    c = pair.counts
    return c.tp / (c.tp + 0.3 * c.fp + 0.7 * c.fn)


@segeval.metric(better="higher", range=(0, 1))
def dense_dice(pair):
    prediction, reference = pair.arrays
    return 2 * (prediction & reference).sum() / (prediction.sum() + reference.sum())


def write_probability_cases(data, directory):
    """Write a binary probability map and reference for each case of `data`; return the directory."""
    for prediction, reference in list_pairs(data):
        p, r, spacing = peers.load_pair(prediction, reference)
        probabilities = np.float32(0.65) * (p > 0) + np.float32(0.35) * (r > 0)
        name = reference.name.split(".")[0]
        generated.write_pair(directory, name, probabilities, (r > 0).view(np.uint8), spacing)
    return str(directory)


def time_feature(name, protocol, data, with_peer):
    """Return the table cell of the feature `name` on `data`: its time, and optionally exacta's."""
    pairs = list_pairs(data)
    seconds, rows = time_segeval(data, protocol, cache=False)
    cell = f"{1000 * seconds / len(pairs):.0f}"
    if not with_peer:
        return cell
    function, shared_metrics = PEERS[name]
    load_pair = partial(peers.load_pair, keeps_floats=name in PROBABILITY_FEATURES)
    peer_seconds, peer_rows = measure_best_time(
        lambda: {
            (reference.name.split(".")[0], str(label)): scores
            for prediction, reference in pairs
            for label, scores in function(*load_pair(prediction, reference)).items()
        },
        min_repeats=2,
    )
    check_agreement(rows, peer_rows, shared_metrics, "exacta", JOBS["default"].tolerance)
    return (
        f"{cell}; exacta {1000 * peer_seconds / len(pairs):.0f}, **{peer_seconds / seconds:.1f}×**"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="*")
    parser.add_argument("--peers", action="store_true", help="beside exacta")
    arguments = parser.parse_args()
    use_one_core()
    with tempfile.TemporaryDirectory() as temp_directory:
        datasets = arguments.data or [
            str(generated.write_organs(Path(temp_directory, "generated")))
        ]
        probability_datasets = [
            write_probability_cases(data, Path(temp_directory, str(n)))
            for n, data in enumerate(datasets)
        ]
        print_heading(["Feature", *(Path(data).name for data in datasets)])
        for features, inputs in (
            (FEATURES, datasets),
            (PROBABILITY_FEATURES, probability_datasets),
        ):
            for name, protocol in features.items():
                if name in PEERS or not arguments.peers:
                    cells = [time_feature(name, protocol, d, arguments.peers) for d in inputs]
                    print_row([name, *cells])


if __name__ == "__main__":
    main()
