"""Listing one side's cases: the entries of a directory, or the paths that match a pattern."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from segeval.errors import UsageError, format_count, format_list
from segeval.io.dicom.detection import is_dicom
from segeval.io.files import (
    FORMATS,
    describe_unsupported_format,
    exclude_previews,
    get_extension,
    get_stem,
    is_jpeg,
    list_segmentation_files,
    list_visible_entries,
)

_PLACEHOLDER = re.compile(r"\{(\w+)\}")


@dataclass
class CaseListing:
    """One side's paths by case, with the problems and alternatives seen while listing them."""

    paths: dict[str, Path] = field(default_factory=dict)  # by case
    conflicts: list[str] = field(default_factory=list)  # messages that become validation errors
    # Pairs of paths that map to one case.
    duplicates: list[tuple[Path, Path]] = field(default_factory=list)
    # Possible cases that are not in `paths`.
    skipped_paths: list[Path] = field(default_factory=list)
    directory: Path | None = None  # holds the files, named by case; may contain wildcards
    note: str | None = None  # describes a non-default layout, for a finding
    alternatives: list[str] = field(default_factory=list)  # patterns that the user may have meant
    # Each selects one kind of the listed files.
    narrower_patterns: list[str] = field(default_factory=list)

    @classmethod
    def from_entries(cls, entries: Iterable[tuple[str, Path]]) -> CaseListing:
        """Build a listing from `(case name, path)` pairs. A repeated name is recorded as a conflict."""
        case_listing, duplicates = cls(), []
        for name, path in entries:
            if (first := case_listing.paths.setdefault(name, path)) is not path and first != path:
                duplicates.append(f"{first} and {path} both claim case '{name}'.")
                case_listing.duplicates.append((first, path))
        if duplicates:
            others = (
                f" {format_count(len(duplicates) - 1, 'more case')} too." if duplicates[1:] else ""
            )
            case_listing.conflicts.append(
                f"{duplicates[0]}{others} Give only one file for each case."
            )
        return case_listing

    def build_path_pattern(self, prefix: str, suffix: str, example: str) -> str | None:
        """Return the `{case}` pattern for files named like `example` with `prefix` and `suffix`, or None."""
        path, template = self.paths[example], f"{prefix}{{case}}{suffix}"
        if self.directory:
            return str(self.directory / f"{template}{path.name[len(example) :]}")
        parts = [part.replace(example, template) for part in path.parts]
        return str(Path(*parts)) if (prefix or suffix) and parts != list(path.parts) else None


def is_pattern(path: Path) -> bool:
    """Return True if `path` has a `*` or a `{placeholder}` and does not exist literally."""
    return bool("*" in str(path) or _PLACEHOLDER.search(str(path))) and not os.path.exists(path)  # noqa: PTH110


def get_pattern_root(path: Path) -> Path:
    """Return `path`, or its nearest ancestor without placeholders or wildcards."""
    return next(directory for directory in (path, *path.parents) if not is_pattern(directory))


def resolve_input_file(path: Path) -> Path:
    """Return `path`, or the .hdr of an .img file. Raises `UsageError` for an unsupported format."""
    header = path.with_name(re.sub(r"\.img(\.gz)?$", r".hdr\1", path.name))
    if not (get_extension(header) or is_dicom(header)):
        reason = (
            describe_unsupported_format([path])
            or f"in no format that segeval reads: {', '.join(FORMATS)}."
        )
        raise UsageError(f"{path} is {reason}")
    return header


def list_cases(path: Path) -> CaseListing:
    """List the cases in the directory `path`, or those that match the pattern `path`."""
    if is_pattern(path):
        return _list_pattern_matches(path)
    entries = list_visible_entries(path)
    return build_case_listing(
        path, [e for e in entries if get_extension(e) or _may_contain_masks(e)]
    )


def build_case_listing(path: Path, readable: list[Path]) -> CaseListing:
    """List the cases among `readable`, entries of the directory `path`.

    Files take precedence over subdirectories, and those over JPEGs. Raises `UsageError` if there is
    no case.
    """
    directories = [entry for entry in readable if not get_extension(entry)]
    files = exclude_previews(
        [e for e in readable if get_extension(e) and not is_jpeg(e)] if directories else readable
    )
    files = files or directories
    if not files:
        entries = list_visible_entries(path)
        nested_entries = [
            file for entry in entries[:3] if entry.is_dir() for file in list_visible_entries(entry)
        ]
        if unsupported := describe_unsupported_format([*entries, *nested_entries]):
            raise UsageError(f"{path} holds {unsupported}")
    if not files:
        cause = f"{path} is empty."
        if entries:
            names = format_list([entry.name for entry in entries], 3)
            cause = f"{path} holds no segmentation ({', '.join(FORMATS)}), only {names}."
        raise UsageError(
            f"{cause} Give the directory with the files, or a pattern such as "
            '"directory/{case}/seg.nii.gz".'
        )
    case_listing = CaseListing.from_entries((get_stem(file), file) for file in files)
    if len(files) < len(readable):
        case_listing.skipped_paths = [
            entry for entry in readable if get_stem(entry) not in case_listing.paths
        ]
    case_listing.directory = path
    return case_listing


def _may_contain_masks(path: Path) -> bool:
    """Return True for a directory with masks, and for an unreadable one or a broken link."""
    if is_broken_link(path):
        return True
    return path.is_dir() and (not os.access(path, os.R_OK) or bool(list_segmentation_files(path)))


def is_broken_link(path: Path) -> bool:
    return path.is_symlink() and not path.exists()


def _list_glob_matches(pattern: Path) -> CaseListing:
    """Name the matches of plain wildcards by their stems or, where those repeat, by the wildcards."""
    wildcard_indices = count()
    by_wildcards = _list_pattern_matches(
        Path(re.sub(r"\*+", lambda _: f"{{__{next(wildcard_indices)}}}", str(pattern)))
    )
    by_stem = CaseListing.from_entries(
        (get_stem(path), path) for path in by_wildcards.paths.values()
    )
    if "*" not in pattern.name and (by_stem.conflicts or len(by_stem.paths) == 1):
        return by_wildcards
    return by_wildcards if by_stem.conflicts else replace(by_stem, conflicts=by_wildcards.conflicts)


def _list_pattern_matches(pattern: Path) -> CaseListing:
    """List a pattern's cases. An id is the value of {case}, or all placeholders' joined by '_'.

    Raises `UsageError` if no segmentation matches.
    """
    if not _PLACEHOLDER.search(str(pattern)):
        return _list_glob_matches(pattern)
    glob_pattern, regex, names = "", "", []
    for part in re.split(r"(\{\w+\}|\*)", pattern.as_posix()):
        name = match[1] if (match := _PLACEHOLDER.fullmatch(part)) else None
        glob_pattern += "*" if name or part == "*" else glob.escape(part)
        if name is None:
            regex += "[^/]*" if part == "*" else re.escape(part)
        else:
            quantifier = "*" if name.startswith("__") else "+"  # a wildcard may match nothing
            regex += f"(?P=_{name})" if name in names else f"(?P<_{name}>[^/]{quantifier}?)"
            names.append(name)
    entries = []
    for path in sorted(map(Path, glob.glob(glob_pattern))):  # noqa: PTH207
        match = re.fullmatch(regex, path.as_posix())
        if match and (
            get_extension(path) or is_dicom(path) or path.is_dir() or is_broken_link(path)
        ):
            case = (
                match["_case"]
                if "case" in names
                else "_".join(match[f"_{n}"] for n in sorted(set(names), key=names.index))
            )
            entries.append((get_stem(Path(case)), path))
    if not entries:
        if unsupported := describe_unsupported_format(map(Path, glob.glob(glob_pattern))):  # noqa: PTH207
            raise UsageError(f"{pattern} matches {unsupported}")
        raise UsageError(
            f"No segmentation matches {pattern}. Check the pattern, and quote it in the shell."
        )
    case_listing = CaseListing.from_entries(entries)
    case_listing.conflicts += [
        f"{path} is a broken link, so its cases cannot be listed. Restore its target or correct the link."
        for directory in Path(glob_pattern).parents
        for path in map(Path, glob.glob(str(directory)))  # noqa: PTH207
        if is_broken_link(path) and not path.suffix[1:].isalpha()
    ]
    return case_listing
