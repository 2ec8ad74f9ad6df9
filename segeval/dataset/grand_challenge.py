"""The jobs in grand-challenge.org's predictions.json, paired with the references."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from segeval.dataset.case_ids import find_filename_patterns
from segeval.dataset.cohort import Cohort
from segeval.errors import UsageError, format_list
from segeval.findings import Code, Finding
from segeval.io.files import get_extension, get_stem, list_segmentation_files

JOBS_FILE = "predictions.json"
_MAX_BYTES = 1 << 28


class Job(NamedTuple):
    """One algorithm run. `key` is its primary key, which also names its output directory."""

    key: str
    inputs: list[str]  # the names of its images, without their extensions
    outputs: dict[str, str]  # socket → the path within the job's output


def read_jobs(path: Path) -> list[Job]:
    """Return the succeeded jobs in the predictions.json at `path`.

    Raises `UsageError` if the file is unreadable, too large or not a list of jobs.
    """
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise UsageError(f"{path} is over {_MAX_BYTES >> 20} MiB. Check that it lists jobs.")
        entries = json.loads(path.read_bytes())
        if not isinstance(entries, list):
            raise TypeError("it is no list")
        return [
            _parse_job(entry)
            for entry in entries
            if entry.get("status", "Succeeded") == "Succeeded"
        ]
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"a job has no {error}" if isinstance(error, KeyError) else error
        raise UsageError(
            f"{path} is not grand-challenge's list of jobs ({cause}). Give the file as the platform "
            "writes it."
        ) from None


def _parse_job(entry: dict[str, Any]) -> Job:
    """Convert a predictions.json entry to a `Job`.

    Its inputs are the stems of the input images, and its outputs map the slug of each image socket
    to its relative path.
    """
    names = [get_stem(Path(v["image"]["name"])) for v in entry["inputs"] if v.get("image")]
    outputs = {}
    for value in entry["outputs"]:
        socket = value.get("socket") or value["interface"]
        if value.get("image") or get_extension(Path(socket["relative_path"])):
            outputs[str(socket["slug"])] = socket["relative_path"]
    return Job(str(entry["pk"]), names, outputs)


def add_jobs(cohort: Cohort, directory: Path, socket: str | None) -> None:
    """Set each case's prediction to its job's output. A case whose job failed gets None.

    Adds a warning to `cohort` for each job without a reference. Raises `UsageError` if `socket` is
    unknown or is needed to choose an output, or if jobs and cases do not pair one to one.
    """
    path = directory / JOBS_FILE
    jobs, job_by_case = read_jobs(path), dict[str, Job]()
    sockets = sorted({name for job in jobs for name in job.outputs})
    if sockets and (socket not in sockets if socket else len(sockets) > 1):
        raise UsageError(
            f"The jobs in {path} give {format_list(sockets)}. Name one of those with --socket."
        )
    cases = _map_images_to_cases(
        {name for job in jobs for name in job.inputs}, [c.name for c in cohort.cases]
    )
    for job in jobs:
        job_cases = sorted({cases[name] for name in job.inputs if name in cases})
        if len(job_cases) > 1 or (
            job_cases and job_by_case.setdefault(job_cases[0], job) is not job
        ):
            raise UsageError(
                f"The jobs in {path} do not pair one to one with {format_list(job_cases)}. "
                "Name each reference after its case's input image."
            )
        if not job_cases:
            message = f"The job on {format_list(job.inputs) or job.key} has no reference and was not scored."
            cohort.findings.append(Finding("warning", Code.NO_REFERENCE, message))
    if jobs and not job_by_case:
        raise UsageError(
            f"No image in {path} has a reference: {format_list(jobs[0].inputs)} against "
            f"{cohort.cases[0].name}. Name each reference after its case's input image."
        )
    output_socket = socket or next(iter(sockets), "")
    cohort.predictions = directory
    cohort.cases = [
        replace(
            case, prediction=_find_job_output(directory, job_by_case.get(case.name), output_socket)
        )
        for case in cohort.cases
    ]


def _map_images_to_cases(images: Collection[str], cases: Collection[str]) -> dict[str, str]:
    """Map each image to the case it is named after, perhaps with more words, as in case_1_t2w."""
    case_names, paired = set(cases), {}
    for image in images:
        ends = [
            len(image),
            *reversed([separator.start() for separator in re.finditer(r"[_.-]", image)]),
        ]
        if case := next((image[:end] for end in ends if image[:end] in case_names), None):
            paired[image] = case
    patterns = find_filename_patterns(images, cases) if images and not paired else []
    patterns = [pattern for pattern in patterns if not pattern.dropped_qualifiers]
    return {image: case for case, image in patterns[0].pairs.items()} if patterns else paired


def _find_job_output(directory: Path, job: Job | None, socket: str) -> Path | None:
    """Return the file that `job` wrote to `socket`, or None unless there is exactly one."""
    if not (job and socket in job.outputs):
        return None
    output_path = directory / job.key / "output" / job.outputs[socket]
    require_within_directory(directory, [output_path])
    files = (
        list_segmentation_files(output_path)
        if output_path.is_dir()
        else [output_path] * output_path.exists()
    )
    # Several files make only this case missing; they do not fail the run.
    return files[0] if len(files) == 1 else None


def require_within_directory(directory: Path, paths: Collection[Path]) -> None:
    """Raise `UsageError` if any of `paths` resolves outside `directory`.

    A submission must not reach the references through a symlink or a crafted path.
    """
    root = directory.resolve()
    for path in paths:
        if "\0" in str(path) or not path.resolve().is_relative_to(root):
            raise UsageError(
                f"{path} resolves outside {directory}. Submit regular files, not links."
            )
