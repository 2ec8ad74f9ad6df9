"""Scores before post-processing, and findings about its effect."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from segeval.aggregation.formatting import format_value
from segeval.aggregation.means import compute_metric_statistics, count_macro_cases
from segeval.aggregation.misses import compute_macro, count_macro_misses
from segeval.aggregation.summary import Means, RawStructure, RawSummary, get_miss_count
from segeval.aggregation.table import ScoreTable
from segeval.errors import format_count
from segeval.findings import Code, Finding
from segeval.protocol.model import Protocol
from segeval.scoring.rows import RAW_PREFIX, REMOVED_LESIONS_COLUMN

_MIN_REPORTED_GAIN = 0.05  # as a fraction of the raw mean


def summarise_raw(table: ScoreTable, protocol: Protocol, processed: Means) -> RawSummary:
    """Summarise the `raw_` columns of `table`, with the same macro structures as `processed`."""
    by_metric = compute_metric_statistics(table, protocol, RAW_PREFIX)
    removed = np.nansum(table.column(REMOVED_LESIONS_COLUMN), axis=0)
    in_macro = [structure.in_macro for structure in processed.structures.values()]
    structures = {
        name: RawStructure(
            {m: stats[i] for m, stats in by_metric.items()}, int(removed[i]), in_macro[i]
        )
        for i, name in enumerate(table.structures)
    }
    macro_statistics = [raw.metrics for raw in structures.values() if raw.in_macro]
    macro = {
        name: compute_macro(
            (entry[name].mean, get_miss_count(entry[name])) for entry in macro_statistics
        )
        for name in by_metric
    }
    mask = np.array(in_macro, bool)
    return RawSummary(
        structures,
        macro,
        count_macro_cases(table, protocol, mask, RAW_PREFIX),
        count_macro_misses(table, protocol, mask, RAW_PREFIX),
    )


def report_postprocessing(
    raw: RawSummary, processed: Means, protocol: Protocol
) -> Iterator[Finding]:
    """Warn of each structure that post-processing improves notably or removes true lesions of."""
    for name, raw_structure in raw.structures.items():
        gains = []
        for metric in protocol.case_metrics:
            before = raw_structure.metrics[metric.name].mean
            after = processed.structures[name].metrics[metric.name].mean
            miss_count = processed.structures[name].get_estimate(metric.name).n_missed
            if before is not None and after is not None and not miss_count:
                raw_loss, processed_loss = metric.to_loss(np.array([before, after]))
                if raw_loss - processed_loss > _MIN_REPORTED_GAIN * abs(before):
                    gains.append(
                        f"{metric.name} {format_value(before, metric)} to {format_value(after, metric)}"
                    )
        if gains:
            message = (
                f"Post-processing improves '{name}' by more than {_MIN_REPORTED_GAIN:.0%}: "
                f"{', '.join(gains)}. Report the raw scores too."
            )
            yield Finding("warning", Code.POSTPROCESSING_GAIN, message)
        if removed := raw_structure.removed_true_lesions:
            message = f"Post-processing removed {format_count(removed, 'true lesion')} of '{name}'."
            yield Finding("warning", Code.TRUE_LESIONS_REMOVED, message)
