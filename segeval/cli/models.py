"""`segeval run` with several models: their names, and their closing table."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from segeval.aggregation.formatting import format_value, format_with_unit, select_headline_metrics
from segeval.analysis.checkpoints import sort_checkpoints
from segeval.analysis.comparison import compare_models
from segeval.cli import terminal
from segeval.cli.options import parse_named_paths
from segeval.errors import ProtocolError, UsageError, format_list
from segeval.findings import Code
from segeval.protocol.loading import with_values
from segeval.protocol.model import MIN_BOOTSTRAP_DRAWS
from segeval.report.claims import describe_claim
from segeval.report.markup import PaperTable
from segeval.results.results import Results


def parse_model_arguments(arguments: list[str], references: Path | None = None) -> dict[str, Path]:
    """Map each model's name to its predictions, in checkpoint order, from `[NAME=]PREDS` arguments.

    A `/` in a name becomes `-`. Raises `UsageError` if two names collide, or if all paths,
    including `references`, differ only in digits.
    """
    path_patterns = {re.sub(r"\d+", "0", str(Path(path))) for path in (*arguments, str(references))}
    if references and len(path_patterns) == 1:
        raise UsageError(
            f"{references} is named like the models, so the references seem to be left out. Give them "
            "last. If these are the references, give each model a NAME=."
        )
    named = parse_named_paths(arguments)
    if repeated := [name for name, paths in named.items() if paths[1:]]:
        raise UsageError(f"Two models are named {repeated[0]}. Give each its own NAME=.")
    models = {name.replace("/", "-"): path for name, (path,) in named.items()}
    if len(models) < len(named):
        raise UsageError(
            f"Two of {format_list(named)} would share a directory. Give each its own NAME=."
        )
    return {name: models[name] for name in sort_checkpoints(models)}


def _format_macro(results: Results, name: str) -> str:
    miss_count = (results.statistics.macro_n_missed or {}).get(name)
    text = format_value(results.statistics.macro.get(name), results.protocol.definitions.get(name))
    return f"{text} ({miss_count:,} missed)" if miss_count else text


def _describe_claims(models: Mapping[str, Results], tested_metric: str) -> list[str]:
    """Return the claims that `compare` would make, or [] if the `comparison` keys do not fit `models`."""
    protocol = next(iter(models.values())).protocol
    try:
        study = compare_models(
            {name: [results] for name, results in models.items()},
            with_values(protocol, "comparison", metrics=[tested_metric]),
        )
    except (ProtocolError, UsageError):
        return []
    return [describe_claim(study, claim) for claim in study.primary if claim.p is not None]


def show_models(models: Mapping[str, Results], references: Path) -> None:
    """Print one row of macro means per model, with its rank, name the best, and test two models."""
    first = next(iter(models.values()))
    # The ranks need no draws.
    protocol = with_values(first.protocol, "aggregate", bootstrap_draws=MIN_BOOTSTRAP_DRAWS)
    try:
        study = compare_models(
            {n: [results] for n, results in models.items()}, protocol, only_ranks=True
        )
    except UsageError as error:
        terminal.print_stderr(f"The models cannot be ranked. {error}")
        ranks, macro, verdict = {}, {}, ""
    else:
        ranks, macro = {row.model: row.rank for row in study.leaderboard}, study.macro
        best = [name for name, rank in ranks.items() if rank == 1]
        scheme = next(iter(study.rankings)).replace("_", " ")
        verdict = (
            f"Best by {format_list(study.metrics)} ({scheme}): {format_list(best, len(best))}."
        )
        if any(ranked_means.differs for ranked_means in study.ranked_means.values()):
            verdict += (
                "\nSome models predict structures that a reference lacks. In the ranks, but not in the "
                "table, the other models get a perfect score for those."
            )
        if len(models) == 2:
            verdict = "\n".join([verdict, *_describe_claims(models, study.metrics[0])])
        terminal.show_findings([f for f in study.findings if f.code == Code.RANKING], False, None)
    metrics = list(dict.fromkeys([*macro, *select_headline_metrics(protocol.metrics)]))
    rows = [
        [
            name,
            f"{model_results.statistics.cases.scored:,}/{model_results.statistics.cases.total:,}",
            *(_format_macro(model_results, m) for m in metrics),
            str(ranks.get(name, "")),
        ]
        for name, model_results in models.items()
    ]
    header = [
        "model",
        "scored",
        *(format_with_unit(m, first.statistics.units) for m in metrics),
        "rank",
    ]
    caption = f"Each model's mean over the structures, against {references}."
    terminal.show_table(PaperTable(caption, header, rows, 1))
    terminal.print_stdout(verdict)
