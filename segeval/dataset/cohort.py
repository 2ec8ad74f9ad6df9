"""The cases of a run, with the findings and validation errors from their discovery."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from segeval.dataset.case import Case
from segeval.dataset.nnunet import Dataset
from segeval.errors import SuggestedFix, UsageError
from segeval.findings import Code, Finding, InputWarning
from segeval.masks.segmentation import Side

_MAX_VALIDATION_ERRORS = 10
ONLY_PREDICTED = SuggestedFix.from_settings("cases.only=predicted")


@dataclass
class Cohort:
    """The paired cases of a run. The pairing steps fill in its fields in place."""

    predictions: Path
    references: Path
    # The manifest, splits, scans, regions and raters' directories.
    additional_inputs: list[Path] = field(default_factory=list)
    cases: list[Case] = field(default_factory=list)  # sorted by name
    unpaired: list[str] = field(default_factory=list)  # predictions that have no reference
    listed_sides: list[Side] = field(default_factory=list)  # whose paths the manifest gives
    findings: list[Finding] = field(default_factory=list)
    # Each prevents a run; `check` lists them all.
    validation_errors: list[str] = field(default_factory=list)
    dataset: Dataset | None = None  # the references' dataset.json, if it supplied the structures
    # Label names from the predictions' dataset.json.
    predicted_names: dict[int, str] = field(default_factory=dict)
    id_template: str | None = None  # builds a case name from the manifest's columns
    left_out: list[str] = field(default_factory=list)  # the cases that cases.only excluded
    fixes: list[SuggestedFix] = field(default_factory=list)  # for `validation_errors` and warnings
    # Suggested only if the files cannot be scored.
    fallbacks: list[SuggestedFix] = field(default_factory=list)
    may_be_shifted: bool = False  # the two sides' numbering may start at different values
    is_rater: bool = False  # `predictions` holds an additional rater's references
    is_shared: bool = False  # each case has one file or directory for both sides
    # Fixes that would score the unpaired files instead.
    other_prediction_patterns: list[SuggestedFix] = field(default_factory=list)
    input_warnings: list[InputWarning] = field(default_factory=list)
    rater_roots: dict[str, Path] = field(default_factory=dict)  # of the additional raters, by name
    # From alternative spellings, as in a manifest or splits, to case names.
    case_aliases: dict[str, str] = field(default_factory=dict)

    def add_validation_error(self, cause: str, *fixes: SuggestedFix) -> None:
        self.validation_errors.append(cause)
        self.fixes += fixes

    def raise_validation_errors(self) -> Cohort:
        """Raise the first ten `validation_errors` as one `UsageError`; return `self` if there are none."""
        if self.validation_errors:
            fixes = [*self.fixes, *(r for s in self.input_warnings for r in s.fixes)]
            raise UsageError(
                "\n".join(self.validation_errors[:_MAX_VALIDATION_ERRORS]),
                *(fixes or self.fallbacks),
            )
        return self

    @property
    def paths(self) -> list[Path]:
        return [path for case in self.cases for path in case.paths]

    def add_info_finding(self, code: Code, message: str) -> None:
        self.findings.append(Finding("info", code, message))
