"""Paragraphs for a paper's methods section."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from segeval.aggregation.formatting import (
    describe_definitions,
    describe_model_processing,
    format_metric_title,
)
from segeval.aggregation.summary import Summary
from segeval.analysis.messages import format_structure
from segeval.errors import format_count, format_list
from segeval.metrics.intermediates import PENALTY
from segeval.metrics.methods_text import format_penalty
from segeval.metrics.metric import Metric
from segeval.metrics.pair import LESIONS
from segeval.protocol.analysis_sections import MACRO
from segeval.protocol.model import Protocol
from segeval.report import bibliography
from segeval.report.citations import Sentence, render_plain_text
from segeval.report.claims import describe_claim_methods
from segeval.report.metric_names import list_cited_names
from segeval.report.paper_selection import select_paper_metrics
from segeval.results.studies import Agreement, Comparison, Study, find_pairs_with_different_means
from segeval.scoring.rows import FAILURE_STATUSES, Status

_SCHEME_PHRASES = {
    "aggregate_then_rank": "the ranks of the averages",
    "rank_then_aggregate": "the ranks within each case",
    "rank_each_mean": "the ranks of each structure's mean",
    "mean_score": "the weighted mean of the scores themselves",
}
# The verbs of the definitions, which the terminal prints in the present tense. A verb that is also
# a noun has its next word. test_methods_tense.py fails for a definition without any of them.
_PAST_TENSE = {
    "is": "was",
    "are": "were",
    "has": "had",
    "have": "had",
    "use": "used",
    "makes": "made",
    "go by": "went by",
    "lacks": "lacked",
    "lies": "lay",
    "counts as": "counted as",
    "touch": "touched",
    "reach": "reached",
    "resample": "resampled",
    "sum volumes": "summed volumes",
    "groups the": "grouped the",
    "belongs": "belonged",
    "join": "joined",
    "override the": "overrode the",
    "name no": "named no",
}
_PRESENT_VERB = re.compile(rf"(?<= )(?:{'|'.join(_PAST_TENSE)})(?=[ ,])")
_FAMILY_PHRASES = {
    "all": "all of them",
    "metric": "those of each metric",
    "structure_and_metric": "those of each structure and metric",
}


def describe_unscored_counts(counts: Mapping[str, int]) -> str:
    """Return a sentence on the unscored cases, after a space, or "" if there are none.

    `counts` are by model, and do not distinguish a failed prediction from an unreadable reference.
    """
    parts = [f"{format_count(count, 'case')} of {name}" for name, count in counts.items() if count]
    rule = "counted at the worst value, or left out where the reference is unreadable"
    return f" Unscored: {', '.join(parts)}. Each is {rule}." if parts else ""


def describe_penalised_cases(counts: Mapping[str, int]) -> str:
    """Like `describe_unscored_counts`, for `counts` of cases with a readable reference."""
    parts = [f"{format_count(count, 'case')} of {name}" for name, count in counts.items() if count]
    return f" Unscored, and counted at the worst value: {', '.join(parts)}." if parts else ""


def count_unreadable_references(summary: Summary) -> int:
    """Count the unscored cases that have no values at all, and so enter no statistic."""
    provenance = summary.provenance
    return sum(
        case not in provenance.grids and provenance.reference_fingerprints.get(case) is None
        for case in summary.unscored
    )


def describe_unscored_cases(summary: Summary) -> str:
    """Return sentences on how many cases are unscored, and how they enter the statistics."""
    unscored_count = summary.cases.total - summary.cases.scored
    excluded_count = count_unreadable_references(summary)
    opening = (
        f"{unscored_count:,} of {format_count(summary.cases.total, 'case')} could not be scored"
    )
    if not excluded_count:
        return f"{opening}, and count at the worst values."
    penalised_count = unscored_count - excluded_count
    penalised = f" Counted at the worst values: {format_count(penalised_count, 'case')}."
    return f"{opening}.{_describe_excluded_cases(excluded_count)}{penalised if penalised_count else ''}"


def _describe_excluded_cases(case_count: int) -> str:
    cases = format_count(case_count, "case")
    return f" Left out, because the reference is unreadable: {cases}." if case_count else ""


def describe_incomplete_cases(study: Agreement) -> str:
    """Return a sentence with a leading space on the cases that a rater lacks, or "" if none."""
    if not study.left_out:
        return ""
    return f" Left out, for lack of a usable mask from every rater: {format_count(study.left_out, 'case')}."


def _convert_to_past_tense(definition: str) -> str:
    """Return `definition` in the past tense. The text after a colon may be the user's, and is kept."""
    clause, colon, user_text = definition.partition(": ")
    if clause.startswith("In "):  # "In liver: Lesions are ..."
        return clause + colon + _convert_to_past_tense(user_text) if colon else definition
    return _PRESENT_VERB.sub(lambda match: _PAST_TENSE[match[0]], clause) + colon + user_text


def _describe_processing(protocol: Protocol) -> list[str]:
    return list(map(_convert_to_past_tense, describe_model_processing(protocol)))


def _describe_scoring(
    summary: Summary | Study,
    case_count: int,
    metric_names: Sequence[str],
    fold_count: int,
    statuses: Collection[str] | None,
) -> Iterator[Sentence]:
    """Yield sentences on the cases, the segeval version and the definitions of `metric_names`.

    `statuses` are the row statuses that occur, or None if they are unknown.
    """
    protocol, unit = summary.protocol, summary.units["length"]
    metrics = [protocol.definitions[name] for name in metric_names]
    folds = f", pooled from {format_count(fold_count, 'validation fold')}," if fold_count else ""
    yield [
        f"Segmentations of {format_count(case_count, 'case')}{folds} were scored with segeval "
        f"{summary.provenance.versions['segeval']}, using ",
        *list_cited_names(metrics),
        ".",
    ]
    titles = {metric.name: format_metric_title(metric.name) for metric in metrics}
    for sentence in describe_definitions(protocol, unit, metric_names, include_empty_rules=False):
        # These sentences are shared with the terminal, which prints identifiers such as hd95_pooled.
        text = re.sub(r"\b[a-z][\w.]*_[\w.]*\w", lambda m: titles.get(m[0], m[0]), sentence)
        text = _convert_to_past_tense(text)
        is_staple = protocol.reference.raters == "staple" and text.endswith("STAPLE.")
        yield [text.removesuffix("."), bibliography.WARFIELD, "."] if is_staple else text
    occurring = {s for s in Status if statuses is None or s.display_name in statuses}
    yield from _describe_empty_masks(protocol, unit, metrics, occurring)


def _describe_empty_masks(
    protocol: Protocol, unit: str, metrics: Sequence[Metric], statuses: Collection[Status]
) -> Iterator[str]:
    """Yield the rules for empty masks that affect `metrics` in rows with these `statuses`."""
    case_metrics = [metric for metric in metrics if not metric.is_cohort]
    penalised_metrics = [m for m in case_metrics if m.is_distance or PENALTY in (m.needs or ())]
    has_one_sided_rows = Status.MISSED in statuses or Status.SPURIOUS in statuses
    has_failures = any(status in statuses for status in FAILURE_STATUSES)
    # A lesion, a component or a slice can lack a counterpart although both masks are nonempty.
    has_partial_penalty = (
        protocol.surface.slice_axis is not None
        or protocol.ignore_label is not None
        or any(
            m.source or LESIONS in (m.needs or ()) or m.name.startswith("component_")
            for m in penalised_metrics
        )
    )
    if has_one_sided_rows and any(m.is_fraction and m.better == "higher" for m in case_metrics):
        yield (
            "A structure that was present in only the prediction or only the reference was scored "
            "as having no overlap."
        )
    if penalised_metrics and (has_one_sided_rows or has_failures or has_partial_penalty):
        has_lesions = any(metric.name.startswith("lesion_") for metric in penalised_metrics)
        lesions = " and those of an unmatched lesion" if has_lesions else ""
        yield f"Distances to an empty mask{lesions} were set to {format_penalty(protocol, unit)}."
    if case_metrics and Status.ABSENT in statuses:
        rule = "was excluded from" if protocol.empty.both == "skip" else "scored perfectly in"
        yield f"A structure that was absent from both prediction and reference {rule} that case."
    signed_titles = [format_metric_title(metric.name) for metric in metrics if metric.is_signed]
    if signed_titles and (has_one_sided_rows or has_failures):
        yield (
            f"Signed metrics ({', '.join(signed_titles)}) took no penalty; a structure without a "
            "value was counted as a miss."
        )


def _describe_statistics(
    summary: Summary | Study, metric_names: Sequence[str], unscored_text: str, by_patient: bool
) -> Iterator[Sentence]:
    """Yield sentences on the intervals and, if there is `unscored_text`, on missing predictions."""
    is_cohort = [summary.protocol.definitions[name].is_cohort for name in metric_names]
    if unscored_text:
        yield (
            "A missing or unreadable prediction took the worst value of every unsigned metric."
            + unscored_text
        )
    if unscored_text and any(is_cohort):
        yield (
            "A missing prediction was a wrong answer in patient-level metrics, and left other "
            "cohort metrics undefined."
            if summary.format_version > 2
            else "In cohort metrics, a missing prediction detected nothing."
        )
    has_claim = isinstance(summary, Comparison) and summary.primary
    kind = "percentile" if summary.format_version == 1 else "studentised"
    cohort_method = "percentile intervals widened by Student's t"
    yield [
        f"{'Other' if has_claim else 'The'} 95% confidence intervals were "
        + (cohort_method if all(is_cohort) else f"{kind} intervals")
        + f" from {summary.protocol.aggregate.bootstrap_draws:,} bootstrap samples of the "
        + ("patients" if by_patient else "cases"),
        bibliography.EFRON_TIBSHIRANI,
        f"; those of cohort metrics were {cohort_method}." if len(set(is_cohort)) > 1 else ".",
    ]


def _describe_macro_average(structures: Collection[str], included: Collection[str]) -> list[str]:
    """Return the sentence that defines the macro average over `included`, if there is one."""
    excluded = [format_structure(name) for name in structures if name not in included]
    exception = f", without {format_list(excluded)}" if excluded else ""
    sentence = f"The macro average was the unweighted mean of the structures' means{exception}."
    return [sentence] if len(structures) > 1 else []


def list_run_sentences(
    summary: Summary, by_patient: bool, metrics: Sequence[str]
) -> list[Sentence]:
    """Return the methods of a run for `metrics`. `by_patient` is True if patients were resampled."""
    cases, fold_count = summary.cases, len((summary.groups or {}).get("fold", ()))
    excluded_count = count_unreadable_references(summary)
    penalised_counts = {"the model": cases.total - cases.scored - excluded_count}
    unscored_text = describe_penalised_cases(penalised_counts)
    unscored_text += _describe_excluded_cases(excluded_count)
    macro_structures = [name for name, entry in summary.structures.items() if entry.in_macro]
    return [
        *_describe_scoring(
            summary, cases.total - excluded_count, metrics, fold_count, summary.list_statuses()
        ),
        *_describe_processing(summary.protocol),
        *_describe_macro_average(summary.structures, macro_structures),
        *_describe_statistics(summary, metrics, unscored_text, by_patient),
    ]


def describe_run_methods(summary: Summary, by_patient: bool) -> str:
    """Return the methods paragraph of a run as plain text, for all its metrics."""
    return render_plain_text(list_run_sentences(summary, by_patient, summary.protocol.metrics))


def describe_ranking_criteria(study: Comparison) -> str:
    """Return a phrase such as "by Dice (weight 2) and HD95 (weight 1)", with any tie-breaks."""
    if weights := study.ranked_by.get("weights"):
        is_weighted = len(set(weights.values())) > 1
        criteria = " and ".join(
            format_metric_title(name) + (f" (weight {weight:g})" if is_weighted else "")
            for name, weight in weights.items()
        )
    else:
        criteria = ", then ".join(map(format_metric_title, study.ranked_by["priority"]))
    ties = [
        format_metric_title(tie.metric)
        + ("" if tie.structure == MACRO else f" of {format_structure(tie.structure)}")
        for tie in study.protocol.ranking.ties
    ]
    return f"by {criteria}" + (f", with ties broken by {', then '.join(ties)}," if ties else "")


def describe_test_family(study: Comparison) -> str:
    """Return a phrase with the number of tests and the scope of Holm's correction."""
    tests = format_count(sum(row.p_holm is not None for row in study.pairs), "test")
    return (
        f"{tests}, with Holm's correction over {_FAMILY_PHRASES[study.protocol.comparison.family]}"
    )


def _describe_structure_tests(study: Comparison) -> Iterator[Sentence]:
    """Yield sentences on the paired tests of each structure, and on their correction."""
    rules, baseline = study.protocol.comparison, study.protocol.comparison.baseline
    is_cohort = [study.protocol.definitions[name].is_cohort for name in study.tested]
    subject = (
        "the two models were compared"
        if len(study.runs) == 2
        else "all pairs of models were compared"
    )
    if baseline:
        subject = f"each model was compared with the baseline, {baseline},"
    opening = f"In secondary tests of each structure and metric, {subject} by"
    permutation_text = "a permutation test that exchanges the models within patients"
    if all(is_cohort):
        yield f"{opening} {permutation_text}."
    else:
        is_averaged = study.patients and study.format_version > 1
        yield [
            f"{opening} a two-sided Wilcoxon signed-rank test",
            bibliography.WILCOXON,
            " on each patient's mean difference." if is_averaged else " on the paired cases.",
        ]
        if len(set(study.runs.values())) > 1 and study.format_version > 1:
            yield [
                "Models with different numbers of runs were tested by aligned ranks",
                bibliography.HODGES_LEHMANN,
                ".",
            ]
        if any(is_cohort):
            yield f"Cohort metrics were compared instead by {permutation_text}."
    test_count = sum(row.p_holm is not None for row in study.pairs)
    if test_count > 1:
        has_unreported = not set(study.tested) <= set(select_paper_metrics(study))
        scope = f", which covered {len(study.tested)} metrics," if has_unreported else ""
        yield [
            f"The p-values of these {test_count:,} tests{scope} were adjusted by Holm's method",
            bibliography.HOLM,
            "." if rules.family == "all" else f" among {_FAMILY_PHRASES[rules.family]}.",
        ]
    yield f"The significance level was {rules.alpha:g}."
    if find_pairs_with_different_means(study.pairs, study.models):
        yield (
            "A case was included for a structure if either model had a value for it; a model that "
            "correctly omitted the structure then received the best value."
        )


def _describe_ranking(study: Comparison) -> Iterator[Sentence]:
    """Yield sentences on the ranking schemes and on the stability of the ranks."""
    yield (
        f"Models were ranked {describe_ranking_criteria(study)} on the same cases, both after "
        "averaging over cases and within each case; tied models shared the best rank."
    )
    rules = study.protocol.ranking
    if rules.scheme or rules.subgroup:
        within = f", within each subgroup by {rules.subgroup}" if rules.subgroup else ""
        yield f"The leaderboard was ordered by {_SCHEME_PHRASES[rules.leading_scheme]}{within}."
    yield [
        "The stability of the ranking was assessed on the same bootstrap samples, by the ranks' "
        "intervals and Kendall's tau",
        bibliography.WIESENFARTH,
        ".",
    ]


def list_comparison_sentences(study: Comparison) -> list[Sentence]:
    """Return the methods of a comparison, for the metrics of its main table, claim and ranking."""
    has_ranking = study.has_informative_ranking
    ranked_metrics = study.ranked_means if has_ranking else ()
    primary_metrics = [claim.metric for claim in study.primary]
    metrics = list(dict.fromkeys([*select_paper_metrics(study), *primary_metrics, *ranked_metrics]))
    sentences = list(_describe_scoring(study, study.cases, metrics, study.folds, study.statuses))
    if len({tuple(notes) for notes in study.model_notes.values()}) > 1:
        sentences += [
            f"{name}: {_convert_to_past_tense(note)}"
            for name, notes in study.model_notes.items()
            for note in notes
        ]
    else:
        sentences += _describe_processing(study.protocol)
    if max(study.runs.values()) > 1:
        sentences.append("The runs of a model were averaged within each case.")
    sentences += _describe_macro_average(
        study.structures, study.macro_structures or study.structures
    )
    sentences += describe_claim_methods(study)
    if study.pairs:
        sentences += _describe_structure_tests(study)
    sentences += _describe_statistics(
        study, metrics, describe_unscored_counts(study.unscored), bool(study.patients)
    )
    if has_ranking:
        sentences += _describe_ranking(study)
    return sentences


def describe_comparison_methods(study: Comparison) -> str:
    """Return the methods paragraph of a model comparison as plain text."""
    return render_plain_text(list_comparison_sentences(study))


def list_agreement_sentences(study: Agreement) -> list[Sentence]:
    """Return the methods of an agreement study."""
    unscored_text = describe_penalised_cases(study.unscored)
    sentences: list[Sentence] = [
        *_describe_scoring(study, study.cases, study.metrics, fold_count=0, statuses=None),
        *_describe_processing(study.protocol),
        *_describe_statistics(study, study.metrics, unscored_text, study.by_patient),
        f"Each of {len(study.raters)} raters was scored against each other one. The 95th percentile "
        "of all their surface distances was suggested as the tolerance for further "
        f"scoring.{describe_incomplete_cases(study)}",
    ]
    if study.model is not None:
        sentences.append(
            "The model was compared with the rater who agreed least with the others, by scoring "
            "both against the remaining raters; no consensus served as a reference."
        )
    if study.primary:
        sentences.append(
            "For the primary endpoint, that comparison was made with each rater in turn and averaged, "
            "with a t interval from a jackknife over patients, corrected for skewness."
        )
    return sentences


def describe_agreement_methods(study: Agreement) -> str:
    """Return the methods paragraph of an agreement study as plain text."""
    return render_plain_text(list_agreement_sentences(study))
