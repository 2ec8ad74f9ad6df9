"""Entry point for attributing a result's errors to their types."""

from __future__ import annotations

from typing import Any

from segeval.analysis.comparable import make_comparable, require_same_test, revert_predicted_names
from segeval.analysis.error_costs import build_error_protocol, measure_error_costs
from segeval.analysis.error_summary import (
    ErrorSummary,
    add_changes,
    load_error_summary,
    save_errors,
    summarise_errors,
)
from segeval.api.arguments import ResultsLike, as_results
from segeval.execution.dispatch import Progress
from segeval.results.results import Results


def diagnose(
    results: ResultsLike,
    *,
    baseline: ResultsLike | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Give every false voxel an error type, and measure what correcting each type would gain.

    The input files are read again. If `results` has a directory, errors.csv and errors.json are
    written to it.

    Args:
        results: A `Results` object, or a results directory.
        baseline: Earlier results on the same references, to say which types a change consists of.
            If they have been diagnosed, their predictions need not exist any more.
        jobs: The number of worker processes. None chooses it automatically.
        progress: A callback that receives the number of finished cases and the total.

    Returns:
        The content of errors.json. `["structures"][name][error_type]` has `volume_ml`, `dice_gain`
        and `hd95_gain`.

    Raises:
        UsageError: If the scores are means over raters, an input has moved or changed, or the
            baseline is not comparable.

    Example:
        >>> import segeval
        >>> results = segeval.run("sample_data/model_a", "sample_data/references")
        >>> sorted(segeval.diagnose(results)["structures"]["1"]["island"])
        ['dice_gain', 'hd95_gain', 'volume_ml']
    """
    return compute_error_summary(results, baseline, jobs, progress).to_dict()


def compute_error_summary(
    results: ResultsLike, baseline: ResultsLike | None, jobs: int | None, progress: Progress | None
) -> ErrorSummary:
    """Implement `diagnose`, with the same parameters, and return its result as an `ErrorSummary`."""
    results = as_results(results)
    if baseline is not None:
        baseline = as_results(baseline)
        # Only its `UsageError` matters here, which must precede reading the cases.
        make_comparable(compared := {"the baseline": baseline, "the result": results}, ())
        require_same_test({name: build_error_protocol(r.protocol) for name, r in compared.items()})
    costs = measure_error_costs(results, jobs, progress)
    summary = summarise_errors(results, costs)
    if baseline is not None:
        baseline_summary = load_error_summary(baseline) or summarise_errors(
            baseline, measure_error_costs(baseline, jobs, progress)
        )
        summary = add_changes(summary, baseline_summary, _match_structures(results, baseline))
    if results.directory:
        save_errors(results, costs, summary)
    return summary


def _match_structures(results: Results, baseline: Results) -> dict[str, str]:
    """Map each structure that both have to its name in `baseline`, which may name labels otherwise."""
    names, baseline_names = (
        dict(zip(revert_predicted_names(r).table.structures, r.table.structures, strict=True))
        for r in (results, baseline)
    )
    return {name: baseline_names[key] for key, name in names.items() if key in baseline_names}
