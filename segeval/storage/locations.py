"""Local paths of a run's inputs, and their redaction in shared output."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from segeval.dataset.case import format_rater_key
from segeval.dataset.cohort import Cohort
from segeval.dataset.layouts import get_pattern_root
from segeval.findings import Finding
from segeval.io.files import get_file_format, get_stem

_PATH_START = r"""(?<![^\s'"`(\[{<=,])"""
_NAME_END = r"(?![\w-]|\.\w)"
_ROOT = r"(?:file://)?(?:/+|[A-Za-z]:[\\/]+|\\{2,}|~[\w.-]*[\\/]+|\.\.[\\/]+)"
# An unquoted name with spaces must have no punctuation, or it could match the text between two paths.
_UNQUOTED_NAME = r"""[^\s\\/"]+?|[\w'-]+(?: [\w'()&-]+){1,3}"""
_QUOTED_NAME = r"""[^\n\\/'"]+"""
# A plug-in's error quotes a line of its source, which may contain a path in any form.
_SOURCE_LINE = re.compile(r"(\.py, line \d+): .*\)")


@dataclass(frozen=True)
class Locations:
    """The paths of a run's inputs as they were given. Relative paths start at `directory`.

    The field names are the stored keys of locations.json.
    """

    directory: str  # the run's working directory
    predictions: str
    references: str
    further: list[str] = field(default_factory=list)  # other inputs: a manifest, splits and scans
    files: dict[str, dict[str, str | None]] = field(default_factory=dict)  # by case and side
    listed_sides: list[str] = field(default_factory=list)  # sides whose paths come from a manifest

    @classmethod
    def from_cohort(cls, cohort: Cohort) -> Locations:
        """Record the working directory and the input paths of `cohort`.

        A case's scan is recorded only if its reference is DICOM or has no known file format.
        """
        files = {}
        for case in cohort.cases:
            sides = {"prediction": case.prediction, "reference": case.reference}
            if case.image and (get_file_format(case.reference) or "dicom") == "dicom":
                sides["image"] = case.image  # it defines the reference's grid
            if case.region:
                sides["region"] = case.region
            sides |= {format_rater_key(name): path for name, path in case.raters.items()}
            files[case.name] = {side: str(path) if path else None for side, path in sides.items()}
        extra_inputs = list(map(str, cohort.additional_inputs))
        listed_sides = list(map(str, cohort.listed_sides))
        return cls(
            str(Path.cwd()),
            str(cohort.predictions),
            str(cohort.references),
            extra_inputs,
            files,
            listed_sides,
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            dataclass_field.name: getattr(self, dataclass_field.name)
            for dataclass_field in fields(self)
        }

    @property
    def sources(self) -> dict[str, str]:
        """The resolved absolute paths, under the keys `predictions` and `references`."""
        sides = {"predictions": self.predictions, "references": self.references}
        return {name: str(Path(self.directory, path).resolve()) for name, path in sides.items()}

    @cached_property
    def _path_pattern(self) -> re.Pattern[str]:
        """Match the leading directories of a path, which `redact_paths` removes.

        The group `kept` matches an input that was given as a plain relative path.
        """
        input_paths = [
            get_pattern_root(Path(path))
            for path in (self.predictions, self.references, *self.further)
        ]
        relative_paths = {
            path for path in input_paths if not path.anchor and ".." not in path.parts
        }
        absolute = [Path(self.directory, path) for path in input_paths]
        path_variants = {
            *input_paths,
            *absolute,
            *(Path(os.path.realpath(path)) for path in absolute),
        } - relative_paths
        # A message may name a file relative to the working directory, however it was given.
        path_variants |= {
            p.relative_to(self.directory) for p in path_variants if p.is_relative_to(self.directory)
        }
        path_variants -= relative_paths
        input_parents = [
            f"{_escape_directory(path.parent)}(?={re.escape(path.name)}{_NAME_END})"
            for path in path_variants
            if path.name
        ]
        ancestors = {
            _escape_directory(parent) for path in path_variants for parent in path.parents
        } - {""}
        relative_pattern = _join_alternatives(
            re.escape(str(path)) for path in relative_paths if path.name
        )
        return re.compile(
            f"{_PATH_START}(?:(?P<kept>(?:{relative_pattern}){_NAME_END})|{_join_alternatives(input_parents)}"
            f"|{_build_directories_pattern(ancestors)})"
        )

    def redact_paths(self, text: str, case: str | None = None) -> str:
        """Shorten each path in `text` to start at the input's name, or else to its file name.

        A path that a manifest lists for `case` is replaced entirely.
        """
        for side in self.listed_sides:
            if path := self.files.get(case or "", {}).get(side):
                text = self._build_sidecar_pattern(path).sub(f"(the manifest's {side})", text)
        # Functions, since `sub` would look up a template for each of thousands of paths.
        text = _SOURCE_LINE.sub(lambda match: f"{match[1]})", text)
        return self._path_pattern.sub(lambda match: match["kept"] or "", text)

    def _build_sidecar_pattern(self, path: str) -> re.Pattern[str]:
        """Match `path` and its sidecar files, by their directory or by the stem alone."""
        paths = [Path(self.directory, path), Path(path)]
        prefixes = [f"{candidate.parent}{os.sep}" for candidate in paths if candidate.parent.name]
        prefixes += [f"{get_stem(Path(path))}."]
        path_pattern = "|".join(re.escape(str(candidate)) for candidate in paths)
        prefix_pattern = "|".join(map(re.escape, prefixes))
        return re.compile(rf"{path_pattern}|(?<!\w)(?:{prefix_pattern})\S*\w")

    def redact_root(self, root: str) -> str:
        """Redact the input path `root`. For `.` or `..`, return the name of that directory."""
        return (
            self.redact_paths(root)
            if Path(root).name not in ("", "..")
            else Path(self.directory, root).resolve().name
        )

    def redact(self, finding: Finding) -> Finding:
        """Return `finding` with the paths in its message redacted."""
        return finding._replace(message=self.redact_paths(finding.message, finding.case))


def redact_findings(findings: Iterable[Finding], locations: Locations | None) -> list[Finding]:
    """Return `findings` with redacted paths. Without `locations`, paths become file names."""
    return list(map((locations or Locations("", "", "")).redact, findings))


def _escape_directory(directory: Path) -> str:
    """Return a pattern for `directory` with its final separator, which is empty for `.`."""
    text = os.path.join(directory, "") if directory.parts else ""  # noqa: PTH118
    return re.escape(text).replace(r"\\", r"\\+")  # repr() doubles backslashes


def _join_alternatives(patterns: Iterable[str]) -> str:
    """Join `patterns`, longest first. With none, the result never matches."""
    return "|".join(sorted(set(patterns), key=len, reverse=True)) or "(?!)"


def _build_directories_pattern(known_directories: Iterable[str]) -> str:
    """Match all directories of a path that starts at a root or at one of `known_directories`."""
    start = f"(?:{_join_alternatives(known_directories)}|{_ROOT})"
    quoted = rf"""(?<=['"]){start}(?:{_QUOTED_NAME}[\\/]+)*(?=[^\n\\/'"]+['"](?!\w))"""
    return rf"{quoted}|{start}(?:(?:{_UNQUOTED_NAME})[\\/]+)*(?=[^\s\\/])"
