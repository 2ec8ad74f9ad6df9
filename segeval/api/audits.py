"""Entry point for finding wrong labels, and the predictions to check first."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from segeval.api.arguments import PathLike, load_cohort, to_optional_path
from segeval.auditing import cohorts, pairing
from segeval.auditing.outcome import Audit, save_audit
from segeval.auditing.passes import audit_predictions, audit_references
from segeval.auditing.review import read_reviewed
from segeval.autoconfig.preconditions import require_scorable
from segeval.dataset.cohort import Cohort
from segeval.errors import UsageError
from segeval.execution.dispatch import Progress, WorkerOptions
from segeval.protocol.loading import ProtocolLike, get_protocol_path, load_protocol
from segeval.protocol.model import Protocol
from segeval.storage import output_files
from segeval.storage.output_directory import open_study_directory


def audit(
    references: PathLike | None = None,
    models: PathLike | Mapping[str, PathLike] | None = None,
    protocol: ProtocolLike = None,
    *,
    out: PathLike | None = None,
    reviewed: PathLike | None = None,
    preset: str | None = None,
    manifest: PathLike | None = None,
    splits: PathLike | None = None,
    images: PathLike | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """List the labels that are likely wrong or, without references, the predictions to check first.

    Args:
        references: The directory of the references. With None, `models` must be two or more.
        models: A directory of held-out predictions, or a mapping from model name to one.
        protocol: A YAML file, a mapping with the same keys, or a `Protocol`, for the structures
            and for how files are read.
        out: The directory for review.csv and audit.json. With None, nothing is written.
        reviewed: A CSV or .xlsx file with rows of earlier audits, which are left out while their
            masks are unchanged.
        preset: The name of a preset that replaces the one in `protocol`.
        manifest: A CSV or .xlsx file that lists or selects cases.
        splits: nnU-Net's splits_final.json, if it is not beside the references.
        images: The directory of the scans, which give DICOM references their grid.
        jobs: The number of worker processes. None chooses it automatically.
        progress: A callback that receives the number of finished cases and the total, in each pass.

    Returns:
        The content of audit.json, and under `rows` that of review.csv, the most suspect first.

    Raises:
        ProtocolError: If `protocol` or `preset` is invalid.
        UsageError: If the files cannot be paired, none can be read, or `out` or `reviewed` is
            unusable.

    Example:
        >>> import segeval
        >>> segeval.audit("sample_data/references")["skipped"]["extent"]
        'needs 20 cases'
    """
    return run_audit(
        references,
        models,
        protocol,
        out=out,
        reviewed=reviewed,
        preset=preset,
        manifest=manifest,
        splits=splits,
        images=images,
        jobs=jobs,
        progress=progress,
    ).to_dict()


def run_audit(
    references: PathLike | None,
    models: PathLike | Mapping[str, PathLike] | None,
    protocol: ProtocolLike,
    *,
    out: PathLike | None,
    reviewed: PathLike | None,
    preset: str | None,
    manifest: PathLike | None,
    splits: PathLike | None,
    images: PathLike | None,
    jobs: int | None,
    progress: Progress | None,
) -> Audit:
    """Do what `audit` does, and return the typed result."""
    workers = WorkerOptions(jobs)
    if not isinstance(models, Mapping):
        models = {} if models is None else {Path(models).name: models}
    if references is None and len(models) < 2:
        raise UsageError("An audit needs references, or two models. Give REFS, or --model twice.")
    if splits is not None and not models:
        raise UsageError("--splits needs a trained model's directory. Give it with --model.")
    loaded = cohorts.restrict_to_dice(load_protocol(protocol, preset=preset))
    fingerprints = set() if reviewed is None else read_reviewed(Path(reviewed))

    def pair_files(
        path: PathLike | None, base: PathLike, rules: Protocol
    ) -> tuple[Cohort, Protocol]:
        cohort = load_cohort(path, base, rules, manifest, splits, images)
        require_scorable(*cohort)
        return cohort

    if references is None:
        inputs = pairing.pair_models(models, loaded, pair_files)
    elif models:
        inputs = pairing.pair_references(models, references, loaded, pair_files, bool(manifest))
    else:
        inputs = pairing.list_references(references, loaded, pair_files)
    paired, unreferenced, findings = inputs
    with ExitStack() as stack:
        if out is not None:
            output_files.validate_output_paths(
                [Path(out, name) for name in output_files.AUDIT_FILES],
                [get_protocol_path(protocol), *map(to_optional_path, (reviewed, manifest))],
            )
            directory = stack.enter_context(
                open_study_directory(Path(out), output_files.AUDIT_FILES)
            )
        cases = [
            case
            for cohort, _ in (*paired.values(), *unreferenced.values())
            for case in cohort.cases
        ]
        with workers.start_executor(cases) as executor:
            if references is None:
                result = audit_predictions(paired, executor, progress)
            else:
                result = audit_references(paired, unreferenced, executor, progress)
        rows = [row for row in result.rows if row.fingerprint not in fingerprints]
        result = replace(
            result,
            rows=rows,
            reviewed_count=len(result.rows) - len(rows),
            findings=[*result.findings, *findings],
        )
        if out is not None:
            save_audit(result, directory)
    return result
