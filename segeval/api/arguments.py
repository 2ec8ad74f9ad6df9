"""Conversion of entry-point arguments to paths, cohorts, protocols and results."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from segeval.aggregation.subgroups import add_default_bins
from segeval.dataset.cohort import Cohort
from segeval.dataset.pairing import find_cases
from segeval.dataset.raters import add_raters
from segeval.errors import UsageError, format_list
from segeval.protocol.loading import ProtocolLike, load_protocol, with_keys, with_values
from segeval.protocol.model import REGION_FILES, Protocol, report_unloaded_plugins
from segeval.results.results import Results, load_results

PathLike: TypeAlias = str | os.PathLike[str]
Directories: TypeAlias = Sequence[PathLike] | Mapping[str, PathLike]
ResultsLike: TypeAlias = Results | PathLike


def to_optional_path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)


def load_cohort(
    predictions: PathLike | None,
    references: PathLike,
    protocol: Protocol,
    manifest: PathLike | None = None,
    splits: PathLike | None = None,
    images: PathLike | None = None,
    regions: PathLike | None = None,
    raters: Directories = (),
    is_rater: bool = False,
) -> tuple[Cohort, Protocol]:
    """Pair the files, and return the cohort and `protocol` with the settings that the inputs imply.

    With `predictions` None, only the references are listed. `is_rater` means that `predictions` is
    a rater's directory. The other arguments are those of `run`.
    """
    cohort = find_cases(
        to_optional_path(predictions),
        Path(references),
        protocol,
        manifest=to_optional_path(manifest),
        splits=to_optional_path(splits),
        images=to_optional_path(images),
        regions=to_optional_path(regions),
        is_rater=is_rater,
    )
    if raters:
        paths_by_rater = (
            raters if isinstance(raters, Mapping) else assign_short_names([references, *raters])
        )
        add_raters(cohort, {name: Path(path) for name, path in paths_by_rater.items()}, protocol)
        protocol = with_values(protocol, "reference", raters=protocol.reference.raters or "mean")
    if cohort.id_template:
        protocol = with_values(protocol, "cases", id=cohort.id_template)
    if any(case.region for case in cohort.cases):
        if protocol.region_labels:
            cohort.add_validation_error(
                "The protocol's region key conflicts with --regions. Remove either."
            )
        protocol = with_keys(protocol, region=REGION_FILES)
    return cohort, add_default_bins(protocol, cohort) if cohort.cases else protocol


def as_results(results: ResultsLike) -> Results:
    """Return `results`, loading it first if it is a directory."""
    return results if isinstance(results, Results) else load_results(results)


def assign_short_names(paths: Sequence[PathLike]) -> dict[str, PathLike]:
    """Name each of `paths` by the fewest trailing components that make all names unique.

    Raises `UsageError` if two of them resolve to the same path.
    """
    parts = [Path(path).resolve().parts for path in paths]
    for depth in range(1, max(map(len, parts), default=1) + 1):
        paths_by_name = {"/".join(p[-depth:]): path for p, path in zip(parts, paths, strict=True)}
        if len(paths_by_name) == len(paths):
            return paths_by_name
    raise UsageError(f"The same directory was given twice among: {format_list(paths)}.")


def load_scorable_protocol(source: ProtocolLike, preset: str | None) -> Protocol:
    """Load the protocol, and raise UsageError if one of its plug-in metrics is unavailable."""
    protocol = load_protocol(source, preset=preset)
    if validation_errors := report_unloaded_plugins(protocol):
        raise UsageError(validation_errors[0])
    return protocol
