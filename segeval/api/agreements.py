"""Entry points for inter-rater agreement studies."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from segeval.api.arguments import Directories, PathLike, assign_short_names, load_cohort
from segeval.autoconfig.preconditions import require_scorable
from segeval.dataset.cohort import Cohort
from segeval.dataset.manifest import read_manifest
from segeval.errors import SuggestedFix, UsageError
from segeval.execution.dispatch import Progress, WorkerOptions
from segeval.files import translate_write_errors
from segeval.findings import Finding
from segeval.metrics.intermediates import CALIBRATION
from segeval.protocol.loading import ProtocolLike, get_protocol_path, load_protocol, with_values
from segeval.protocol.model import Protocol
from segeval.results.studies import Agreement
from segeval.storage import output_files
from segeval.storage.codec import encode_document
from segeval.storage.locations import Locations
from segeval.storage.output_directory import open_study_directory


def agreement(
    raters: Directories,
    protocol: ProtocolLike = None,
    *,
    model: PathLike | None = None,
    out: PathLike | None = None,
    consensus: bool = True,
    manifest: PathLike | None = None,
    images: PathLike | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Score raters against each other, and optionally a model against each rater.

    Args:
        raters: At least two directories, or a mapping from rater name to directory. The first
            rater's files define the cases.
        protocol: A YAML file, a mapping with the same keys, or a `Protocol`. None uses the
            defaults.
        model: The directory of a model's predictions.
        out: The directory for agreement.json, the tables and tolerances.yaml. With None, nothing is
            written.
        consensus: If True, also write the consensus masks to `out`.
        manifest: A CSV or .xlsx file that selects cases and gives their patients. It must not list
            files.
        images: The directory of the scans, which give DICOM references their grid.
        jobs: The number of worker processes. None chooses it from the available cores and the size
            of the cohort.
        progress: A callback that receives the number of finished cases and the total.

    Returns:
        The content of agreement.json.

    Raises:
        ProtocolError: If `protocol` is invalid.
        UsageError: If there are fewer than two raters, their files cannot be paired, `protocol` has
            calibration metrics, or `out` is unusable.
    """
    _, _, study = run_agreement_study(
        raters, protocol, model, out, consensus, manifest, images, jobs, progress
    )
    return encode_document(study)


def run_agreement_study(
    raters: Directories,
    protocol: ProtocolLike,
    model: PathLike | None,
    out: PathLike | None,
    consensus: bool,
    manifest: PathLike | None,
    images: PathLike | None,
    jobs: int | None,
    progress: Progress | None,
) -> tuple[list[Finding], list[SuggestedFix], Agreement]:
    """Run `agreement`, and return the unredacted findings, the model's fixes and the redacted study."""
    from segeval.analysis.agreement import measure_agreement
    from segeval.report.study_files import (
        install_consensus,
        list_consensus_files,
        render_agreement_files,
        write_study,
    )

    paths_by_rater = raters if isinstance(raters, Mapping) else assign_short_names(raters)
    cohorts, loaded_protocol = _load_rater_cohorts(
        [*paths_by_rater.values()], model, protocol, manifest, images
    )
    with ExitStack() as stack:
        output_directory = staging_directory = None
        if out is not None:
            inputs = [
                get_protocol_path(protocol),
                *(path for cohort in cohorts for path in cohort.paths),
            ]
            output_files.validate_output_paths(
                [Path(out, output_files.CONSENSUS), Path(out, output_files.TOLERANCES)], inputs
            )
            output_directory = stack.enter_context(
                open_study_directory(Path(out), output_files.AGREEMENT_FILES)
            )
        if output_directory and consensus:
            output_directory.require_replaceable(
                list_consensus_files(output_directory, [case.name for case in cohorts[0].cases])
            )
            with translate_write_errors(output_directory.root):
                staging_directory = Path(
                    stack.enter_context(
                        TemporaryDirectory(dir=output_directory.create_state_directory())
                    )
                )
        with WorkerOptions(jobs).start_executor(cohorts[0].cases * (len(cohorts) - 1)) as executor:
            study, fixes = measure_agreement(
                dict(zip(paths_by_rater, cohorts, strict=False)),
                None if model is None else cohorts[-1],
                loaded_protocol,
                executor,
                consensus_directory=staging_directory,
                progress=progress,
            )
        locations = replace(
            Locations.from_cohort(cohorts[0]),
            further=[str(p) for c in cohorts for p in (c.predictions, *c.additional_inputs)],
        )
        redacted_study = replace(study, findings=list(map(locations.redact, study.findings)))
        if output_directory:
            install_consensus(output_directory, staging_directory)
            write_study(output_directory, render_agreement_files(redacted_study))
    return study.findings, fixes, redacted_study


def _load_rater_cohorts(
    raters: list[PathLike],
    model: PathLike | None,
    protocol: ProtocolLike,
    manifest: PathLike | None,
    images: PathLike | None,
) -> tuple[list[Cohort], Protocol]:
    """Return a cohort for each rater and then `model`, and the protocol.

    Every cohort has the first rater's files as its references.

    Raises `UsageError` if there are fewer than two raters, `manifest` lists files, or a metric
    needs calibration.
    """
    if len(raters) < 2:
        raise UsageError(f"Agreement needs at least two raters, but got {len(raters)}.")
    if manifest and read_manifest(Path(manifest)).listed_sides:
        raise UsageError(
            f"{manifest} lists files, which would replace every rater's files. Pass a copy "
            "without its prediction and reference columns."
        )
    loaded_protocol = load_protocol(protocol)
    if CALIBRATION in loaded_protocol.needs:
        supported_metrics = [
            n for n, m in loaded_protocol.definitions.items() if CALIBRATION not in (m.needs or ())
        ]
        raise UsageError(
            "Raters provide masks, but calibration metrics need probabilities.",
            SuggestedFix.from_settings(f"metrics=[{', '.join(supported_metrics) or 'dice'}]"),
        )
    if loaded_protocol.reference.raters:  # each rater is scored separately
        loaded_protocol = with_values(loaded_protocol, "reference", raters=None)
    loaded = [
        load_cohort(path, raters[0], loaded_protocol, manifest, images=images, is_rater=True)
        for path in (None, *raters[1:])
    ]
    if model is not None:
        loaded.append(load_cohort(model, raters[0], loaded_protocol, manifest, images=images))
    for cohort, cohort_protocol in loaded:
        require_scorable(cohort, cohort_protocol)
    return [cohort for cohort, _ in loaded], loaded[0][1]
