"""Generation of a commented starter protocol from the references' labels."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np

from segeval.analysis.input_check import CaseCheck
from segeval.diagnostics.mask_names import find_spelling_variants
from segeval.errors import format_count
from segeval.masks.segmentation import Label, Side, normalize_name, sort_labels
from segeval.protocol.labels import format_label
from segeval.protocol.model import Protocol
from segeval.protocol.yaml_text import format_yaml

_DEFAULTS_TEMPLATE = """\
# These are the defaults. A key that you set wins over a preset.
# metrics: [dice, iou, precision, recall, rve, hd, hd95, assd, nsd]

# surface:
#   method: voxel          # voxel, surfel, mesh or band
#   percentile_rule: max   # max, pooled or mean
#   tolerance_mm: {tolerance:g}        # for nsd; best taken from how far your raters disagree

# empty:
#   both: skip             # a structure on neither side stays out of the means
#   penalty_mm: diagonal   # the distance of a missed or spurious structure
"""


def format_starter_protocol(
    case_checks: Collection[CaseCheck], protocol: Protocol, unit: str
) -> str:
    """Return commented YAML with a structure for each reference label in `case_checks`.

    Structures that `protocol` already has, as from a dataset.json, are used instead. `unit` is the
    spacing's length unit.
    """
    case_counts = Counter(
        label for case_check in case_checks for label in case_check.labels.get(Side.REFERENCE, ())
    )
    lines = [
        f"# A protocol for {format_count(len(case_checks), 'case')}. Rename the structures as you like."
    ]
    if spacings := [case_check.grid.spacing for case_check in case_checks if case_check.grid]:
        low, median, high = (
            " × ".join(f"{s:.3g}" for s in row)
            for row in np.percentile(spacings, [0, 50, 100], axis=0)
        )
        spacing_text = median if low == high else f"{low} to {high}, median {median}"
        lines.append(f"# Spacing in {unit}: {spacing_text}.")
    declared = {
        name: structure.reference for name, structure in (protocol.structures or {}).items()
    }
    structures = declared or {
        protocol.get_label_name(label): (label,) for label in sort_labels(case_counts)
    }
    names_by_file = [
        [n for n in case_check.labels.get(Side.REFERENCE, ()) if isinstance(n, str)]
        for case_check in case_checks
    ]
    for name, target in {} if declared else find_spelling_variants(names_by_file).items():
        by_normalized_name = {
            normalize_name(structure_name): structure_name for structure_name in structures
        }
        structures[by_normalized_name[normalize_name(target)]] += structures.pop(
            by_normalized_name[normalize_name(name)]
        )
    lines += ["", "structures:" if structures else "# No reference has any foreground."]
    for name, labels in structures.items():
        value = (
            _format_yaml_scalar(labels[0])
            if len(labels) == 1
            else f"[{', '.join(map(_format_yaml_scalar, labels))}]"
        )
        case_count = max(case_counts[label] for label in labels)
        if len(labels) > 1 and not declared:
            value = f"{{reference: {value}, combine: first}}"
            case_count = sum(case_counts[label] for label in labels)
        note = f"  # in {format_count(case_count, 'case')}" if case_count or not declared else ""
        lines.append(f"  {_format_yaml_scalar(name)}: {value}".ljust(26) + note)
    if len(structures) > 1 and not declared:
        lines.append(
            "  # A union of labels: NAME: [1, 2], or NAME: {reference: [1, 2], prediction: 1}"
        )
    if read_settings := _get_read_settings(protocol):
        lines += ["", format_yaml(read_settings).rstrip()]
    ignore_label = protocol.ignore_label
    lines += [
        "",
        f"ignore_label: {ignore_label}"
        if ignore_label is not None
        else "# ignore_label: 255        # reference voxels that nobody annotated",
        "",
    ]
    return "\n".join([*lines, _DEFAULTS_TEMPLATE.format(tolerance=protocol.surface.tolerance_mm)])


def _get_read_settings(protocol: Protocol) -> dict[str, Any]:
    """Return the settings needed to read the references, without the auto-detected label table.

    The keys are the nonempty sections among `reference`, `prediction`, `cases` and `geometry`.
    """
    keys = protocol.to_dict()
    sections = {
        "reference": {key: value for key, value in keys["reference"].items() if key != "names"},
        "prediction": {"masks": protocol.prediction.masks} if protocol.prediction.masks else {},
        "cases": keys["cases"],
        "geometry": {}
        if protocol.geometry.spacing == "header"
        else {"spacing": keys["geometry"]["spacing"]},
    }
    return {section: settings for section, settings in sections.items() if settings}


def _format_yaml_scalar(label: Label) -> str:
    """Return `label` as YAML, quoted unless it is a number or a plain word."""
    label = format_label(label)
    is_plain = isinstance(label, int) or re.fullmatch(
        r"(?!(true|false|null)$)[a-z][\w-]*", label, re.I
    )
    return str(label) if is_plain else json.dumps(label, ensure_ascii=False)
