"""Aggregation of a search's scores into the `TuningSummary`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from segeval.kernels import Floats
from segeval.stats.descriptive import compute_nan_mean, to_json_number
from segeval.tuning.candidates import SearchSpace
from segeval.tuning.outcome import Change, RejectedStep, SourceScore, StructureTuning, TuningSummary
from segeval.tuning.search import SearchResult
from segeval.tuning.search_setup import SearchSetup
from segeval.tuning.selection import fill_undefined
from segeval.tuning.validation import CrossValidation, compute_gain_interval, compute_macro_mean

_MIN_REPORTED_GAIN = 0.02  # of a rejected step, as a fraction of the mean


def summarise_search(setup: SearchSetup, result: SearchResult) -> TuningSummary:
    """Return the content of tuning.json for the `result` of searching `setup`."""
    choice, validation = result.choice, result.validation
    before, after, _ = result.held_out
    metric_names = setup.first_results.protocol.metrics
    macro_changes = _compare_means(before, after, metric_names)
    interval = compute_gain_interval(before[..., 0], after[..., 0], validation.patients)
    sources = [_summarise_source(setup, validation, index) for index in range(len(setup.sources))]
    structures = _summarise_structures(setup, result)
    return TuningSummary(
        written_by="segeval",
        complete=all(results.is_success for results in setup.model_results),
        metric=metric_names[0],
        units={name: setup.first_results.statistics.units[name] for name in metric_names},
        held_out=macro_changes[metric_names[0]],
        change_ci95=list(map(to_json_number, interval)),
        metrics=macro_changes,
        removed_true_lesions=sum(entry.removed_true_lesions for entry in structures.values()),
        cases=len(setup.cases),
        patients=int(validation.patients.max()) + 1,
        folds=len(validation.fold_indices),
        uses_given_folds=result.uses_given_folds,
        selected=sources[choice.source_index],
        sources=sources,
        keep_largest_foreground=choice.steps.keeps_largest_foreground,
        structures=structures,
    )


def _compare_means(before: Floats, after: Floats, metric_names: Sequence[str]) -> dict[str, Change]:
    """Return by metric the macro means of `before` and `after`, each case × structure × metric."""
    return {
        name: Change(
            before=to_json_number(compute_macro_mean(before[..., index])),
            after=to_json_number(compute_macro_mean(after[..., index])),
        )
        for index, name in enumerate(metric_names)
    }


def _summarise_source(
    setup: SearchSetup, validation: CrossValidation, source_index: int
) -> SourceScore:
    model_indices, method = setup.sources[source_index]
    utility = compute_macro_mean(validation.score_held_out(source_index))
    mean = utility if setup.metric.better == "higher" else -utility
    model_names = [setup.model_names[index] for index in model_indices]
    return SourceScore(model_names, method, to_json_number(mean))


def _summarise_structures(setup: SearchSetup, result: SearchResult) -> dict[str, StructureTuning]:
    source_index, steps = result.choice
    before, after, removed_lesion_counts = result.held_out
    metric_names = setup.first_results.protocol.metrics
    utilities = result.validation.get_scores(source_index)[
        :, :, int(steps.keeps_largest_foreground)
    ]
    return {
        name: StructureTuning(
            postprocess=keys,
            metrics=_compare_means(before[:, [index]], after[:, [index]], metric_names),
            removed_true_lesions=int(np.nansum(removed_lesion_counts[:, index])),
            rejected=None if keys else _find_rejected_step(utilities[:, index], setup.space),
        )
        for index, (name, keys) in enumerate(setup.get_postprocess_keys(steps).items())
    }


def _find_rejected_step(utilities: Floats, space: SearchSpace) -> RejectedStep | None:
    """Return the single step with the best mean, or None unless it gains over `_MIN_REPORTED_GAIN`.

    `utilities` is one structure's case × shape × filter, with higher better.
    """
    steps = [*space.shapes, *space.filters]
    by_step = np.hstack([utilities[:, :, 0], utilities[:, 0, :]])  # column 0 is no step
    means = compute_nan_mean(by_step, axis=0)
    best_index = int(np.nan_to_num(means - means[0]).argmax())
    gain = float(means[best_index] - means[0])
    if not gain > _MIN_REPORTED_GAIN * abs(means[0]):  # also if it is NaN
        return None
    filled = fill_undefined(by_step[:, None], by_step[:, :1])[:, 0]
    case_gains = filled[:, best_index] - filled[:, 0]
    return RejectedStep(
        postprocess=steps[best_index].model_dump(exclude_defaults=True),
        gain=gain,
        improved_cases=int((case_gains > 0).sum()),
        worsened_cases=int((case_gains < 0).sum()),
    )
