"""Reading and writing the files of a results directory."""

from __future__ import annotations

import csv
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from segeval.aggregation.cohort_metrics import read_samples
from segeval.aggregation.summary import FORMAT_VERSION, Summary
from segeval.aggregation.table import ScoreTable, compute_max_distance
from segeval.csv_files import Sheet, read_csv, write_csv
from segeval.errors import UsageError, format_list
from segeval.files import require_file_closed, translate_write_errors, write_text
from segeval.metrics.intermediates import LESIONS, RELIABILITY
from segeval.metrics.lesions.confidences import DETECTIONS
from segeval.protocol.metadata import METADATA
from segeval.protocol.model import Protocol
from segeval.protocol.yaml_text import format_yaml
from segeval.scoring.rows import build_row_columns
from segeval.storage import output_files as files
from segeval.storage.codec import decode_document
from segeval.storage.json_text import format_json
from segeval.storage.locations import Locations
from segeval.storage.migrations import build_version1_locations, upgrade_version1, upgrade_version2
from segeval.storage.output_directory import OutputDirectory

PROTOCOL_HEADING = "# Written by segeval. Once edited, it is yours and is not replaced.\n"
_CORRUPTION_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class ResultFiles(NamedTuple):
    """The content of a results directory."""

    summary: Summary
    document: dict[str, Any]  # the JSON form of `summary`, as in summary.json
    table: ScoreTable  # cases.csv
    sheets: dict[str, Sheet]  # the other CSV files, by file name
    locations: Locations | None
    nnunet_summary: str | None  # the text of nnunet_summary.json


def list_sheet_names(
    protocol: Protocol, has_classes: bool = True, has_matching: bool = False
) -> list[str]:
    """List the CSV files that a run with `protocol` writes in addition to cases.csv.

    `has_classes` says that there is a confusion matrix, and `has_matching` that masks have names.
    """
    is_written = {
        files.ACCURACY: has_classes,
        files.CONFUSION: has_classes,
        files.MATCHING: has_matching,
        files.LESIONS: LESIONS in protocol.needs,
        files.SWEEP: protocol.prediction.sweep,
        files.SAMPLES: protocol.has_samples,
        files.FROC: DETECTIONS in protocol.collectors,
        files.RELIABILITY: RELIABILITY in protocol.collectors,
        files.RATERS: protocol.reference.raters == "mean",
    }
    return list(filter(is_written.get, files.SHEETS))


def require_results_writable(
    output_directory: OutputDirectory, extra_files: Iterable[str], *, keep_protocol: bool
) -> None:
    """Raise `UsageError` if saving results would replace a user's file or another command's.

    `extra_files` are the names to be written besides summary.json, cases.csv and, unless
    `keep_protocol`, protocol.yaml.
    """
    with translate_write_errors(output_directory.root):
        files.validate_directory_owner(output_directory.root, files.SUMMARY)
    # Check all earlier outputs: those that are not rewritten are deleted.
    for name in filter(output_directory.is_verified_output, files.RESULT_FILES):
        require_file_closed(output_directory.root / name)
    output_directory.require_replaceable(
        [files.SUMMARY, files.CASES, *extra_files, *([] if keep_protocol else [files.PROTOCOL])]
    )


def write_result_files(
    content: ResultFiles, output_directory: OutputDirectory, *, keep_protocol: bool
) -> None:
    """Write `content`, and delete the outputs of earlier runs that it does not replace.

    With `keep_protocol`, protocol.yaml is not written.
    """
    sheets = {files.CASES: content.table.to_sheet(), **content.sheets}
    texts = {files.NNUNET: content.nnunet_summary} if content.nnunet_summary else {}
    if not keep_protocol:
        keys = content.summary.protocol.to_dict()
        keys.pop(METADATA, None)  # it would mislabel the next model that is scored with this file
        texts[files.PROTOCOL] = PROTOCOL_HEADING + format_yaml(keys)
    require_results_writable(output_directory, [*sheets, *texts], keep_protocol=keep_protocol)
    # summary.json marks a complete set of files, so it is removed first and written last.
    stale_names = [
        name for name in files.RESULT_FILES if name not in (*sheets, *texts, files.PROTOCOL)
    ]
    output_directory.remove([*stale_names, *output_directory.list_recorded_files(files.MAPS)])
    for name, sheet in sheets.items():
        output_directory.write(name, partial(write_csv, sheet=sheet))
    for name, text in texts.items():
        output_directory.write_text(name, text)
    with translate_write_errors(output_directory.root):
        write_text(
            output_directory.root / files.LOCATIONS,
            json.dumps(content.locations and content.locations.to_dict()),
        )
    output_directory.write_text(files.SUMMARY, format_json(content.document))


def read_result_files(directory: Path) -> ResultFiles:
    """Read the results in `directory`, and migrate the summary of an older format version.

    Raises `UsageError` if a required file is missing or corrupt, or the scores were edited.
    """
    document, summary = _load_summary(directory)
    protocol, provenance, path = summary.protocol, summary.provenance, directory / files.CASES
    try:
        header = next(records := read_csv(path), [])
        cases, structures = list(provenance.reference_fingerprints), list(summary.structures)
        table = ScoreTable.from_records(
            header, records, cases, structures, build_row_columns(protocol)
        )
        table = replace(
            table, max_distance=compute_max_distance(protocol, provenance.grids.values())
        )
        sheets = _load_sheets(directory, summary)
        if protocol.has_samples:
            table = replace(table, samples=read_samples(sheets[files.SAMPLES], table))
        if table.compute_digest(protocol.case_metrics) != provenance.scores_hash:
            raise ValueError("its scores do not match the hash in summary.json")
    except (OSError, csv.Error, *_CORRUPTION_ERRORS) as error:
        samples_suffix = f" or {files.SAMPLES}" if protocol.has_samples else ""
        raise UsageError(
            f"{path}{samples_suffix} is missing or was changed after the run ({error}). Run segeval again."
        ) from None
    locations, nnunet_summary = None, None
    # Optional: Git ignores this file, and scores can be used without it.
    with suppress(OSError, *_CORRUPTION_ERRORS):
        locations = Locations(**json.loads((directory / files.LOCATIONS).read_bytes()))
    with suppress(OSError, ValueError):
        nnunet_summary = (directory / files.NNUNET).read_text("utf-8")
    if summary.format_version == 1:
        summary = upgrade_version1(summary, table)
        locations = build_version1_locations(provenance)
    elif summary.format_version == 2:
        summary = upgrade_version2(summary, table)
    return ResultFiles(summary, document, table, sheets, locations, nnunet_summary)


def _load_sheets(directory: Path, summary: Summary) -> dict[str, Sheet]:
    """Return the readable CSV files that `summary` implies, except cases.csv, by file name."""
    sheets = {}
    for name in list_sheet_names(
        summary.protocol, bool(summary.classes), bool(summary.has_matching)
    ):
        with suppress(OSError, ValueError, StopIteration):  # not needed by gates or comparisons
            sheets[name] = Sheet.from_csv(directory / name)
    return sheets


def list_model_directories(directory: Path) -> list[Path]:
    """List the per-model result directories if `directory` is the --out of a multi-model run."""
    if os.path.exists(directory / files.SUMMARY):  # noqa: PTH110
        return []
    candidates = (path.parent for path in directory.glob(f"*/{files.SUMMARY}"))
    return sorted(candidate for candidate in candidates if not candidate.name.startswith("."))


def _load_summary(directory: Path) -> tuple[dict[str, Any], Summary]:
    """Return the summary.json of `directory`, as parsed JSON and decoded, or raise `UsageError`."""
    path = directory / files.SUMMARY
    try:
        document = json.loads(path.read_bytes())
        if (version := int(document["format_version"])) > FORMAT_VERSION:
            raise UsageError(f"{path} has format version {version}. Upgrade segeval to read it.")
        return document, decode_document(Summary, document)
    except OSError as error:
        advice = "Pass the --out directory of a finished run."
        if os.path.exists(directory / files.PREVIOUS_RESULTS / files.SUMMARY):  # noqa: PTH110
            advice = (
                "The last run did not finish. The previous results are in "
                f"{directory / files.PREVIOUS_RESULTS}."
            )
        if os.path.exists(directory / files.AUDIT):  # noqa: PTH110
            advice = f"{directory} holds an audit, which segeval view shows. {advice}"
        if model_names := [
            model_directory.name for model_directory in list_model_directories(directory)
        ]:
            advice = (
                f"{directory} holds the results of {format_list(model_names)}. "
                "Pass one of those subdirectories."
            )
        raise UsageError(f"{path} cannot be read: {error.strerror}. {advice}") from None
    except _CORRUPTION_ERRORS:
        raise UsageError(
            f"{path} is damaged or was not written by segeval. Run segeval again."
        ) from None
