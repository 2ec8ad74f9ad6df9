"""A paper's main table: the chosen metrics of all models, with the best and the significant marked."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from segeval.aggregation.formatting import format_metric_title, format_value
from segeval.aggregation.summary import Summary
from segeval.errors import format_list
from segeval.metrics.metric import Metric
from segeval.report import methods
from segeval.report.markup import (
    MAX_NUMERIC_COLUMNS,
    MAX_PAGE_ROWS,
    SIGNIFICANCE_MARKER,
    PaperTable,
    ScoreCell,
)
from segeval.report.metric_names import find_long_name
from segeval.report.paper_selection import (
    is_macro_pair,
    is_significant,
    select_paper_metrics,
)
from segeval.results.studies import Comparison, PairRow

_MAX_STRUCTURE_ROWS = 400  # models × structures; above it, only models.csv lists the structures
_MAX_UNSCALED_COLUMNS = 4  # of mean ± standard deviation, on a one-column page
_MACRO_TITLE = "macro average"
_MACRO_NOTE = " The macro average is the mean of the structures' means."
_ARROWS = {"higher": "↑", "lower": "↓", "nearer zero": "→ 0"}
_SCORES_LABEL, _STRUCTURES_LABEL = "tab:segeval-scores", "tab:segeval-structures"


class _Score(NamedTuple):
    """One model's statistics of one metric, on one structure or on the macro average."""

    mean: float | None
    n: int | None
    std: float | None = None
    miss_count: int | None = None
    std_between_runs: float | None = None

    def format_text(self, metric: Metric) -> str:
        """Return "mean ± std (k missed) [std between runs]", without the undefined parts."""
        text = format_value(self.mean, metric)
        if self.mean is not None and not float(text):
            text = text.removeprefix("-")  # rounded to zero
        if self.std is not None:
            text += f" ± {format_value(self.std, metric)}"
        if self.miss_count:
            text += f" ({self.miss_count:,} missed)"
        if self.std_between_runs is not None:
            text += f" [{format_value(self.std_between_runs, metric)}]"
        return text


def _format_heading(metric: Metric, units: Mapping[str, str]) -> str:
    return f"{format_metric_title(metric.name, units)} {_ARROWS[metric.better]}"


def _format_count_range(scores: Iterable[_Score]) -> str:
    """Return the `n` of `scores` as "10", or as "8–10" if they differ."""
    counts = sorted({score.n for score in scores if score.n is not None})
    return "–".join(f"{n:,}" for n in dict.fromkeys(counts[:1] + counts[-1:]))


def _describe_headings(metrics: Sequence[Metric]) -> str:
    """Return sentences, after a space, on the abbreviations and arrows in the headings."""
    abbreviations = [
        f"{title}: {long_name}"
        for metric in metrics
        if (title := format_metric_title(metric.name))[1:] != title[1:].lower()
        and (long_name := find_long_name(metric))
    ]
    return (f" {'; '.join(abbreviations)}." if abbreviations else "") + (
        " Arrows point to better values."
    )


def _describe_misses(scores: Iterable[_Score]) -> str:
    has_misses = any(score.miss_count for score in scores)
    return " A missed structure has no signed value, and is not in n." if has_misses else ""


def find_best_models(scores: Mapping[str, _Score], metric: Metric) -> list[str]:
    """Return the models of `scores` whose printed mean is the best, the exactly best one first.

    As in the ranking, fewer misses of a signed metric take precedence over its mean. The list is
    empty if a model has no value and no miss: it may have correctly omitted the structure.
    """
    if any(score.mean is None and not score.miss_count for score in scores.values()):
        return []

    def compute_loss(model: str, is_rounded: bool) -> tuple[int, float]:
        mean = scores[model].mean
        assert mean is not None
        value = float(format_value(mean, metric)) if is_rounded else mean
        return scores[model].miss_count or 0, float(metric.to_loss(np.array(value)))

    models = sorted(
        (model for model, score in scores.items() if score.mean is not None),
        key=lambda model: compute_loss(model, False),
    )
    return [m for m in models if compute_loss(m, True) == compute_loss(models[0], True)]


class _ComparisonScores:
    """The scores of a comparison in the chosen metrics, and their layouts as tables."""

    def __init__(self, study: Comparison) -> None:
        """Index the statistics and the paired tests of `study`."""
        self.study, self.models = study, list(study.runs)
        self.metrics = [study.protocol.definitions[name] for name in select_paper_metrics(study)]
        # By (structure, metric) and model. The structure None is the macro average.
        self.scores: dict[tuple[str | None, str], dict[str, _Score]] = {}
        for row in study.models:
            self.scores.setdefault((row.structure, row.metric), {})[row.model] = _Score(
                row.mean, row.n, row.std, row.n_missed, row.std_between_runs
            )
        for metric in self.metrics:
            self.scores[None, metric.name] = {
                model: _Score(
                    study.macro[metric.name][model],
                    study.macro_n.get(metric.name, {}).get(model),
                    miss_count=sum(
                        self.scores[structure, metric.name][model].miss_count or 0
                        for structure in study.structures
                        if structure in (study.macro_structures or study.structures)
                    ),
                )
                for model in self.models
            }
        self.tests: dict[tuple[str | None, str, frozenset[str | None]], PairRow] = {
            (
                None if is_macro_pair(row) else row.structure,
                row.metric,
                frozenset((row.a, row.b)),
            ): row
            for row in (*study.pairs, *study.macro_pairs)
            if row.p is not None
        }

    def _format_cells(self, structure: str | None, metric: Metric) -> list[ScoreCell]:
        """Return each model's cell, tested against the baseline or else against the best model."""
        scores = self.scores[structure, metric.name]
        best_models = find_best_models(scores, metric) if len(scores) > 1 else []
        tests = self._find_significant_tests(structure, metric)
        return [
            ScoreCell(
                scores[model].format_text(metric),
                is_best=model in best_models,
                is_significant=model in tests,
            )
            for model in self.models
        ]

    def _find_significant_tests(self, structure: str | None, metric: Metric) -> dict[str, PairRow]:
        """Return the significant tests against the baseline, or else the best model, by model."""
        rules = self.study.protocol.comparison
        best_models = find_best_models(self.scores[structure, metric.name], metric)
        reference_model = rules.baseline or next(iter(best_models), None)
        return {
            model: test
            for model in self.models
            if (
                test := self.tests.get(
                    (structure, metric.name, frozenset((model, reference_model)))
                )
            )
            and is_significant(test, rules.alpha)
        }

    def _describe_reversed_tests(self, structures: Sequence[str | None]) -> str:
        """Return a sentence, after a space, on marked pairs whose worse mean wins most cases."""
        clauses = []
        for structure, metric in product(filter(None, structures), self.metrics):
            for test in self._find_significant_tests(structure, metric).values():
                if test.wins_b is None or test.losses_b is None:
                    continue
                loss_a, loss_b = metric.to_loss(np.array([test.mean_a, test.mean_b], float))
                if (test.wins_b - test.losses_b) * (loss_b - loss_a) > 0:
                    losses, wins = sorted((test.wins_b, test.losses_b))
                    clauses.append(
                        f"{test.b if loss_b > loss_a else test.a} in {structure} "
                        f"{format_metric_title(metric.name)} ({wins:,} to {losses:,})"
                    )
        text = " The test is on ranks, and these win more cases despite a worse mean: "
        return f"{text}{format_list(clauses)}." if clauses else ""

    def _list_scores(self, structure: str | None, models: Sequence[str]) -> list[_Score]:
        return [self.scores[structure, m.name][model] for m in self.metrics for model in models]

    def build_wide_table(self, structures: Sequence[str | None], label: str) -> PaperTable:
        """Return a row per structure, and a column per metric and model."""
        rows = [
            [
                structure or _MACRO_TITLE,
                _format_count_range(self._list_scores(structure, self.models)),
                *(cell for m in self.metrics for cell in self._format_cells(structure, m)),
            ]
            for structure in structures
        ]
        return PaperTable(
            self._build_caption(structures, rows),
            ["Structure", "n", *self.models * len(self.metrics)],
            rows,
            text_columns=2,
            column_groups=[_format_heading(m, self.study.units) for m in self.metrics],
            block_starts=[index for index, name in enumerate(structures) if name is None],
            label=label,
        )

    def build_long_table(self, structures: Sequence[str | None], label: str) -> PaperTable:
        """Return a row per structure and model, and a column per metric."""
        rows = [
            [
                structure or _MACRO_TITLE,
                model,
                _format_count_range(self._list_scores(structure, [model])),
                *cells,
            ]
            for structure in structures
            for model, *cells in zip(
                self.models, *(self._format_cells(structure, m) for m in self.metrics), strict=True
            )
        ]
        first_column = 0 if any(structures) else 1  # the caption names a lone macro average
        headings = [_format_heading(metric, self.study.units) for metric in self.metrics]
        return PaperTable(
            self._build_caption(structures, rows),
            ["Structure", "Model", "n", *headings][first_column:],
            [row[first_column:] for row in rows],
            text_columns=3 - first_column,
            block_starts=range(0, len(rows), len(self.models)),
            label=label,
        )

    def _build_caption(self, structures: Sequence[str | None], rows: list[list[str]]) -> str:
        """Return the caption of a table of `structures` whose cells are `rows`."""
        study = self.study
        scores = [score for name in structures for score in self._list_scores(name, self.models)]
        if any(structures):
            caption = _describe_cell_format(self.metrics) + (_MACRO_NOTE * (None in structures))
        else:
            structure_count = len(study.macro_structures or study.structures)
            caption = (
                f"Segmentation performance over n cases, as the mean of {structure_count:,} "
                "structures' means (macro average)."
            )
        if any(score.std_between_runs is not None for score in scores):
            caption += " Brackets give the standard deviation between runs."
        caption += _describe_misses(scores)
        if len(self.models) > 1:
            has_markers = any(
                isinstance(cell, ScoreCell) and cell.is_significant for row in rows for cell in row
            )
            caption += " The best values are in bold"
            if any(score.miss_count for score in scores):
                caption += ", among the models with the fewest misses"
            caption += f".{self._describe_tests(structures, has_markers)}"
            caption += self._describe_reversed_tests(structures)
        unscored_text = methods.describe_unscored_counts(study.unscored)
        return caption + _describe_headings(self.metrics) + unscored_text

    def _describe_tests(self, structures: Sequence[str | None], has_markers: bool) -> str:
        """Return a sentence, after a space, on the tests of `structures`; "" if there are none."""
        study, names = self.study, set(structures)
        is_corrected = {structure is not None for structure, *_ in self.tests if structure in names}
        if not is_corrected:
            return ""
        correction = "Holm-corrected" if True in is_corrected else "uncorrected"
        if len(is_corrected) > 1:
            correction += " except for the macro average"
        baseline = study.protocol.comparison.baseline
        reference = f"the baseline, {baseline}" if baseline else "the best model"
        test_text = f"(paired test, p ≤ {study.protocol.comparison.alpha:g}, {correction})"
        if has_markers:
            return f" {SIGNIFICANCE_MARKER} marks a significant difference from {reference} {test_text}."
        return f" No model differs significantly from {reference} {test_text}."


def _describe_cell_format(metrics: Sequence[Metric]) -> str:
    """Return the first sentences of a caption, which define a cell of `metrics`."""
    cohort_titles = [format_metric_title(metric.name) for metric in metrics if metric.is_cohort]
    if len(cohort_titles) == len(metrics):
        return "Segmentation performance, computed over the whole cohort of n cases."
    return "Segmentation performance: mean ± standard deviation over n cases." + (
        f" Computed over the whole cohort: {', '.join(cohort_titles)}." if cohort_titles else ""
    )


def build_comparison_score_tables(study: Comparison) -> list[PaperTable]:
    """Return the main table of `study`, which fits one page if the models do.

    If the structures do not fit, it has only the macro averages. A second table then lists the
    structures, up to `_MAX_STRUCTURE_ROWS` models × structures.
    """
    scores, model_count = _ComparisonScores(study), len(study.runs)
    structures: list[str | None] = [*study.structures, *[None] * (len(study.structures) > 1)]
    column_count = model_count * len(scores.metrics)
    fits_long_table = model_count * len(structures) <= MAX_PAGE_ROWS or len(structures) == 1
    max_column_count = _MAX_UNSCALED_COLUMNS if fits_long_table else MAX_NUMERIC_COLUMNS
    if model_count > 1 and column_count <= max_column_count and len(structures) <= MAX_PAGE_ROWS:
        return [scores.build_wide_table(structures, _SCORES_LABEL)]
    if fits_long_table:
        return [scores.build_long_table(structures, _SCORES_LABEL)]
    tables = [scores.build_long_table([None], _SCORES_LABEL)]
    if model_count * len(study.structures) <= _MAX_STRUCTURE_ROWS:
        is_wide = 1 < model_count <= MAX_NUMERIC_COLUMNS
        build_table = scores.build_wide_table if is_wide else scores.build_long_table
        tables.append(build_table(study.structures, _STRUCTURES_LABEL))
    return tables


def build_run_score_table(summary: Summary, metric_names: Sequence[str]) -> PaperTable:
    """Return the table of one run: each structure's mean and 95% interval of `metric_names`."""
    metrics = [summary.protocol.definitions[name] for name in metric_names]
    rows, all_scores = [], []

    def add_row(
        title: str, scores: list[_Score], intervals: Sequence[Sequence[float | None]]
    ) -> None:
        row = [title, _format_count_range(scores)]
        for metric, score, interval in zip(metrics, scores, intervals, strict=True):
            bounds = [format_value(bound, metric) for bound in interval if bound is not None]
            row += [score.format_text(metric), f"({', '.join(bounds)})" if bounds else ""]
        rows.append(row)
        all_scores.extend(scores)

    for name, structure in summary.structures.items():
        estimates = [structure.get_estimate(metric) for metric in metric_names]
        stds = [structure.metrics[m].std if m in structure.metrics else None for m in metric_names]
        add_row(
            name,
            [_Score(e.value, e.n, std, e.n_missed) for e, std in zip(estimates, stds, strict=True)],
            [estimate.ci95 for estimate in estimates],
        )
    if has_macro := len(rows) > 1:
        miss_counts = summary.macro_n_missed or {}
        macro_scores = [
            _Score(summary.macro.get(m), summary.macro_n.get(m), miss_count=miss_counts.get(m))
            for m in metric_names
        ]
        add_row(_MACRO_TITLE, macro_scores, [()] * len(metrics))
    caption = (
        f"{_describe_cell_format(metrics)} CI: bootstrap confidence interval."
        f"{_MACRO_NOTE * has_macro}{_describe_misses(all_scores)}{_describe_headings(metrics)}"
    )
    if summary.cases.scored < summary.cases.total:
        caption += f" {methods.describe_unscored_cases(summary)}"
    headings = [h for m in metrics for h in ("value" if m.is_cohort else "mean ± SD", "95% CI")]
    return PaperTable(
        caption,
        ["Structure", "n", *headings],
        rows,
        text_columns=2,
        column_groups=[_format_heading(metric, summary.units) for metric in metrics],
        block_starts=[len(rows) - 1] * has_macro,
        label=_SCORES_LABEL,
    )
