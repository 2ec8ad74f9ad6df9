"""Detectors of label names, which come from named masks or from a label table."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from segeval.autoconfig.decision import Decision, FileSet, Resolution, Source
from segeval.autoconfig.numbering import has_unnumbered_structures, with_table_numbers
from segeval.dataset.layouts import get_pattern_root
from segeval.dataset.probes import FileProbe
from segeval.errors import InputError, ProtocolError, SuggestedFix, UsageError, format_list
from segeval.findings import Code, Finding, InputWarning
from segeval.io.dicom.detection import is_dicom_directory
from segeval.io.files import get_file_format, get_stem, has_names
from segeval.masks.segmentation import Side, normalize_name
from segeval.protocol.label_tables import read_label_table
from segeval.protocol.labels import format_label_yaml, format_relabel_setting
from segeval.scoring.label_mapping import map_names_to_numbers
from segeval.scoring.resolved_protocol import Validator

LabelTable = Mapping[int, str]

_TABLE_NAME = re.compile(r"(dseg\.tsv|\.ctab|\.label|(label|snap|lut).*\.(txt|tsv))$", re.I)
_MAX_TABLES_PER_DIRECTORY = 16
_RENUMBERING_HINT = "Renumber it, or score the files of each numbering separately."


class TableConsensus(NamedTuple):
    """The label table that most files of one source agree on."""

    table: LabelTable
    origin: str = ""  # where the table was found, for messages
    validate: Validator | None = None
    input_warning: InputWarning | None = None


def detect_named_masks(files: FileSet, resolution: Resolution) -> Decision | None:
    """Set `by_name` if no structures are declared and every reference names its masks.

    Returns None otherwise.
    """
    probes = files.get_probes(resolution)
    if resolution.protocol.declared_structures:
        return None
    named = [probe.is_named for probe in probes] or list(map(has_names, files.paths))
    return Decision(facts={"by_name": True}) if named and all(named) else None


def detect_reference_table(files: FileSet, resolution: Resolution) -> Decision | None:
    """Set `reference.names` from the label table in the references' headers or in a sidecar file.

    Returns None if masks are matched by name or `reference.names` is explicitly empty.
    """
    protocol = resolution.protocol
    declared_names = protocol.reference.names
    if resolution.by_name or declared_names == {}:
        return None
    consensus = _find_table_consensus(files, resolution)
    table = declared_names or consensus.table
    # If the protocol refers to labels by number, the table serves only to detect renumbering.
    uses_numbers = protocol.declared_structures or any(
        gate.structure.isdecimal() for gate in protocol.gates
    )
    settings: dict[str, Any] = {}
    evidence = None
    if table and not declared_names and (has_unnumbered_structures(protocol) or not uses_numbers):
        settings["reference.names"] = table
        message = f"The references' labels are named by {consensus.origin}."
        evidence = Finding("info", Code.LABEL_TABLE, message)
    if (declared_names or settings) and (
        numbered := with_table_numbers(protocol, table)
    ) is not protocol:
        settings["structures"] = numbered.to_dict()["structures"]
        message = "The references' labels are named by reference.names."
        evidence = evidence or Finding("info", Code.LABEL_TABLE, message)
    input_warning = None if declared_names else consensus.input_warning
    facts = {"reference_table": table}
    return Decision(
        settings, evidence, consensus.validate, facts=facts, input_warning=input_warning
    )


def detect_renumbering(files: FileSet, resolution: Resolution) -> Decision | None:
    """Pair the labels of a model or rater with the references' by name, if both have a table.

    The decision sets `prediction.names` or the side's `relabel`, or only validates each file's
    table. Raises `UsageError` if a rater has an unknown name while a reference label is unpaired.
    """
    protocol, side = resolution.protocol, files.side
    is_model = files.source == Source.MODEL
    if protocol.get_side_rules(side).names == {}:
        return None
    consensus = _find_table_consensus(files, resolution)
    unchanged = Decision(validate=consensus.validate)
    structures = (protocol.structures or {}).values()
    is_renumbered = protocol.prediction.names or protocol.prediction.relabel or any(
        structure.reference != structure.prediction for structure in structures
    )  # fmt: skip
    has_names = (
        resolution.by_name or resolution.has_label_names or has_unnumbered_structures(protocol)
    )
    if (is_model and is_renumbered) or not (has_names or resolution.reference_table):
        return unchanged
    label_by_name = map_names_to_numbers(protocol) | {
        normalize_name(name): label
        for label, name in reversed(list(resolution.reference_table.items()))
    }
    renumbered = {
        label: label_by_name.get(normalize_name(name), 0)
        for label, name in consensus.table.items()
        if normalize_name(name) != normalize_name(resolution.reference_table.get(label, ""))
        and (normalize_name(name) in label_by_name or label in label_by_name.values())
        and label_by_name.get(normalize_name(name)) != label
    }
    if not consensus.table or (label_by_name and not any(renumbered.values())):
        return Decision(validate=consensus.validate, input_warning=consensus.input_warning)
    unknown_names = [consensus.table[label] for label, new in renumbered.items() if not new]
    paired_labels = {
        label_by_name[normalize_name(name)]
        for name in consensus.table.values()
        if normalize_name(name) in label_by_name
    }
    if not is_model and unknown_names and set(label_by_name.values()) - paired_labels:
        raise UsageError(
            f"The references have no {format_list(unknown_names)}, which {files.description} have by "
            f"{consensus.origin}. Use the references' names in that table."
        )
    settings: dict[str, Any]
    if is_model and (protocol.reference.names or not resolution.reference_table):
        settings = {"prediction.names": consensus.table}
    elif label_by_name:
        inherited = protocol.get_side_rules(side).relabel or {}
        settings = {
            f"{side}.relabel": inherited | {n: inherited.get(m, m) for n, m in renumbered.items()}
        }
    else:
        return Decision(validate=consensus.validate, facts={"reference_names": consensus.table})
    message = f"The labels of {files.description} are named by {consensus.origin}."
    return Decision(settings, Finding("info", Code.LABEL_TABLE, message), consensus.validate)


def detect_segment_numbers(files: FileSet, resolution: Resolution) -> Decision | None:
    """Set `reference_names`, so that unnamed labels take the references' names for those numbers.

    Returns None unless masks are matched by name and one of `files` has no mask names.
    """
    if not resolution.by_name or all(probe.is_named for probe in files.get_probes(resolution)):
        return None
    name_counts: dict[int, Counter[str]] = {}
    for probe in resolution.reference_probes:
        for label, name in probe.segment_names.items():
            name_counts.setdefault(label, Counter()).update([name] if name else [])
    spellings: dict[int, list[str]] = {}
    for label, counts in sorted(name_counts.items()):
        distinct: dict[str, str] = {}
        for name, _ in sorted(counts.items(), key=lambda entry: (-entry[1], entry[0])):
            distinct.setdefault(normalize_name(name), name)
        if distinct:
            spellings[label] = list(distinct.values())
    use_counts = Counter(normalize_name(name) for names in spellings.values() for name in names)
    synonyms = {
        name: names[0]
        for names in spellings.values()
        for name in names[1:]
        if all(use_counts[normalize_name(other)] == 1 for other in names)
    }
    input_warning = None
    if synonyms and not resolution.protocol.reference.relabel:
        cause = (
            "The references give one number several names, which splits it into as many structures."
        )
        fix = SuggestedFix.from_settings(format_relabel_setting(Side.REFERENCE, synonyms))
        input_warning = InputWarning(Code.LABEL_MISMATCH, cause, [fix])
    names = {label: names[0] for label, names in spellings.items()} | {**resolution.reference_names}
    return Decision(
        facts={"reference_names": names}, input_warning=input_warning, needs_all_files=True
    )


def require_matchable_masks(files: FileSet, resolution: Resolution) -> Decision | None:
    """Raise `UsageError` if directories of named masks would be scored against unnamed label maps."""
    protocol = resolution.protocol
    if protocol.declared_structures or protocol.reference.names or protocol.prediction.names:
        return None
    probes = [*resolution.reference_probes, *files.get_probes(resolution)]
    if not all(probe.is_named for probe in probes) and any(map(_is_mask_directory, probes)):
        raise UsageError(
            "One side has a directory of masks per case and the other a label map. Say which label is "
            "which file, as in structures: {liver: 1}. If each directory holds a label map, give a "
            'pattern such as "DIRECTORY/{case}/segmentation.nii.gz".',
            *files.alternatives,
        )
    return None


def _find_table_consensus(files: FileSet, resolution: Resolution) -> TableConsensus:
    """Merge the header tables of `files`, or else their sidecar tables, the most frequent first.

    The result's validator rejects each file whose table conflicts with the merged one.
    """
    probes, side = files.get_probes(resolution), files.side
    tables: Sequence[LabelTable] = [probe.label_table for probe in probes if probe.label_table]
    if tables:
        merged = _merge_tables(tables)
        validate = Validator(_validate_header_table, side, merged)
        return TableConsensus(merged, "the table in their headers", validate)
    if not files.root or any(probe.is_named for probe in probes):
        return TableConsensus({})
    include_parent = files.source != Source.MODEL
    sidecars = _find_sidecar_tables(files.paths, files.root, include_parent=include_parent)
    # Files of one directory share one dictionary, which is merged once.
    groups = {id(group): group for group in sidecars.values()}
    merged_groups = {key: _merge_tables(list(group.values())) for key, group in groups.items()}
    for key, group in groups.items():
        if any(table.items() - merged_groups[key].items() for table in group.values()):
            names = [str(_shorten_path(path)) for path in group]
            cause = (
                f"The label tables {format_list(names, 3)} disagree, so the {side}s are "
                "matched by number."
            )
            fixes = [
                SuggestedFix.from_settings(f"{side}.names={format_label_yaml(name)}")
                for name in names[:2]
            ]
            return TableConsensus({}, input_warning=InputWarning(Code.LABEL_TABLE, cause, fixes))
    merged = _merge_tables([merged_groups[id(group)] for group in sidecars.values()])
    conflicts = {key: _describe_conflict(table, merged) for key, table in merged_groups.items()}
    rejected = {
        str(path.absolute()): f"has the label table {next(iter(group)).name}, which {conflict}"
        for path, group in sidecars.items()
        if (conflict := conflicts[id(group)])
    }
    agreeing = (next(iter(group)) for key, group in groups.items() if not conflicts[key])
    origin = str(_shorten_path(next(agreeing, Path())))
    return TableConsensus(merged, origin, Validator(_reject_paths, rejected) if rejected else None)


def _merge_tables(tables: Sequence[LabelTable]) -> dict[int, str]:
    """Merge `tables` from the most to the least frequent, skipping those that conflict."""
    use_counts = Counter(map(id, tables))
    counts = Counter[tuple[tuple[int, str], ...]]()
    for key, table in {id(table): table for table in tables}.items():
        counts[tuple(table.items())] += use_counts[key]
    merged: dict[int, str] = {}
    for entries in sorted(counts, key=lambda entries: (-counts[entries], entries)):
        if not _describe_conflict(dict(entries), merged):
            merged = dict(entries) | merged
    return merged


def _describe_conflict(table: LabelTable, expected: LabelTable) -> str | None:
    """Describe the first entry of `table` whose label or name `expected` uses otherwise.

    Returns None if there is no conflict.
    """
    expected_labels = {normalize_name(name): label for label, name in expected.items()}
    for label, name in table.items():
        if label in expected and normalize_name(expected[label]) != normalize_name(name):
            return (
                f"names label {label} '{name}', while most other files name it '{expected[label]}'"
            )
        if label not in expected and (other := expected_labels.get(normalize_name(name))):
            return f"numbers '{name}' {label}, while most other files number it {other}"
    return None


def _validate_header_table(side: Side, expected: LabelTable, probe: FileProbe) -> None:
    """Raise `InputError` if the header table of a file of `side` conflicts with `expected`."""
    is_header_check = probe.side == side and not probe.values and probe.label_table != expected
    if is_header_check and (conflict := _describe_conflict(probe.label_table, expected)):
        raise InputError(f"has a label table that {conflict}. {_RENUMBERING_HINT}")


def _reject_paths(causes: Mapping[str, str], probe: FileProbe) -> None:
    """Raise `InputError` if `causes`, which maps absolute paths to messages, has the path of `probe`."""
    if probe.path and (cause := causes.get(str(probe.path.absolute()))):
        raise InputError(f"{cause}. {_RENUMBERING_HINT}")


def _shorten_path(path: Path) -> Path:
    """Return `path` relative to the working directory if it is inside it, and otherwise unchanged."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _is_mask_directory(probe: FileProbe) -> bool:
    """Return True if `probe` is of a non-DICOM directory with one mask file per structure."""
    path = probe.path
    return bool(probe.is_named and path and not get_file_format(path) and path.is_dir()) and not (
        path and is_dicom_directory(path)
    )


def _find_sidecar_tables(
    paths: Sequence[Path], root: Path, *, include_parent: bool
) -> dict[Path, dict[Path, dict[int, str]]]:
    """Map each of `paths` that has sidecar label tables to `{table path: table}`.

    A .tsv table with the file's stem takes precedence. Otherwise the tables are those of the
    nearest directory that has any, searching from the file's directory up to `root`, or with
    `include_parent` up to the parent of `root`.
    """
    top_directory = get_pattern_root(root).absolute()
    top_directory = (
        top_directory.parent if top_directory.is_file() or list(paths) == [root] else top_directory
    )
    read_table = cache(_read_table)

    @cache
    def list_tables(directory: Path) -> dict[str, Path]:
        names = sorted(os.listdir(directory)) if os.access(directory, os.R_OK) else []  # noqa: PTH208
        return {n: directory / n for n in names if n[0] != "." and _TABLE_NAME.search(n)}

    @cache
    def find_nearest(directory: Path) -> dict[Path, dict[int, str]]:
        if not (
            directory.is_relative_to(top_directory)
            or (include_parent and directory == top_directory.parent)
        ):
            return {}
        candidates = list(list_tables(directory).values())[:_MAX_TABLES_PER_DIRECTORY]
        tables = {path: table for path in candidates if (table := read_table(path))}
        return tables or ({} if directory == directory.parent else find_nearest(directory.parent))

    working_directory, tables_by_file = Path.cwd(), {}
    to_absolute = cache(working_directory.joinpath)
    for path in paths:
        directory = to_absolute(os.path.dirname(path))  # noqa: PTH120 (Path.parent is far slower)
        siblings = list_tables(directory)
        sidecar = siblings.get(f"{get_stem(path)}.tsv") if siblings else None
        if sidecar and (table := read_table(sidecar)):
            tables_by_file[path] = {sidecar: table}
        elif tables := find_nearest(directory):
            tables_by_file[path] = tables
    return tables_by_file


def _read_table(path: Path) -> dict[int, str]:
    """Return the label table in `path`, or {} if it is not one. An invalid dseg.tsv raises instead."""
    try:
        return read_label_table(path) if path.is_file() else {}
    except ProtocolError:
        if path.name.endswith("dseg.tsv"):
            raise
        return {}  # an unrelated text file with a similar name
