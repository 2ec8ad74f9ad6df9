"""What `tune` searches: the structures, the models and ensembles, and the steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from segeval.dataset.cohort import Cohort
from segeval.errors import InputError, UsageError, format_list
from segeval.execution.runner import ScoredModel
from segeval.io.files import get_probabilities_path
from segeval.masks.label_edits import find_nested_structures
from segeval.masks.segmentation import Side
from segeval.metrics.metric import Metric
from segeval.protocol.labels import format_label
from segeval.protocol.loading import with_keys
from segeval.protocol.model import Protocol
from segeval.protocol.structures import BACKGROUND
from segeval.results.results import Results
from segeval.scoring.reader import CaseReader
from segeval.scoring.resolved_protocol import ResolvedProtocol
from segeval.tuning import protocols
from segeval.tuning.candidates import THRESHOLDS, SearchSpace, Steps
from segeval.tuning.sources import ModelCases, Source, list_sources
from segeval.tuning.validation import Choice

_MM3_PER_ML = 1000


@dataclass(frozen=True)
class SearchSetup:
    """The inputs of the search. It maps a `Choice`, which consists of indices, back to protocol keys."""

    model_names: list[str]
    model_results: list[Results]
    structures: list[str]
    cases: list[ModelCases]  # in the order of the score tables
    raw_protocols: list[ResolvedProtocol]  # by model, with `structures` declared
    search_protocols: list[ResolvedProtocol]  # by model, with only the tuned metric
    sources: list[Source]
    space: SearchSpace
    is_nnunet: bool

    @classmethod
    def from_models(cls, models: Mapping[str, ScoredModel], is_nnunet: bool) -> SearchSetup:
        """Set up the search over `models`, whose first metric is the tuned one.

        `is_nnunet` restricts it to nnU-Net's candidates.

        Raises `UsageError` if the models have different cases, no reference has a structure, or
        `is_nnunet` is set and structures share labels.
        """
        model_results = [model.results for model in models.values()]
        case_names = model_results[0].table.cases
        if any(results.table.cases != case_names for results in model_results):
            raise UsageError(
                "The models have different cases. Remove cases.only, or give a manifest."
            )
        if not (structure_keys := _build_structure_keys(model_results[0])):
            raise UsageError("No reference has a structure, so there is nothing to tune.")
        raw_protocols, search_protocols = [], []
        for cohort, resolved, results in models.values():
            declared = with_keys(results.protocol, structures=structure_keys)
            raw_protocols.append(raw := protocols.with_protocol(resolved, declared))
            search_protocols.append(_build_search_protocol(raw, cohort, is_nnunet))
        if is_nnunet:
            _require_disjoint_structures(raw_protocols[0].protocol)
            space = SearchSpace.for_nnunet()
        else:
            has_probabilities = any(p.protocol.prediction.sweep for p in search_protocols)
            space = _build_search_space(model_results, has_probabilities)
        cases_by_name = [{case.name: case for case in m.cohort.cases} for m in models.values()]
        return cls(
            model_names=list(models),
            model_results=model_results,
            structures=list(structure_keys),
            cases=[ModelCases([cases[name] for cases in cases_by_name]) for name in case_names],
            raw_protocols=raw_protocols,
            search_protocols=search_protocols,
            sources=list_sources([resolved.protocol for resolved in search_protocols]),
            space=space,
            is_nnunet=is_nnunet,
        )

    @property
    def first_results(self) -> Results:
        """The first model's results, which define the cases, patients, grids and row names."""
        return self.model_results[0]

    @property
    def metric(self) -> Metric:
        """The tuned metric."""
        return self.first_results.protocol.case_metrics[0]

    def get_postprocess_keys(self, steps: Steps) -> dict[str, dict[str, Any]]:
        """Return by structure the `postprocess` keys of `steps`."""
        return {name: self.space.get_keys(steps, i) for i, name in enumerate(self.structures)}

    def build_member_protocol(self, choice: Choice, model_index: int) -> Protocol:
        """Return the protocol of model `model_index` as a member of `choice`, with its steps."""
        protocol = self.raw_protocols[model_index].protocol
        keys_by_structure = self.get_postprocess_keys(choice.steps)
        has_threshold = any("threshold" in keys for keys in keys_by_structure.values())
        if has_threshold or self.sources[choice.source_index].method == "mean":
            kind = self.search_protocols[model_index].protocol.prediction.kind
            protocol = protocols.with_prediction_keys(protocol, kind=kind)
        return protocols.add_steps(
            protocol, keys_by_structure, choice.steps.keeps_largest_foreground
        )

    def build_tuned_protocol(self, choice: Choice) -> Protocol:
        """Return the protocol for `apply`, with the steps and the `ensemble` section of `choice`."""
        model_indices, method = self.sources[choice.source_index]
        ensemble: dict[str, Any] = {"method": method} if method else {}
        if len(model_indices) < len(self.model_names):
            ensemble["models"] = [self.model_names[index] for index in model_indices]
        return with_keys(self.build_member_protocol(choice, model_indices[0]), ensemble=ensemble)


def _build_structure_keys(results: Results) -> dict[str, Any]:
    """Return the `structures` section that declares the rows in the macro mean of `results`."""
    protocol, summary = results.protocol, results.statistics
    if protocol.structures:
        return protocols.get_explicit_keys(protocol)["structures"]
    if protocol.declared_structures:
        return {
            name: {"reference": list(structure.reference)}
            for name, structure in protocol.declared_structures.items()
        }
    structures = {}
    for name, entry in summary.structures.items():
        if entry.in_macro and name != BACKGROUND:
            row_name = summary.provenance.structure_rows.get(name, name)
            is_number = row_name.isdecimal() and not summary.provenance.by_name
            structures[name] = {"reference": format_label(int(row_name)) if is_number else name}
    return structures


def _require_disjoint_structures(protocol: Protocol) -> None:
    members = {name: keys.prediction for name, keys in (protocol.structures or {}).items()}
    if nested := find_nested_structures(members):
        raise UsageError(
            f"{format_list(nested)} share labels, which nnU-Net's steps treat otherwise than "
            "segeval's. Leave out --nnunet."
        )


def _build_search_protocol(
    resolved: ResolvedProtocol, cohort: Cohort, is_nnunet: bool
) -> ResolvedProtocol:
    """Return `resolved` with only its first metric, and with `THRESHOLDS` if it has probabilities."""
    protocol = with_keys(resolved.protocol, metrics=[resolved.protocol.case_metrics[0].name])
    rules = protocol.prediction
    may_threshold = not (is_nnunet or rules.candidates)
    if may_threshold and (rules.is_soft or _has_saved_probabilities(cohort, resolved)):
        kind = rules.kind if rules.is_soft else "probabilities"
        protocol = protocols.with_prediction_keys(protocol, kind=kind, sweep=THRESHOLDS)
    return protocols.with_protocol(resolved, protocol)


def _has_saved_probabilities(cohort: Cohort, resolved: ResolvedProtocol) -> bool:
    """Return True if each label map has nnU-Net's CASE.npz beside it, with one channel per label.

    Only the first archive is opened.
    """
    predicted = [(case, case.prediction) for case in cohort.cases if case.prediction]
    if not predicted or (cohort.dataset and cohort.dataset.has_regions):
        return False
    if not all(get_probabilities_path(path).exists() for _, path in predicted):
        return False
    soft_protocol = protocols.with_prediction_keys(resolved.protocol, kind="probabilities")
    try:
        reader = CaseReader(predicted[0][0], protocols.with_protocol(resolved, soft_protocol))
        return bool(reader.open_side(Side.PREDICTION).source.data_files)
    except InputError:  # such as nnU-Net 1's cropped softmax
        return False


def _build_search_space(model_results: Sequence[Results], has_probabilities: bool) -> SearchSpace:
    """Return the steps, scaled to the median grid and the largest volume in `model_results`."""
    grids = model_results[0].statistics.provenance.grids.values()
    finest_spacings_mm = []
    for grid in grids:
        # An axis of one voxel has no meaningful spacing, unless all axes have one voxel.
        spacings = [mm for mm, size in zip(grid.spacing, grid.shape, strict=True) if size > 1]
        finest_spacings_mm.append(min(spacings or grid.spacing))
    max_volume_ml = max(
        np.nanmax(results.table.column("pred_volume_ml"), initial=0) for results in model_results
    )
    return SearchSpace.for_cohort(
        spacing_mm=float(np.median(finest_spacings_mm)),
        voxel_mm3=float(np.median([prod(grid.spacing) for grid in grids])),
        max_volume_mm3=_MM3_PER_ML * max_volume_ml,
        has_probabilities=has_probabilities,
    )
