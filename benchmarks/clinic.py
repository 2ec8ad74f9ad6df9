"""Time a planning-system export, beside a script of pydicom, scikit-image and surface-distance.

    python benchmarks/clinic.py [--patients 20] [--jobs 2]

Each patient has 200 CT slices of 512×512, and two structure sets of 25 ROIs.
"""

import argparse
import multiprocessing
import runpy
import tempfile
import time
from pathlib import Path

import numpy as np
import pydicom
import surface_distance
from command import SEGEVAL, measure_command
from skimage.draw import polygon

import segeval

EXPORT = runpy.run_path(str(Path(__file__).parents[1] / "sample_data" / "make_export.py"))
METRICS = ["dice", "hd95", "nsd"]


def make_organs():
    """Return 25 ellipsoidal ROIs by name, in the format of `write_patient`."""
    rng = np.random.default_rng(0)
    random_organs = {
        f"organ_{n}": (
            rng.uniform(-1, 1, 3) * (60, 60, 130),
            rng.uniform(5, 45) * rng.uniform(0.7, 1.3, 3),
        )
        for n in range(22)
    }
    return {
        name: EXPORT["ORGANS"][name] for name in ("Parotid_R", "Brainstem", "BODY")
    } | random_organs


def read_contours(dataset, origin, spacing):
    """Map each ROI name in `dataset` to its contours, as `(n, 3)` arrays of voxel coordinates."""
    names = {roi.ROINumber: roi.ROIName for roi in dataset.StructureSetROISequence}
    return {
        names[roi.ReferencedROINumber]: [
            (np.reshape(np.array(contour.ContourData, float), (-1, 3)) - origin) / spacing
            for contour in roi.ContourSequence
        ]
        for roi in dataset.ROIContourSequence
    }


def score_with_baseline(directory):
    """Score one patient without segeval, reading only headers and cropping to each ROI's bounding box."""
    files = [pydicom.dcmread(path, stop_before_pixels=True) for path in directory.iterdir()]
    ct = sorted((f for f in files if f.Modality == "CT"), key=lambda f: f.ImagePositionPatient[2])
    origin = np.array(ct[0].ImagePositionPatient, float)
    spacing = np.array([*ct[0].PixelSpacing, ct[1].ImagePositionPatient[2] - origin[2]], float)
    structure_sets = {
        f.StructureSetLabel: read_contours(f, origin, spacing)
        for f in files
        if f.Modality == "RTSTRUCT"
    }
    scores = {}
    for name in structure_sets["Approved"]:
        sides = structure_sets["Approved"][name], structure_sets["AutoContour"][name]
        points = np.concatenate([*sides[0], *sides[1]])
        corner = np.floor(points.min(axis=0))
        masks = np.zeros((2, *(points.max(axis=0) - corner + 2).astype(int)), bool)
        for mask, contours in zip(masks, sides, strict=True):
            for x, y, z in ((contour - corner).T for contour in contours):
                mask[(*polygon(x, y), round(z[0]))] ^= True
        distances = surface_distance.compute_surface_distances(*masks, spacing)
        scores[name] = [
            surface_distance.compute_dice_coefficient(*masks),
            surface_distance.compute_robust_hausdorff(distances, 95),
            surface_distance.compute_surface_dice_at_tolerance(distances, 2),
        ]
    return scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patients", type=int, default=20)
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        export, out = Path(temp_directory, "export"), Path(temp_directory, "out")
        directories = [export / f"patient{number:02}" for number in range(options.patients)]
        for number, directory in enumerate(directories):
            EXPORT["write_patient"](directory, number, make_organs(), slices=200, pixels=512)
        command = [*SEGEVAL, "run", export, export, "--jobs", options.jobs, "--no-cache", "--quiet"]
        measurements = {
            preset: measure_command(
                [*command, "--preset", preset, "--out", out / preset, *settings]
            )
            for preset, settings in (("default", []), ("deepmind", ["--set", f"metrics={METRICS}"]))
        }
        start = time.perf_counter()
        with multiprocessing.Pool(options.jobs) as pool:
            baseline_scores = dict(
                zip(
                    (f.name for f in directories),
                    pool.map(score_with_baseline, directories),
                    strict=True,
                )
            )
        script_seconds = time.perf_counter() - start
        differences = [
            np.abs(
                np.subtract(
                    [row[name] for name in METRICS], baseline_scores[row["case"]][row["structure"]]
                )
            )
            for row in segeval.load_results(out / "deepmind").rows
        ]
    for preset, (elapsed, mebibytes) in measurements.items():
        print(
            f"{preset}: {elapsed:.1f} s, {mebibytes:.0f} MiB, {script_seconds / elapsed:.1f}× the script"
        )
    print(f"script: {script_seconds:.1f} s")
    print(f"largest differences in {METRICS}: {np.max(differences, axis=0)}")


if __name__ == "__main__":
    main()
