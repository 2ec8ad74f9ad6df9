"""Detectors that separate the two sides where one file or one patient's directory holds both."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from segeval.autoconfig.decision import Decision, FileSet, Resolution
from segeval.errors import SuggestedFix, UsageError, format_list
from segeval.findings import Code, Finding, InputWarning
from segeval.io.dicom.detection import is_dicom_directory
from segeval.io.file_roles import Role, infer_role, is_automatic, may_be_automatic
from segeval.io.mask_choice import MaskChoice
from segeval.masks.segmentation import Side, normalize_name
from segeval.protocol.labels import format_label_yaml

# A name's last word and its first word, each with its separator.
_AFFIXES = (re.compile(r"[ _-]+[^\W\d_]{2,}$"), re.compile(r"^[^\W\d_]{2,}[ _-]+"))


def detect_model_set(files: FileSet, resolution: Resolution) -> Decision | None:
    """Set `prediction.set` to the filter that selects most patients' automatic DICOM structure set.

    Returns None if a side already sets `set` or `masks`, or no filter can be inferred.
    """
    if any(rules.set or rules.masks for rules in map(resolution.protocol.get_side_rules, Side)):
        return None
    if not (
        exports := [path for path in files.paths if path.is_dir() and is_dicom_directory(path)]
    ):
        return None
    from segeval.dataset.dicom_roles import infer_prediction_set_rules

    if not (votes := Counter(filter(None, map(infer_prediction_set_rules, exports)))):
        return None
    rules = max(sorted(votes, key=repr), key=votes.__getitem__)
    message = f"The structure sets '{rules.label or rules.manufacturer}' are the predictions."
    evidence = Finding("info", Code.SHARED_FILE, message)
    return Decision({"prediction.set": rules}, evidence, needs_all_files=True)


def detect_model_masks(files: FileSet, resolution: Resolution) -> Decision | None:
    """Set `prediction.masks` to the affix that marks a model's masks, as in `Heart_AI`.

    If no single affix qualifies, warn that the input is scored against itself. Raises `UsageError`
    if only some declared structures name different masks for the two sides.
    """
    protocol = resolution.protocol
    prediction_rules, reference_rules = protocol.prediction, protocol.reference
    if (prediction_rules.set, prediction_rules.masks) != (
        reference_rules.set,
        reference_rules.masks,
    ):
        return None
    names = sorted({name for probe in files.get_probes(resolution) for name in probe.mask_names})
    structures = protocol.structures or {}
    if any(structure.reference != structure.prediction for structure in structures.values()):
        unsplit = [name for name, s in structures.items() if s.reference == s.prediction]
        if unsplit and names:
            raise UsageError(
                f"Both sides are in one file, so {format_list(unsplit)} would be scored against itself. "
                "Name its reference and its prediction under structures, or set prediction.masks."
            )
        return None
    patterns = _count_affixes(names)
    automatic = [pattern for pattern in patterns if is_automatic(pattern)]
    # Counterparts under any other affix may be those of a second model.
    manual = [pattern for pattern in patterns if infer_role(pattern) == Role.REFERENCE]
    if len(automatic) == 1 and (
        counterpart := _find_counterpart_pattern(names, automatic[0], manual)
    ):
        settings = {"prediction.masks": automatic[0]}
        settings |= {} if counterpart == "*" else {"reference.masks": counterpart}
        message = f"The masks named {automatic[0]} are the predictions."
        return Decision(settings, Finding("info", Code.SHARED_FILE, message), needs_all_files=True)
    possibly_automatic = [pattern for pattern in patterns if may_be_automatic(pattern)]
    candidates = (
        automatic
        or possibly_automatic
        or [
            pattern
            for pattern, count in patterns.items()
            if count > 1 and _find_counterpart_pattern(names, pattern, [])
        ]
    )
    fixes = [
        SuggestedFix.from_settings(
            f"prediction.masks={format_label_yaml(pattern)}",
            *([] if counterpart == "*" else [f"reference.masks={format_label_yaml(counterpart)}"]),
        )
        for pattern in candidates
        for counterpart in dict.fromkeys(
            [_find_counterpart_pattern(names, pattern, list(patterns)) or "*", "*"]
        )
    ]
    cause = f"{files.root} was scored against itself."
    return Decision(input_warning=InputWarning(Code.SAME_INPUT, cause, fixes, is_misreading=True))


def _count_affixes(names: Sequence[str]) -> dict[str, int]:
    """Count the `names` that end or start with each word, by pattern, the most frequent first."""
    counts = Counter[str]()
    for name in names:
        for match in filter(None, (affix.search(name) for affix in _AFFIXES)):
            counts[f"*{match[0]}" if match.start() else f"{match[0]}*"] += 1
    return dict(counts.most_common())


def _find_counterpart_pattern(
    names: Sequence[str], pattern: str, other_patterns: Sequence[str]
) -> str | None:
    """Return a pattern that selects masks with the same base names as `pattern` does in `names`.

    "*", meaning no affix, is tried first, then `other_patterns` in order. Return None if none does.
    """
    stems = {
        normalize_name(stem) for name in names if (stem := MaskChoice(pattern).get_mask_name(name))
    }
    for other in ["*", *(other for other in other_patterns if other != pattern)]:
        if stems & {normalize_name(MaskChoice(other).get_mask_name(name) or "") for name in names}:
            return other
    return None
