"""Entry points for input validation, starter protocols and comparison with other tools."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from segeval.aggregation.formatting import describe_preset_overrides
from segeval.api.arguments import Directories, PathLike, load_cohort
from segeval.autoconfig.cohorts import resolve_cohort, resolve_from_sample
from segeval.autoconfig.preconditions import add_validation_errors, require_scorable
from segeval.dataset.cohort import Cohort
from segeval.diagnostics.cohort import find_placeholder_spacings
from segeval.diagnostics.mask_names import Matching
from segeval.diagnostics.suggested_fixes import finalize_fixes, rank_failure_fixes
from segeval.errors import SuggestedFix, UsageError, format_with_fixes
from segeval.execution.dispatch import Progress, WorkerOptions
from segeval.execution.runner import score_cohort
from segeval.findings import Code, Finding, sort_by_level
from segeval.masks.segmentation import Side
from segeval.protocol.loading import ProtocolLike, load_protocol
from segeval.protocol.model import Protocol
from segeval.protocol.preset_files import find_preset_overrides
from segeval.results.results import Results
from segeval.scoring.resolved_protocol import ResolvedProtocol


class CheckResult(NamedTuple):
    """The outcome of `check_cohort`, with the details that the command line prints."""

    findings: list[Finding]
    is_refused: bool  # `run` would stop before it scores anything
    fixes: list[SuggestedFix]
    matching: list[list[Any]]  # the records of matching.csv


def check(
    predictions: PathLike,
    references: PathLike,
    protocol: ProtocolLike = None,
    *,
    preset: str | None = None,
    deep: bool = False,
    manifest: PathLike | None = None,
    splits: PathLike | None = None,
    images: PathLike | None = None,
    regions: PathLike | None = None,
    raters: Directories = (),
    jobs: int | None = None,
    progress: Progress | None = None,
) -> list[Finding]:
    """List the problems with the inputs of a run, without scoring.

    Args:
        predictions: The directory or file of the predictions.
        references: The directory or file of the references.
        protocol: A YAML file, a mapping with the same keys, or a `Protocol`. None uses the
            defaults.
        preset: The name of a preset that replaces the one in `protocol`.
        deep: If True, read the voxels as well as the headers.
        manifest: A CSV or .xlsx file that lists or selects cases, with their patients and
            subgroups.
        splits: nnU-Net's splits_final.json, if it is not beside the references.
        images: The directory of the scans, which give DICOM references their grid.
        regions: A directory with one mask per case. Voxels outside the mask are not scored.
        raters: The directories of additional references, or a mapping from rater name to directory.
        jobs: The number of worker processes if `deep` is True. None chooses it automatically.
        progress: A callback that receives the number of finished cases and the total.

    Returns:
        The findings, errors first. Each has a `level`, `code`, `message` and `case`. One with the
        code "refused" would stop `run` before it scores anything.

    Raises:
        ProtocolError: If `protocol` or `preset` is invalid.
        UsageError: If the cases cannot be listed at all.
    """
    loaded_protocol = load_protocol(protocol, preset=preset)
    cohort, loaded_protocol = load_cohort(
        predictions, references, loaded_protocol, manifest, splits, images, regions, raters
    )
    return check_cohort(cohort, loaded_protocol, deep, jobs, progress).findings


def check_cohort(
    cohort: Cohort, protocol: Protocol, deep: bool, jobs: int | None, progress: Progress | None
) -> CheckResult:
    """Validate the headers of `cohort`, and also its voxels if `deep`, without scoring."""
    from segeval.analysis import input_check
    from segeval.analysis.gates import find_gate_errors

    cohort = add_validation_errors(cohort, protocol)
    error_messages, structures = cohort.validation_errors, None
    resolved, fixes = ResolvedProtocol(protocol, protocol.length_unit), list(cohort.fixes)
    with WorkerOptions(jobs if deep else 1).start_executor(cohort.cases) as executor:
        try:
            if not error_messages and deep:
                cohort, resolved = resolve_cohort(cohort, protocol, executor)
            elif not error_messages:
                ((cohort, resolved),) = resolve_from_sample([(cohort, protocol)], executor)
                resolved = replace(
                    resolved, sampled_headers={}
                )  # headers may differ from the sample's
        except UsageError as error:
            error_messages, fixes = [error.cause], list(error.fixes)
        case_checks = input_check.check_cohort(
            cohort.cases, resolved, executor, is_deep=deep, progress=progress
        )
    grids = {name: case_check.grid for name, case_check in case_checks.items() if case_check.grid}
    matching = Matching(
        {
            name: case_check.matches
            for name, case_check in case_checks.items()
            if case_check.matches
        },
        resolved.protocol,
    )
    identity_affine_cases = [
        name for name, case_check in case_checks.items() if case_check.has_identity_affine
    ]
    input_warnings = [
        *cohort.input_warnings,
        *resolved.input_warnings,
        *matching.find_input_warnings(),
        *find_placeholder_spacings(grids, identity_affine_cases, protocol, resolved.length_unit),
    ]
    error_messages[-1:] = [
        format_with_fixes(last_message, fixes) for last_message in error_messages[-1:]
    ]
    fixes += [
        *cohort.fixes,
        *rank_failure_fixes(case_check.fixes for case_check in case_checks.values()),
    ]
    fixes += [fix for input_warning in input_warnings for fix in input_warning.fixes]
    fixes = finalize_fixes(fixes, input_warnings, resolved.protocol)
    if deep and not resolved.protocol.declared_structures:
        structures = input_check.list_detected_structures(case_checks, resolved.protocol)
    error_messages += find_gate_errors(protocol.gates, resolved.protocol, structures, cohort)
    findings = [
        *(Finding("error", Code.REFUSED, message) for message in error_messages),
        *cohort.findings,
        *resolved.evidence,
        *(input_warning.to_finding(protocol.accept_findings) for input_warning in input_warnings),
        *(finding for case_check in case_checks.values() for finding in case_check.findings),
        *input_check.find_stray_labels(case_checks, bool(resolved.protocol.declared_structures)),
    ]
    if find_preset_overrides(protocol):
        findings.append(
            Finding("warning", Code.PRESET_OVERRIDDEN, describe_preset_overrides(protocol))
        )
    return CheckResult(
        sort_by_level(findings), bool(error_messages), fixes, list(matching.records())
    )


def generate_starter_protocol(
    references: PathLike,
    protocol: ProtocolLike = None,
    *,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> tuple[str, list[Finding]]:
    """Return a commented protocol for `references`, and a finding for each unreadable reference.

    Raises `UsageError` if some references are unreadable and no other has a label.
    """
    from segeval.analysis import input_check, starter_protocol

    cohort, loaded_protocol = load_cohort(None, references, load_protocol(protocol))
    cohort.cases = [
        replace(case, prediction=None) for case in cohort.raise_validation_errors().cases
    ]
    cohort.is_shared = True  # the references' files may hold a model's masks too
    with WorkerOptions(jobs).start_executor(cohort.cases) as executor:
        cohort, resolved = resolve_cohort(cohort, loaded_protocol, executor)
        case_checks = input_check.check_cohort(
            cohort.cases, resolved, executor, is_deep=True, progress=progress
        ).values()
    unreadable = [
        case_check.unreadable_reference
        for case_check in case_checks
        if case_check.unreadable_reference
    ]
    if unreadable and not any(case_check.labels.get(Side.REFERENCE) for case_check in case_checks):
        first_unreadable = next(
            case_check for case_check in case_checks if case_check.unreadable_reference
        )
        cause = unreadable[0].message.removesuffix(format_with_fixes("", first_unreadable.fixes))
        raise UsageError(cause, *first_unreadable.fixes)
    return starter_protocol.format_starter_protocol(
        case_checks, resolved.protocol, resolved.length_unit
    ), unreadable


def explain(
    predictions: PathLike,
    references: PathLike,
    protocol: ProtocolLike = None,
    *,
    structure: str | None = None,
    expect: str | Sequence[str] | None = None,
    manifest: PathLike | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Score the cases under each known tool's metric definitions, to explain differing numbers.

    Args:
        predictions: The directory or file of the predictions.
        references: The directory or file of the references.
        protocol: The protocol that supplies the structures, tolerances and penalty.
        structure: The structure to report. None averages over the structures.
        expect: A published value such as "hd95=7.77", or a list of them, for which to search
            matching definitions.
        manifest: A CSV or .xlsx file that lists or selects cases, with their patients and
            subgroups.
        jobs: The number of worker processes. None chooses it from the available cores and the size
            of the cohort.
        progress: A callback that receives the number of finished cases and the total.

    Returns:
        The document that `segeval explain --json` prints. `tools` has each tool's values, and
        `expected` the search result for `expect`, as a list if there are several.

    Raises:
        ProtocolError: If `protocol` is invalid.
        UsageError: If the files cannot be paired, `structure` is unknown, or `expect` is malformed.
    """
    from segeval.analysis.explain import Expectation, Explainer

    expectations = list(
        map(Expectation.parse, [expect] if isinstance(expect, str) else expect or ())
    )
    cohort, base_protocol = load_cohort(predictions, references, load_protocol(protocol), manifest)
    require_scorable(cohort, base_protocol)
    progress_callback = progress if len(cohort.cases) > 1 else None
    with WorkerOptions(jobs).start_executor(cohort.cases) as executor:
        cohort, resolved = resolve_cohort(cohort, base_protocol, executor)

        def score_protocol(variant: Protocol) -> Results:
            return score_cohort(
                cohort, replace(resolved, protocol=variant), executor, progress=progress_callback
            )

        return dict(Explainer(score_protocol, resolved.protocol, structure, expectations).explain())
