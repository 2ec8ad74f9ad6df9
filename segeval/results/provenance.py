"""Provenance of results: versions, hashes and input files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from segeval.aggregation.summary import InputFile, Provenance
from segeval.aggregation.table import ScoreTable
from segeval.scoring.resolved_protocol import ResolvedProtocol
from segeval.scoring.scores import CaseScores
from segeval.storage.locations import Locations
from segeval.version import __version__, get_engine_version


def build_provenance(
    scores: Mapping[str, CaseScores],
    table: ScoreTable,
    resolved_protocol: ResolvedProtocol,
    row_names: Mapping[str, str],
) -> Provenance:
    """Return the provenance without input files. `row_names` is `CohortLabels.row_names`."""
    return Provenance(
        versions=dict(_get_versions()),
        protocol_hash=resolved_protocol.rules_hash,
        scores_hash=table.compute_digest(resolved_protocol.protocol.case_metrics),
        by_name=resolved_protocol.by_name,
        reference_names=dict(resolved_protocol.reference_names) or None,
        rater_settings={
            n: dict(keys) for n, keys in resolved_protocol.rater_settings.items() if keys
        }
        or None,
        structure_rows={name: row for name, row in row_names.items() if name != row},
        reference_fingerprints={name: case.fingerprint for name, case in scores.items()},
        grids={name: case.grid for name, case in scores.items() if case.grid},
    )


def add_input_files(
    provenance: Provenance, locations: Locations, hashes: Mapping[str, Mapping[str, str]]
) -> Provenance:
    """Return `provenance` with the redacted paths in `locations` and their `hashes`.

    `hashes` is keyed by case and side.
    """
    inputs = {
        case: {
            side: InputFile(locations.redact_paths(path, case), hashes[case].get(side))
            if path
            else None
            for side, path in files.items()
        }
        for case, files in locations.files.items()
    }
    predictions, references = map(
        locations.redact_root, (locations.predictions, locations.references)
    )
    return replace(provenance, predictions=predictions, references=references, inputs=inputs)


@cache
def _get_versions() -> dict[str, str]:
    """Return the versions of segeval, Python and the libraries that affect scores."""
    import platform
    from importlib.metadata import version

    libraries = {name: version(name) for name in ("numpy", "numba", "nibabel")}
    return {
        "segeval": __version__,
        "engine": get_engine_version(),
        "python": platform.python_version(),
        **libraries,
    }
