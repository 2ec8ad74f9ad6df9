"""Splitting a directory that holds references among scans or predictions."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import permutations
from pathlib import Path

from segeval.dataset.case_ids import FilenamePattern, find_filename_patterns
from segeval.dataset.layouts import CaseListing, build_case_listing, is_pattern
from segeval.errors import InputError, SuggestedFix, UsageError, format_count, format_list
from segeval.io.dicom.detection import iter_files_under
from segeval.io.file_roles import Role, infer_role, list_non_role_words, select_side_role
from segeval.io.files import (
    annotate_errors,
    get_extension,
    get_stem,
    list_visible_entries,
    open_file,
)
from segeval.io.image import Image
from segeval.io.labels import NotLabelMapError, read_labels
from segeval.io.rasters import ColourImageError
from segeval.io.value_profile import is_blurred
from segeval.masks.mask import Mask
from segeval.masks.segmentation import Side

_MAX_OPENED_SCANS = 8  # of one filename pattern or one directory
_NON_REFERENCE_ROLES = (Role.PREDICTION, Role.PREVIEW)
_IMAGE_ROLES = (Role.SCAN, *_NON_REFERENCE_ROLES)
_SUFFIX = re.compile(r"[_.-][^\W\d_][^_.-]*$")


def select_references(all_files: CaseListing) -> CaseListing:
    """Drop the scans and predictions from `all_files`, the listing of the references' directory.

    A file is dropped only if it holds intensities, or if it is named as the prediction or preview
    of a reference. A label map that is dropped only because another file is named as the reference
    is added to `skipped_paths`.
    """
    directory = all_files.directory
    if not directory or is_pattern(directory):
        return all_files
    if not all_files.skipped_paths and len(set(map(infer_role, all_files.paths))) == 1:
        return all_files
    files = [path for path in list_visible_entries(directory) if get_extension(path)]
    roles = {path: infer_role(get_stem(path)) for path in files}
    role = select_side_role(Side.REFERENCE, roles.values())
    reference_files = [path for path in files if roles[path] == role]
    other_files = {get_stem(path): path for path in files if roles[path] != role}
    if not (reference_files and other_files):
        return all_files
    references = build_case_listing(directory, reference_files)
    dropped, ambiguous_paths, alternatives = set[Path](), list[Path](), list[str]()
    classified, scan_patterns = set[Path](), list[FilenamePattern]()
    for pattern in find_filename_patterns(other_files, references.paths):
        if len(references.paths) > 1 and _is_coincidence(pattern):
            continue
        pattern_role = roles[other_files[min(pattern.pairs.values())]]
        members = [
            path
            for stem, path in other_files.items()
            if roles[path] == pattern_role and pattern.affixes.extract_id(stem)
        ]
        if pattern_role not in _NON_REFERENCE_ROLES:
            members = [other_files[stem] for stem in pattern.pairs.values()]
        has_labels = pattern_role not in _NON_REFERENCE_ROLES and classify_content(members)
        if role == Role.REFERENCE or has_labels is False:
            dropped.update(members)
            ambiguous_paths += [] if has_labels is False else members
        if has_labels and (
            path_pattern := references.build_path_pattern(
                *pattern.reference_affixes, min(pattern.pairs)
            )
        ):
            alternatives.append(path_pattern)
        classified.update(members)
        scan_patterns += [pattern] if has_labels is False else []
    for path in set(other_files.values()) - classified:
        if _is_unnumbered_output(path, role):
            dropped.add(path)
        elif roles[path] in _IMAGE_ROLES or any(
            f.affixes.extract_id(get_stem(path)) for f in scan_patterns
        ):
            dropped.update([path] if classify_content([path]) is False else [])
    if not dropped:
        return replace(all_files, narrower_patterns=alternatives)
    references = build_case_listing(directory, [path for path in files if path not in dropped])
    references.skipped_paths += ambiguous_paths
    references.narrower_patterns = alternatives
    references.note = (
        f"Of the {format_count(len(files), 'file')} in {directory}, the {len(references.paths):,} named "
        f"like {reference_files[0].name} are the references."
    )
    return references


def _is_coincidence(pattern: FilenamePattern) -> bool:
    """Return True for a single pair whose first numbers differ, as in p4_auto_v2 and p2_seg."""
    reference, name = min(pattern.pairs.items())
    first_numbers = [[int(n) for n in re.findall(r"\d+", stem)[:1]] for stem in (reference, name)]
    return len(pattern.pairs) == 1 and first_numbers[0] != first_numbers[1]


def _is_unnumbered_output(path: Path, reference_role: Role | None) -> bool:
    """Return True for a name such as pred.nii or overlay.png, which identifies no case."""
    stem = get_stem(path)
    has_case_id = bool(list_non_role_words(stem) or re.search(r"\d", stem))
    return (
        reference_role != Role.NONE and infer_role(stem) in _NON_REFERENCE_ROLES and not has_case_id
    )


def select_predictions(all_files: CaseListing, references: CaseListing) -> CaseListing:
    """Return the predictions in `all_files`, the listing of the directory that holds `references`.

    If no name suggests two sides, each file is paired with itself.

    Raises `UsageError` if the directory has no files named as predictions.
    """
    assert all_files.directory
    directory, reference_paths = all_files.directory, set(references.paths.values())
    if set(all_files.paths.values()) == reference_paths and not references.note:
        _require_distinct_sides(all_files)
        return all_files
    files = [
        p for p in list_visible_entries(directory) if get_extension(p) and p not in reference_paths
    ]
    role = select_side_role(Side.PREDICTION, (infer_role(get_stem(path)) for path in files))
    if not (files := [path for path in files if infer_role(get_stem(path)) == role]):
        _require_distinct_sides(references)
        raise UsageError(
            f"{directory} holds references such as {min(reference_paths).name}, and no files that "
            "are named as their predictions. Give the directory with the predictions."
        )
    predictions = build_case_listing(directory, files)
    predictions.note = (
        f"In {directory}, the {len(predictions.paths):,} named like {files[0].name} are the "
        "predictions."
    )
    if role == Role.PREDICTION and len(files) == len(reference_paths) == 1:
        predictions.paths = dict.fromkeys(references.paths, files[0])  # as pred.nii and truth.nii
    return predictions


def group_by_suffix(stems: Iterable[str]) -> dict[str, list[str]]:
    """Group `stems` by their last separator and word, such as `_rater1`, or by "" without one."""
    groups: dict[str, list[str]] = {}
    for stem in stems:
        match = _SUFFIX.search(stem)
        groups.setdefault(match[0] if match else "", []).append(stem)
    return groups


def _require_distinct_sides(all_files: CaseListing) -> None:
    """Raise UsageError if the names in `all_files` suggest two sides, but not which is which."""
    stems_by_suffix = group_by_suffix(all_files.paths)
    ids = {frozenset(s.removesuffix(k) for s in stems) for k, stems in stems_by_suffix.items()}
    roles = {stem: infer_role(stem) for stem in all_files.paths}
    if 1 < len(stems_by_suffix) < 4 and len(ids) == 1:
        choices = {
            stems[0]: all_files.build_path_pattern("", suffix, stems[0]) or ""
            for suffix, stems in stems_by_suffix.items()
        }
        cause = f"holds {format_count(len(choices), 'file')} for each case"
    elif len(set(roles.values())) > 1 and {Role.REFERENCE, Role.PREDICTION} & set(roles.values()):
        choices = {stem: str(path) for stem, path in all_files.paths.items() if len(roles) < 4}
        cause = f"holds {format_list((path.name for path in all_files.paths.values()), 3)}"
    else:
        return
    # The likeliest reference comes last in a pair.
    ranked = sorted(choices, key=lambda stem: roles[stem] not in (Role.REFERENCE, Role.MASK))
    scans = {stem for stem in choices if classify_content([all_files.paths[stem]]) is False}
    pairs = sorted(permutations(ranked, 2), key=lambda pair: len(scans.intersection(pair)))
    raise UsageError(
        f"{all_files.directory} was given for both sides. It {cause}, whose names do not say which is "
        'the prediction. Give two files, or two patterns such as "{case}_a.nii.gz".',
        *(
            SuggestedFix(sides=(choices[prediction], choices[reference]))
            for reference, prediction in pairs
            if roles[prediction] != Role.REFERENCE or roles[reference] == Role.REFERENCE
        ),
    )


def could_be_reference(path: Path) -> bool:
    """Return False if `path` is or holds only intensity images, predictions and previews."""
    files = (
        [file for file in iter_files_under(path) if get_extension(file)]
        if path.is_dir()
        else [path]
    )
    names = {file: f"{get_stem(path)} {get_stem(file)}" for file in files}
    candidates = [file for file in files if infer_role(names[file]) not in _NON_REFERENCE_ROLES]
    return bool(candidates) and classify_content(candidates) is not False


def classify_content(paths: Sequence[Path]) -> bool | None:
    """Return True if some of `paths` has labels, False for intensities, and None if all are empty.

    Empty and damaged files are no evidence, and reading stops after a few intensity images.
    """
    intensity_count = 0
    for path in paths:
        if has_labels := _has_labels(path):
            return True
        intensity_count += has_labels is False
        if intensity_count == _MAX_OPENED_SCANS:
            break
    return False if intensity_count else None


def _has_labels(path: Path) -> bool | None:
    """Return True for a label map, False for intensities, and None for an empty or damaged file."""
    try:
        if not isinstance(image := open_file(path), Image):
            return True
        with annotate_errors(path):
            masks = _read_masks(image)
    except InputError:
        return None
    if masks is None:
        return False
    return not is_blurred((mask.count, len(mask.edges) // 2) for mask in masks) if masks else None


def _read_masks(image: Image) -> list[Mask] | None:
    """Return the non-empty mask of each value or colour of `image`, or None if they are no labels."""
    try:
        return list(filter(None, read_labels(image).masks.values()))
    except ColourImageError:
        assert image.colours
        return _read_masks(replace(image, slabs=image.colours))
    except NotLabelMapError:
        return None
