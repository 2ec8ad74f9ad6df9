"""Time Betti errors and calibration: python benchmarks/soft_and_topology.py

$SEGEVAL_DATA is the directory of the public data sets.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage
from skimage.measure import euler_number
from speed import list_pairs, use_one_core

import segeval

DATA = Path(os.environ["SEGEVAL_DATA"])
BETTI_METRICS = ["betti0_error", "betti1_error", "betti2_error"]
CHANNELS, SLICES = 14, 150


def time_call(call, *arguments):
    start = time.perf_counter()
    return call(*arguments), time.perf_counter() - start


def compute_dense_betti_errors(prediction, reference):
    """Compute Betti errors with SciPy and scikit-image, cropping to each label's box for speed."""
    betti_numbers = []
    for path in (prediction, reference):
        labels, betti_by_label = np.asarray(nib.load(path).dataobj), {}
        for label, box in enumerate(ndimage.find_objects(labels.T), 1):
            if box:
                mask = np.pad(labels.T[box] == label, 1)
                components = ndimage.label(mask, np.ones((3, 3, 3)))[1]
                cavities = ndimage.label(~mask)[1] - 1
                betti_by_label[str(label)] = np.array(
                    [components, components + cavities - euler_number(mask, 3), cavities]
                )
        betti_numbers.append(betti_by_label)
    return {
        n: abs(betti_numbers[0].get(n, 0) - betti_numbers[1].get(n, 0)).tolist()
        for n in betti_numbers[0] | betti_numbers[1]
    }


def compute_betti_errors(prediction, reference):
    rows = segeval.evaluate(prediction, reference, protocol={"metrics": BETTI_METRICS})
    return {name: [row[error] for error in BETTI_METRICS] for name, row in rows.items()}


def time_topology():
    for name in ("head-neck", "brain-tissue", "whole-body", "prostate-zones"):
        cases = list_pairs(str(DATA / name))[:3]
        compute_betti_errors(*cases[0])
        (actual, segeval_seconds), (expected, baseline_seconds) = (
            time_call(list, (call(*case) for case in cases))
            for call in (compute_betti_errors, compute_dense_betti_errors)
        )
        assert actual == expected
        print(
            f"Betti errors, {name}: {segeval_seconds:.3f} s against {baseline_seconds:.3f} s, "
            f"{baseline_seconds / segeval_seconds:.1f}×"
        )


def write_softmax_ct(directory, is_compressed):
    """Write a softmax with noise in every voxel, from a real prediction's labels modulo `CHANNELS`."""
    images = [nib.load(path) for path in list_pairs(str(DATA / "head-neck"))[0]]
    prediction, reference = (np.asarray(image.dataobj)[..., :SLICES] % CHANNELS for image in images)
    rng, probabilities = (
        np.random.default_rng(0),
        np.empty((CHANNELS, *prediction.T.shape), np.float32),
    )
    for label, channel in enumerate(probabilities):
        smoothed_mask = ndimage.uniform_filter((label == prediction.T).astype(np.float32), 3)
        np.exp(12 * smoothed_mask + rng.standard_normal(channel.shape, np.float32), out=channel)
    probabilities /= probabilities.sum(axis=0)
    for name, labels in (("p", probabilities.argmax(axis=0).T), ("r", reference)):
        nib.save(
            nib.Nifti1Image(labels.astype(np.uint8), images[1].affine), directory / f"{name}.nii.gz"
        )
    (np.savez_compressed if is_compressed else np.savez)(
        directory / "p.npz", probabilities=probabilities
    )


def time_calibration(tool, directory, metrics):
    """Print the time and peak RSS of `tool` on `metrics`. Run it in a fresh process to isolate the RSS."""
    if tool == "segeval":
        protocol = {"metrics": metrics, "prediction": {"kind": "probabilities"}}
        segeval.evaluate(np.eye(3), np.eye(3, dtype=int), (1, 1), protocol)  # loads the kernels

        def compute_scores():
            row = segeval.evaluate(
                directory / "p.nii.gz", directory / "r.nii.gz", protocol=protocol
            )["1"]
            return [row[name] for name in metrics]
    else:
        import peers_of_calibration as peers

        peers.torch.set_num_threads(1)

        def compute_scores():
            arrays = (
                np.load(directory / "p.npz")["probabilities"],
                np.asarray(nib.load(directory / "r.nii.gz").dataobj).T,
            )
            tool_scores = (
                peers.compute_exacta_values(*arrays, metrics)
                if tool == "exacta"
                else peers.compute_monai_values(*arrays)
            )
            return [tool_scores[name] for name in metrics]

    values, seconds = time_call(compute_scores)
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"  {tool}, {', '.join(metrics)}: {seconds:.1f} s, {peak_mib} MiB, {np.round(values, 9)}")


def main():
    use_one_core()
    if sys.argv[1:2] == ["write"]:
        return write_softmax_ct(Path(sys.argv[2]), sys.argv[3] == "True")
    if sys.argv[1:] == ["topology"]:
        return time_topology()
    if sys.argv[1:]:
        return time_calibration(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
    # A child starts with its parent's peak memory, so this process does no work.
    subprocess.run([sys.executable, __file__, "topology"])
    all_metrics = ["classwise_ece", "top_label_ece", "multiclass_brier", "multiclass_nll"]
    for is_compressed in (False, True):
        with tempfile.TemporaryDirectory() as directory:
            print(f"Calibration, compressed: {is_compressed}", flush=True)
            calls = [["write", directory, str(is_compressed)]]
            calls += [["segeval", directory, "dice"]]
            calls += [[tool, directory, all_metrics[0]] for tool in ("segeval", "exacta", "monai")]
            for call in [
                *calls,
                *([tool, directory, *all_metrics] for tool in ("segeval", "exacta")),
            ]:
                subprocess.run([sys.executable, __file__, *call])
    return None


if __name__ == "__main__":
    main()
