"""Comparing and ranking models."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeAlias

from segeval.api.arguments import PathLike, ResultsLike, as_results, assign_short_names
from segeval.errors import UsageError
from segeval.protocol.loading import ProtocolLike, with_keys, with_sections
from segeval.results.results import Results
from segeval.results.studies import Comparison
from segeval.storage import output_files
from segeval.storage.codec import encode_document
from segeval.storage.output_directory import open_study_directory

Models: TypeAlias = Sequence[PathLike] | Mapping[str, ResultsLike | Sequence[ResultsLike]]


def compare(
    models: Models,
    protocol: ProtocolLike = None,
    *,
    metrics: Sequence[str] = (),
    out: PathLike | None = None,
) -> dict[str, Any]:
    """Compare and rank models from their results.

    Args:
        models: Results directories, or a mapping from model name to a `Results` object, a directory
            or a list of those. A list holds several runs of one model; a single such model is
            summarised over its runs.
        protocol: A protocol whose `comparison`, `ranking` and `aggregate` sections replace those of
            the first model's results.
        metrics: The metrics to compare. If given, they replace `comparison.metrics`.
        out: The directory for comparison.json and the tables. With None, nothing is written.

    Returns:
        The content of comparison.json.

    Raises:
        ProtocolError: If `protocol` or `metrics` is invalid.
        UsageError: If there are fewer than two results, they differ in references or metric
            definitions, or a directory is unusable.
    """
    return encode_document(run_comparison(models, protocol, metrics, out))


def run_comparison(
    models: Models, protocol: ProtocolLike, metrics: Sequence[str], out: PathLike | None
) -> Comparison:
    """Run `compare`, and return the comparison as an object instead of a JSON document.

    Writes the study files to `out`, if given. Raises `UsageError` if a model has no run, or there
    are fewer than two runs in total.
    """
    from segeval.analysis.comparison import compare_models
    from segeval.report.study_files import render_comparison_files, write_study

    models_by_name = models if isinstance(models, Mapping) else assign_short_names(models)
    runs = {name: _load_runs(group) for name, group in models_by_name.items()}
    if sum(map(len, runs.values())) < 2 or not all(runs.values()):
        raise UsageError(
            "A comparison needs at least two models, or two runs of one under the same name."
        )
    comparison_protocol = with_sections(
        next(iter(runs.values()))[0].protocol, protocol, ["comparison", "ranking", "aggregate"]
    )
    comparison_protocol = with_keys(comparison_protocol, metadata={})  # the first model's own
    if metrics:
        comparison_protocol = with_keys(
            comparison_protocol,
            comparison=comparison_protocol.comparison.model_dump() | {"metrics": list(metrics)},
        )
    with (
        nullcontext()
        if out is None
        else open_study_directory(Path(out), output_files.COMPARISON_FILES) as output_directory
    ):
        comparison = compare_models(runs, comparison_protocol)
        if output_directory:
            write_study(output_directory, render_comparison_files(comparison))
    return comparison


def _load_runs(group: ResultsLike | Sequence[ResultsLike]) -> list[Results]:
    """Return the results of one model's runs, given as one result or a sequence."""
    if isinstance(group, Results | str | os.PathLike):
        return [as_results(group)]
    return [as_results(run) for run in group]
