"""Write the synthetic sample data: python sample_data/make_sample_data.py [FOLDER]

Six abdomens made of warped ellipsoids. No patient data is involved.
"""

import gzip
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage

FIELD_OF_VIEW_MM = np.array([320.0, 240.0, 180.0])
SPACINGS = [
    (2.5, 2.5, 5.0),
    (2.0, 2.0, 6.0),
    (2.5, 2.5, 4.0),
    (2.8, 2.8, 5.0),
    (2.2, 2.2, 6.0),
    (2.5, 2.5, 5.0),
]
LIVER, SPLEEN, KIDNEY_RIGHT, KIDNEY_LEFT, TUMOUR = 1, 2, 3, 4, 5

# Label, centre and radii in RAS millimetres. Later shapes are drawn over earlier ones.
ORGANS = [
    (LIVER, (62, 18, 28), (62, 58, 46)),
    (LIVER, (5, 45, 38), (48, 26, 24)),
    (SPLEEN, (-88, -22, 34), (24, 38, 32)),
    (KIDNEY_RIGHT, (58, -48, -42), (21, 24, 36)),
    (KIDNEY_LEFT, (-58, -48, -34), (21, 24, 36)),
    (TUMOUR, (72, 26, 30), (15, 13, 14)),
    (TUMOUR, (42, -6, 20), (7, 7, 8)),
]
HOUNSFIELD = {LIVER: 105, SPLEEN: 120, KIDNEY_RIGHT: 170, KIDNEY_LEFT: 170, TUMOUR: 45}
BOUNDARY_ERROR_MM = {"references": 0.0, "rater_b": 1.3, "model_a": 1.5, "model_b": 2.8}


def make_displacement_field(rng, shape, spacing, size_mm, scale_mm):
    """Return a `(3, *shape)` field with standard deviation `size_mm`, smoothed with sigma `scale_mm`."""
    noise = rng.normal(size=(3, *shape))
    warp = ndimage.gaussian_filter(noise, (0, *(scale_mm / spacing)), mode="wrap")
    return size_mm * warp / warp.std()


def is_in_ellipsoid(points, centre, radii):
    return sum(((p - c) / r) ** 2 for p, c, r in zip(points, centre, radii, strict=True)) <= 1


def rasterize_organs(points, has_tumour):
    labels = np.zeros(points.shape[1:], np.uint8)
    for label, centre, radii in ORGANS:
        if has_tumour or label != TUMOUR:
            labels[is_in_ellipsoid(points, centre, radii)] = label
    return labels


def simulate_ct(rng, points, labels):
    image = np.full(labels.shape, -1000.0)
    for radii, value in [((150, 108, 1e4), -90), ((136, 95, 1e4), 25)]:
        image[is_in_ellipsoid(points, (0, 0, 0), radii)] = value
    image[is_in_ellipsoid(points, (0, -58, 0), (19, 21, 1e4))] = 500
    for label, value in HOUNSFIELD.items():
        image[labels == label] = value
    image = ndimage.gaussian_filter(image, (0.7, 0.7, 0))
    image += (image > -500) * rng.normal(0, 6, image.shape)
    return (np.rint(image / 8) * 8).astype(np.int16)  # coarse steps keep the files small


def save_nifti(path, array, affine):
    image = nib.Nifti1Image(array, affine)
    image.header.set_xyzt_units("mm")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(image.to_bytes(), mtime=0))


def main(directory):
    for number, spacing in enumerate(map(np.array, SPACINGS), start=1):
        rng = np.random.default_rng(number)
        name = f"case_{number:02}.nii.gz"
        shape = np.rint(FIELD_OF_VIEW_MM / spacing).astype(int)
        affine = nib.affines.from_matvec(np.diag(spacing), -FIELD_OF_VIEW_MM / 2)
        grid = np.moveaxis(np.moveaxis(np.indices(shape), 0, -1) * spacing + affine[:3, 3], -1, 0)
        anatomy = grid + make_displacement_field(rng, shape, spacing, 4.5, 28)
        for source, error_mm in BOUNDARY_ERROR_MM.items():
            labels = rasterize_organs(
                anatomy + make_displacement_field(rng, shape, spacing, error_mm, 9), number != 6
            )
            if source == "references":
                save_nifti(directory / "images" / name, simulate_ct(rng, anatomy, labels), affine)
            if (source, number) == ("model_a", 3):  # a missed structure
                labels[labels == TUMOUR] = LIVER
            if (source, number) == ("model_a", 5):  # a false island far from the organ
                labels[is_in_ellipsoid(grid, (75, 55, -55), (14, 14, 15))] = SPLEEN
            save_nifti(directory / source / name, labels, affine)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent)
