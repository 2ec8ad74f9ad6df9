"""Pairwise rater scores and consensus masks for one case."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import permutations
from pathlib import Path

import numpy as np

from segeval.dataset.case import Case
from segeval.diagnostics.raters import find_rater_faults
from segeval.execution.case_scoring import convert_error_to_finding, score_case
from segeval.execution.dispatch import Executor
from segeval.files import translate_write_errors
from segeval.findings import Code, Finding
from segeval.io.dicom.scan_grids import find_first_series
from segeval.io.mask_choice import MaskChoice
from segeval.masks.segmentation import Segmentation, Side
from segeval.metrics.intermediates import DISTANCES
from segeval.scoring.aligned_case import AlignedCase
from segeval.scoring.raters import align_raters, compute_consensus
from segeval.scoring.reader import CaseReader
from segeval.scoring.reference import Reference
from segeval.scoring.resolved_protocol import ResolvedProtocol
from segeval.scoring.rows import Status
from segeval.scoring.scorer import score_aligned_case
from segeval.scoring.scores import CaseDiagnostics, CaseScores
from segeval.storage.volumes import write_segmentation
from segeval.surfaces.samples import Sample

CONSENSUS_METHODS = ("majority", "staple")


@dataclass(frozen=True)
class RaterTask:
    """The inputs for scoring all raters, and optionally the model, on one case."""

    name: str
    cases: Mapping[str, Case]  # by rater, each with the rater's file as its reference
    resolved_protocol: ResolvedProtocol
    consensus_directory: Path | None
    model: tuple[Path | None, ResolvedProtocol] | None = None  # its prediction and protocol
    model_error: str | None = None  # set on a retry: why reading the prediction killed the worker

    @property
    def paths(self) -> list[Path]:
        """The raters' input files."""
        return [case.reference for case in self.cases.values()]


@dataclass
class RaterOutcome:
    """The scores of one case. `scores` is empty if the case failed."""

    name: str
    # Keyed by (scored rater, reference rater).
    scores: dict[tuple[str, str], CaseScores] = field(default_factory=dict)
    model_scores: dict[str, CaseScores] = field(default_factory=dict)  # by rater
    distances: list[tuple[str, Sample]] = field(default_factory=list)  # (structure, distances)
    findings: list[Finding] = field(default_factory=list)


def run_rater_tasks(executor: Executor, tasks: Sequence[RaterTask]) -> Iterator[RaterOutcome]:
    """Yield each task's outcome as it finishes.

    A task that kills its worker is retried without reading the model's prediction. If that
    succeeds, the raters keep the case and the model gets the worst values for it.
    """

    def retry_without_prediction(task: RaterTask, cause: str) -> RaterOutcome:
        if task.model and task.model[0] and not task.model_error:
            (outcome,) = run_rater_tasks(executor, [replace(task, model_error=cause)])
            return outcome
        finding = Finding("error", Code.WORKER_LOST, cause, task.name)
        return RaterOutcome(task.name, findings=[finding])

    return executor.run(_score_raters, tasks, retry_without_prediction)


def _score_raters(task: RaterTask) -> RaterOutcome:
    """Read and score all raters of `task`. An exception becomes a finding in the outcome."""
    try:
        paths = {rater: case.reference for rater, case in task.cases.items()}
        scan = find_first_series(paths.values())
        cases = {n: replace(case, image=case.image or scan) for n, case in task.cases.items()}
        references = {
            rater: CaseReader(case, task.resolved_protocol.get_rater_protocol(rater)).reference
            for rater, case in cases.items()
        }
        return _score_rater_pairs(replace(task, cases=cases), align_raters(references, paths))
    except Exception as error:
        return RaterOutcome(
            task.name, findings=[convert_error_to_finding(error)._replace(case=task.name)]
        )


def _score_rater_pairs(task: RaterTask, raters: Mapping[str, Reference]) -> RaterOutcome:
    """Score each ordered pair of the aligned `raters` and the model, and write any consensus."""
    outcome, resolved_protocol = RaterOutcome(task.name), task.resolved_protocol
    first_rater, faults = next(iter(raters)), find_rater_faults(raters, resolved_protocol)
    for a, b in permutations(raters, 2):
        # Score unannotated structures as empty first; `_exclude_unannotated` then excludes them.
        aligned_case = AlignedCase.from_prediction(
            replace(raters[a].segmentation, omits_unannotated=False), raters[b], resolved_protocol
        )
        outcome.scores[a, b] = scores = score_aligned_case(aligned_case)
        _exclude_unannotated(scores, AlignedCase.without_prediction(raters[a], resolved_protocol))
        if (b, a) not in outcome.scores:
            scores.diagnostics = CaseDiagnostics(
                rater_faults={b: faults[b]} if a == first_rater and b in faults else {}
            )
            for name in aligned_case.structures:
                outcome.distances += [
                    (name, d.pooled.merge_duplicates())
                    for d in aligned_case.build_pair(name)[DISTANCES]
                    if d
                ]
    if task.model:
        prediction, model_protocol = task.model
        for rater, reference in raters.items():
            case = replace(task.cases[rater], prediction=prediction)
            header = CaseReader(case, resolved_protocol.get_rater_protocol(rater)).reference_header
            # The aligned reference ignores the same voxels for the model as for the raters.
            reader = CaseReader(case, model_protocol).with_reference(reference, header)
            outcome.model_scores[rater] = score_case(reader, case, task.model_error)
    if task.consensus_directory:
        with translate_write_errors(task.consensus_directory):
            _write_consensus(
                list(raters.values()), resolved_protocol, task.consensus_directory, task.name
            )
    return outcome


def _exclude_unannotated(scores: CaseScores, rater_case: AlignedCase) -> None:
    """Set the rows of structures that `rater_case` does not annotate to NOT_ANNOTATED, in place."""
    rows = scores.rows
    excluded_indices = [
        i for i, name in enumerate(rows.structures) if not rater_case.is_annotated(name)
    ]
    rows.statuses[excluded_indices], rows.values[excluded_indices] = Status.NOT_ANNOTATED, np.nan
    rows.samples = {
        name: samples[~np.isin(samples[:, 0], excluded_indices)]
        for name, samples in rows.samples.items()
    }
    if scores.empty_geometry and rater_case.reference.segmentation.omits_unannotated:
        scores.empty_geometry = replace(scores.empty_geometry, is_annotated=False)


def _write_consensus(
    raters: list[Reference], resolved_protocol: ResolvedProtocol, directory: Path, case: str
) -> None:
    """Write the consensus of `raters` for `case` to one subdirectory of `directory` per method."""
    geometry = raters[0].segmentation.geometry
    choice = MaskChoice.from_protocol(resolved_protocol.protocol, Side.REFERENCE)
    for method in CONSENSUS_METHODS:
        # ROIs that no structure lists were not rasterised. Omit them, since an empty mask would
        # mean that they are absent.
        masks = {
            label: mask
            for label, mask in compute_consensus(raters, resolved_protocol, method).items()
            if mask or isinstance(label, int) or choice.is_scored(label)
        }
        write_segmentation(
            directory / method, case, Segmentation(geometry, masks, may_overlap=True)
        )
