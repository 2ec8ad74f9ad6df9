"""Measure the recall of `segeval audit` for faults that are seeded into a cohort of NIfTI label maps.

    python benchmarks/audit_faults.py REFS [--model PREDS]... [--swap 2,3]... [--rounds 30]

Each round alters a quarter of the cases, each by one fault in one random structure, and audits the
cohort. A fault is found if its row is listed for a signal that it did not have before.
"""

import argparse
import shutil
from collections import Counter
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel as nib
import numpy as np
from scipy import ndimage

import segeval

MARGIN_MM = 60  # kept around the foreground, so that a shifted structure fits


def crop_cohort(directories, output_directory):
    """Copy each case's files uncompressed, in RAS order and cropped. Return the case names."""
    names = []
    for path in sorted(directories[0].glob("*.nii*")):
        images = [nib.as_closest_canonical(nib.load(d / path.name)) for d in directories]
        arrays = [np.asarray(image.dataobj).astype(np.uint8) for image in images]
        (box,) = ndimage.find_objects(np.any(arrays, axis=0).view(np.uint8))
        margins = np.ceil(MARGIN_MM / np.array(images[0].header.get_zooms())).astype(int) + 1
        box = tuple(
            slice(max(s.start - m, 0), s.stop + m) for s, m in zip(box, margins, strict=True)
        )
        names.append(path.name.split(".")[0])
        for index, array in enumerate(arrays):
            (output_directory / str(index)).mkdir(exist_ok=True)
            image = nib.Nifti1Image(array[box], images[0].slicer[box].affine)
            nib.save(image, output_directory / str(index) / f"{names[-1]}.nii")
    return names


def add_island(array, label, box, spacing, rng):
    """Add 3 × 3 × 2 voxels at least 30 mm outside the structure's bounding box."""
    for _ in range(100):
        corner = rng.integers(1, np.subtract(array.shape, 3))
        gaps = [max(s.start - c - 3, c - s.stop, 0) for s, c in zip(box, corner, strict=True)]
        target = array[tuple(slice(c, c + n) for c, n in zip(corner, (3, 3, 2), strict=True))]
        if np.linalg.norm(np.multiply(gaps, spacing)) >= 30 and not target.any():
            target[:] = label
            return [label]
    return []


def erase_slices(array, label, first, stop):
    slab = array[:, :, first:stop]
    slab[slab == label] = 0
    return [label]


def add_gap(array, label, box, spacing, rng):
    """Erase one inner axial slice."""
    if box[2].stop - box[2].start < 3:
        return []
    first = rng.integers(box[2].start + 1, box[2].stop - 1)
    return erase_slices(array, label, first, first + 1)


def omit_structure(array, label, box, spacing, rng):
    return erase_slices(array, label, 0, None)


def truncate_end(fraction, array, label, box, spacing, rng):
    """Erase `fraction` of the axial length at one end."""
    count, (start, stop) = (
        round(fraction * (box[2].stop - box[2].start)),
        (box[2].start, box[2].stop),
    )
    first = rng.choice([start, stop - count])
    return erase_slices(array, label, first, first + count) if count else []


def shift_structure(distance_mm, array, label, box, spacing, rng):
    """Move the structure in a random direction that stays in the image, over any other."""
    for _ in range(100):
        direction = rng.normal(size=3)
        offset = np.rint(distance_mm * direction / np.linalg.norm(direction) / spacing).astype(int)
        target = tuple(slice(s.start + o, s.stop + o) for s, o in zip(box, offset, strict=True))
        if all(s.start >= 0 and s.stop <= n for s, n in zip(target, array.shape, strict=True)):
            mask = array[box] == label
            array[box][mask] = 0
            array[target][mask] = label
            return [label]
    return []


def swap_labels(pairs, array, label, box, spacing, rng):
    pair = pairs[rng.integers(len(pairs))]
    masks = [array == member for member in pair]
    array[masks[0]], array[masks[1]] = pair[1], pair[0]
    return pair if all(mask.any() for mask in masks) else []


def list_signals(references, models):
    """Return the signals of each listed (case, structure), and the count of all rows."""
    audit = segeval.audit(references, models or None)
    signals = {
        (row["case"], row["structure"]): set(row["signals"].split()) for row in audit["rows"]
    }
    return signals, audit["cases"] * audit["structures"]


def measure_recall(directory, names, models, faults, round_count):
    """Print the flags on the unaltered cohort, and the recall of each of `faults`."""
    rng, references = np.random.default_rng(0), directory / "altered"
    shutil.copytree(directory / "0", references)
    original, row_count = list_signals(references, models)
    counts = Counter(signal for signals in original.values() for signal in signals)
    print(
        f"{len(names)} cases, {row_count} rows: {100 * len(original) / row_count:.1f} flags per 100"
    )
    print(dict(counts))
    seeded, found, side_effects = Counter(), Counter(), 0
    for round_index in range(round_count):
        order, expected = rng.permutation(names), []
        altered = order[: len(names) // 4]
        for index, name in enumerate(altered):
            kind = list(faults)[(round_index * len(altered) + index) % len(faults)]
            is_duplicate = kind == "duplicate"
            image = nib.load(directory / "0" / f"{order[-1 - index] if is_duplicate else name}.nii")
            array = np.asarray(image.dataobj).copy(order="F")
            boxes = {n: box for n, box in enumerate(ndimage.find_objects(array), 1) if box}
            label = rng.choice(list(boxes))
            if labels := faults[kind](array, label, boxes[label], image.header.get_zooms(), rng):
                nib.save(nib.Nifti1Image(array, image.affine), references / f"{name}.nii")
                expected.append((kind, [(name, str(n)) for n in labels]))
        signals, _ = list_signals(references, models)
        for kind, rows in expected:
            seeded[kind] += 1
            found[kind] += any(signals.get(row, set()) - original.get(row, set()) for row in rows)
        side_effects += sum(
            case not in altered and s != {"duplicate"} for (case, _), s in signals.items()
        )
        for name in altered:
            shutil.copy(directory / "0" / f"{name}.nii", references)
    unaltered_rows = round_count * row_count * (1 - len(altered) / len(names))
    print(
        f"{100 * side_effects / unaltered_rows:.1f} flags per 100 rows of the unaltered cases in rounds"
    )
    for kind in seeded:
        print(f"{kind:16}{found[kind]:4} of {seeded[kind]:3}{found[kind] / seeded[kind]:6.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("references", type=Path)
    parser.add_argument("--model", type=Path, action="append", default=[])
    parser.add_argument(
        "--swap", action="append", default=[], help="two labels to exchange, as 2,3"
    )
    parser.add_argument("--rounds", type=int, default=30)
    arguments = parser.parse_args()
    faults = {"island": add_island, "gap": add_gap, "omission": omit_structure}
    if not arguments.model:  # another case's grid would not fit the predictions
        faults["duplicate"] = lambda array, label, *_: [label]
    if pairs := [list(map(int, pair.split(","))) for pair in arguments.swap]:
        faults["swap"] = partial(swap_labels, pairs)
    faults |= {f"shift {mm} mm": partial(shift_structure, mm) for mm in (50, 30, 20)}
    faults |= {f"truncation {share:.0%}": partial(truncate_end, share) for share in (0.5, 0.25)}
    with TemporaryDirectory() as name:
        directory = Path(name)
        names = crop_cohort([arguments.references, *arguments.model], directory)
        models = {str(n): directory / str(n) for n in range(1, len(arguments.model) + 1)}
        measure_recall(directory, names, models, faults, arguments.rounds)


if __name__ == "__main__":
    main()
