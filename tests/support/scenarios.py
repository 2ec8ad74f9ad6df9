"""Seeded cohorts in every encoding that a detector recognises, with their Dice from NumPy.

`tests/invariants/test_detectors.py` requires that each detector decides something in one of `SCENARIOS`.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import nibabel as nib
import nrrd
import numpy as np
from scipy.ndimage import gaussian_filter

from tests.support.exports import AUTOMATIC, MANUAL, write_patient
from tests.support.helpers import make_affine
from tests.support.try_lines import save_array
from tests.support.writers import FRAME_UID

SHAPE = (24, 32, 5)
NAMES = {1: "liver", 2: "spleen"}
SWAPPED_NAMES = {2: "liver", 1: "spleen"}
SWAP = np.uint8([0, 2, 1])
BLACK_COLOURS = np.uint8([[0, 0, 0], [0, 200, 0], [255, 0, 0]])
WHITE_COLOURS = np.uint8([[255, 255, 255], [0, 200, 0], [255, 0, 0]])


def make_label_maps(rng, label_count):
    """Return a prediction and a reference with one box per label, shifted by 1 to 4 voxels."""
    prediction, reference = np.zeros((2, *SHAPE), np.uint8)
    for label in range(1, label_count + 1):
        row, column, shift = 11 * label - 9, rng.integers(2, 10), rng.integers(1, 5)
        reference[row : row + 8, column : column + 14] = label
        prediction[row : row + 8, column + shift : column + shift + 14] = label
    return prediction, reference


def compute_dice(prediction, reference):
    return 2 * (prediction & reference).sum() / (prediction.sum() + reference.sum())


def make_nifti_writer(encode=lambda labels: labels, spacing=(1, 1, 2)):
    return lambda stem, labels: save_array(
        f"{stem}.nii.gz", encode(labels), affine=make_affine(spacing)
    )


def make_png_writer(encode=lambda labels: labels, palette=None):
    return lambda stem, labels: save_array(f"{stem}.png", encode(labels[..., 0]), palette)


def blur_labels(labels):
    """Return 8-bit probabilities that exceed 127.5 exactly on the foreground of `labels`."""
    smooth = gaussian_filter(labels * 100.0, 1)
    return np.uint8(np.where(labels, 155 + smooth, smooth))


def write_npy(stem, labels):
    save_array(f"{stem}.npy", labels[..., 0])


def write_slices(stem, labels):
    for index in range(labels.shape[2]):
        save_array(f"{stem}/{index}.png", labels[..., index])


def write_organs(stem, labels):
    for label, name in NAMES.items():
        make_nifti_writer()(f"{stem}/{name}", np.uint8(labels == label))


def write_segments(stem, labels, extension=".seg.nrrd"):
    header = {"space": "right-anterior-superior", "space directions": np.diag([1.0, 1, 2])}
    for index, (label, name) in enumerate(NAMES.items()):
        fields = {"Name": name, "LabelValue": label, "Layer": 0}
        header |= {f"Segment{index}_{key}": value for key, value in fields.items()}
    Path(stem).parent.mkdir(parents=True, exist_ok=True)
    nrrd.write(f"{stem}{extension}", labels, header)


def with_sidecar(write, name, text, levels_up=1):
    def write_both(stem, labels):
        write(stem, labels)
        (Path(stem).parents[levels_up - 1] / name).write_text(text)

    return write_both


def with_table(write, names):
    rows = "".join(f"{label}\t{name}\n" for label, name in names.items())
    return with_sidecar(write, "dseg.tsv", f"index\tname\n{rows}")


def with_dataset(write, labels, levels_up):
    text = json.dumps({"labels": {"background": 0, **labels}})
    return with_sidecar(write, "dataset.json", text, levels_up)


def with_header_table(encode, names):
    def write(stem, labels):
        rows = "".join(f'<Label Key="{n}"><![CDATA[{name}]]></Label>' for n, name in names.items())
        xml = f"<CaretExtension><LabelTable>{rows}</LabelTable></CaretExtension>".ljust(400)
        image = nib.Nifti1Image(encode(labels), make_affine((1, 1, 2)))
        image.header.extensions.append(nib.nifti1.Nifti1Extension(0, xml.encode()))
        Path(stem).parent.mkdir(parents=True, exist_ok=True)
        nib.save(image, f"{stem}.nii.gz")

    return write


def write_with_region_probabilities(stem, labels):
    make_nifti_writer()(stem, labels)
    regions = np.stack([(labels > 0).T, (labels == 2).T])
    np.savez(f"{stem}.npz", probabilities=np.ascontiguousarray(0.1 + 0.8 * regions, np.float32))


def scale(factor):
    return lambda labels: labels * np.uint8(factor)


def repeat_frames(labels):
    return np.stack([labels] * 2, axis=-1)


@dataclass
class Scenario:
    """Case i is written by the i-th of each side's writers, which repeat."""

    references: list[Callable]
    predictions: list[Callable]
    label_count: int = 1
    protocol: dict = field(default_factory=dict)
    structures: tuple = ()  # as tuples of labels. Omitted: each label alone
    frame_count: int = 1

    def write(self, root, names, seed):
        """Write case i under `names[i]`. Return each name's sorted Dice values."""
        rng, expected = np.random.default_rng(seed), {}
        structures = self.structures or [(n,) for n in range(1, self.label_count + 1)]
        for index, name in enumerate(names):
            prediction, reference = make_label_maps(rng, self.label_count)
            self.predictions[index % len(self.predictions)](f"{root}/preds/{name}", prediction)
            self.references[index % len(self.references)](f"{root}/data/refs/{name}", reference)
            masks = [(np.isin(prediction, s), np.isin(reference, s)) for s in structures]
            expected[name] = sorted([compute_dice(*pair) for pair in masks] * self.frame_count)
        return expected


@dataclass
class SharedExport:
    """Each patient's directory holds both sides."""

    structure_sets: list
    protocol: dict = field(default_factory=dict)

    def write(self, root, names, seed):
        for index, name in enumerate(names):
            write_patient(
                f"{root}/data/refs/{name}", *self.structure_sets, frame=f"{FRAME_UID}.{index + 10}"
            )
        return {name: [0.75] for name in names}


BINARY, WHITE = make_nifti_writer(), make_nifti_writer(scale(255))
ALL_BUT_ONE = 11  # files with the usual encoding, so that a sample is unlikely to hold the other
SCENARIOS = {
    "labels": Scenario([make_nifti_writer()], [make_nifti_writer()], 2),
    "white_references": Scenario([WHITE], [BINARY]),
    "white_predictions": Scenario([BINARY], [WHITE]),
    "one_white_reference": Scenario([BINARY] * ALL_BUT_ONE + [WHITE], [BINARY]),
    "one_binary_reference": Scenario([WHITE] * ALL_BUT_ONE + [BINARY], [WHITE]),
    "one_white_prediction": Scenario([BINARY], [BINARY] * ALL_BUT_ONE + [WHITE]),
    "float_probabilities": Scenario(
        [WHITE], [make_nifti_writer(lambda labels: labels * 0.6 + 0.2)]
    ),
    "one_float_prediction": Scenario(
        [BINARY], [BINARY] * ALL_BUT_ONE + [make_nifti_writer(lambda labels: labels * 0.75)]
    ),
    "grey_probabilities": Scenario([make_png_writer()], [make_png_writer(blur_labels)]),
    "one_grey_prediction": Scenario(
        [make_png_writer()],
        [make_png_writer(scale(255))] * ALL_BUT_ONE + [make_png_writer(blur_labels)],
    ),
    "declared_probabilities": Scenario(
        [make_png_writer(scale(255))],
        [make_png_writer(blur_labels)],
        protocol={"structures": {"organ": 255}, "prediction": {"kind": "probabilities"}},
    ),
    "soft_references": Scenario(
        [make_png_writer(blur_labels)],
        [make_png_writer()],
        protocol={"reference": {"threshold": 0.5}},
    ),
    "colours": Scenario(
        [make_png_writer(BLACK_COLOURS.__getitem__)], [make_png_writer(palette=BLACK_COLOURS)], 2
    ),
    "white_background": Scenario(
        [make_png_writer(WHITE_COLOURS.__getitem__)],
        [make_png_writer(WHITE_COLOURS.__getitem__)],
        2,
    ),
    "nearest_colours": Scenario(
        [make_png_writer(BLACK_COLOURS.__getitem__)],
        [make_png_writer(lambda labels: BLACK_COLOURS[labels] // 10 * 9)],
        2,
        {"prediction": {"colours": "nearest"}},
    ),
    "one_other_palette": Scenario(
        [make_png_writer(palette=BLACK_COLOURS)] * ALL_BUT_ONE
        + [make_png_writer(SWAP.__getitem__, BLACK_COLOURS[SWAP])],
        [make_png_writer(palette=BLACK_COLOURS)],
        2,
    ),
    "arrays": Scenario([make_png_writer()], [write_npy], 2),
    "slices": Scenario([write_slices], [write_slices], 2),
    "frames": Scenario(
        [make_nifti_writer(repeat_frames)], [make_nifti_writer(repeat_frames)], 2, frame_count=2
    ),
    "organ_files": Scenario([write_organs], [write_organs], 2),
    "segments": Scenario([write_segments], [make_nifti_writer()], 2),
    "sidecar_tables": Scenario(
        [with_table(make_nifti_writer(), NAMES)],
        [with_table(make_nifti_writer(SWAP.__getitem__), SWAPPED_NAMES)],
        2,
    ),
    "header_tables": Scenario(
        [with_header_table(lambda labels: labels, NAMES)],
        [with_header_table(SWAP.__getitem__, SWAPPED_NAMES)],
        2,
        {"structures": {"a": 1, "b": 2}},
    ),
    "model_dataset": Scenario(
        [make_nifti_writer()], [with_dataset(make_nifti_writer(), {"a": 1, "b": 2}, 1)], 2
    ),
    "nnunet_regions": Scenario(
        [with_dataset(make_nifti_writer(), {"whole": [1, 2], "core": 2}, 2)],
        [write_with_region_probabilities],
        2,
        {"metrics": ["dice", "ece"]},
        structures=((1, 2), (2,)),
    ),
    "labels_without_confidence": Scenario(
        [BINARY], [BINARY], protocol={"metrics": ["dice", "lesion_ap"]}
    ),
    "micrometres": Scenario(
        [make_nifti_writer(spacing=[2e-4] * 3)], [make_nifti_writer(spacing=[2e-4] * 3)]
    ),
    "model_masks": SharedExport([{"cord": MANUAL, "cord_AI": AUTOMATIC}]),
    "model_set": SharedExport(
        [
            ({"cord": MANUAL}, {"StructureSetLabel": "Approved"}),
            ({"cord": AUTOMATIC}, {"StructureSetLabel": "AutoContour"}),
        ]
    ),
}
