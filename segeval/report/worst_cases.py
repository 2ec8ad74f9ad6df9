"""Selection of each structure's worst rows, and rendering of their thumbnails from the inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, compress, islice
from pathlib import Path

import numpy as np

from segeval.analysis.error_components import ErrorAnalysis
from segeval.analysis.error_types import ErrorClassifier
from segeval.analysis.grades import Grades, WorstScore
from segeval.analysis.stored_case import StoredCase
from segeval.dataset.pairing import find_images
from segeval.errors import InputError
from segeval.execution.dispatch import WorkerOptions
from segeval.io.scans import read_scan
from segeval.protocol.structures import BACKGROUND
from segeval.report.planes import Window
from segeval.report.thumbnails import EncodedView, Thumbnail, encode_thumbnail, render_thumbnail
from segeval.results.results import Results
from segeval.scoring.rows import Status
from segeval.storage.locations import Locations

_DEFAULT_COUNT, _MAX_COUNT = 24, 500  # rows with a full thumbnail, and with any
_MAX_CASE_COUNT = 100  # cases that are read again, unless the row count is given
_BATCH_SIZE = _DEFAULT_COUNT  # in cases, so that the first batch has every full thumbnail
_MAX_COMPACT_BYTES = 8_000_000  # of all compact thumbnails, as data URIs


@dataclass
class WorstCase:
    """One selected row, by its case and structure indices in the score table."""

    case: int
    structure: int
    score: WorstScore
    is_compact: bool  # has a small thumbnail, which the page shows only when the row is chosen
    thumbnail: Thumbnail | None = None  # without `views` if compact, to save memory
    layers: list[list[EncodedView]] = field(default_factory=list)  # from `encode_thumbnail`
    notes: list[str] = field(default_factory=list)

    @property
    def compact_byte_count(self) -> int:
        """The size of the data URIs of a compact row, or 0 for a full one."""
        return sum(len(view.uri) for view in chain(*self.layers)) if self.is_compact else 0


@dataclass(frozen=True)
class _RenderTask:
    """The rows of one case to render, each with its structure name."""

    stored_case: StoredCase
    rows: list[tuple[WorstCase, str]]
    uses_scan: bool
    scan: Path | None
    window: Window | None

    @property
    def paths(self) -> list[Path]:
        return self.stored_case.paths


def select_worst_cases(results: Results, grades: Grades, max_count: int | None) -> list[WorstCase]:
    """Select up to `max_count` rows in order of priority, those over the limits first.

    Each structure's worst row precedes any structure's second worst. If `max_count` is None, the
    first `_DEFAULT_COUNT` are followed by other rows over the limits, marked as compact, up to
    `_MAX_COUNT` rows in the first `_MAX_CASE_COUNT` cases.
    """
    table = results.table
    full_count = _DEFAULT_COUNT if max_count is None else max_count
    total_count = _MAX_COUNT if max_count is None else max_count
    is_drawable = (table.statuses <= Status.SPURIOUS) & (np.array(table.structures) != BACKGROUND)
    is_drawable &= grades.dice_scores < 1
    severity = np.where(is_drawable, grades.severity, -1)
    cases = np.argsort(-severity, axis=0, kind="stable")[:total_count]
    structures = grades.worst_structures
    over_limit = [(row[s], s) for row in cases for s in structures if severity[row[s], s] > 1]
    within_limit = [
        (row[s], s) for row in cases[:1] for s in structures if 0 <= severity[row[s], s] <= 1
    ]
    selected = [*over_limit, *within_limit][:full_count] + over_limit[full_count:total_count]
    if max_count is None:
        read_cases = set(islice(dict.fromkeys(case for case, _ in selected), _MAX_CASE_COUNT))
        selected = [(case, s) for case, s in selected if case in read_cases]
    return [
        WorstCase(int(case), s, grades.find_worst_score(case, s), is_compact=index >= full_count)
        for index, (case, s) in enumerate(selected)
    ]


def render_worst_cases(
    results: Results,
    selected: list[WorstCase],
    images: Path | None,
    window: Window | None,
    jobs: int | None,
) -> list[WorstCase]:
    """Return `selected`, in order, with thumbnails or with notes on why they are missing.

    Compact rows beyond `_MAX_COMPACT_BYTES` are omitted. `images` locates the scans, and `jobs` is
    the worker count. Paths in the notes are redacted.
    """
    table, by_case = results.table, defaultdict(list)
    for worst in selected:
        by_case[table.cases[worst.case]].append((worst, table.structures[worst.structure]))
    scans = find_images(images, table.cases) if images else {}
    tasks = [
        _RenderTask(StoredCase.from_results(results, n), rows, bool(images), scans.get(n), window)
        for n, rows in by_case.items()
    ]
    rendered_cases = {(w.case, w.structure): w for w in _render_until_byte_limit(tasks, jobs)}
    # Also redact paths that the run did not record: the scans, and inputs moved with the results.
    local_locations = Locations(
        str(Path.cwd()), ".", ".", [str(path) for path in (images, results.directory) if path]
    )
    for worst in rendered_cases.values():
        for locations in filter(None, [results.locations, local_locations]):
            worst.notes = [
                locations.redact_paths(note, table.cases[worst.case]) for note in worst.notes
            ]
    rendered = list(filter(None, (rendered_cases.get((w.case, w.structure)) for w in selected)))
    byte_counts = np.cumsum([worst.compact_byte_count for worst in rendered])
    return list(compress(rendered, byte_counts <= _MAX_COMPACT_BYTES))


def _render_until_byte_limit(tasks: list[_RenderTask], jobs: int | None) -> Iterator[WorstCase]:
    """Yield the rendered rows of `tasks`, and start no batch after `_MAX_COMPACT_BYTES`.

    The batches do not depend on `jobs`, so neither does the result.
    """
    byte_count = 0
    with WorkerOptions(jobs).start_executor(tasks) as executor:
        for start in range(0, len(tasks), _BATCH_SIZE):
            batch = tasks[start : start + _BATCH_SIZE]
            for rows in executor.run(_render_task, batch, _build_unrendered_cases):
                byte_count += sum(worst.compact_byte_count for worst in rows)
                yield from rows
            if byte_count > _MAX_COMPACT_BYTES:
                return


def _build_unrendered_cases(task: _RenderTask, cause: str) -> list[WorstCase]:
    """Return the rows of `task` without thumbnails, with `cause` as their note."""
    return [replace(w, notes=[f"No thumbnail. {cause}"]) for w, _ in task.rows]


def _render_task(task: _RenderTask) -> list[WorstCase]:
    """Reload the case of `task` and render its rows. An InputError becomes a note."""
    try:
        aligned_case = task.stored_case.reload_case()
    except InputError as error:
        return _build_unrendered_cases(task, str(error))
    scan, notes, rendered_cases = None, [], []
    try:
        scan = read_scan(task.scan, aligned_case.geometry) if task.uses_scan else None
    except InputError as error:
        notes = [f"No scan. {error}"]
    classifier = ErrorClassifier(aligned_case)
    unit = task.stored_case.resolved_protocol.length_unit
    for worst, structure in task.rows:
        errors = ErrorAnalysis(task.stored_case.get_pair(aligned_case, structure), classifier)
        if (component_index := errors.find_dominant_component(worst.score)) is None:
            rendered_cases.append(
                replace(worst, notes=["No thumbnail. It equals the raters' majority."])
            )
            continue
        thumbnail = render_thumbnail(
            errors,
            component_index,
            aligned_case.geometry,
            unit,
            scan,
            task.window,
            is_compact=worst.is_compact,
        )
        coverage_notes = (
            ["No scan. It does not cover this position."] if scan and not thumbnail.window else []
        )
        rendered_cases.append(
            replace(
                worst,
                thumbnail=thumbnail._replace(views=[]) if worst.is_compact else thumbnail,
                layers=encode_thumbnail(thumbnail),
                notes=notes + coverage_notes,
            )
        )
    return rendered_cases
