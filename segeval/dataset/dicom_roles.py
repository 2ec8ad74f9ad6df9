"""Selection of one side's RTSTRUCT or SEG among those in a patient's directory."""

from __future__ import annotations

import os
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PurePath

from segeval.errors import InputError, SuggestedFix, format_list
from segeval.io.dicom.detection import SelectedMaskFile
from segeval.io.dicom.headers import MaskFile, read_export, read_header
from segeval.io.file_roles import is_automatic, is_manual, list_non_role_words, may_be_automatic
from segeval.io.files import get_file_format, get_stem
from segeval.masks.segmentation import Side
from segeval.protocol.input_sections import SetRules
from segeval.protocol.labels import format_label_yaml
from segeval.protocol.model import Protocol


def is_organ_directory(directory: Path) -> bool:
    """Return True if `directory` has no scan and its masks are SEG files each named after an organ."""
    export = read_export(directory)
    return bool(export.mask_files and not export.slices) and all(
        file.kind == "SEG"
        and file.path.parent == directory
        and get_file_format(file.path)
        and list_non_role_words(get_stem(file.path))
        for file in export.mask_files
    )


def select_mask_file(
    directory: Path, side: Side, protocol: Protocol, is_shared: bool
) -> SelectedMaskFile:
    """Select the mask file of `side` in an export. With `is_shared`, it holds both sides.

    Raises `InputError` if no file or several files qualify, or a damaged file could be the one.
    """
    export = read_export(directory)
    rules, other_rules = (
        protocol.get_side_rules(rules_side).set for rules_side in (side, side.other)
    )
    candidates = filter_mask_files(export.mask_files, rules) if rules else export.mask_files
    note = None
    if side == Side.REFERENCE and not rules:
        candidates = _list_reference_candidates(candidates, protocol, is_shared)
        if len(candidates) == 1 and export.mask_files[1:] and not (is_shared and other_rules):
            note = f"is the structure set '{candidates[0].label}', since the others are a model's."
    elif other_rules and other_rules != rules and (is_shared or side == Side.PREDICTION):
        candidates = _exclude_other_side(
            filter_mask_files(export.mask_files, other_rules), candidates, side, protocol, is_shared
        )
    if len(candidates) == 1 and not (export.damaged and (not rules or rules.date)):
        if is_shared and not (protocol.reference.set or _is_in_one_file(protocol)):
            _require_distinct_sets(candidates[0], export.mask_files, side)
        return SelectedMaskFile(candidates[0].path, note)
    if export.damaged:
        raise InputError(
            f"has a DICOM file that cannot be read, {export.damaged[0].name}, which may be the "
            f"structure set. Export it again, or select another set with {side}.set.label."
        )
    if not export.mask_files:
        raise InputError("holds no structure set and no SEG. Export one with its images.")
    description = _format_mask_files(candidates or export.mask_files, directory)
    if not candidates:
        raise InputError(
            f"has no structure set that fits {side}.set, only {description}. Export it, or change that key."
        )
    fixes = list(_suggest_set_rules(candidates, side, is_shared and not other_rules))
    advice = "" if fixes else f" Select one with {side}.set."
    raise InputError(
        f"has {len(candidates)} structure sets that could be the {side}: {description}.{advice}",
        *fixes,
    )


def _list_reference_candidates(
    files: list[MaskFile], protocol: Protocol, is_shared: bool
) -> list[MaskFile]:
    """Return those of one patient's `files` that can be the reference, without `reference.set`.

    `prediction.set` may have been inferred from another patient by `infer_prediction_set_rules`. The
    result is the same with and without such rules, so it does not depend on which patient that was.
    """
    manual, rules = [file for file in files if not _is_model_output(file)], protocol.prediction.set
    if len(manual) != 1 and is_shared and rules:
        excluded = filter_mask_files(files, rules)
        if rules.label is None and is_automatic(rules.manufacturer or ""):  # edited sets keep it
            excluded = list(filter(_is_model_output, excluded))
        files = _exclude_other_side(excluded, files, Side.REFERENCE, protocol, is_shared)
        manual = [file for file in manual if file in files]
    return manual if len(manual) == 1 else files


def _require_distinct_sets(selected: MaskFile, files: list[MaskFile], side: Side) -> None:
    """Raise `InputError` if `selected` is a model's set as the reference, or the reverse."""
    if side == Side.REFERENCE and _is_model_output(selected):
        if len(files) == 1:
            raise InputError(
                f"has only the structure set '{selected.label}', which is a model's. Export the "
                "reference's too. If this set holds both sides, set prediction.masks."
            )
        raise InputError(
            f"has only models' structure sets: {format_list(repr(file.label) for file in files)}. "
            "Export the reference's too, or select one with reference.set."
        )
    manual = [file for file in files if not _is_model_output(file)]
    if side == Side.PREDICTION and files[1:] and manual == [selected]:
        raise InputError(
            f"has the structure set '{selected.label}' as its reference, and prediction.set selects "
            "the same one. Change prediction.set, or select another reference with reference.set."
        )


def _is_model_output(file: MaskFile) -> bool:
    has_evidence = is_automatic(file.label) or is_automatic(file.manufacturer)
    return has_evidence and not is_manual(file.label)


def _is_in_one_file(protocol: Protocol) -> bool:
    """Return True if `protocol` separates the two sides by mask name within one file."""
    return bool(protocol.reference.masks or protocol.prediction.masks)


def require_set_match(path: Path, side: Side, protocol: Protocol) -> None:
    """Raise `InputError` if `path`, a single-file case, does not match the `set` rules of `side`."""
    rules, header = protocol.get_side_rules(side).set, read_header(path)
    if rules and isinstance(header, MaskFile) and not filter_mask_files([header], rules):
        raise InputError(
            f"does not fit {side}.set. To choose among sets, give a directory for each patient."
        )


def _exclude_other_side(
    excluded: list[MaskFile],
    candidates: list[MaskFile],
    side: Side,
    protocol: Protocol,
    is_shared: bool,
) -> list[MaskFile]:
    """Return `candidates` without `excluded`, the other side's sets, or all of them if none remains.

    Raises `InputError` if a shared export has only the other side's set.
    """
    if remaining := [file for file in candidates if file not in excluded]:
        return remaining
    has_narrower_rules = protocol.get_side_rules(side).set and len(excluded) > 1
    if is_shared and candidates and not (_is_in_one_file(protocol) or has_narrower_rules):
        raise InputError(f"has only the {side.other}'s structure set. Export the {side}'s too.")
    return candidates


def _format_mask_files(files: list[MaskFile], directory: Path) -> str:
    """List `files` by label and manufacturer or, if those repeat, by path relative to `directory`."""
    texts = [" by ".join(filter(None, [f"'{file.label}'", file.manufacturer])) for file in files]
    is_unique = len(set(texts)) == len(texts)
    return format_list(texts if is_unique else (file.path.relative_to(directory) for file in files))


def infer_prediction_set_rules(directory: Path) -> SetRules | None:
    """Return rules selecting the model's set of exactly two, by label or manufacturer, or None."""
    files = read_export(directory).mask_files
    models = [file for file in files if _is_model_output(file)]
    if len(files) != 2 or len(models) != 1:
        return None
    (model,) = models
    if is_automatic(model.label):
        return SetRules(label=model.label)
    if files[0].manufacturer == files[1].manufacturer:
        return SetRules(label=model.label, manufacturer=model.manufacturer)
    return SetRules(manufacturer=model.manufacturer)


def filter_mask_files(files: list[MaskFile], rules: SetRules) -> list[MaskFile]:
    """Return the `files` that match the label, manufacturer, file pattern and date in `rules`."""

    def matches_pattern(text: str, pattern: str | None) -> bool:
        return (
            pattern is None or text == pattern or fnmatchcase(text.casefold(), pattern.casefold())
        )

    matches = [
        file
        for file in files
        if matches_pattern(file.label, rules.label)
        and matches_pattern(file.manufacturer, rules.manufacturer)
        and (rules.file is None or PurePath(str(file.path).lower()).match(rules.file.lower()))
    ]
    if rules.date in ("newest", "oldest"):
        date = (max if rules.date == "newest" else min)((file.date for file in matches), default="")
        return [file for file in matches if file.date == date]
    return [file for file in matches if file.date.startswith((rules.date or "").replace("-", ""))]


def _suggest_set_rules(files: list[MaskFile], side: Side, for_both: bool) -> Iterator[SuggestedFix]:
    """Yield a fix for each `set` rule that distinguishes `files`, for both sides if `for_both`.

    The fix that most cases of the cohort yield is the one that is suggested.
    """
    # A clinician's set is usually saved after the model's.
    ranked = sorted(files, key=lambda file: (_rank_as_reference(file), file.date))
    ranked = ranked if for_both or side == Side.PREDICTION else ranked[::-1]
    in_one_directory = len({file.path.parent for file in files}) == 1
    keys = ["label", "manufacturer", "date"] if in_one_directory else ["label", "manufacturer"]
    keys = [key for key in keys if _format_rule_value(files, ranked[0], key)]
    for first, second in (ranked[:2], ranked[1::-1]):
        if (
            side == Side.REFERENCE
            and not for_both
            and _is_model_output(first) > _is_model_output(second)
        ):
            continue  # its label is the same in all patients, so it would be suggested first
        for key in keys or ["file"]:
            first_value, second_value = (
                _format_rule_value(files, file, key) for file in (first, second)
            )
            # Under these conditions, `_list_reference_candidates` would not return `second`.
            needs_reference_rule = _is_model_output(second) or (
                key == "manufacturer"
                and is_automatic(first.manufacturer)
                and is_manual(first.label)
            )
            if first_value and not for_both:
                yield SuggestedFix.from_settings(f"{side}.set.{key}={first_value}")
            elif first_value and len(files) == 2 and not needs_reference_rule:
                yield SuggestedFix.from_settings(f"prediction.set.{key}={first_value}")
            elif first_value and second_value and (key != "file" or len(files) == 2):
                yield SuggestedFix.from_settings(
                    f"prediction.set.{key}={first_value}", f"reference.set.{key}={second_value}"
                )


def _rank_as_reference(file: MaskFile) -> tuple[bool, bool, bool]:
    """Return a sort key that puts a model's set first and a clinician's last."""
    has_hint = may_be_automatic(file.label) or may_be_automatic(file.manufacturer)
    return not _is_model_output(file), is_manual(file.label), not has_hint


def _format_rule_value(files: list[MaskFile], selected: MaskFile, key: str) -> str | None:
    """Return the value of rule `key` that selects only `selected` among `files`, or None."""
    if key == "file":
        directory = os.path.commonpath([file.path for file in files])
        return format_label_yaml(selected.path.relative_to(directory).as_posix())
    values, value = [getattr(file, key) for file in files], getattr(selected, key)
    if not value or values.count(value) > 1:
        return None
    return (
        {max(values): "newest", min(values): "oldest"}.get(value)
        if key == "date"
        else format_label_yaml(value)
    )
