"""Resolving cohorts of files: the references first, and then each rater and each model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from segeval.autoconfig.decision import Decision, FileSet, Resolution, Source
from segeval.autoconfig.detectors import apply_detectors
from segeval.autoconfig.frames import expand_frames
from segeval.autoconfig.probing import Prober
from segeval.dataset.case import Case
from segeval.dataset.cohort import Cohort
from segeval.dataset.probes import FileProbe
from segeval.errors import InputError, UsageError
from segeval.execution.cache import ReferenceCache
from segeval.execution.dispatch import Executor, Progress
from segeval.execution.runner import Model, ScoredModel, score_models
from segeval.masks.segmentation import Side
from segeval.protocol.model import Protocol
from segeval.scoring.resolved_protocol import ResolvedProtocol, Validator


class InconclusiveSampleError(Exception):
    """The probed sample does not suffice for some decision."""


def resolve_cohort(
    cohort: Cohort, protocol: Protocol, executor: Executor
) -> tuple[Cohort, ResolvedProtocol]:
    """Decide from all files of `cohort` how they are read. Return it with one case per frame.

    The second element is the resolved protocol.
    """
    return resolve_from_all_files([(cohort, protocol)], executor)[0]


def resolve_from_sample(
    cohorts: Sequence[tuple[Cohort, Protocol]], executor: Executor
) -> list[tuple[Cohort, ResolvedProtocol]]:
    """Resolve each model's cohort from a sample of its files, where a sample suffices.

    The result then has `sampled_headers`, and rejects any file that could change it. Score it with
    `score_sampled_models`.
    """
    if not any(cohort.rater_roots for cohort, _ in cohorts):
        with suppress(InconclusiveSampleError):
            resolver = CohortResolver(executor, is_exhaustive=False)
            return [resolver.resolve(*model) for model in cohorts]
    return resolve_from_all_files(cohorts, executor)


def resolve_from_all_files(
    cohorts: Sequence[tuple[Cohort, Protocol]], executor: Executor
) -> list[tuple[Cohort, ResolvedProtocol]]:
    """Resolve each model's `(cohort, protocol)` as `resolve_cohort` does, probing every file."""
    resolver = CohortResolver(executor, is_exhaustive=True)
    return [resolver.resolve(*model) for model in cohorts]


def score_sampled_models(
    cohorts: Sequence[tuple[Cohort, Protocol]],
    models: Sequence[Model],
    executor: Executor,
    cache: ReferenceCache | None,
    progress: Progress | None,
) -> list[ScoredModel]:
    """Score the `models` that `resolve_from_sample` made of `cohorts`.

    A model whose sample rejects a file is resolved from all files, and the affected cases are
    scored again.
    """

    def resolve_again(indices: Sequence[int]) -> list[tuple[Cohort, ResolvedProtocol]]:
        return resolve_from_all_files([cohorts[index] for index in indices], executor)

    return score_models(models, executor, cache, progress, resolve_again)


@dataclass
class CohortResolver:
    """Applies the detectors to several models' cohorts, resolving shared references and raters once.

    Unless `is_exhaustive` is set, it probes only a sample of the files, and raises
    `InconclusiveSampleError` if that does not suffice.
    """

    executor: Executor
    is_exhaustive: bool
    _resolutions: dict[Any, Resolution] = field(default_factory=dict)

    def resolve(self, cohort: Cohort, protocol: Protocol) -> tuple[Cohort, ResolvedProtocol]:
        """Return a copy of `cohort` with one case per frame, and `protocol` with the detected settings."""
        without_predictions = [replace(case, prediction=None, raters={}) for case in cohort.cases]
        resolution = Resolution(protocol, protocol.length_unit)
        if cohort.is_shared:
            files = FileSet.create(Source.SHARED, cohort.references, without_predictions)
            resolution = self._apply_detectors(files, without_predictions, resolution)
        resolution = self._resolve_references(
            without_predictions, cohort.references, resolution, cohort.fallbacks
        )
        raters = dict(self._resolve_raters(cohort, resolution))
        for rater in raters.values():
            resolution = resolution.apply(_get_shared_decision(rater, resolution))
        predicted_cases = [case for case in cohort.cases if case.prediction]
        files = FileSet.create(Source.MODEL, cohort.predictions, predicted_cases)
        files.alternatives = cohort.fallbacks
        files.other_prediction_patterns = cohort.other_prediction_patterns
        resolution = self._apply_detectors(files, predicted_cases, resolution)
        resolved = self._build_protocol(resolution, raters, files.probes or ())
        cohort = replace(
            cohort, dataset=resolution.dataset, predicted_names=dict(resolution.predicted_names)
        )
        return expand_frames(cohort, resolved.protocol, self.executor), resolved

    def _resolve_references(
        self,
        cases: Sequence[Case],
        root: Path,
        initial: Resolution,
        alternatives: Sequence[Any] = (),
    ) -> Resolution:
        """Return `initial` with the decisions about the references of `cases`, cached across models.

        `cases` must have no predictions. `root` and `alternatives` are as in `FileSet`.
        """
        key = (
            repr(initial.protocol),
            len(initial.decisions),
            *((c.name, c.reference) for c in cases),
        )
        if key not in self._resolutions:
            files = FileSet.create(Source.REFERENCES, root, cases)
            files.alternatives = alternatives
            self._resolutions[key] = self._apply_detectors(files, cases, initial)
        return self._resolutions[key]

    def _resolve_raters(
        self, cohort: Cohort, references: Resolution
    ) -> Iterator[tuple[str, Resolution]]:
        """Yield `(rater name, resolution)`, where each resolution starts from that of the `references`."""
        for name, root in cohort.rater_roots.items():
            key = (id(references), name, root)
            if key not in self._resolutions:
                cases = [
                    replace(case.with_rater_reference(name), prediction=None)
                    for case in cohort.cases
                    if name in case.raters
                ]
                files = replace(FileSet.create(Source.RATER, root, cases), name=name)
                initial = replace(references, decisions=())
                self._resolutions[key] = self._apply_detectors(files, cases, initial)
            yield name, self._resolutions[key]

    def _apply_detectors(
        self, files: FileSet, cases: Sequence[Case], resolution: Resolution
    ) -> Resolution:
        """Probe `files`, which belong to `cases`, and return `resolution` with the new decisions.

        If probing a file raised an unexpected exception, a sample is inconclusive. In an exhaustive
        pass, a validator is added that fails that case with the exception.
        """
        is_exhaustive = self.is_exhaustive or files.source == Source.SHARED
        prober = Prober(files.source, cases, self.executor, is_exhaustive)
        files.probe_files = prober.probe_files
        decision_count = len(resolution.decisions)
        try:
            resolution = apply_detectors(files, resolution)
        except UsageError:
            if is_exhaustive:
                raise
            raise InconclusiveSampleError from None
        if not is_exhaustive:
            _require_conclusive(files, resolution.decisions[decision_count:], prober.has_failures)
        if prober.internal_errors:
            validate = Validator(_reject_unprobed, files.side, prober.internal_errors)
            return resolution.apply(Decision(validate=validate))
        return resolution

    def _build_protocol(
        self,
        resolution: Resolution,
        raters: Mapping[str, Resolution],
        prediction_probes: Sequence[FileProbe],
    ) -> ResolvedProtocol:
        """Combine the model's `resolution` and those of the `raters` into the protocol used for scoring."""
        resolved = resolution.build_protocol(is_sampled=not self.is_exhaustive)
        probes = () if self.is_exhaustive else (*resolution.reference_probes, *prediction_probes)
        reference_keys = resolution.protocol.reference.model_dump(mode="json")
        rater_protocols = {name: rater.build_protocol() for name, rater in raters.items()}
        return replace(
            resolved,
            sampled_headers={probe.side: probe.header_signature for probe in probes},
            rater_settings={
                name: {
                    key: value
                    for key, value in rater.protocol.reference.model_dump(mode="json").items()
                    if reference_keys.get(key) != value
                }
                for name, rater in raters.items()
            },
            rater_validators={name: rater.validators for name, rater in rater_protocols.items()},
            evidence=sum((rater.evidence for rater in rater_protocols.values()), resolved.evidence),
        )


def _get_shared_decision(rater: Resolution, references: Resolution) -> Decision:
    """Return the part of a rater's resolution that has no key under `reference`."""
    has_slices = rater.protocol.cases.slices and not references.protocol.cases.slices
    return Decision(
        {"cases.slices": True} if has_slices else {},
        facts={"reference_names": rater.reference_names},
    )


def _require_conclusive(files: FileSet, decisions: Sequence[Decision], has_failures: bool) -> None:
    """Raise InconclusiveSampleError unless the sample is uniform and passes its own validators."""
    probes = files.probes or ()
    is_uniform = len({probe.header_signature for probe in probes}) < 2
    if has_failures or not is_uniform or any(d.needs_all_files for d in decisions):
        raise InconclusiveSampleError
    try:
        for validate in (decision.validate for decision in decisions if decision.validate):
            for probe in probes:
                validate(probe)
    except InputError:
        raise InconclusiveSampleError from None


def _reject_unprobed(side: Side, errors: Mapping[str, str], probe: FileProbe) -> None:
    """Raise `RuntimeError` if `probe` is of `side` and `errors`, keyed by case name, has its case."""
    if probe.side == side and probe.case_name in errors:
        raise RuntimeError(f"probing {probe.path} failed with {errors[probe.case_name]}")
