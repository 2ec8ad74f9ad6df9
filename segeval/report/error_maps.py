"""A case's errors and surface distances as NIfTI, for 3D Slicer or ITK-SNAP."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import numpy as np

from segeval.analysis.error_components import ErrorAnalysis
from segeval.analysis.error_types import ErrorClassifier
from segeval.analysis.stored_case import StoredCase
from segeval.errors import InputError, UsageError, format_suggestion
from segeval.masks.labelled import LabelledRuns
from segeval.masks.mask import Mask, unpack_keys
from segeval.protocol.structures import BACKGROUND
from segeval.results.results import Results
from segeval.storage.output_directory import open_output_directory
from segeval.storage.output_files import MAPS, SUMMARY
from segeval.storage.volumes import escape_file_name, write_volume


def write_error_maps(
    results: Results, case: str, structure: str | None, directory: Path
) -> list[Path]:
    """Write the error map and the distance map of `case` to `directory`, and return their paths.

    `structure` None selects all structures. Error labels are 1 for a true positive, 2 for a false
    positive, 3 for a false negative and 4 for the wrong structure.
    """
    table = results.table
    for kind, name, valid_names in (
        ("case", case, table.cases),
        ("structure", structure, table.structures),
    ):
        if name is not None and name not in valid_names:
            raise UsageError(
                f"The results have no {kind} '{name}'. {format_suggestion(name, valid_names)}"
            )
    stem = escape_file_name(f"{case}_{structure}" if structure else case)
    stored_case = StoredCase.from_results(results, case)
    paths = [directory / f"{stem}_{kind}.nii.gz" for kind in ("errors", "distances")]
    try:
        aligned_case = stored_case.reload_case()
    except InputError as error:
        raise UsageError(f"No maps can be made for {case}. {error}") from None
    names = [structure] if structure else [name for name in table.structures if name != BACKGROUND]
    pairs = [
        stored_case.get_pair(aligned_case, n)
        for n in names
        if aligned_case.is_annotated(stored_case.row_names.get(n, n))
    ]
    false_positives = Mask.union([pair.prediction - pair.reference for pair in pairs])
    false_negatives = Mask.union([pair.reference - pair.prediction for pair in pairs])
    true_positives = (
        Mask.union([pair.reference for pair in pairs]) - false_positives - false_negatives
    )
    labels = LabelledRuns.from_masks(
        {
            1: true_positives,
            2: false_positives - false_negatives,
            3: false_negatives - false_positives,
            4: false_positives & false_negatives,
        }
    )

    geometry = aligned_case.geometry
    distances = np.zeros(geometry.shape, np.float32, order="F")
    for pair in pairs:
        keys, values = ErrorAnalysis(pair, ErrorClassifier(aligned_case)).distances
        indices = unpack_keys(keys)
        distances[indices] = np.maximum(distances[indices], values)
    # Inside a results directory, add the maps to its output manifest, so that a new run removes them.
    root = (
        directory.parent
        if directory.name == MAPS and (directory.parent / SUMMARY).exists()
        else directory
    )
    with open_output_directory(root) as out:
        out.require_replaceable(files := [path.relative_to(root).as_posix() for path in paths])
        for file, array in zip(files, (labels.to_dense(geometry.shape), distances), strict=True):
            out.write(file, partial(write_volume, array=array, geometry=geometry))
    return paths
