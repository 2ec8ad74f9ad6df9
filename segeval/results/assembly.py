"""Assembly of `Results` from per-case scores: complete the rows, tabulate, diagnose, summarise."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from segeval.aggregation.labels import CohortLabels
from segeval.aggregation.means import get_column_units, summarise_table
from segeval.aggregation.postprocessing import report_postprocessing, summarise_raw
from segeval.aggregation.summary import CaseCounts, Summary
from segeval.aggregation.table import ScoreTable, compute_max_distance
from segeval.csv_files import Sheet
from segeval.dataset.cohort import ONLY_PREDICTED
from segeval.diagnostics.cohort import (
    Diagnosis,
    find_copied_references,
    find_placeholder_spacings,
)
from segeval.diagnostics.mask_names import MATCHING_HEADER, Matching
from segeval.diagnostics.protocol_findings import iter_protocol_findings
from segeval.diagnostics.suggested_fixes import (
    filter_applicable_fixes,
    finalize_fixes,
    rank_failure_fixes,
)
from segeval.errors import SuggestedFix, format_count
from segeval.findings import Code, Finding, InputWarning, sort_by_level
from segeval.masks.segmentation import Side
from segeval.metrics.intermediates import LESIONS
from segeval.results.provenance import add_input_files, build_provenance
from segeval.results.results import Results
from segeval.results.sections import SectionBuilder
from segeval.scoring.cohort_rows import complete_cohort_rows
from segeval.scoring.resolved_protocol import ResolvedProtocol
from segeval.scoring.rows import Status, build_row_columns
from segeval.scoring.scores import CaseScores
from segeval.storage import output_files
from segeval.storage.locations import Locations

_NO_VALUES = np.empty((0, 0))
_MIN_RELEASED_BYTES = 1 << 10  # releasing a smaller array is not worth a copy of its `CaseScores`


@dataclass(frozen=True, kw_only=True)
class CohortContext:
    """Cohort metadata other than the scores."""

    findings: Sequence[Finding] = ()
    input_warnings: Sequence[InputWarning] = ()
    # Text cells, by case and column.
    columns: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    label_names: Mapping[int, str] = field(default_factory=dict)  # from the prediction files
    locations: Locations | None = None
    # File hashes, by case and side.
    hashes: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    missing_prediction_count: int = 0  # cases without a prediction
    may_be_shifted: bool = False  # the case ids of the two sides may be offset
    left_out: Sequence[str] = ()  # the cases that `cases.only` excluded
    fixes: Sequence[SuggestedFix] = ()
    fallback_fixes: Sequence[SuggestedFix] = ()  # offered only if a case fails and suggests no fix
    rater_pair: tuple[str, ...] = ()  # in an agreement study: (predicting rater, reference rater)


def assemble_results(
    scores: dict[str, CaseScores], resolved_protocol: ResolvedProtocol, context: CohortContext
) -> Results:
    """Build a cohort's `Results` from `scores`, which are keyed by case name.

    Empties `scores`, so that a large cohort's rows are not held in memory twice.
    """
    return _ResultsBuilder(
        {name: scores.pop(name) for name in sorted(scores)}, resolved_protocol, context
    ).build_results()


def assemble_single_case(
    scores: CaseScores, resolved_protocol: ResolvedProtocol, context: CohortContext
) -> tuple[dict[str, dict[str, Any]], list[Finding]]:
    """Return one case's rows by structure and its findings, without computing a summary."""
    builder = _ResultsBuilder({"": scores}, resolved_protocol, context)
    names = builder.table.header[2:]
    rows = {
        record[1]: dict(zip(names, record[2:], strict=True)) for record in builder.table.records()
    }
    findings = [finding._replace(case=None) for finding in builder.findings]
    return {name: rows[name] for name in builder.table.structures}, findings


class _ResultsBuilder:
    """The constructor builds the table and the findings. `build_results` adds the summary."""

    def __init__(
        self,
        scores: dict[str, CaseScores],
        resolved_protocol: ResolvedProtocol,
        context: CohortContext,
    ) -> None:
        """Build the score table and collect the findings of the cohort.

        To free memory, each large entry of `scores` is replaced in place by one without values
        and samples.
        """
        self.scores = scores
        self.resolved_protocol = resolved_protocol
        self.protocol = resolved_protocol.protocol
        self.context = context
        self.labels = CohortLabels(scores.values(), self.protocol, context.label_names)
        self.row_names = self.labels.row_names
        self.grids = {name: case.grid for name, case in scores.items() if case.grid}
        self.rows = complete_cohort_rows(scores, self.row_names.values(), self.protocol)
        self.table = replace(
            ScoreTable.from_rows(self.rows.main, self.row_names, build_row_columns(self.protocol)),
            case_columns=self._build_case_columns(),
            max_distance=compute_max_distance(self.protocol, self.grids.values()),
            voxel_sizes=np.array(
                [prod(c.grid.spacing) * c.volume_factor if c.grid else 0 for c in scores.values()]
            )
            if self.protocol.aggregate.pooling == "volume"
            else None,
        )
        # The table now holds a copy of the values, so release the originals.
        self.rows.main.clear()
        for name, case in scores.items():
            if case.rows.samples or case.rows.values.nbytes >= _MIN_RELEASED_BYTES:
                scores[name] = replace(case, rows=replace(case.rows, values=_NO_VALUES, samples={}))
        self.excluded_from_macro = self.labels.list_excluded_from_macro(self.table)
        matches = {name: case.matches for name, case in scores.items() if case.matches}
        self.matching = Matching(matches, self.protocol)
        self.input_warnings = self._find_input_warnings()
        accepted = self.protocol.accept_findings
        self.findings = [
            *iter_protocol_findings(self.table, resolved_protocol),
            *resolved_protocol.evidence,
            *(input_warning.to_finding(accepted) for input_warning in self.input_warnings),
            *self.labels.list_findings(self.table),
            *context.findings,
        ]
        self.findings += [
            f._replace(case=name) for name, case in scores.items() for f in case.findings
        ]
        if not any(input_warning.code == Code.SAME_INPUT for input_warning in self.input_warnings):
            has_one_source = context.locations and len({*context.locations.sources.values()}) == 1
            if not has_one_source:
                self.findings += find_copied_references(context.hashes)

    def _find_input_warnings(self) -> list[InputWarning]:
        """Return the signs that the inputs were misread, with the fixes that apply to the protocol."""
        diagnosis = Diagnosis(self.scores, self.table, self.protocol, self.labels.structures)
        input_warnings = [*self.context.input_warnings, *self.resolved_protocol.input_warnings]
        if not any(input_warning.code == Code.SAME_INPUT for input_warning in input_warnings):
            input_warnings += diagnosis.find_self_scored_masks()
        input_warnings += map(self._adapt_to_raters, diagnosis.find_input_warnings())
        input_warnings += self.matching.find_input_warnings()
        if self.context.locations:
            identity_affine_cases = [
                n
                for n, c in self.scores.items()
                if c.diagnostics and c.diagnostics.has_identity_affine
            ]
            unit = self.resolved_protocol.length_unit
            input_warnings += find_placeholder_spacings(
                self.grids, identity_affine_cases, self.protocol, unit
            )
        return [
            filter_applicable_fixes(input_warning, self.protocol)
            for input_warning in input_warnings
        ]

    def _adapt_to_raters(self, input_warning: InputWarning) -> InputWarning:
        """Name `context.rater_pair` in `input_warning`, and drop fixes that set `prediction.*`."""
        if not (pair := self.context.rater_pair):
            return input_warning
        fixes = [fix for fix in input_warning.fixes if "prediction." not in "".join(fix.settings)]
        roles = f" Here {pair[0]} is the prediction and {pair[1]} the reference."
        cause = input_warning.cause + (roles if "prediction" in input_warning.cause else "")
        return input_warning._replace(cause=cause, fixes=fixes)

    def build_results(self) -> Results:
        """Compute the summary and the sheets. Call it once: it appends to `findings`."""
        protocol, raw = self.protocol, None
        means = summarise_table(self.table, protocol, self.excluded_from_macro)
        sections = SectionBuilder(self.scores, self.table, self.labels, self.excluded_from_macro)
        failed_metrics = sections.add_cohort_metrics()
        if self.matching.cases:
            sections.sheets[output_files.MATCHING] = Sheet(MATCHING_HEADER, self.matching.records)
        groups = sections.add_subgroups()
        classes = sections.add_classes()
        self.findings += sections.findings
        if protocol.has_postprocessing:
            raw = summarise_raw(self.table, protocol, means)
            self.findings += report_postprocessing(raw, means, protocol)
        status_counts = Counter(case.failure_status for case in self.scores.values())
        if self._may_be_subset:
            cause = (
                f"{self.context.missing_prediction_count:,} of "
                f"{format_count(len(self.scores), 'case')} have no prediction. "
                "If that is intended, score only the cases that have one."
            )
            self.findings.append(InputWarning(Code.SUBSET, cause, [ONLY_PREDICTED]).to_finding())
        provenance = build_provenance(
            self.scores, self.table, self.resolved_protocol, self.row_names
        )
        if self.context.locations:
            provenance = add_input_files(provenance, self.context.locations, self.context.hashes)
        summary = Summary(
            **vars(means),
            complete=status_counts[None] == len(self.scores) and not failed_metrics,
            failed_metrics=failed_metrics or None,
            cases=CaseCounts(
                len(self.scores),
                status_counts[None],
                status_counts[Status.MISSING],
                status_counts[Status.ERROR],
                len(self.context.left_out) or None,
            ),
            unscored=[name for name, case in self.scores.items() if case.failure_status],
            left_out=list(self.context.left_out) or None,
            groups=groups,
            classes=classes,
            lesions=sections.add_lesions() if LESIONS in protocol.needs else None,
            sweep=sections.add_sweep(self.rows.sweep) if protocol.prediction.sweep else None,
            raters=sections.add_raters(self.rows.raters)
            if protocol.reference.raters == "mean"
            else None,
            raw=raw,
            has_matching=bool(self.matching.cases) or None,
            unused_labels=self.labels.list_unused_labels(Side.REFERENCE),
            suspected_misreadings=sorted(
                {str(s.code) for s in self.input_warnings if s.is_misreading}
            )
            or None,
            findings=sort_by_level(self.findings),
            units=get_column_units(protocol, self.resolved_protocol.length_unit),
            protocol=protocol,
            provenance=provenance,
        )
        fixes = self._list_fixes(has_errors=bool(summary.cases.error))
        return Results(summary, self.table, sections.sheets, self.context.locations, fixes=fixes)

    def _list_fixes(self, has_errors: bool) -> list[SuggestedFix]:
        """Return the suggested fixes, likeliest first, including one that combines several."""
        context = self.context
        failure_fixes = rank_failure_fixes(case.fixes for case in self.scores.values())
        warning_fixes = [
            fix
            for input_warning in self.input_warnings
            if input_warning.code not in self.protocol.accept_findings
            for fix in input_warning.fixes
        ]
        subset_fixes = [ONLY_PREDICTED] if self._may_be_subset else []
        is_mostly_missing = 2 * context.missing_prediction_count >= len(self.scores)
        combined_fixes = (
            failure_fixes[:1] + warning_fixes[:1] + (subset_fixes if is_mostly_missing else [])
        )
        fixes = [
            *context.fixes,
            *(context.fallback_fixes if has_errors and not failure_fixes else ()),
            *([reduce(SuggestedFix.combine_with, combined_fixes)] if combined_fixes else []),
            *failure_fixes,
            *warning_fixes,
            *subset_fixes,
        ]
        return finalize_fixes(fixes, self.input_warnings, self.protocol)

    @property
    def _may_be_subset(self) -> bool:
        """True if the predictions may be intended for only a subset of the cases.

        False if the case ids may be offset, since scoring a subset would hide the wrong pairing.
        """
        return (
            0 < self.context.missing_prediction_count < len(self.scores)
            and not self.context.may_be_shifted
        )

    def _build_case_columns(self) -> dict[str, list[str]]:
        """Return `ScoreTable.case_columns`, including `resampled` if the protocol resamples."""
        rows = [self.context.columns.get(name, {}) for name in self.scores]
        columns = {
            name: [row.get(name, "") for row in rows] for name in max(rows, key=len, default=())
        }
        if self.protocol.geometry.mismatch == "resample":
            columns["resampled"] = [str(case.is_resampled).lower() for case in self.scores.values()]
        return columns
