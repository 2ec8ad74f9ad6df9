"""Choosing a cohort's cases and their files: by a manifest, or by what was predicted."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import permutations
from pathlib import Path

from segeval.dataset.case import Case
from segeval.dataset.case_ids import Key, extract_numbers, find_shared_affixes, tokenize_name
from segeval.dataset.cohort import Cohort
from segeval.dataset.layouts import get_pattern_root, resolve_input_file
from segeval.dataset.manifest import CASE, Manifest, normalize_heading
from segeval.errors import SuggestedFix, UsageError, format_count, format_list, format_suggestion
from segeval.findings import Code, Finding
from segeval.io.files import get_stem
from segeval.masks.segmentation import Side
from segeval.protocol.input_sections import CaseRules
from segeval.protocol.labels import format_label_yaml

_COLUMN = re.compile(r"\{([^{}]+)\}")
_MAX_PARTS, _MAX_COLUMNS = 3, 12


def keep_predicted(cohort: Cohort, rules: CaseRules) -> None:
    """Remove the cases without a prediction from `cohort`, for `cases.only=predicted`."""
    offset_warning = next((s for s in cohort.input_warnings if s.code == Code.OFF_BY_ONE), None)
    # A subset would hide that the cases are paired wrongly.
    if offset_warning and rules.offset is None:
        cohort.add_validation_error(
            offset_warning.cause,
            *offset_warning.fixes,
            SuggestedFix.from_settings("cases.offset=0"),
        )
    total = len(cohort.cases)
    cohort.left_out = [case.name for case in cohort.cases if not case.prediction]
    cohort.cases = [case for case in cohort.cases if case.prediction]
    if not (cohort.cases or cohort.validation_errors):
        cohort.add_validation_error(
            f"No case has a prediction in {cohort.predictions}. Check the path."
        )
    if cohort.left_out:
        message = (
            f"These results are of a subset: {len(cohort.left_out):,} of {format_count(total, 'case')} "
            "have no prediction and were left out. They pass no gate."
        )
        cohort.findings.append(Finding("warning", Code.SUBSET, message))


def apply_manifest(
    cohort: Cohort, manifest: Manifest, template: str | None, predicted: dict[str, Path]
) -> None:
    """Replace `cohort.cases` by the cases in `manifest`, with its paths and metadata columns.

    `template` is `cases.id`, and `predicted` maps names to the discovered prediction files.

    A row whose reference is missing or is also its prediction is added to
    `cohort.validation_errors`. Raises `UsageError` if a row names no case or repeats one.
    """
    discovered_cases = {case.name: case for case in cohort.cases}
    selected_cases: dict[str, Case] = {}
    lines: dict[str, int] = {}
    sides = cohort.listed_sides = manifest.listed_sides
    roots = {Side.PREDICTION: cohort.predictions, Side.REFERENCE: cohort.references}
    bases = {
        side: _select_base_directory(
            [row[side] for row in manifest.rows.values()], roots[side], manifest.path
        )
        for side in sides
    }
    for line, name in _resolve_row_case_names(cohort, manifest, template).items():
        name = cohort.case_aliases.get(name, name)
        row, location = manifest.rows[line], f"{manifest.path}, line {line}"
        paths = {side: _resolve_listed_path(row[side], bases[side]) for side in sides}
        reference = paths.get(
            Side.REFERENCE, discovered_cases[name].reference if name in discovered_cases else None
        )
        if not name or lines.setdefault(name, line) != line:
            cause = f"repeats case '{name}' of line {lines[name]}" if name else "names no case"
            raise UsageError(f"{location}: {cause}. Keep one row for each case.")
        if reference is None:
            advice = (
                "Check its path."
                if Side.REFERENCE in paths
                else _suggest_case_name(name, discovered_cases)
            )
            cohort.validation_errors.append(f"{location}: case '{name}' has no reference. {advice}")
        elif (
            listed_prediction := paths.get(Side.PREDICTION)
        ) and listed_prediction.resolve() == reference.resolve():
            cohort.validation_errors.append(
                f"{location}: the prediction is the reference, {reference}. Check its path."
            )
        else:
            columns = {key: cell for key, cell in row.items() if key not in (CASE, *sides)}
            columns |= discovered_cases[name].columns if name in discovered_cases else {}
            prediction = paths.get(Side.PREDICTION, predicted.get(name))
            selected_cases[name] = Case(name, prediction, reference, columns)
    unlisted_count = len({*discovered_cases, *predicted} - selected_cases.keys())
    exclusion_note = f" and leaves out {unlisted_count:,}" if unlisted_count else ""
    cohort.add_info_finding(
        Code.MANIFEST,
        f"{manifest.path} lists {format_count(len(selected_cases), 'case')}{exclusion_note}.",
    )
    cohort.cases = list(selected_cases.values())


def _resolve_row_case_names(
    cohort: Cohort, manifest: Manifest, template: str | None
) -> dict[int, str]:
    """Map the lines of `manifest` to case names. With an id template, unmatched rows are omitted.

    Sets `cohort.id_template` if one is used. Raises `UsageError` if it matches no case.
    """
    if CASE in manifest.headings and not template:
        cells = {line: row[CASE] for line, row in manifest.rows.items()}
        return {line: text if "/" in text else get_stem(Path(text)) for line, text in cells.items()}
    cases = [case.name for case in cohort.cases]
    cohort.id_template = template or _find_id_template(manifest, cases)
    ids = _format_row_ids(manifest, cohort.id_template)
    if Side.REFERENCE in manifest.listed_sides:
        return ids
    ids = {line: cohort.case_aliases.get(name, name) for line, name in ids.items()}
    if not (names := _match_rows_to_cases(ids, cases)):
        raise UsageError(
            f"cases.id makes names such as '{next(iter(ids.values()))}' from {manifest.path}, and the "
            f"cases are {format_list(cases, 3)}. Check its columns."
        )
    unmatched_note = (
        f" No case matches {format_count(len(ids) - len(names), 'row')}."
        if len(names) < len(ids)
        else ""
    )
    cohort.add_info_finding(Code.MANIFEST, f"A row's case is {cohort.id_template}.{unmatched_note}")
    return names


def _suggest_case_name(name: str, cases: Collection[str]) -> str:
    """Return a sentence that suggests which of `cases` was meant by `name`."""
    padded = [other for other in cases if other.lstrip("0") == name.lstrip("0")]
    return (
        f"Did a spreadsheet drop the zeros of '{padded[0]}'?"
        if padded
        else format_suggestion(name, cases)
    )


def _select_base_directory(cells: list[str], side: Path, manifest: Path) -> Path:
    """Return one base directory for all `cells`, so a missing file is not resolved against the other."""
    root = get_pattern_root(side)
    relative = [cell for cell in cells if not Path(cell).is_absolute()]
    return root if any(_resolve_listed_path(cell, root) for cell in relative) else manifest.parent


def _resolve_listed_path(cell: str, base: Path) -> Path | None:
    """Return the path in `cell` relative to `base`, or None if it is empty or does not exist."""
    if not (cell and (path := base / cell.replace("\\", "/")).exists()):
        return None
    return path if path.is_dir() else resolve_input_file(path)


def _format_row_ids(manifest: Manifest, template: str) -> dict[int, str]:
    """Map each line of `manifest` to `template` filled with that row's cells.

    Raises `UsageError` if `template` names a column that `manifest` lacks.
    """
    for name in _COLUMN.findall(template) or [template]:
        if normalize_heading(name) not in manifest.headings:
            raise UsageError(
                f"cases.id: {manifest.path} has no column '{name}'. "
                f"{format_suggestion(name, manifest.headings)}"
            )
    full_template = template if _COLUMN.search(template) else f"{{{template}}}"
    return {
        line: _COLUMN.sub(
            lambda part: _strip_zero_fraction(row[normalize_heading(part[1])]),  # noqa: B023
            full_template,
        )
        for line, row in manifest.rows.items()
    }


def _strip_zero_fraction(cell: str) -> str:
    """Remove the `.0` that pandas appends to integers."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", cell)


def _match_rows_to_cases(ids: dict[int, str], cases: Collection[str]) -> dict[int, str]:
    """Map lines to their unique case, ignoring separators, leading zeros and shared affixes."""
    affixes = find_shared_affixes(cases)
    cases_by_key: dict[Key, list[str]] = {}
    for case in cases:
        for key in {
            tokenize_name(case),
            tokenize_name(affixes.extract_id(case) or case),
            extract_numbers(case),
        } - {()}:
            cases_by_key.setdefault(key, []).append(case)
    candidates = {
        line: cases_by_key.get(tokenize_name(get_stem(Path(text))), [])
        for line, text in ids.items()
    }
    return {line: line_cases[0] for line, line_cases in candidates.items() if len(line_cases) == 1}


def _find_id_template(manifest: Manifest, cases: Collection[str]) -> str:
    """Return the template of columns that names each of `cases` once; `UsageError` unless unique."""
    coverage: dict[str, dict[int, str]] = {}
    for template in _iter_id_templates(manifest, cases):
        matches = _match_rows_to_cases(_format_row_ids(manifest, template), cases)
        if (
            matches
            and len(set(matches.values())) == len(matches)
            and matches not in coverage.values()
        ):
            coverage[template] = matches
    ranked = sorted(coverage, key=lambda template: -len(coverage[template]))
    complete = [template for template in ranked if len(coverage[template]) == len(cases)]
    if len(complete) == 1:
        return complete[0]
    suggestions = complete or [t for t in ranked[:1] if 2 * len(coverage[t]) >= len(cases)]
    cause = "several choices of columns fit" if complete else "no other column names all of"
    alternative = "" if suggestions else ", or set cases.id to the columns that form the name"
    raise UsageError(
        f"{manifest.path} has no column headed 'case', and {cause} the cases ({format_list(cases, 3)}). "
        f"Rename a column to 'case'{alternative}.",
        *(
            SuggestedFix.from_settings(f"cases.id={format_label_yaml(template)}")
            for template in suggestions[:3]
        ),
    )


def _iter_id_templates(manifest: Manifest, cases: Collection[str]) -> Iterator[str]:
    """Yield templates such as `{site}_{id}` of up to three columns that may form the names `cases`."""
    tokens = {word for case in cases for word in tokenize_name(case)}
    # Only a column whose cells occur in the cases' names can be a part of them.
    match_counts = Counter(
        name
        for row in manifest.rows.values()
        for name, cell in row.items()
        if (key := tokenize_name(get_stem(Path(_strip_zero_fraction(cell[:200])))))
        and tokens.issuperset(key)
        and "{" not in name
    )
    columns = [
        name for name, count in match_counts.most_common(_MAX_COLUMNS) if 2 * count >= len(cases)
    ]
    max_token_count = max((len(tokenize_name(case)) for case in cases), default=0)
    for part_count in range(1, min(_MAX_PARTS, max_token_count) + 1):
        for names in permutations(columns[: _MAX_COLUMNS // part_count], part_count):
            yield "_".join(f"{{{name}}}" for name in names)
