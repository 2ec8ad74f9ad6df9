"""Each structure's score beside that of a baseline, whether or not a gate limits it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from segeval.aggregation.summary import Interval, OptionalFloat
from segeval.analysis.comparable import make_comparable
from segeval.analysis.margins import resolve_scopes
from segeval.analysis.outdated import require_current
from segeval.analysis.paired import MetricMatrix, list_all_structures, list_macro_columns
from segeval.analysis.paired_scores import PairedScores
from segeval.protocol.analysis_sections import EVERY_STRUCTURE, MACRO
from segeval.results.results import Results


class ScoreChange(NamedTuple):
    """One structure's mean in the baseline and in the result, over `n` paired cases."""

    structure: str
    n: int
    baseline: OptionalFloat
    result: OptionalFloat
    interval: Interval  # of the result minus the baseline
    miss_count: int  # rows of the result that a signed mean omits


def compute_score_changes(results: Results, baseline: Results, name: str) -> list[ScoreChange]:
    """Return the change of the metric `name`: the macro average if needed, then the worst first.

    Raises UsageError if `results` and `baseline` are not comparable in that metric.
    """
    for side in (baseline, results):
        require_current(side, {name})
    baseline, results = make_comparable(
        {"the baseline": baseline, "these results": results}, {name}
    ).values()
    metric, alpha = results.protocol.definitions[name], results.protocol.comparison.alpha
    structures = list_all_structures([results, baseline])
    scores = PairedScores.from_results(results, baseline, metric, structures)
    misses = None
    if not metric.is_cohort:
        misses = MetricMatrix.from_results(results, name, structures).misses

    def generate_changes(scopes: dict[str, list[int]]) -> Iterator[ScoreChange]:
        for scope, columns in scopes.items():
            means = scores.compare_means(columns)
            miss_count = 0 if misses is None else int(misses[:, columns].sum())
            if means.case_count or miss_count:
                interval = means.compute_interval(alpha)
                yield ScoreChange(
                    scope, means.case_count, means.comparator, means.result, interval, miss_count
                )

    def compute_improvement(change: ScoreChange) -> float:
        losses = metric.to_loss(np.array([change.baseline, change.result], float))
        return float(np.nan_to_num(losses[0] - losses[1], nan=-np.inf))

    changes: Sequence[ScoreChange] = sorted(
        generate_changes(resolve_scopes(EVERY_STRUCTURE, structures, [])), key=compute_improvement
    )
    macro_columns = list_macro_columns([results, baseline], structures)
    has_macro = len(changes) > 1 and macro_columns
    return [*generate_changes({MACRO: macro_columns} if has_macro else {}), *changes]
