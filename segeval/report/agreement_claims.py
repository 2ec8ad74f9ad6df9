"""The text and tables of an agreement study's claim and subgroups."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from segeval.aggregation.formatting import format_interval, format_metric_title, format_value
from segeval.report import claims
from segeval.report.markup import PaperTable
from segeval.results.studies import Agreement, Claim
from segeval.stats.claims import MIN_PATIENTS


def describe_rater_claim(study: Agreement, claim: Claim) -> str:
    """Return the sentences of `claim` and of its power, as a comparison words them."""
    text = claims.describe_claim(study, replace(claim, a="the raters' mean", b="the model"))
    return f"Primary endpoint: {text} {claims.describe_power(study, claim)}".rstrip()


def build_claim_tables(study: Agreement) -> list[PaperTable]:
    """Return the table of the claim in the cohort and in each subgroup; none without a claim."""
    if not study.primary:
        return []
    metric = study.protocol.definitions[study.primary.metric]
    subgroups = [(claims.format_subgroup(group), group.primary) for group in study.subgroups]
    rows = [
        [
            name,
            claim.verdict.replace("_", "-"),
            str(claim.patients),
            format_value(claim.mean_b, metric),
            format_value(claim.mean_a, metric),
            *claims.format_test_cells(study, claim),
        ]
        for name, claim in [("all", study.primary), *subgroups]
        if claim
    ]
    caption = (
        "Primary endpoint: the model against the raters' mean in "
        f"{claims.describe_endpoint(study, study.primary)}"
        f"{claims.describe_margin(study)}, over n {claims.get_unit_noun(study)}s; a test needs "
        f"{MIN_PATIENTS}."
    )
    if study.subgroups:
        caption += " The subgroups' rows are exploratory and not corrected for their number."
    header = ["cases", "verdict", "n", "model", "raters", *claims.list_test_headers(study)]
    return [PaperTable(caption, header, rows, 2)]


def build_subgroup_tables(study: Agreement, metrics: Sequence[str]) -> list[PaperTable]:
    """Return the table of the raters' agreement by subgroup in `metrics`; none without subgroups."""
    rows = [
        [
            claims.format_subgroup(group),
            row.structure,
            format_metric_title(row.metric, study.units),
            str(row.n),
            format_interval(
                row.mean, row.ci_low, row.ci_high, study.protocol.definitions[row.metric]
            ),
        ]
        for group in study.subgroups
        for row in group.ceiling
        if row.metric in metrics and row.n
    ]
    caption = "Agreement between raters in each subgroup: the mean over n cases, with its 95% CI."
    header = ["subgroup", "structure", "metric", "n", "agreement"]
    return [PaperTable(caption, header, rows, 3)] if rows else []
