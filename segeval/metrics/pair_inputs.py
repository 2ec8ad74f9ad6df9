"""The inputs of a `Pair` that are expensive to compute, and are therefore evaluated on demand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING
from typing import Protocol as Interface

from segeval.masks.stack import MaskStack
from segeval.masks.voxels import Voxels
from segeval.surfaces.surface import Surface

if TYPE_CHECKING:
    from segeval.masks.mask import Index, Mask
    from segeval.masks.segmentation import Label
    from segeval.metrics.lesions.splitting import Lesions


@dataclass(slots=True)
class CachedSurface:
    """The entry `key` of a reference's surface cache, which all models of a case share."""

    surfaces: dict[tuple[Label, ...], Surface]
    key: tuple[Label, ...]

    def get_or_find(self, find_surface: Callable[[], Surface]) -> Surface:
        """Return the cached surface, calling `find_surface` on a cache miss."""
        if self.key not in self.surfaces:
            self.surfaces[self.key] = find_surface()
        return self.surfaces[self.key]


def get_or_find_borders(
    caches: Sequence[CachedSurface | None], depth: int, find_borders: Callable[[], MaskStack]
) -> MaskStack:
    """Stack the surfaces of all `caches`. If one is missing, call `find_borders` and fill them."""
    if all(cache and cache.key in cache.surfaces for cache in caches):
        return MaskStack.from_masks([c.surfaces[c.key].points for c in caches if c], depth)
    borders = find_borders()
    if any(caches):
        for cache, border in zip(caches, borders.to_masks(), strict=True):
            if cache:
                cache.surfaces[cache.key] = Surface(border)
    return borders


@dataclass(slots=True)
class Confidences:
    """The probabilities of one structure's predicted voxels, on the reference's grid."""

    by_label: Sequence[Voxels]  # one entry per label of the structure
    offset: Index  # from the reference's grid to the pair's

    def merge_voxels(self) -> Voxels:
        """Return the voxels of all labels, on the pair's grid."""
        return Voxels.concatenate(self.by_label).transform((0, 1, 2), offset=self.offset)


class BridgeSource(Interface):
    """Access to the other structures of a case, for `lesions.joined_by`."""

    def split_bridge_lesions(self, name: str, /) -> list[tuple[Lesions, Lesions]]:
        """Return the `(prediction, reference)` lesions per `joined_by` entry of structure `name`."""


class LevelSource(Interface):
    """Access to a case's masks at each threshold of `reference.levels`."""

    def get_level_masks(self, name: str, /) -> list[tuple[Mask, Mask]]:
        """Return the `(prediction, reference)` masks of structure `name` per threshold."""
