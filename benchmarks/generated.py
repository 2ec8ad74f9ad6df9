"""Write cases for the benchmarks: python benchmarks/generated.py OUT [PUBLIC_DATA]

With the public data sets, it also writes cases that are derived from them.
"""

import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import peers
import PIL.Image
from scipy import ndimage

SPACING = (0.9, 0.9, 2.5)


def make_ellipsoids(shape, count, seed, jitter=0.0, radii_range=(0.02, 0.12)):
    """Return a label map of `count` ellipsoids whose layout is determined by `seed`.

    `jitter` is the standard deviation, in voxels, of the noise added to each centre and radius.
    """
    anatomy_rng, error_rng = np.random.default_rng(seed), np.random.default_rng(seed + 1)
    labels = np.zeros(shape, np.uint8 if count < 256 else np.uint16, order="F")
    for label in range(1, count + 1):
        centre = anatomy_rng.uniform(0.15, 0.85, 3) * shape + error_rng.normal(0, jitter, 3)
        radii = anatomy_rng.uniform(*radii_range, 3) * min(shape[0], 512) + error_rng.normal(
            0, jitter, 3
        )
        radii = np.maximum(radii * SPACING[0] / SPACING, 1.5)
        box = tuple(
            slice(max(int(c - r), 0), min(int(c + r) + 2, n))
            for c, r, n in zip(centre, radii, shape, strict=True)
        )
        axes = zip(np.ogrid[box], centre, radii, strict=True)
        labels[box][sum(((i - c) / r) ** 2 for i, c, r in axes) <= 1] = label
    return labels


def write_pair(directory, name, prediction, reference, spacing=SPACING):
    for side, array in (("prediction", prediction), ("reference", reference)):
        (directory / side).mkdir(parents=True, exist_ok=True)
        nib.save(
            nib.Nifti1Image(array, np.diag([*spacing, 1])), directory / side / f"{name}.nii.gz"
        )
    return directory


def write_organs(directory, shape=(512, 512, 160), count=20, cases=3, **options):
    """Write `cases` pairs of label maps with `count` ellipsoids each, and return `directory`."""
    for case in range(cases):
        sides = (make_ellipsoids(shape, count, 2 * case, jitter, **options) for jitter in (1.5, 0))
        write_pair(directory, f"case_{case}", *sides)
    return directory


def make_warm_up_pair():
    """Return a small `(prediction, reference, spacing)` with which to load a tool before timing it."""
    return *(make_ellipsoids((40, 40, 20), 2, 0, jitter) for jitter in (0.3, 0)), SPACING


def write_lesion_grid(directory, count):
    """Write a case with about `count` small lesions, each shifted by one voxel in the prediction."""
    side = round(count ** (1 / 3))
    reference = np.tile(np.pad(np.ones((4, 3, 3), np.uint8), 1), (side,) * 3)
    return write_pair(directory, "grid", np.roll(reference, 1, axis=0), reference)


def write_png_cases(directory, count=5000):
    for case in range(count):
        for side, jitter in (("prediction", 1.0), ("reference", 0)):
            (directory / side).mkdir(parents=True, exist_ok=True)
            labels = make_ellipsoids((128, 128, 1), 3, 2 * case, jitter, (0.08, 0.2))
            PIL.Image.fromarray(labels[:, :, 0].T).save(directory / side / f"{case:05}.png")


def convert_cases(directory, source, extension):
    import SimpleITK as sitk

    for path in source.glob("*/*.nii.gz"):
        target = directory / path.parent.name / path.name.replace(".nii.gz", extension)
        target.parent.mkdir(parents=True, exist_ok=True)
        sitk.WriteImage(sitk.ReadImage(path), target, useCompression=True)


def add_islands(labels, count=300):
    """Return a copy of `labels` with `count` spurious 3×3×3 components at random positions."""
    rng, result = np.random.default_rng(0), labels.copy(order="F")
    for label in rng.choice(np.unique(labels)[1:], count):
        result[tuple(slice(i, i + 3) for i in rng.integers(labels.shape))] = label
    return result


def shift_and_erode(labels):
    is_inside = ndimage.minimum_filter(labels, (3, 3, 1)) == ndimage.maximum_filter(
        labels, (3, 3, 1)
    )
    return np.roll(labels * is_inside, (4, -3, 1), axis=(0, 1, 2))


def write_variants(directory, source):
    """Write the first case of `source` with other axis orders, dtypes and prediction errors."""
    path = min((source / "reference").iterdir())
    p, r, spacing = peers.load_pair(source / "prediction" / path.name, path)
    variants = {
        "slices-first": (p.T, r.T, spacing[::-1]),
        "float32": (p.astype(np.float32), r.astype(np.float32), spacing),
        "int32": (p.astype(np.int32), r.astype(np.int32), spacing),
        "shifted-eroded": (shift_and_erode(p), r, spacing),
        "islands": (add_islands(p), r, spacing),
    }
    for name, pair in variants.items():
        write_pair(directory / name, "case", *pair)


def make_vessel_tree(shape=(384, 384, 200), branches=400, jitter=0.0):
    """Return a mask of branching tubes 1 to 5 voxels wide.

    `jitter` perturbs the centrelines and drops some of the 1-voxel branches.
    """
    anatomy_rng, error_rng = np.random.default_rng(0), np.random.default_rng(1)
    tree, points = np.zeros(shape, np.uint8, order="F"), np.array([np.divide(shape, 2)])
    for branch in range(branches):
        steps = anatomy_rng.normal(0, 1, 3) + anatomy_rng.normal(0, 0.15, (120, 3)).cumsum(axis=0)
        steps *= 0.7 / np.linalg.norm(steps, axis=1, keepdims=True)
        path = points[anatomy_rng.integers(len(points))] + steps.cumsum(axis=0)
        points = np.vstack([points, path])
        radius = 2 if branch < 20 else int(branch < 150)
        if radius or error_rng.random() >= 0.2 * jitter:
            for centre in np.rint(path + error_rng.normal(0, 0.5 * jitter, 3)).astype(int):
                if (centre >= radius).all():
                    tree[tuple(slice(i - radius, i + radius + 1) for i in centre)] = 1
    return tree


def write_stress_cases(directory):
    """Write data sets with thin vessels, 1,000 labels, 2,000 slices and 2,000 tiny cases."""
    write_pair(
        directory / "vessels",
        "case",
        make_vessel_tree(jitter=1),
        make_vessel_tree(),
        (0.6, 0.6, 0.8),
    )
    write_organs(directory / "1000-labels", (256, 256, 128), 1000, 1, radii_range=(0.015, 0.04))
    write_organs(directory / "2000-slices", (512, 512, 2000), 100, 1)
    for case, shape in enumerate(np.random.default_rng(0).integers(30, 52, (2000, 3)).tolist()):
        sides = (
            make_ellipsoids(tuple(shape), 2, 2 * case, jitter, (0.2, 0.4)) for jitter in (0.7, 0)
        )
        write_pair(directory / "tiny-cases", f"case_{case}", *sides)


def write_derived_cases(directory, data):
    """Write variants of the public data sets in `data`: other layouts, formats and predictions."""
    write_variants(directory, data / "head-neck")
    for extension in (".nii.gz", ".nrrd", ".mha"):
        convert_cases(directory / f"head-neck{extension}", data / "head-neck", extension)
    for path in sorted((data / "ms-lesions").glob("*.nii.gz")):
        image = nib.load(path)
        reference = np.asarray(image.dataobj).astype(np.uint8)
        prediction = np.roll(reference, 1, axis=0) | np.roll(reference[::-1], 9, axis=2)
        name = path.name.removesuffix(".nii.gz")
        write_pair(
            directory / "ms-lesion-pairs", name, prediction, reference, image.header.get_zooms()
        )


def main(directory, data=None):
    for count in (10_000, 100_000):
        write_lesion_grid(directory / f"lesions-{count}", count)
    write_png_cases(directory / "pictures")
    write_stress_cases(directory)
    if data:
        write_derived_cases(directory, data)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
