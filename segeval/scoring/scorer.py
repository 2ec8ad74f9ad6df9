"""Scoring of an `AlignedCase`. Each intermediate is computed once and shared by the metrics."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from math import nan

import numpy as np

from segeval.errors import MetricError
from segeval.findings import Code, Finding, prefix_findings
from segeval.kernels import Floats
from segeval.masks.domain import Domain
from segeval.masks.mask import Mask
from segeval.masks.segmentation import Side
from segeval.metrics.batch import split_into_batches
from segeval.metrics.intermediates import FALSE_LESIONS, LESIONS
from segeval.metrics.pair import Intermediate, Pair
from segeval.protocol.model import Protocol
from segeval.protocol.structures import BACKGROUND
from segeval.scoring.aligned_case import AlignedCase
from segeval.scoring.confusion import compute_confusion
from segeval.scoring.lesions import build_lesion_rows
from segeval.scoring.rows import Status, build_row_columns, compute_rows, get_pair_status
from segeval.scoring.scores import CaseScores, EmptyCaseGeometry, Rows, build_mask_selection

MAX_BATCHED_VOXELS = 1 << 18  # a larger case gains little from being scored with others


@dataclass
class _CasePairs:
    """The pairs of one case, and the samples and lesion rows that `_score_pairs` collects from them."""

    pairs: Mapping[str, Pair | None]  # by structure; None if it is not annotated
    failure: Status | None = None  # if set, all rows get this status and the worst values
    # `(side, message)` for each structure that gets `Status.ERROR` and the worst values.
    errors: Mapping[str, tuple[Side, str]] = field(default_factory=dict)
    lesion_affine: Floats | None = None  # of the lesions' centroids; None collects no lesion rows
    lesions: dict[str, Floats] = field(default_factory=dict)  # by structure
    # By collector, then by structure index.
    samples: defaultdict[str, dict[int, Floats]] = field(default_factory=lambda: defaultdict(dict))

    def get_failure(self, name: str) -> Status | None:
        """Return the status of the structure `name` if its row gets the worst values, else None."""
        return self.failure or (Status.ERROR if name in self.errors else None)

    def collect_pair(
        self, collectors: Sequence[Intermediate[Floats]], index: int, pair: Pair
    ) -> None:
        """Record the samples and lesion rows of `pair`, which is the structure at `index`."""
        for collector in collectors:
            # A failed case keeps its worst rows even if a plug-in cannot collect its samples.
            with suppress(MetricError) if self.get_failure(pair.structure) else nullcontext():
                if (rows := pair[collector]).size:
                    self.samples[collector.name][index] = np.insert(rows, 0, index, axis=1)
        if self.lesion_affine is not None and any(pair.has_voxels):
            self.lesions[pair.structure] = build_lesion_rows(pair, self.lesion_affine)

    def stack_samples(self) -> dict[str, Floats]:
        """Return each collector's samples, ordered by the structure index in their first column."""
        return {
            name: np.vstack([blocks[index] for index in sorted(blocks)])
            for name, blocks in self.samples.items()
        }


def score_aligned_case(
    aligned_case: AlignedCase,
    sweep: Mapping[float, AlignedCase] | None = None,
    failure: Status | None = None,
) -> CaseScores:
    """Score `aligned_case`, and each case of `sweep` under its threshold.

    If `failure` is set, every annotated row gets that status and the worst values.
    """
    return score_aligned_cases([aligned_case], [sweep or {}], failure)[0]


def score_aligned_cases(
    aligned_cases: Sequence[AlignedCase],
    sweeps: Sequence[Mapping[float, AlignedCase]],
    failure: Status | None = None,
) -> list[CaseScores]:
    """Return `score_aligned_case` of each case and its sweep. Their protocols must be equal.

    Their structures go through the kernels and the formulas together.
    """
    cases = [_build_case_pairs(aligned_case, failure) for aligned_case in aligned_cases]
    all_rows = _score_pairs(cases, aligned_cases[0].protocol)
    return list(map(_build_case_scores, aligned_cases, sweeps, cases, all_rows))


def _build_case_pairs(aligned_case: AlignedCase, failure: Status | None) -> _CasePairs:
    """Return the pairs of `aligned_case`, with an empty prediction in place of an unusable one."""
    errors, pairs = _find_unusable_structures(aligned_case), _build_pairs(aligned_case)
    for name, (side, _) in errors.items():
        empty_case = AlignedCase.without_prediction(
            aligned_case.reference, aligned_case.resolved_protocol, aligned_case.case_name
        )
        pairs[name] = empty_case.build_pair(name) if side == Side.PREDICTION else None
    has_lesions = LESIONS in aligned_case.protocol.needs
    return _CasePairs(pairs, failure, errors, aligned_case.geometry.affine if has_lesions else None)


def _build_case_scores(
    aligned_case: AlignedCase, sweep: Mapping[float, AlignedCase], case: _CasePairs, rows: Rows
) -> CaseScores:
    """Add to the `rows` of `aligned_case` its lesions, sweep, confusion matrix and findings."""
    reference, protocol = aligned_case.reference, aligned_case.protocol
    is_annotated = not (
        reference.segmentation.omits_unannotated or protocol.empty.reference == "skip"
    )
    empty_geometry = EmptyCaseGeometry(
        aligned_case.domain.axes,
        aligned_case.domain.ignored.count,
        aligned_case.penalty_mm,
        is_annotated,
        aligned_case.domain.directions is not None,
    )
    return CaseScores(
        rows=rows,
        failure=case.failure,
        fingerprint=reference.fingerprint,
        grid=reference.grid,
        volume_factor=reference.domain.volume_factor,
        empty_geometry=None if protocol.declared_structures else empty_geometry,
        is_resampled=aligned_case.is_resampled,
        labels={} if protocol.declared_structures else aligned_case.labels,
        unused={side: aligned_case.list_unused_labels(side) for side in Side},
        confusion=compute_confusion(aligned_case),
        lesions=case.lesions,
        sweep={
            threshold: _score_pairs(
                [_CasePairs(_build_pairs(sweep_case))],
                protocol,
                collectors=[FALSE_LESIONS] if LESIONS in protocol.needs else [],
            )[0]
            for threshold, sweep_case in sweep.items()
        },
        findings=[
            *prefix_findings(Side.REFERENCE, reference.segmentation.findings),
            *aligned_case.collect_findings(),
            *(Finding("error", Code.BAD_INPUT, cause) for _, cause in case.errors.values()),
        ],
        matches=build_mask_selection(aligned_case),
    )


def _find_unusable_structures(aligned_case: AlignedCase) -> dict[str, tuple[Side, str]]:
    """Map each structure whose row is an error because of an unusable mask to `(side, message)`."""
    prediction_errors = aligned_case.describe_unusable_masks(Side.PREDICTION).items()
    return {
        **{
            name: (Side.PREDICTION, cause)
            for name, cause in prediction_errors
            if aligned_case.is_annotated(name)
        },
        **{
            name: (Side.REFERENCE, cause)
            for name, cause in aligned_case.describe_unusable_masks(Side.REFERENCE).items()
        },
    }


def score_unreadable_case(protocol: Protocol) -> CaseScores:
    """Return scores with no rows and `Status.ERROR`, for a case without a usable reference."""
    return CaseScores(rows=_score_pairs([_CasePairs({})], protocol)[0], failure=Status.ERROR)


def score_absent_structures(
    case: CaseScores, names: Sequence[str], protocol: Protocol, case_name: str | None = None
) -> Rows:
    """Score the cohort's structures `names` that neither side of `case` has."""
    grid, empty_geometry = case.grid, case.empty_geometry
    if not (grid and empty_geometry and empty_geometry.is_annotated):
        (rows,) = _score_pairs([_CasePairs(dict.fromkeys(names))], protocol)
        rows.statuses[:] = Status.NOT_ANNOTATED if grid else Status.ERROR
        return rows
    # For two empty masks only the number of ignored voxels matters, not their position.
    ignored = (
        Mask(np.array([0, empty_geometry.ignored_voxels]))
        if empty_geometry.ignored_voxels
        else Mask()
    )
    directions = np.eye(3) if empty_geometry.has_directions else None
    domain = Domain(
        grid.shape,
        grid.spacing,
        empty_geometry.axes,
        ignored,
        grid.axial_axis,
        directions=directions,
    )
    # Built-in metrics give all empty structures one value; a plug-in may depend on the name.
    is_name_independent = not any(metric.source for metric in protocol.definitions.values())
    pairs = {
        name: Pair(
            structure=name,
            case=case_name,
            prediction=Mask(),
            reference=Mask(),
            domain=domain,
            protocol=protocol,
            penalty_mm=empty_geometry.penalty_mm,
            is_withheld=bool(case.failure),
        )
        for name in (names[:1] if is_name_independent else names)
    }
    (rows,) = _score_pairs([_CasePairs(pairs, case.failure)], protocol)
    return rows.repeat_for_structures(names) if is_name_independent else rows


def _build_pairs(aligned_case: AlignedCase) -> dict[str, Pair | None]:
    """Return the pair of each structure, or None where it is not annotated."""
    names = list(aligned_case.structures)
    if aligned_case.protocol.include_background:
        names.append(BACKGROUND)
    return {
        name: aligned_case.build_pair(name) if aligned_case.is_annotated(name) else None
        for name in names
    }


def _score_pairs(
    cases: Sequence[_CasePairs],
    protocol: Protocol,
    collectors: Sequence[Intermediate[Floats]] | None = None,
) -> list[Rows]:
    """Return the rows of each of `cases`.

    `collectors` gather the samples of cohort metrics, and default to the protocol's.
    """
    collectors = protocol.collectors if collectors is None else collectors
    statuses: list[Status] = []
    # By row index: each pair, with its case and its structure index in that case.
    scored: dict[int, tuple[Pair, _CasePairs, int]] = {}
    failed: dict[int, tuple[Pair, _CasePairs, int]] = {}
    for case in cases:
        for index, (name, pair) in enumerate(case.pairs.items()):
            if pair is None:
                statuses.append(Status.ERROR if name in case.errors else Status.NOT_ANNOTATED)
                continue
            failure = case.get_failure(name)
            (failed if failure else scored)[len(statuses)] = pair, case, index
            statuses.append(failure or get_pair_status(pair))
    should_collect = collectors or any(case.lesion_affine is not None for case in cases)
    columns = build_row_columns(protocol)
    values = np.full((len(statuses), len(columns)), nan)
    worst_columns = build_row_columns(protocol, is_prediction_missing=True) if failed else []
    for entries, entry_columns in ((scored, columns), (failed, worst_columns)):
        if not entries:
            continue
        visitors = (partial(case.collect_pair, collectors, i) for _, case, i in entries.values())
        values[list(entries)] = np.concatenate([
            compute_rows(batch, entry_columns, protocol.needs, visitors if should_collect else None)
            for batch in split_into_batches([pair for pair, _, _ in entries.values()])
        ])  # fmt: skip
    status_codes = np.array(statuses, np.uint8)
    offsets = pairwise(accumulate((len(case.pairs) for case in cases), initial=0))
    return [
        Rows(
            list(case.pairs),
            status_codes[start:stop].copy(),
            values[start:stop].copy(),
            case.stack_samples(),
        )
        for case, (start, stop) in zip(cases, offsets, strict=True)
    ]
