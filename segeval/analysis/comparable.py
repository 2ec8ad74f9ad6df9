"""Validation that results are comparable: equal scoring rules and equal references."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from segeval.aggregation.summary import FORMAT_VERSION
from segeval.analysis.messages import format_structures
from segeval.analysis.outdated import format_rescore_advice
from segeval.analysis.upgrade import upgrade_results
from segeval.dataset.case_ids import list_shared_suffixes
from segeval.errors import UsageError, format_list
from segeval.protocol.model import Protocol
from segeval.protocol.parts import describe_key_differences, select_defining_keys
from segeval.results.results import Results
from segeval.scoring.resolved_protocol import BINARY_NAME, has_binary_structure
from segeval.scoring.rows import Status
from segeval.storage.migrations import VERSION1_BINARY_STRUCTURE

_FLOAT32_RTOL = 1e-6  # formats store one spacing with different precision


def list_shared_metrics(protocols: Collection[Protocol]) -> list[str]:
    """Return the metric names that all `protocols` have, in the order of the first."""
    return [
        name for name in next(iter(protocols)).metrics if all(name in p.metrics for p in protocols)
    ]


def require_same_test(protocols: Mapping[str, Protocol]) -> None:
    """Raise UsageError unless `protocols` share metrics and agree on all keys that affect those."""
    metrics = list_shared_metrics(protocols.values())
    if not metrics:
        raise UsageError(
            f"{format_list(protocols)} have no metric in common. Score them under one protocol."
        )
    # Auto-detected structures are compared later, by their reference volumes.
    with_labels = all(protocol.structures for protocol in protocols.values())
    (first_name, expected), *others = (
        (name, _get_test_keys(p, metrics, with_labels)) for name, p in protocols.items()
    )
    for name, keys in others:
        if differing_keys := describe_key_differences(expected, keys):
            raise UsageError(
                f"{first_name} and {name} were scored under different rules: {format_list(differing_keys)}. "
                "Score them under one protocol."
            )


def _get_test_keys(
    protocol: Protocol, metric_names: list[str], with_labels: bool
) -> dict[str, Any]:
    """Return the protocol keys and source hashes that define the metrics in `metric_names`."""
    metrics = [protocol.definitions[name] for name in metric_names]
    keys = {f"the code of {metric.name}": metric.source for metric in metrics}
    for key, value in select_defining_keys(protocol, metrics).items():
        if not (key.startswith("structures.") and key.endswith(".reference")):
            keys[key] = value
        elif with_labels:
            keys[key] = sorted(value, key=str)  # type: ignore[assignment]
    return keys


def make_comparable(
    all_results: Mapping[str, Results], metrics: Collection[str]
) -> dict[str, Results]:
    """Migrate `all_results` to the current format and to the references' structure names.

    `metrics` are those that will be read. Raises UsageError if the rules or references differ.
    """
    require_same_test({name: results.protocol for name, results in all_results.items()})
    newest = max(all_results.values(), key=lambda results: results.statistics.format_version)
    all_results = {name: _align_case_names(r, newest) for name, r in all_results.items()}
    grids = {
        case: grid
        for r in all_results.values()
        for case, grid in r.statistics.provenance.grids.items()
    }
    migrated = {
        name: revert_predicted_names(upgrade_results(results, metrics, grids))
        for name, results in all_results.items()
    }
    if any(has_binary_structure(results.protocol) for results in migrated.values()):
        migrated = {
            name: _rename_structures(results, {"255": BINARY_NAME})
            for name, results in migrated.items()
        }
    (first_name, expected), *others = migrated.items()
    for name, results in others:
        for cause in _describe_reference_mismatches(expected, results):
            advice = "Score both against one reference directory, under one protocol."
            oldest = min(expected, results, key=lambda side: side.statistics.format_version)
            if oldest.statistics.format_version < FORMAT_VERSION:
                advice += " If they were, an older release read the references differently. "
                advice += format_rescore_advice(oldest)
            raise UsageError(f"{first_name} and {name} {cause}. {advice}")
    return migrated


def revert_predicted_names(results: Results) -> Results:
    """Revert the structure names that came only from the predictions' dataset.json."""
    provenance = results.statistics.provenance
    if results.protocol.declared_structures or provenance.by_name or not provenance.structure_rows:
        return results
    rows, protocol = provenance.structure_rows, results.protocol
    original_names = {
        name: protocol.get_label_name(int(row))
        if row.isdecimal()
        else BINARY_NAME
        if row == VERSION1_BINARY_STRUCTURE
        else row
        for name, row in rows.items()
    }
    results = results.replace_statistics(provenance=replace(provenance, structure_rows={}))
    return _rename_structures(results, original_names)


def _align_case_names(results: Results, newest: Results) -> Results:
    """Give older `results` the case names of `newest`, if the two differ only by shared suffixes.

    Up to format version 2, the predictions' names decided which suffix a case's name kept.
    """
    old_names, new_names = results.table.cases, newest.table.cases
    if results.statistics.format_version > 2 or old_names == new_names:
        return results
    for suffix in ["", *list_shared_suffixes(new_names)]:
        by_stem = {name.removesuffix(suffix): name for name in new_names}
        for old_suffix in ["", *list_shared_suffixes(old_names)]:
            stems = [name.removesuffix(old_suffix) for name in old_names]
            if set(stems) == by_stem.keys():
                return _rename_cases(results, [by_stem[stem] for stem in stems])
    return results


def _rename_cases(results: Results, new_names: list[str]) -> Results:
    """Return `results` with its cases renamed to `new_names` (same order) and sorted by name.

    Returns `results` unchanged if that would reorder cohort-metric samples.
    """
    order = sorted(range(len(new_names)), key=new_names.__getitem__)
    if results.table.samples and order != sorted(order):
        return results  # samples cannot be reordered
    names = dict(zip(results.table.cases, new_names, strict=True))
    provenance = results.statistics.provenance
    fingerprints = {names[case]: value for case, value in provenance.reference_fingerprints.items()}
    provenance = replace(
        provenance,
        reference_fingerprints=dict(sorted(fingerprints.items())),
        grids={names[case]: grid for case, grid in provenance.grids.items()},
    )
    table = replace(results.table, cases=new_names).select_cases(order)
    unscored = [names[case] for case in results.statistics.unscored]
    return replace(
        results.replace_statistics(provenance=provenance, unscored=unscored), table=table
    )


def _rename_structures(results: Results, new_names: Mapping[str, str]) -> Results:
    """Apply `new_names` to the structures of `results`, unless that would create duplicates."""
    names = [new_names.get(name, name) for name in results.table.structures]
    if len(set(names)) < len(names):
        return results
    structures = dict(zip(names, results.statistics.structures.values(), strict=True))
    failed_metrics = results.statistics.failed_metrics and {
        metric: [new_names.get(name, name) for name in failed]
        for metric, failed in results.statistics.failed_metrics.items()
    }
    results = results.replace_statistics(structures=structures, failed_metrics=failed_metrics)
    return replace(results, table=replace(results.table, structures=names))


def _describe_reference_mismatches(first: Results, second: Results) -> Iterator[str]:
    """Yield an error clause for each difference between the references of `first` and `second`."""
    first_provenance, second_provenance = (
        results.statistics.provenance for results in (first, second)
    )
    fingerprints = first_provenance.reference_fingerprints, second_provenance.reference_fingerprints
    cases = set(fingerprints[0]) ^ set(fingerprints[1])
    # None means an unreadable reference. Skip it: those results are already incomplete.
    is_read = [
        None not in (fingerprint, fingerprints[1].get(case))
        for case, fingerprint in fingerprints[0].items()
    ]
    cases |= {
        case
        for case, is_readable in zip(fingerprints[0], is_read, strict=True)
        if is_readable and fingerprints[0][case] != fingerprints[1][case]
    }
    if cases:
        yield (
            "were scored on different references; these cases differ or are in only one: "
            f"{format_list(sorted(cases))}"
        )
    reference_volumes = (
        _get_reference_volumes(first, is_read),
        _get_reference_volumes(second, is_read),
    )
    if names := sorted(reference_volumes[0].keys() ^ reference_volumes[1].keys()):
        yield f"name their structures differently ({format_list(names)})"
    if names := [
        name
        for name in reference_volumes[0]
        if not np.allclose(
            reference_volumes[0][name],
            reference_volumes[1][name],
            rtol=_FLOAT32_RTOL,
            atol=0,
            equal_nan=True,
        )
    ]:
        yield f"have different references for {format_structures(names)}"
    if "diagonal" in (first.protocol.empty.penalty_mm, second.protocol.empty.penalty_mm):
        shared_cases = [case for case in first_provenance.grids if case in second_provenance.grids]
        if names := [
            c
            for c in shared_cases
            if not np.isclose(
                first_provenance.grids[c].penalty, second_provenance.grids[c].penalty, rtol=1e-4
            )
        ]:
            yield f"were scored on different grids, as with and without --images: {format_list(names)}"


def _get_reference_volumes(results: Results, is_read: list[bool]) -> dict[str, np.ndarray]:
    """Return, by non-empty structure, its volume in ml per `is_read` case; -1 if not annotated."""
    table = results.table
    volumes = np.where(table.statuses == Status.NOT_ANNOTATED, -1, table.column("ref_volume_ml"))
    return {
        name: structure_volumes
        for name, structure_volumes in zip(table.structures, volumes[is_read].T, strict=True)
        if (structure_volumes > 0).any()
    }
