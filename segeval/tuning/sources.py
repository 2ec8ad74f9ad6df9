"""The models and ensembles that `tune` compares, and the scoring of one case under each."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from segeval.dataset.case import Case
from segeval.errors import InputError
from segeval.files import cache_small_files
from segeval.kernels import Floats
from segeval.protocol.input_sections import EnsembleMethod
from segeval.protocol.model import Protocol
from segeval.scoring.aligned_case import AlignedCase
from segeval.scoring.ensembles import fuse_predictions
from segeval.scoring.reader import CaseReader
from segeval.scoring.reference import Reference
from segeval.scoring.resolved_protocol import ResolvedProtocol
from segeval.scoring.rows import REMOVED_LESIONS_COLUMN, Status, build_row_columns
from segeval.scoring.scorer import score_aligned_case
from segeval.tuning.candidates import THRESHOLDS, SearchSpace, score_candidates

_MAX_MODELS_WITH_SUBSETS = 4  # of more, only the ensemble of all is tried


class Source(NamedTuple):
    """One model, or an ensemble of several."""

    model_indices: tuple[int, ...]
    method: EnsembleMethod | None = None


def list_sources(protocols: Sequence[Protocol]) -> list[Source]:
    """List each model and then the ensembles, given how each model's probabilities or labels are read.

    Models whose files are read differently form no ensemble.
    """
    count = len(protocols)
    sources = [Source((index,)) for index in range(count)]
    for size in range(2, count + 1) if count <= _MAX_MODELS_WITH_SUBSETS else [count]:
        for indices in combinations(range(count), size):
            rules = protocols[indices[0]].prediction
            if all(protocols[index].prediction == rules for index in indices):
                if size > 2 or size == count:  # the majority of two is only their intersection
                    sources.append(Source(indices, "majority"))
                if rules.is_soft and not rules.candidates:
                    sources.append(Source(indices, "mean"))
    return sources


@dataclass(frozen=True)
class ModelCases:
    """One case, as each model has it."""

    cases: Sequence[Case]

    @property
    def paths(self) -> list[Path]:
        return [path for case in self.cases for path in case.paths]


class _SourceReader:
    """Reads the sources of one case. Each file is decoded once, except for a mean of probabilities."""

    def __init__(self, cases: Sequence[Case], protocols: Sequence[ResolvedProtocol]) -> None:
        """Read the reference, or raise `InputError`."""
        self._cases = cases
        self._reference: Reference = CaseReader(cases[0], protocols[0]).reference
        self._readers = [
            CaseReader(case, resolved).with_reference(
                replace(self._reference, protocol=resolved.protocol)
            )
            for case, resolved in zip(cases, protocols, strict=True)
        ]

    def read_source(self, source: Source) -> AlignedCase:
        """Return the case of `source`, without a prediction if one of its files is missing or unusable."""
        readers = [self._readers[index] for index in source.model_indices]
        if all(self._cases[index].prediction for index in source.model_indices):
            with suppress(InputError):  # the first pass has reported it
                return fuse_predictions(readers, source.method).align_prediction(THRESHOLDS)
        resolved = readers[0].resolved_protocol
        return AlignedCase.without_prediction(self._reference, resolved, self._cases[0].name)


def score_sources(
    protocols: Sequence[ResolvedProtocol],
    sources: Sequence[Source],
    space: SearchSpace,
    task: ModelCases,
) -> list[Floats] | None:
    """Return `score_candidates` for each of `sources`, or None if the reference is unusable."""
    with cache_small_files():
        try:
            reader = _SourceReader(task.cases, protocols)
        except InputError:
            return None
        return [score_candidates(reader.read_source(source), space) for source in sources]


@dataclass(frozen=True)
class HeldOutCase(ModelCases):
    """One case of the members of a source, with the protocols that were chosen without its fold."""

    protocols: Sequence[ResolvedProtocol]
    method: EnsembleMethod | None


def score_held_out_case(task: HeldOutCase) -> tuple[Floats, Floats]:
    """Score `task` as `run` would. Return structure × metric, and each one's removed true lesions."""
    source, protocol = (
        Source(tuple(range(len(task.cases))), task.method),
        task.protocols[0].protocol,
    )
    with cache_small_files():
        case = _SourceReader(task.cases, task.protocols).read_source(source)
        values = score_aligned_case(
            case, failure=Status.ERROR if case.is_withheld else None
        ).rows.values
    columns = [column.name for column in build_row_columns(protocol)]
    is_counted = REMOVED_LESIONS_COLUMN in columns
    removed = (
        values[:, columns.index(REMOVED_LESIONS_COLUMN)] if is_counted else np.zeros(len(values))
    )
    return values[:, : len(protocol.metrics)], removed
