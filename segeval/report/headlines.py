"""The summary sentences at the top of each report."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from segeval.aggregation.formatting import (
    format_metric_title,
    format_value,
    select_headline_metrics,
)
from segeval.analysis.grades import Grades
from segeval.analysis.messages import format_structure
from segeval.errors import format_count, format_list
from segeval.findings import Finding
from segeval.report import claims, methods, paper_tables
from segeval.report.agreement_claims import describe_rater_claim
from segeval.report.gate_files import format_gate_headline
from segeval.results.results import Results
from segeval.results.studies import Agreement, Comparison, ModelAmongRaters

_MAX_NAMED_CASES = 3
_VERDICT_PHRASES = {  # worst first
    "worse": "worse",
    "unclear": "not clearly as good",
}


def build_run_headlines(
    results: Results, grades: Grades, findings: Sequence[Finding]
) -> Iterator[str]:
    """Yield the opening sentences of a run's report. `findings` must already be redacted."""
    summary, table = results.statistics, results.table
    for finding in findings:
        if finding.code in summary.unaccepted_findings and finding.level == "error":
            yield f"Suspected misreading: {finding.message}"
    if summary.failed_metrics:
        yield f"Incomplete: {format_list(summary.failed_metrics)} failed. See the findings."
    if results.unscored:
        yield f"Incomplete: {methods.describe_unscored_cases(summary)}"
        causes = {f.case: f.message for f in reversed(findings) if f.level == "error"}
        for case in summary.unscored[:_MAX_NAMED_CASES]:
            yield f"{case}: {causes.get(case, 'It has no usable prediction.')}"
        if summary.unscored[_MAX_NAMED_CASES:]:
            yield f"Also unscored: {format_list(summary.unscored[_MAX_NAMED_CASES:])}."
    if summary.left_out:
        yield f"A subset. Left out for lack of a prediction: {format_list(summary.left_out)}."
    if failed := [
        check for check in (summary.gates.checks if summary.gates else ()) if not check.passed
    ]:
        others = (
            f" {format_count(len(failed) - 1, 'other check')} also failed." if failed[1:] else ""
        )
        yield f"A gate failed: {failed[0].message}{others}"
    if not (table.structures and summary.cases.scored):
        return
    index = grades.worst_structures[0]
    name, protocol = table.structures[index], results.protocol
    means = {
        m: summary.structures[name].get_estimate(m).value
        for m in select_headline_metrics(protocol.metrics)
    }
    scores = [
        f"{format_metric_title(m, summary.units)} {format_value(v, protocol.definitions[m])}"
        for m, v in means.items()
    ]
    subject = "The weakest structure is" if len(table.structures) > 1 else "The one structure is"
    remark = ", counting each unscored case at the worst value" if results.unscored else ""
    yield f"{subject} {'label ' * name.isdecimal()}{name}, with {format_list(scores)}{remark}."
    if lesions := (summary.lesions or {}).values():
        tp_count, fn_count, fp_count = (
            sum(getattr(lesion_counts, n) for lesion_counts in lesions) for n in ("tp", "fn", "fp")
        )
        yield (
            f"{tp_count:,} of {format_count(tp_count + fn_count, 'lesion')} were found, "
            f"with {format_count(fp_count, 'false positive')}."
        )
    over_limit_count = int(grades.exceeds_limit.sum())
    yield (
        f"Scored rows beyond the report's limits: {over_limit_count:,}."
        if over_limit_count
        else "Every scored row is within the report's limits."
    )


def build_comparison_headlines(study: Comparison) -> Iterator[str]:
    """Yield paragraphs on the claim, the ranking of several models, and the significant tests."""
    if study.primary[1:]:
        counts = Counter(claim.verdict.replace("_", "-") for claim in study.primary)
        verdicts = format_list(f"{count:,} {verdict}" for verdict, count in counts.items())
        yield f"Against {study.primary[0].a}: {verdicts}."
    else:
        yield from claims.iter_claim_paragraphs(study)
    if study.has_informative_ranking or not study.primary:
        yield _describe_leader(study)
    if study.primary[1:]:
        yield _describe_runner_up(study)
    yield (
        f"Significant by structure: {len(paper_tables.list_significant_pairs(study)):,} of "
        f"{methods.describe_test_family(study)}.{methods.describe_unscored_counts(study.unscored)}"
    )


def _describe_runner_up(study: Comparison) -> str:
    """Return the claim between the two first-ranked models, or how to obtain one."""
    first, second = (row.model for row in study.leaderboard[:2])
    for claim in study.primary:
        if {claim.a, claim.b} == {first, second}:
            return claims.describe_claim(study, claim)
    return (
        f"{first} was tested only against the baseline. To test it against the runner-up, {second}, "
        "compare without a baseline."
    )


def _describe_leader(study: Comparison) -> str:
    """Return sentences on the first-ranked model and the stability of its rank."""
    winners = {
        scheme.replace("_", " "): [row.model for row in ranking.models if row.rank == 1]
        for scheme, ranking in study.rankings.items()
    }
    first, leader = next(iter(winners.values())), study.leaderboard[0]
    verdict = (
        f"{format_list(first)} share the first place"
        if first[1:]
        else f"{leader.model} ranks first"
    )
    others = [
        f"{format_list(scheme_winners)} under {scheme}"
        for scheme, scheme_winners in winners.items()
        if scheme_winners != first
    ]
    agreement = "The ranking schemes agree on that."
    if others:
        agreement = f"The ranking schemes disagree: first is {' and '.join(others)}."
    return (
        f"Of {format_count(len(study.runs), 'model')} on {format_count(study.cases, 'case')}, "
        f"{verdict}. {agreement} {paper_tables.describe_first_rank(leader)}"
    )


def build_agreement_headline(study: Agreement) -> str:
    """Return a paragraph on the model's verdicts or, without any, the least agreed structure."""
    metrics = select_headline_metrics(study.metrics)
    raters = f"{format_count(len(study.raters), 'rater')} ({format_list(study.raters)})"
    cohort_text = f"{raters} on {format_count(study.cases, 'case')}."
    rows = [row for row in study.model or () if row.metric in metrics or row.verdict == "worse"]
    if not rows:
        metric = study.protocol.definitions[metrics[0]]
        means = {
            r.structure: r.mean
            for r in study.ceiling
            if r.metric == metric.name and r.mean is not None
        }
        if not means:
            return cohort_text
        name = (min if metric.better == "higher" else max)(means, key=means.__getitem__)
        score = (
            f"{format_metric_title(metric.name, study.units)} {format_value(means[name], metric)}"
        )
        return f"The raters agree least on {format_structure(name)}, with {score}. {cohort_text}"
    penalised = methods.describe_penalised_cases(study.unscored)
    claim = f"{describe_rater_claim(study, study.primary)} " if study.primary else ""
    gates = f" {format_gate_headline(study.gates)}" if study.gates else ""
    verdicts = (
        f"Secondary result, against the least agreeing rater: {_describe_model_verdicts(rows)}"
    )
    return f"{claim}{verdicts}{gates} {cohort_text}{penalised}"


def _describe_model_verdicts(rows: Sequence[ModelAmongRaters]) -> str:
    """Return a sentence with each structure's worst verdict and the metrics that cause it."""
    clauses, described_structures = [], set[str]()
    for verdict, phrase in _VERDICT_PHRASES.items():
        metrics_by_structure = defaultdict(list)
        for row in rows:
            if row.verdict == verdict and row.structure not in described_structures:
                metrics_by_structure[row.structure].append(format_metric_title(row.metric))
        described_structures.update(metrics_by_structure)
        if structures := [
            f"{format_structure(name)} (by {format_list(metrics)})"
            for name, metrics in metrics_by_structure.items()
        ]:
            clauses.append(f"{phrase} in {format_list(structures)}")
    if clauses:
        return f"the model is {', and '.join(clauses)}."
    all_metrics = format_list(dict.fromkeys(format_metric_title(row.metric) for row in rows))
    return f"the model is within the raters' range in every structure, by {all_metrics}."
