"""The claims of a study as sentences, and those of a comparison as tables."""

from __future__ import annotations

from collections.abc import Iterator
from math import isclose

from segeval.aggregation.claim_formatting import (
    format_confidence_level,
    format_difference,
    format_p_relation,
)
from segeval.aggregation.formatting import format_metric_title, format_value
from segeval.analysis.messages import format_structures
from segeval.errors import format_count
from segeval.protocol.analysis_sections import MACRO
from segeval.report.markup import PaperTable
from segeval.results.studies import (
    Agreement,
    AgreementSubgroup,
    Claim,
    Comparison,
    Study,
    SubgroupComparison,
)
from segeval.stats.claims import MIN_PATIENTS, POWER, ClaimVerdict


def describe_endpoint(study: Study, claim: Claim) -> str:
    """Return the metric and the structure of `claim`, such as "macro Dice"."""
    title = format_metric_title(claim.metric, study.units)
    if claim.structure != MACRO:
        return f"{title} of {format_structures([claim.structure])}"
    return f"macro {title}" if study.structures[1:] else title


def get_unit_noun(study: Comparison | Agreement) -> str:
    """Return the noun for the independent units that a claim of `study` counts."""
    has_patients = study.by_patient if isinstance(study, Agreement) else study.patients
    return "patient" if has_patients else "case"


def _format_level(study: Study) -> str:
    return format_confidence_level(study.protocol.comparison.alpha)


def _format_change(study: Study, claim: Claim, value: float | None) -> str:
    metric, margin = study.protocol.definitions[claim.metric], study.protocol.comparison.margin
    return format_difference(value, metric, margin)


def _format_bounds(study: Study, claim: Claim) -> str:
    return " to ".join(
        _format_change(study, claim, bound) for bound in claim.interval or claim.ci95
    )


def format_test_cells(study: Study, claim: Claim) -> list[str]:
    """Return the table cells of `claim` under `list_test_headers`."""
    difference = _format_change(study, claim, claim.difference)
    if claim.p is None:
        return [difference, "–", "–"]
    p_text = format_p_relation(claim.p, study.protocol.comparison.alpha).removeprefix("= ")
    return [difference, _format_bounds(study, claim), p_text]


def list_test_headers(study: Study) -> list[str]:
    """Return the headers of the columns of a difference, its interval and its p-value."""
    return ["difference", f"{_format_level(study)} CI", "p"]


def format_subgroup(group: SubgroupComparison | AgreementSubgroup) -> str:
    """Return the column and the value of `group`, such as "site: A"."""
    return f"{group.subgroup}: {group.value or '(none)'}"


def describe_margin(study: Study) -> str:
    """Return a clause with `comparison.margin` for a caption, or "" if it is unset."""
    margin = study.protocol.comparison.margin
    return f", with a non-inferiority margin of {margin:g}" if margin else ""


def _describe_verdict(study: Study, claim: Claim, p: float) -> str:
    rules = study.protocol.comparison
    if claim.verdict == ClaimVerdict.NON_INFERIOR:
        return (
            f"{claim.b} is {'worse, but ' * (p < rules.alpha)}non-inferior within {rules.margin:g}"
        )
    if claim.verdict != ClaimVerdict.INCONCLUSIVE:
        return f"{claim.b} is {claim.verdict}"
    remark = f", and a worsening of {rules.margin:g} is not excluded" if rules.margin else ""
    return f"the result is inconclusive{remark}"


def describe_claim(study: Comparison | Agreement, claim: Claim) -> str:
    """Return one sentence with the difference, its interval, its p-value and the verdict."""
    subject = f"{claim.b} against {claim.a}: {describe_endpoint(study, claim)}"
    if claim.difference is None:
        return f"{subject} is undefined for one of them, so the result is inconclusive."
    metric = study.protocol.definitions[claim.metric]
    means = " against ".join(format_value(mean, metric) for mean in (claim.mean_b, claim.mean_a))
    text = f"{subject} is {means}, a difference of {_format_change(study, claim, claim.difference)}"
    if claim.p is None:
        needs = (
            f"{MIN_PATIENTS} {get_unit_noun(study)}s"
            if claim.patients < MIN_PATIENTS
            else "--plugin"
        )
        return f"{text}; inconclusive, since a test needs {needs}."
    interval = f"{_format_level(study)} CI {_format_bounds(study, claim)}"
    p_text = format_p_relation(claim.p, study.protocol.comparison.alpha)
    return f"{text} ({interval}, p {p_text}); {_describe_verdict(study, claim, claim.p)}."


def describe_power(study: Comparison | Agreement, claim: Claim) -> str:
    """Return what the cohort could detect and, unless it is significant, what `claim` needs."""
    if not claim.detectable_difference:
        return ""
    noun = get_unit_noun(study)
    size = f"a difference of {_format_change(study, claim, claim.detectable_difference)[1:]}"
    low, high = study.protocol.definitions[claim.metric].range
    if claim.detectable_difference > high - low:
        size = "no difference within the metric's range"
    text = f"With {POWER:.0%} power, these {format_count(claim.patients, noun)} detect {size}"
    is_significant = claim.p is not None and claim.p <= study.protocol.comparison.alpha
    if claim.required_patients is None or is_significant:
        return f"{text}."
    return f"{text}; the observed one needs {format_count(claim.required_patients, noun)}."


def _has_other_means(study: Comparison, claim: Claim) -> bool:
    """Return True if a mean of `claim` is not that model's own, because it covers further rows."""
    own_means = {
        row.model: row.mean
        for row in study.models
        if (row.metric, row.structure) == (claim.metric, claim.structure)
    }
    if claim.structure == MACRO:
        own_means = study.macro[claim.metric]
    return any(
        mean is not None and not isclose(mean, own_means[model] or 0, abs_tol=1e-9)
        for model, mean in ((claim.a, claim.mean_a), (claim.b, claim.mean_b))
    )


def iter_claim_paragraphs(study: Comparison) -> Iterator[str]:
    """Yield each claim with its power, and a caution if there are several."""
    for claim in study.primary:
        sentences = [describe_claim(study, claim), describe_power(study, claim)]
        if _has_other_means(study, claim):
            sentences.append(
                "These means differ from each model's own: where only one predicts a structure that "
                "the reference lacks, the other gets the best value."
            )
        yield " ".join(filter(None, sentences))
    if study.primary[1:]:
        percent = 100 * study.protocol.comparison.alpha
        yield (
            f"Each of these {len(study.primary):,} claims has its own {percent:g}% "
            "risk of a false positive. Confirm a model that you choose by them on other cases."
        )


def build_claim_table(study: Comparison) -> PaperTable | None:
    """Return a row per claim against the baseline, or None if there are fewer than two claims."""
    if len(study.primary) < 2:
        return None
    first, noun = study.primary[0], get_unit_noun(study)
    rows = [
        [
            claim.b,
            claim.verdict.replace("_", "-"),
            *format_test_cells(study, claim),
            _format_change(study, claim, claim.detectable_difference or None).lstrip("+"),
            f"{claim.required_patients:,}" if claim.required_patients else "–",
        ]
        for claim in study.primary
    ]
    caption = (
        f"Primary endpoint: each model's difference from {first.a} in "
        f"{describe_endpoint(study, first)}{describe_margin(study)}. With {POWER:.0%} power, this "
        "cohort detects the detectable difference, and the observed one needs the stated number of "
        f"{noun}s. The tests are not corrected for the number of models."
    )
    header = ["model", "verdict", *list_test_headers(study)]
    return PaperTable(caption, [*header, "detectable", f"{noun}s needed"], rows, 2)


def build_subgroup_claim_table(study: Comparison) -> PaperTable | None:
    """Return the primary endpoint in each subgroup, or None if there are no subgroups."""
    claims = [
        (group, claim) for group in study.subgroups for claim in group.primary if claim.patients
    ]
    if not claims:
        return None
    rows = [
        [
            f"{claim.b} − {claim.a}",
            format_subgroup(group),
            claim.verdict.replace("_", "-"),
            str(claim.patients),
            *format_test_cells(study, claim),
        ]
        for group, claim in claims
    ]
    caption = (
        f"The difference in {describe_endpoint(study, claims[0][1])} by subgroup, over n "
        f"{get_unit_noun(study)}s; a test needs {MIN_PATIENTS}. These rows are exploratory and not "
        "corrected for their number. Two subgroups with different verdicts need not differ."
    )
    header = ["models", "subgroup", "verdict", "n", *list_test_headers(study)]
    return PaperTable(caption, header, rows, 3)


def describe_claim_methods(study: Comparison) -> list[str]:
    """Return the sentences of the methods paragraph on the primary endpoint."""
    if not study.primary:
        return []
    rules, claim = study.protocol.comparison, study.primary[0]
    is_cohort = study.protocol.definitions[claim.metric].is_cohort
    sides = (
        f"each model and {rules.baseline}" if rules.baseline else "the two highest-ranked models"
    )
    sentences = [
        f"The primary endpoint was the paired difference in {describe_endpoint(study, claim)} between "
        f"{sides if rules.baseline or len(study.runs) > 2 else 'the two models'}.",
        f"Its {_format_level(study)} confidence interval and two-sided p-value came from Student's t with a "
        f"{'bootstrap' if is_cohort else 'jackknife'} standard error over {get_unit_noun(study)}s, widened "
        "for skewness by the first Cornish-Fisher term.",
    ]
    if rules.margin:
        sentences.append(
            f"A model was non-inferior if the interval excluded a worsening of {rules.margin:g}."
        )
    if study.primary[1:]:
        sentences.append("These tests were not corrected for the number of models.")
    return sentences
