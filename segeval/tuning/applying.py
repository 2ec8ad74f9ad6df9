"""`apply` over a cohort: pairing the models' files, resuming, and moving outputs into place."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, TextIO

from segeval.dataset import nnunet
from segeval.dataset.case import compute_content_hash
from segeval.dataset.discovery import discover_side
from segeval.dataset.layouts import (
    CaseListing,
    get_pattern_root,
    is_pattern,
    list_cases,
    resolve_input_file,
)
from segeval.dataset.pairing import list_organ_names
from segeval.errors import SuggestedFix, UsageError, format_list
from segeval.execution.case_scoring import convert_error_to_finding
from segeval.execution.dispatch import Progress, WorkerOptions
from segeval.files import cache_small_files, translate_write_errors
from segeval.findings import Code, Finding
from segeval.io.files import get_extension, get_stem, list_segmentation_files
from segeval.masks.segmentation import Side
from segeval.protocol.model import Protocol
from segeval.protocol.parts import compute_scoring_hash
from segeval.storage.output_directory import OutputDirectory, open_output_directory
from segeval.storage.output_files import STATE, validate_output_paths
from segeval.tuning.output_masks import open_prediction, write_processed_prediction
from segeval.version import get_engine_version

_JOURNAL = "applied"  # in the state directory: one JSON line of (case, key, files) per written case

_Listing = dict[str, tuple[Path, Path]]  # by case: its prediction, and its name in the output
_Records = dict[str, tuple[str | None, list[str]]]  # by case: the key and files in the journal


@dataclass
class Applied:
    """The cases that `apply` wrote, those that it found up to date, and a finding for each other one."""

    written: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)  # of `written`, by post-processing
    resumed: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        findings = [finding.to_dict() for finding in self.findings]
        return {"complete": not findings, **vars(self), "findings": findings}


@dataclass(frozen=True)
class _Task:
    """One case, with the prediction of each model that has one."""

    name: str
    paths: list[Path]
    missing_models: list[str]
    output_name: Path  # relative to the output directory
    staging_directory: Path  # in which the worker writes `output_name`
    recorded_key: str | None  # None unless `recorded_files` are intact
    recorded_files: list[str]  # those that an earlier run wrote for this case


class _Output(NamedTuple):
    """A case that was staged or is up to date."""

    key: str
    is_changed: bool  # by post-processing; False if the case is up to date


def select_models(models: Mapping[str, Path], protocol: Protocol) -> dict[str, Path]:
    """Return the `models` that the protocol's `ensemble` uses, or raise `UsageError`."""
    names = protocol.ensemble.models
    if names and (set(names) <= set(models) or len(names) != len(models)):
        if missing_names := [name for name in names if name not in models]:
            raise UsageError(
                f"The protocol uses {format_list(missing_names)}, but the models are "
                f"{format_list(models)}. Give them as NAME=PREDS, or give only those that it uses."
            )
        models = {name: models[name] for name in names}
    if len(models) > 1 and not protocol.ensemble.method:
        raise UsageError(
            f"The protocol does not say how to combine the models {format_list(models)}. If one of "
            "them is the references, leave it out: apply takes only predictions.",
            SuggestedFix.from_settings("ensemble.method=majority"),
        )
    if len(models) == 1 and protocol.ensemble.method:
        raise UsageError("The protocol is that of an ensemble. Give each model's predictions.")
    return dict(models)


def _list_predictions(path: Path, protocol: Protocol, out: Path) -> _Listing:
    """Map each case of the file, directory or pattern `path` to its path and its name in `out`."""
    if not (root := get_pattern_root(path)).exists():
        raise UsageError(f"{root} does not exist. Check the path.")
    if not (is_pattern(path) or path.is_dir()):
        return {get_stem(file := resolve_input_file(path)): (file, Path(file.name))}
    folds, is_nested = _list_fold_directories(path), root.resolve() in out.resolve().parents
    if is_nested and not (folds or is_pattern(path) or list_segmentation_files(path)):
        raise UsageError(
            f"{path} is searched for predictions in its subdirectories, so the masks in {out} would be "
            f"read as predictions. Choose a directory outside {path}."
        )
    listings = list(map(list_cases, folds)) or [
        discover_side(path, Side.PREDICTION, list_organ_names(protocol))
    ]
    merged = CaseListing.from_entries(entry for part in listings for entry in part.paths.items())
    if conflicts := [conflict for part in (*listings, merged) for conflict in part.conflicts]:
        raise UsageError(conflicts[0])
    # The masks of an earlier run into a subdirectory of `root` are not inputs.
    has_outputs = is_nested and (out / STATE / _JOURNAL).is_file()
    return {
        name: (file, file.relative_to(file.parent if folds else root))
        for name, file in merged.paths.items()
        if not (has_outputs and file.resolve().is_relative_to(out.resolve()))
    }


def _list_fold_directories(path: Path) -> list[Path]:
    """List the validation directories that have predictions, if `path` is nnU-Net's model or fold."""
    if is_pattern(path):
        return []
    models = nnunet.list_models(path)
    if len(models) > 1:
        raise UsageError(
            f"{path} holds {len(models)} trained models: "
            f"{format_list(model.name for model in models)}. Give each as a model, or one of them."
        )
    directories = nnunet.find_validation_directories(models[0] if models else path).values()
    return [d for d in directories if d.is_dir() and list_segmentation_files(d)]


def apply_protocol(
    models: Mapping[str, Path],
    protocol: Protocol,
    out: Path,
    jobs: int | None,
    progress: Progress | None,
) -> Applied:
    """Write the post-processed ensemble of `models` to `out`, one mask per case.

    Raises `UsageError` if the inputs cannot be listed, or `out` holds one of them or names a file.
    """
    if get_extension(out) and not out.is_dir():
        raise UsageError(
            f"{out} is a file name, but the output is a directory, in which each mask gets its "
            "prediction's file name. Give a directory."
        )
    listings = {name: _list_predictions(path, protocol, out) for name, path in models.items()}
    validate_output_paths(
        [out], [file for cases in listings.values() for file, _ in cases.values()]
    )
    with open_output_directory(out) as directory, translate_write_errors(out):
        state_directory = directory.create_state_directory()
        records = _read_journal(state_directory / _JOURNAL)
        with (
            TemporaryDirectory(prefix="staging-", dir=state_directory) as staging,
            (state_directory / _JOURNAL).open("a", encoding="ascii", buffering=1) as journal,
        ):
            tasks = _build_tasks(listings, records, directory, Path(staging))
            return _run_tasks(tasks, protocol, directory, journal, jobs, progress)


def _build_tasks(
    listings: Mapping[str, _Listing], records: _Records, directory: OutputDirectory, staging: Path
) -> list[_Task]:
    """Return a task for each case that any model of `listings` has, in the order of their names."""
    tasks = []
    for index, name in enumerate(sorted({name for cases in listings.values() for name in cases})):
        key, files = records.get(name, (None, []))
        entries = [cases[name] for cases in listings.values() if name in cases]
        tasks.append(
            _Task(
                name,
                paths=[file for file, _ in entries],
                missing_models=[model for model, cases in listings.items() if name not in cases],
                output_name=entries[0][1],
                staging_directory=staging / str(index),
                recorded_key=key if all(map(directory.is_verified_output, files)) else None,
                recorded_files=files,
            )
        )
    return tasks


def _run_tasks(
    tasks: list[_Task],
    protocol: Protocol,
    directory: OutputDirectory,
    journal: TextIO,
    jobs: int | None,
    progress: Progress | None,
) -> Applied:
    """Run `tasks` in workers, and move each output into `directory` and record it in `journal`."""
    applied, tasks_by_name = Applied(), {task.name: task for task in tasks}
    with WorkerOptions(jobs).start_executor(tasks) as executor:
        outcomes = executor.run(partial(_apply_to_case, protocol), tasks, _report_lost_worker)
        for done_count, (name, outcome) in enumerate(outcomes, start=1):
            files = _commit_outcome(tasks_by_name[name], outcome, directory, applied)
            if files and isinstance(outcome, _Output):
                journal.write("\n" + json.dumps([name, outcome.key, files]) + "\n")
            if progress:
                progress(done_count, len(tasks))
    for names in (applied.written, applied.changed, applied.resumed):
        names.sort()
    applied.findings.sort(key=lambda finding: finding.case or "")
    return applied


def _read_journal(path: Path) -> _Records:
    """Return the latest `(key, files)` of each case, skipping a line that a killed process left."""
    records = {}
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with suppress(ValueError, TypeError, RecursionError):
            name, key, files = json.loads(line)
            records[name] = key, list(map(str, files))
    return records


def _commit_outcome(
    task: _Task, outcome: _Output | Finding, directory: OutputDirectory, applied: Applied
) -> list[str]:
    """Move the files of `task` into `directory`, add the case to `applied`, and return their names.

    Unless the case is up to date, its `recorded_files` are replaced or removed.
    """
    if isinstance(outcome, _Output) and outcome.key == task.recorded_key:
        applied.resumed.append(task.name)
        return []
    staged = {}
    if isinstance(outcome, _Output):
        paths = sorted(filter(Path.is_file, task.staging_directory.rglob("*")))
        staged = {path.relative_to(task.staging_directory).as_posix(): path for path in paths}
        try:
            directory.require_replaceable(staged)
        except UsageError as error:
            outcome, staged = Finding("error", Code.BAD_INPUT, str(error)), {}
    directory.remove(name for name in task.recorded_files if name not in staged)
    for name, path in staged.items():
        directory.write(name, path.replace)
    if isinstance(outcome, Finding):
        applied.findings.append(outcome._replace(case=task.name))
    else:
        applied.written.append(task.name)
        if outcome.is_changed:
            applied.changed.append(task.name)
    return list(staged)


def _report_lost_worker(task: _Task, cause: str) -> tuple[str, Finding]:
    return task.name, Finding("error", Code.WORKER_LOST, cause)


def _apply_to_case(protocol: Protocol, task: _Task) -> tuple[str, _Output | Finding]:
    """Write one case into its staging directory, unless its key is the recorded one.

    Returns its name, and its output or why it failed.
    """
    if task.missing_models:
        message = (
            f"There is no prediction from {format_list(task.missing_models)}, so nothing was written. "
            'If the file names differ, give patterns such as "directory/{case}_pred.nii.gz".'
        )
        return task.name, Finding("error", Code.MISSING_PREDICTION, message)
    try:
        with cache_small_files():
            readers = [open_prediction(path, protocol) for path in task.paths]
            hashes = [
                compute_content_hash(p, r.prediction_header.source)
                for p, r in zip(task.paths, readers, strict=True)
            ]
            key_parts = (
                get_engine_version(),
                compute_scoring_hash(protocol),
                hashes,
                task.output_name.as_posix(),
            )
            key = hashlib.sha256(ascii(key_parts).encode()).hexdigest()
            is_changed = False
            if key != task.recorded_key:
                (target := task.staging_directory / task.output_name).parent.mkdir(
                    parents=True, exist_ok=True
                )
                is_changed = write_processed_prediction(readers, task.paths[0], target)
    except Exception as error:
        return task.name, convert_error_to_finding(error)
    return task.name, _Output(key, is_changed)
