"""Pairing of the prediction and reference paths into the cases of a run."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from pathlib import Path

from segeval.dataset import nnunet
from segeval.dataset.case import Case
from segeval.dataset.case_ids import (
    find_filename_patterns,
    find_qualifiers,
    get_case_aliases,
    get_case_names,
    list_shared_suffixes,
)
from segeval.dataset.cohort import Cohort
from segeval.dataset.dicom_exports import list_exports
from segeval.dataset.discovery import (
    discover_side,
    find_altered_extensions,
    find_skipped_references,
    search_subdirectories,
)
from segeval.dataset.layouts import (
    CaseListing,
    get_pattern_root,
    is_pattern,
    list_cases,
    resolve_input_file,
)
from segeval.dataset.manifest import read_manifest
from segeval.dataset.mixed_directories import select_predictions, select_references
from segeval.dataset.nnunet_folds import assign_folds, list_folds
from segeval.dataset.pairing_by_id import NamePairing
from segeval.dataset.selection import apply_manifest, keep_predicted
from segeval.errors import SuggestedFix, UsageError, format_list
from segeval.findings import Code, Finding
from segeval.io.dicom.detection import is_dicom_directory
from segeval.io.files import (
    get_extension,
    get_stem,
    list_segmentation_files,
    list_visible_entries,
)
from segeval.io.slice_stacks import find_slice_files, is_stack
from segeval.masks.segmentation import Side, normalize_name
from segeval.protocol.model import Protocol


def find_cases(
    predictions: Path | None,
    references: Path,
    protocol: Protocol,
    *,
    manifest: Path | None = None,
    splits: Path | None = None,
    images: Path | None = None,
    regions: Path | None = None,
    is_rater: bool = False,
) -> Cohort:
    """Return the cohort of `predictions` and `references`, paired by name and never by position.

    Each is a file, a directory or a `{case}` pattern. If `predictions` is None, each reference is
    paired with itself. `splits` is nnU-Net's splits_final.json, `images` holds the scans and
    `regions` the masks of the voxels to score. With `is_rater`, `predictions` holds an additional
    rater's files, which are discovered as references are.

    Raises `UsageError` if a path does not exist or the inputs cannot be paired.
    """
    sides = predictions or references, references
    additional_inputs = [path for path in (manifest, splits, images, regions) if path]
    cohort = Cohort(*sides, additional_inputs, is_rater=is_rater)
    for path in (*sides, *filter(None, (images, regions))):
        if not get_pattern_root(path).exists():
            raise UsageError(f"{get_pattern_root(path)} does not exist. Check the path.")
    if any(_is_one_case(path, protocol) for path in sides) or _is_export_and_organs(*sides):
        _pair_one_case(cohort, has_manifest_or_splits=bool(manifest or splits))
    else:
        _pair_directories(cohort, protocol, manifest, splits, is_reference_only=predictions is None)
    cohort.is_shared = predictions is not None and _has_shared_files(cohort.cases)
    cohort.cases.sort(key=lambda case: case.name)
    if protocol.cases.only:
        keep_predicted(cohort, protocol.cases)
    if images:
        scans = find_images(images, [case.name for case in cohort.cases], cohort.case_aliases)
        cohort.cases = [replace(case, image=scans.get(case.name)) for case in cohort.cases]
    if regions:
        _add_regions(cohort, regions)
    return cohort


def _add_regions(cohort: Cohort, regions: Path) -> None:
    """Set each case's `region` from `regions`: one file for all, or a directory with one per case."""
    names = [case.name for case in cohort.cases]
    if regions.is_file():
        region_paths = dict.fromkeys(names, regions)
    else:
        files = list_cases(regions).paths
        pairs = {name: stem for stem in files if (name := cohort.case_aliases.get(stem, stem))}
        pairs = {name: pairs[name] for name in names if name in pairs}
        if len(pairs) < len(names) and (patterns := find_filename_patterns(files, names)):
            # A region's name may add qualifiers, as in 01_test_mask, but must have all of its case's.
            is_certain = len(patterns[0].pairs) == len(names) and all(
                find_qualifiers(name) <= find_qualifiers(stem)
                for name, stem in patterns[0].pairs.items()
            )
            pairs = dict(patterns[0].pairs) if is_certain else pairs
        region_paths = {name: files[region_stem] for name, region_stem in pairs.items()}
    if missing_names := [name for name in names if name not in region_paths]:
        cohort.add_validation_error(
            f"{regions} has no mask for {format_list(missing_names)}. Name each mask after its case."
        )
    cohort.cases = [replace(case, region=region_paths.get(case.name)) for case in cohort.cases]


def _has_shared_files(cases: list[Case]) -> bool:
    """Return True if some case has one path for both sides, or most have links to one file.

    A content-addressed store links any two equal files, such as empty masks, so a few prove nothing.
    """
    pairs = [(case.prediction, case.reference) for case in cases if case.prediction]
    if any(prediction == reference for prediction, reference in pairs):
        from segeval.io.formats.npz import has_both_sides

        return not all(has_both_sides(reference) for _, reference in pairs)
    linked_count = distinct_count = 0
    for prediction, reference in pairs:
        try:
            is_linked = prediction.samefile(reference)
        except OSError:
            is_linked = False
        linked_count += is_linked
        distinct_count += not is_linked
        if 2 * distinct_count >= len(pairs):
            return False
    return linked_count > 0


def _is_one_case(side: Path, protocol: Protocol) -> bool:
    """Return True if `side` is a single file or one stack of slices."""
    if is_pattern(side):
        return get_pattern_root(side).is_file()
    return side.is_file() or is_stack(side, protocol)


def _is_export_and_organs(*sides: Path) -> bool:
    """Return True if `sides` are one patient's DICOM export and a directory of per-organ masks."""
    if not all(side.is_dir() for side in sides):
        return False
    exports = [side for side in sides if is_dicom_directory(side, max_depth=1)]
    if len(exports) != 1 or not (export_listing := list_exports(exports[0])):
        return False
    organs = list_segmentation_files(next(side for side in sides if side not in exports))
    are_named = 2 * sum(not re.search(r"\d", get_stem(path)) for path in organs) > len(organs) > 1
    has_export_name = any(exports[0].resolve().name in path.name for path in organs)
    return list(export_listing.paths.values()) == exports and are_named and not has_export_name


def _pair_one_case(cohort: Cohort, has_manifest_or_splits: bool) -> None:
    """Set `cohort.cases` to one case, with a file or a directory of organs or slices per side.

    Raises `UsageError` if a manifest, splits, a pattern or an empty directory is given, or if one
    side is a directory of cases.
    """
    sides = cohort.predictions, cohort.references
    is_empty = any(
        path.is_dir() and not (list_segmentation_files(path) or is_dicom_directory(path))
        for path in sides
    )
    if has_manifest_or_splits or is_empty or any(map(is_pattern, sides)):
        raise UsageError(
            f"Give two directories, or two files and no manifest, not {format_list(sides)}."
        )
    paths = [path if path.is_dir() else resolve_input_file(path) for path in sides]
    for index, (directory, file) in enumerate([paths, paths[::-1]]):
        if directory.is_dir() and file.is_file() and not is_dicom_directory(directory):
            files_by_stem = {get_stem(path): path for path in list_segmentation_files(directory)}
            counterparts = [
                files_by_stem[f.pairs[get_stem(file)]]
                for f in find_filename_patterns(files_by_stem, [get_stem(file)])
            ]
            if counterparts and not find_slice_files(directory):
                pair = (file, counterparts[0]) if index else (counterparts[0], file)
                raise UsageError(
                    f"Give two directories, or two files, not {format_list(sides)}.",
                    SuggestedFix(sides=(str(pair[0]), str(pair[1]))),
                )
    prediction, reference = paths
    cohort.cases = [Case(get_stem(reference.absolute()), prediction, reference)]


def find_images(
    images: Path, names: list[str], aliases: Mapping[str, str] | None = None
) -> dict[str, Path]:
    """Map case `names` to their scans in `images`, a file, directory or pattern.

    A scan is a file or series directory named after the case or one of its `aliases`, optionally
    with nnU-Net's `_0000` or a suffix that all scans share. Cases without one are omitted.
    """
    if images.is_file():
        return dict.fromkeys(names, images) if len(names) == 1 else {}
    if is_pattern(images):
        paths_by_stem = list_cases(images).paths
    else:
        paths_by_stem = {
            get_stem(path): path
            for path in list_visible_entries(images)
            if path.is_dir() or get_extension(path)
        }
    suffixes = ["", "_0000", *list_shared_suffixes(paths_by_stem)]
    spellings = {**(aliases or {}), **{name: name for name in names}}
    scans = {
        name: paths_by_stem[spelling + suffix]
        for suffix in reversed(suffixes)
        for spelling, name in spellings.items()
        if spelling + suffix in paths_by_stem
    }
    return scans or (dict.fromkeys(names, images) if len(names) == 1 else {})


def find_references(root: Path, protocol: Protocol) -> CaseListing:
    """List the references under `root` by stem. The result never depends on the predictions."""
    return select_references(discover_side(root, Side.REFERENCE, list_organ_names(protocol)))


def list_organ_names(protocol: Protocol) -> set[str]:
    """Return the normalized names and labels of the structures in `protocol`."""
    return {
        normalize_name(str(text))
        for name, structure in (protocol.structures or {}).items()
        for text in (name, *structure.reference, *structure.prediction)
    }


def _find_predictions(cohort: Cohort, protocol: Protocol, references: CaseListing) -> CaseListing:
    """List the predictions, which may be in a subdirectory or in the directory of `references`."""
    predictions = discover_side(cohort.predictions, Side.PREDICTION, list_organ_names(protocol))
    predictions = search_subdirectories(
        predictions, cohort.predictions, references, cohort.references
    )
    directories = {
        side.directory and side.directory.resolve() for side in (predictions, references)
    }
    if len(directories) == 1 and references.directory and not is_pattern(references.directory):
        return select_predictions(predictions, references)
    return predictions


def _pair_directories(
    cohort: Cohort,
    protocol: Protocol,
    manifest: Path | None,
    splits: Path | None,
    is_reference_only: bool,
) -> None:
    """Discover and pair both sides into `cohort.cases`, then apply the folds and the `manifest`."""
    manifest_table = read_manifest(manifest) if manifest else None
    listed_sides = manifest_table.listed_sides if manifest_table else []
    by_fold = {} if is_reference_only else list_folds(cohort, splits)
    cohort.findings += nnunet.check_directory_roles(cohort.predictions, cohort.references)
    references = predictions = CaseListing()
    if Side.REFERENCE not in listed_sides:
        references = find_references(cohort.references, protocol)
    if by_fold:
        predictions = CaseListing.from_entries(
            entry for fold in by_fold.values() for entry in fold.paths.items()
        )
        predictions.conflicts[:0] = [c for fold in by_fold.values() for c in fold.conflicts]
    elif is_reference_only:
        predictions = references
    elif cohort.is_rater:
        rater_listing = find_references(cohort.predictions, protocol)
        predictions = search_subdirectories(
            rater_listing, cohort.predictions, references, cohort.references
        )
    elif Side.PREDICTION not in listed_sides:
        predictions = _find_predictions(cohort, protocol, references)
    _report_listings(cohort, predictions, references)
    pairs = NamePairing(cohort, predictions, references, protocol.cases).find_pairs()
    names = get_case_names(references.paths)
    cohort.case_aliases = get_case_aliases(references.paths)
    predicted = {
        names[stem]: predictions.paths[prediction_stem] for stem, prediction_stem in pairs.items()
    }
    cohort.cases = [
        Case(names[stem], predicted.get(names[stem]), path)
        for stem, path in references.paths.items()
    ]
    paired_stems, case_names = set(pairs.values()), set(names.values())
    # An unpaired file whose stem is a case name keeps its extension, so that the keys differ.
    unpaired = {
        path.name if stem in case_names else stem: path
        for stem, path in predictions.paths.items()
        if stem not in paired_stems
    }
    if Side.REFERENCE not in listed_sides:
        cohort.unpaired = list(unpaired)
        cohort.findings += [
            Finding(
                "warning", Code.NO_REFERENCE, f"{path} has no reference and was not scored.", name
            )
            for name, path in unpaired.items()
        ]
    if len(predicted) < len(names):
        sides = ((str(cohort.predictions), pattern) for pattern in references.narrower_patterns)
        cohort.fixes += [SuggestedFix(sides=pair) for pair in sides if not references.skipped_paths]
    if not is_reference_only:
        cohort.input_warnings += find_skipped_references(
            references, list(predicted.values()), cohort.predictions
        )
    if by_fold and not cohort.validation_errors:
        fold_by_path = {
            path: fold for fold, part in by_fold.items() for path in part.paths.values()
        }
        predicted_folds = {
            name: fold_by_path[path] for name, path in (unpaired | predicted).items()
        }
        assign_folds(cohort, predicted_folds, list(by_fold), splits)
    if manifest_table:
        apply_manifest(cohort, manifest_table, protocol.cases.id, unpaired | predicted)


def _report_listings(cohort: Cohort, predictions: CaseListing, references: CaseListing) -> None:
    """Record in `cohort` the conflicts, notes and alternatives of the two listings."""
    cohort.validation_errors += dict.fromkeys([*predictions.conflicts, *references.conflicts])
    for note in dict.fromkeys(filter(None, [predictions.note, references.note])):
        cohort.add_info_finding(Code.LAYOUT, note)
    cohort.input_warnings += find_altered_extensions(references, is_reference=True)
    if predictions is not references and predictions.directory != (references.directory or ""):
        cohort.input_warnings += find_altered_extensions(predictions, is_reference=False)
    sides = {cohort.predictions: predictions}, {cohort.references: references}
    if predictions.duplicates or references.duplicates:
        choices = [_list_unique_patterns(*entry) for side in sides for entry in side.items()]
        cohort.fixes += [SuggestedFix(sides=(a, b)) for a, b in product(*choices)]
    if predictions.alternatives or references.alternatives:
        choices = [
            case_listing.alternatives or [str(root)]
            for s in sides
            for root, case_listing in s.items()
        ]
        cohort.fallbacks += [SuggestedFix(sides=(a, b)) for a, b in product(*choices) if a != b][:3]


def _list_unique_patterns(root: Path, case_listing: CaseListing) -> list[str]:
    """List replacements for `root` under which no two files of `case_listing` map to one case."""
    if not case_listing.duplicates:
        return [str(root)]
    first, second = case_listing.duplicates[0]
    if first.parent != second.parent:
        return [str(first.parent), str(second.parent)]
    return [
        str(path.with_name(f"{{case}}{path.name[len(get_stem(path)) :]}"))
        for path in (second, first)
    ]
