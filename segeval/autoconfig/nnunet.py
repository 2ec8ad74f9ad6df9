"""Detectors that read nnU-Net's dataset.json and saved probabilities."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

from segeval.autoconfig.decision import Decision, FileSet, Resolution
from segeval.autoconfig.numbering import has_unnumbered_structures, with_numbers
from segeval.dataset.layouts import get_pattern_root
from segeval.dataset.nnunet import Dataset, read_dataset
from segeval.errors import ProtocolError, UsageError, format_count, format_list
from segeval.findings import Code, Finding
from segeval.io.files import get_probabilities_path
from segeval.protocol.label_tables import is_valid_label_name
from segeval.protocol.loading import with_keys
from segeval.protocol.model import Protocol
from segeval.protocol.preset_files import has_preset_structures, read_preset


def detect_reference_dataset(files: FileSet, resolution: Resolution) -> Decision | None:
    """Set the structures, or the labels of unnumbered ones, from the references' dataset.json.

    If the structures are a preset's, raise `UsageError` unless dataset.json numbers them
    identically.
    """
    protocol = resolution.protocol
    is_preset = has_preset_structures(protocol)
    if not files.root or (
        protocol.declared_structures and not (is_preset or has_unnumbered_structures(protocol))
    ):
        return None
    root = get_pattern_root(files.root).absolute()
    dataset = read_dataset((root if root.is_dir() else root.parent).parent)
    if is_preset and (nearest := dataset or read_dataset(root)):
        if conflict := _describe_numbering_conflict(protocol, nearest):
            raise UsageError(conflict)
        return Decision(facts={"is_preset_confirmed": True})
    if not (dataset and dataset.structures):
        return None
    if protocol.declared_structures:
        return _number_structures(dataset, protocol)
    settings: dict[str, Any] = {"structures": dataset.structures}
    supplied = format_count(
        len(dataset.structures), "region" if dataset.has_regions else "structure"
    )
    if protocol.ignore_label is None and dataset.ignore_label is not None:
        settings["ignore_label"] = dataset.ignore_label
        supplied += f" and the ignore label {dataset.ignore_label}"
    try:
        with_keys(protocol, **settings)
    except ProtocolError as error:
        raise UsageError(f"{dataset.path} gives an unusable {error}") from None
    evidence = Finding("info", Code.DATASET_JSON, f"{dataset.path} supplied {supplied}.")
    return Decision(settings, evidence, facts={"dataset": dataset, "has_label_names": True})


def _number_structures(dataset: Dataset, protocol: Protocol) -> Decision | None:
    """Return a decision that adds the labels in `dataset` to the structures, or None if none match."""
    labels = {name: n if isinstance(n, list) else [n] for name, n in dataset.structures.items()}
    if (numbered := with_numbers(protocol, labels)) is protocol:
        return None
    settings: dict[str, Any] = {"structures": numbered.to_dict()["structures"]}
    if protocol.ignore_label is None and dataset.ignore_label is not None:
        settings["ignore_label"] = dataset.ignore_label
    message = f"{dataset.path} supplied the structures' labels."
    return Decision(
        settings, Finding("info", Code.DATASET_JSON, message), facts={"has_label_names": True}
    )


def detect_model_dataset(files: FileSet, resolution: Resolution) -> Decision | None:
    """Set `predicted_names`, for display only, from the predictions' dataset.json.

    If the structures are a preset's, raise `UsageError` if dataset.json numbers them differently.
    """
    protocol, dataset = resolution.protocol, None
    checks_preset = has_preset_structures(protocol) and not resolution.is_preset_confirmed
    if files.root and (checks_preset or not protocol.declared_structures):
        with suppress(UsageError):
            dataset = read_dataset(get_pattern_root(files.root))
    if not dataset:
        return None
    if not protocol.declared_structures:
        names = {
            label: name for label, name in dataset.label_names.items() if is_valid_label_name(name)
        }
        message = f"Labels are shown as {dataset.path} names them. Gates and comparisons use their numbers."
        evidence = Finding("info", Code.DATASET_NAMES, message)
        return Decision(evidence=evidence, facts={"predicted_names": names})
    structures = (protocol.structures or {}).values()
    is_remapped = any(structure.reference != structure.prediction for structure in structures)
    if not is_remapped and (conflict := _describe_numbering_conflict(protocol, dataset)):
        raise UsageError(
            "If only the predictions are numbered otherwise, give each structure the following labels as "
            f"its prediction; if they were converted back, move their dataset.json away. {conflict}"
        )
    return None


def detect_saved_probabilities(files: FileSet, resolution: Resolution) -> Decision | None:
    """Set `prediction.kind` to read each prediction's CASE.npz, if a metric needs probabilities.

    Raises `UsageError` if only some of the predictions have one.
    """
    protocol = resolution.protocol
    if not protocol.needs_probabilities:
        return None
    missing_names = [path.name for path in files.paths if not get_probabilities_path(path).exists()]
    if 0 < len(missing_names) < len(files.paths):
        raise UsageError(
            f"{format_list(missing_names)} have no .npz beside them, as the other predictions do. Save the "
            "probabilities of every case."
        )
    if missing_names or protocol.prediction.is_soft or not files.paths:
        return None
    message = "The probabilities were taken from the .npz files beside the predictions."
    evidence = Finding("info", Code.PROBABILITIES, message)
    return Decision({"prediction.kind": "probabilities"}, evidence)


def detect_region_channels(files: FileSet, resolution: Resolution) -> Decision | None:
    """Set `prediction.channels` to threshold each channel separately, if dataset.json has regions.

    Returns None if it has none or the predictions are not soft.
    """
    dataset = resolution.dataset
    if not (dataset and dataset.has_regions and resolution.protocol.prediction.is_soft):
        return None
    message = f"{dataset.path} declares regions, so each predicted channel is one of them."
    return Decision({"prediction.channels": "regions"}, Finding("info", Code.DATASET_JSON, message))


def _describe_numbering_conflict(protocol: Protocol, dataset: Dataset) -> str | None:
    """Return an error message if `dataset` numbers its labels unlike the preset, or else None.

    The message gives the corrected `structures` if they can be derived.
    """
    structures = protocol.structures or {}
    expected = {
        name: {int(n) for n in structure.reference} for name, structure in structures.items()
    }
    actual = (
        _match_regions_by_size(expected, dataset)
        if dataset.has_regions
        else _match_labels_by_name(expected, dataset, protocol)
    )
    if actual == expected:
        return None
    message_prefix = (
        f"{dataset.path} does not number its labels as the preset {protocol.preset} does."
    )
    if actual is None:
        return (
            f"{message_prefix} Declare {', '.join(expected)} under structures, with this "
            "data set's labels."
        )
    entries = []
    for name, labels in actual.items():
        tolerance = structures[name].tolerance_mm
        value = (
            sorted(labels)
            if tolerance is None
            else f"{{reference: {sorted(labels)}, tolerance_mm: {tolerance}}}"
        )
        entries.append(f"{name}: {value}")
    return f"{message_prefix} Add to the protocol: structures: {{{', '.join(entries)}}}"


def _match_regions_by_size(
    expected: dict[str, set[int]], dataset: Dataset
) -> dict[str, set[int]] | None:
    """Map each structure of `expected` to the region of `dataset` with as many labels.

    A challenge's regions are nested, so their sizes differ. Return None if a match is not unique.
    """
    regions = [set(n) if isinstance(n, list) else {n} for n in dataset.structures.values()]
    candidates = {
        name: [r for r in regions if len(r) == len(labels)] for name, labels in expected.items()
    }
    if all(labels in regions for labels in expected.values()):
        return expected
    return (
        {name: r[0] for name, r in candidates.items()}
        if all(len(r) == 1 for r in candidates.values())
        else None
    )


def _match_labels_by_name(
    expected: dict[str, set[int]], dataset: Dataset, protocol: Protocol
) -> dict[str, set[int]] | None:
    """Renumber `expected` by label name. A label without exactly one match keeps its number.

    Return None if the result conflicts with the labels of `dataset`.
    """
    names, numbers = dataset.label_names, {}
    for label, expression in read_preset(protocol.preset).label_names.items():
        matches = [
            n for n, name in names.items() if re.search(expression, name.replace("_", " "), re.I)
        ]
        numbers[label] = matches[0] if len(matches) == 1 else label
    if len(set(numbers.values())) < len(numbers) or not names.keys() >= set(numbers.values()):
        return (
            expected
            if all(k == n for k, n in numbers.items()) and names.keys() <= set(numbers)
            else None
        )
    return {name: {numbers.get(n, n) for n in labels} for name, labels in expected.items()}
