"""The part of the protocol that metrics read, as structural types.

`segeval.protocol.model.Protocol` satisfies `ScoringSettings` without inheriting from it. The
protocol validates metric names and so imports this package, which therefore cannot import it back.
To read another protocol key in a built-in metric, add it here.
"""

from __future__ import annotations

import typing
from collections.abc import Container, Mapping
from typing import Literal

from segeval.metrics.lesions.rules import LesionRules
from segeval.surfaces.rules import SurfaceRules


class ScoringSettings(typing.Protocol):
    """The type of `Pair.protocol`. Each member is documented on `Protocol`."""

    @property
    def metrics(self) -> tuple[str, ...]: ...
    @property
    def structures(self) -> Mapping[str, _StructureSettings] | None: ...
    @property
    def surface(self) -> SurfaceRules: ...
    @property
    def lesions(self) -> LesionRules: ...
    @property
    def empty(self) -> _EmptySettings: ...
    @property
    def prediction(self) -> _PredictionSettings: ...
    @property
    def reference(self) -> _ReferenceSettings: ...
    @property
    def needs(
        self,
    ) -> Container[object]: ...  # only for testing whether an intermediate is declared
    def get_extent(self, name: str) -> str: ...
    def get_lesion_rules(self, name: str) -> LesionRules: ...
    def get_tolerance_mm(self, name: str) -> float: ...


class _StructureSettings(typing.Protocol):
    @property
    def tolerance_mm(self) -> float | None: ...
    @property
    def lesions(self) -> LesionRules | None: ...


class _EmptySettings(typing.Protocol):
    @property
    def both(self) -> Literal["skip", "perfect"]: ...
    @property
    def penalty_mm(self) -> Literal["diagonal"] | float: ...
    @property
    def skip_metrics(self) -> tuple[str, ...]: ...


class _PredictionSettings(typing.Protocol):
    @property
    def calibration_bins(self) -> int: ...
    @property
    def soft_dice_smoothing(self) -> float: ...


class _ReferenceSettings(typing.Protocol):
    @property
    def dice_levels(self) -> tuple[float, ...]: ...
