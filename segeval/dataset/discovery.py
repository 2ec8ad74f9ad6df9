"""Discovery of one side's masks in subdirectories, or among scans and the other side's masks."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from segeval.dataset.case_ids import find_filename_patterns
from segeval.dataset.dicom_exports import list_exports
from segeval.dataset.layouts import CaseListing, is_pattern, list_cases
from segeval.dataset.mixed_directories import classify_content, could_be_reference
from segeval.errors import SuggestedFix, UsageError, format_list
from segeval.findings import Code, InputWarning
from segeval.io.file_roles import Role, infer_role, list_non_role_words, select_side_role
from segeval.io.files import (
    exclude_previews,
    get_extension,
    get_stem,
    is_jpeg,
    is_raster,
    list_segmentation_files,
    list_visible_entries,
)
from segeval.io.slice_stacks import index_numbered_rasters
from segeval.masks.segmentation import Side, normalize_name

_MAX_OTHER_ENTRIES = 8
_MAX_LEVELS = 3  # BIDS has a session and a kind of data between a subject and its files
_MASK_ROLES = (Role.REFERENCE, Role.MASK)
_MAX_SIDE_DIRECTORIES = 8
_MAX_DIRECTORIES_PER_LEVEL = 64

# Left by browsers and copy tools: a.nii(1).gz, a.nii.gz.1, a.nrrd.part, "a.png (copy)".
_ALTERED_EXTENSION = re.compile(
    r"\.nii\W[^.]*\.gz$|\.nii_[^.]*\.gz$"
    r"|\.(nii|nii\.gz|nrrd|mha|mgz|png|tiff?)( ?\([^()]*\)|\.\d+|\.part|\.crdownload|\.download)$",
    re.I,
)


@dataclass(frozen=True)
class _NestedFile:
    """A file at `path`, at any depth below the case directory `directory`."""

    directory: Path
    path: Path

    @property
    def template(self) -> str:
        """The path relative to `directory`, with the directory's name replaced by `{case}`."""
        inside = self.path.relative_to(self.directory).as_posix()
        return re.sub(rf"(?<![^\W_]){re.escape(self.directory.name)}(?![^\W_])", "{case}", inside)

    @property
    def description(self) -> str:
        """The relative path as words, without the case name and the extension."""
        return get_stem(Path(self.template.replace("{case}", " ").replace("/", " ")))

    @property
    def role(self) -> Role:
        return infer_role(self.description)


def discover_side(path: Path, side: Side, structure_names: Collection[str]) -> CaseListing:
    """List the cases of `side`. A file whose normalized stem is in `structure_names` is one organ.

    `path` is a pattern or a directory, whose layout is detected: flat files, DICOM exports, a
    subdirectory for `side`, or a directory per case. An unusable layout is reported in the
    listing's `conflicts`.
    """
    if is_pattern(path):
        return list_cases(path)
    entries = list_visible_entries(path)
    if any(get_extension(entry) and not is_jpeg(entry) for entry in entries):
        return list_exports(path) or list_cases(path)
    directories = [entry for entry in entries if entry.is_dir() and os.access(entry, os.R_OK)]
    if side_directory := _find_side_directory(directories, side):
        case_listing = discover_side(side_directory, side, structure_names)
        others = format_list(
            directory.name for directory in directories if directory != side_directory
        )
        note = f"The {side}s were taken from {side_directory}" + (
            f", and not from {others}." if others else "."
        )
        return replace(case_listing, note=case_listing.note or note)
    if exports := list_exports(path):
        return exports
    if len(entries) > 2 * len(directories) + _MAX_OTHER_ENTRIES:
        return list_cases(path)
    if side == Side.REFERENCE and (derivatives := _list_bids_derivatives(path, directories)):
        cause = f"{path} is a BIDS dataset of scans. Its label maps may be in {format_list(derivatives)}."
        return CaseListing(conflicts=[cause], alternatives=list(map(str, derivatives)))
    sample = [
        file
        for directory in _select_representatives(directories)
        for file in _list_nested_files(directory)
    ]
    if sample and _is_per_structure_layout(sample, structure_names):
        return replace(list_cases(path), alternatives=_suggest_path_patterns(path, sample, side))
    if not (
        nested := [file for directory in directories for file in _list_nested_files(directory)]
    ):
        return list_cases(path)
    case_listing = _list_label_maps(path, nested, side)
    case_listing.conflicts += [
        f"{entry} cannot be opened, so its case cannot be listed. Check its permissions or its link."
        for entry in entries
        if entry not in directories and not entry.is_file() and not entry.suffix[1:].isalpha()
    ]
    return case_listing


def _select_representatives(directories: list[Path]) -> list[Path]:
    """Return two of `directories` for each distinct set of entry names, the most frequent first."""
    groups: dict[tuple[str, ...], list[Path]] = {}
    for directory in directories:
        names = (name.replace(directory.name, "{case}") for name in os.listdir(directory))  # noqa: PTH208
        groups.setdefault(tuple(sorted(names)), []).append(directory)
    ranked = sorted(groups, key=lambda names: (-len(groups[names]), names))
    return [directory for names in ranked for directory in groups[names][:2]]


def _list_bids_derivatives(root: Path, directories: list[Path]) -> list[Path]:
    """List the directories of subjects in `root`/derivatives, if those in `root` hold only scans."""
    if (derivatives := root / "derivatives") not in directories:
        return []
    subjects = [directory for directory in directories if directory.name.startswith("sub-")]
    files = [file for subject in subjects for file in _list_nested_files(subject)]
    if classify_content([file.path for file in sorted(files, key=lambda file: file.role)]):
        return []
    candidates = [derivatives, *list_visible_entries(derivatives)]
    with_subjects = [path for path in candidates if any(map(Path.is_dir, path.glob("sub-*")))]
    return sorted(with_subjects, key=lambda path: infer_role(path.name) not in _MASK_ROLES)


def search_subdirectories(
    predictions: CaseListing, root: Path, references: CaseListing, references_root: Path
) -> CaseListing:
    """Search below `root` for the names of `references` if `predictions` matches none of them.

    Returns the listing of the one matching subdirectory, or else `predictions`. Raises `UsageError`
    if several subdirectories match.
    """
    names, level, candidates = references.paths, [root], list[Path]()
    if is_pattern(root) or not names or names.keys() & predictions.paths.keys():
        return predictions
    reference_directories = {path.parent.resolve() for path in names.values()}
    for _ in range(_MAX_LEVELS):
        level = [e for directory in level for e in list_visible_entries(directory) if e.is_dir()]
        level = [
            e
            for e in level[:_MAX_DIRECTORIES_PER_LEVEL]
            if os.access(e, os.R_OK) and e.resolve() not in reference_directories
        ]
        candidates += [directory for directory in level if _may_hold_predictions(directory, names)]
    if not candidates or find_filename_patterns(predictions.paths, names):
        return predictions
    if candidates[1:]:
        raise UsageError(
            f"The predictions could be in any of {format_list(candidates)}. Each may be a model.",
            SuggestedFix(sides=(*map(str, candidates), str(references_root))),
            *(SuggestedFix(sides=(str(path), str(references_root))) for path in candidates[:2]),
        )
    return replace(
        list_cases(candidates[0]), note=f"The predictions were taken from {candidates[0]}."
    )


def _may_hold_predictions(directory: Path, reference_names: Collection[str]) -> bool:
    """Return True if `directory` has most of `reference_names`, and holds no references or scans."""
    role, files = infer_role(directory.name), list_segmentation_files(directory)
    match_count = sum(stem in reference_names for stem in set(map(get_stem, files)))
    if role == Role.REFERENCE or 2 * match_count <= len(reference_names):
        return False
    return role != Role.SCAN or classify_content(files) is not False


def _find_side_directory(directories: list[Path], side: Side) -> Path | None:
    """Return the directory of `side` among siblings such as images/ and masks/, or None.

    Raises `UsageError` if several directories have that role.
    """
    role_directories = [
        f for f in directories if not list_non_role_words(f.name) and not re.search(r"\d", f.name)
    ]
    if len(directories) > _MAX_SIDE_DIRECTORIES or not role_directories:
        return None
    role = select_side_role(side, (infer_role(directory.name) for directory in role_directories))
    matches = [
        directory
        for directory in role_directories
        if role != Role.NONE and infer_role(directory.name) == role
    ]
    if len(matches) > 1:
        raise UsageError(
            f"The {side}s could be in any of {format_list(matches)}. Give one of them."
        )
    return matches[0] if matches else None


def _list_nested_files(directory: Path) -> list[_NestedFile]:
    """List the segmentation files up to `_MAX_LEVELS` levels below `directory`."""
    files, level = list[Path](), [directory]
    for _ in range(_MAX_LEVELS):
        entries = [
            e
            for parent in level
            if os.access(parent, os.R_OK)
            for e in list_visible_entries(parent)
        ]
        files += filter(get_extension, entries)
        level = [entry for entry in entries if not get_extension(entry) and entry.is_dir()]
    return [_NestedFile(directory, path) for path in files]


def _is_per_structure_layout(sample: list[_NestedFile], structure_names: Collection[str]) -> bool:
    """Return True if each file in `sample` is a structure or a slice, and not a label map."""
    direct = [file for file in sample if file.path.parent == file.directory]
    if any(normalize_name(get_stem(file.path)) in structure_names for file in direct):
        return True
    if index_numbered_rasters(
        [file.path for file in direct if file.directory == direct[0].directory]
    ):
        return True
    stem_counts = Counter(get_stem(file.path) for file in direct)
    has_unique_stems = (
        len({file.directory for file in direct}) > 1 and max(stem_counts.values()) == 1
    )

    def is_organ(file: _NestedFile) -> bool:
        stem = get_stem(file.path)
        if "{case}" in file.template or (has_unique_stems and re.search(r"\d", stem)):
            return False
        return bool(
            list_non_role_words(stem) or (file.role != Role.SCAN and re.search(r"\d", stem))
        )

    masks = exclude_previews([file.path for file in direct])
    direct = [file for file in direct if file.path in masks]
    first_case_files = [
        f for f in direct if f.directory == direct[0].directory and "{case}" not in f.template
    ]
    roles = [
        file.role
        for file in first_case_files
        if file.role in (Role.REFERENCE, Role.MASK, Role.PREDICTION)
    ]
    has_several_masks = len(roles) > 1 and Role.PREDICTION not in roles
    return has_several_masks or any(map(is_organ, direct))


def _suggest_path_patterns(root: Path, sample: list[_NestedFile], side: Side) -> list[str]:
    """List the path patterns under `root` that select the files of `side` in `sample`."""
    first_case_files = [file for file in sample if file.directory == sample[0].directory]
    role = select_side_role(side, (file.role for file in first_case_files))
    side_files = [file for file in first_case_files if file.role == role]
    if len(side_files) > 3 and all(is_raster(file.path) for file in side_files):
        return [
            str(
                root
                / "{folder}"
                / Path(side_files[0].template).with_name("{name}" + side_files[0].path.suffix)
            )
        ]
    are_organs = (
        len(side_files) > 1 and role == Role.NONE and "{case}" not in side_files[0].template
    )
    return [] if are_organs else [str(root / "{case}" / file.template) for file in side_files]


def _list_label_maps(root: Path, nested: list[_NestedFile], side: Side) -> CaseListing:
    """List the `nested` files with the role of `side` or, if a case has several, their directory."""
    # Prefer roles that most cases have: a rare role is an additional annotation.
    role_counts = Counter(role for _, role in {(file.directory, file.role) for file in nested})
    common_roles = {
        file.role
        for file in nested
        if 2 * role_counts[file.role] > max(role_counts.values())
        and (file.role != Role.NONE or list_non_role_words(file.description))
    }
    role = (
        select_side_role(side, common_roles)
        or select_side_role(side, role_counts)
        or nested[0].role
    )
    selected = set(exclude_previews([file.path for file in nested if file.role == role]))
    side_files = [file for file in nested if file.path in selected]
    mask_directories = {file.directory: file.path.parent for file in side_files}
    has_single_parent = all(
        file.path.parent == mask_directories[file.directory] for file in side_files
    )
    first_case_paths = [
        file.path for file in side_files if file.directory == side_files[0].directory
    ]
    is_named_by_case = all(
        "{case}" in file.template for file in side_files
    ) and not index_numbered_rasters(first_case_paths)
    # Frames and views have a number or a side's role word in their names; organs have neither.
    is_named_by_case &= role in (Role.REFERENCE, Role.PREDICTION) or all(
        re.search(r"\d", file.description) for file in side_files
    )
    if len(side_files) == len(mask_directories):
        case_listing = CaseListing.from_entries(
            (file.directory.name, file.path) for file in side_files
        )
    elif has_single_parent and not is_named_by_case:
        case_listing = CaseListing.from_entries(
            (directory.name, mask_directory)
            for directory, mask_directory in mask_directories.items()
        )
    else:
        case_listing = CaseListing.from_entries(
            (get_stem(file.path), file.path) for file in side_files
        )
        case_listing.directory = (
            root / "*" / side_files[0].path.parent.relative_to(side_files[0].directory)
        )
    example = next(iter(case_listing.paths.values()))
    case_listing.note = f"The {side}s were found in subdirectories, for example {example}."
    case_listing.alternatives = (
        _suggest_path_patterns(root, nested, side)
        if len(side_files) > len(mask_directories)
        else []
    )
    case_listing.skipped_paths = sorted(
        {file.directory for file in nested} - mask_directories.keys()
    )
    return case_listing


def find_skipped_references(
    references: CaseListing, predictions: Collection[Path], predictions_root: Path
) -> Iterator[InputWarning]:
    """Yield a warning about `references.skipped_paths`, flagged as a misreading if any has labels."""
    if not references.skipped_paths:
        return
    used = {*predictions, *(path.parent for path in predictions)}
    skipped = [path for path in references.skipped_paths if path not in used]
    if not skipped:
        return
    is_misreading = any(map(could_be_reference, skipped))
    cause = (
        f"These differ in format or naming from the references, and were not taken as cases: "
        f"{format_list(skipped)}. If they are cases, score them from a separate directory."
    )
    stem, path = next(iter(references.paths.items()))
    patterns = [
        *references.narrower_patterns,
        path.is_file() and references.build_path_pattern("", "", stem),
    ]
    fixes = [SuggestedFix(sides=(str(predictions_root), p)) for p in patterns if p][:1]
    yield InputWarning(Code.PASSED_OVER, cause, fixes if is_misreading else [], None, is_misreading)


def find_altered_extensions(side: CaseListing, is_reference: bool) -> Iterator[InputWarning]:
    """Yield a warning about unread files such as a.nii(1).gz in the directories of `side`."""
    paths = side.paths.values()
    directories = {os.path.dirname(path) for path in paths}  # noqa: PTH120, as pathlib is far slower
    directories |= {str(path) for path in paths if not get_extension(path)}
    altered = list[Path]()
    for directory in sorted(directories):
        with suppress(OSError):
            names = sorted(filter(_ALTERED_EXTENSION.search, os.listdir(directory or ".")))  # noqa: PTH208
            altered += [Path(directory, name) for name in names if name[0] != "."]
    if altered:
        stems = {path.name.partition(".")[0] for path in paths} | side.paths.keys()
        is_new_case = is_reference and any(p.name.partition(".")[0] not in stems for p in altered)
        cause = (
            f"These files were not read, since their extension is altered: {format_list(altered)}. If "
            "one is the file that you meant, rename it."
        )
        yield InputWarning(Code.PASSED_OVER, cause, [], None, is_new_case)
