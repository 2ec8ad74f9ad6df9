"""`Pair`, the input of a metric, and `Intermediate`, a value that is computed once per pair.

The intermediates behind the properties of `Pair` are defined here too, because they and `Pair`
refer to each other. The other shared ones are in `intermediates.py`.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, compress
from operator import call
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np

from segeval.masks.domain import Domain
from segeval.masks.mask import Index, Mask, unpack_keys
from segeval.masks.morphology import RANKS
from segeval.masks.stack import MaskStack, split_into_stacks
from segeval.metrics import methods_text
from segeval.metrics.lesions.matching import Matching, match_lesions
from segeval.metrics.pair_inputs import get_or_find_borders
from segeval.surfaces.distances import measure_border_stacks, measure_surface_distances
from segeval.surfaces.drawn_slices import measure_annotated_slices
from segeval.surfaces.rules import SurfaceRules
from segeval.surfaces.samples import Distances, DistanceTable, Sample
from segeval.surfaces.surface import find_borders, find_surface
from segeval.threads import map_in_threads

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Sequence

    from segeval.kernels import Bools, Floats, Ints
    from segeval.masks.labelled import LabelledRuns
    from segeval.metrics.calibration_histogram import Calibration
    from segeval.metrics.pair_inputs import BridgeSource, CachedSurface, Confidences, LevelSource
    from segeval.metrics.settings import ScoringSettings

T = TypeVar("T")

# The protocol keys that decide whether a single slice has neighbours above and below.
NEIGHBOUR_KEYS = ("surface.single_slice",)
# The protocol keys that define a surface.
SURFACE_KEYS = (
    *NEIGHBOUR_KEYS,
    "surface.method",
    "surface.connectivity",
    "surface.image_edge",
    "surface.band_depth_mm",
    "surface.tolerance_slack",
)


@dataclass(frozen=True, eq=False)
class Intermediate(Generic[T]):
    """A value that metrics share, such as counts or distances. Read it as `pair[intermediate]`.

    `keys` determines which results are comparable and what is cached. `describe` takes the protocol
    and the length unit, and yields sentences for the methods text.
    """

    name: str
    # Takes pairs under one protocol and returns a value for each. A lazy result bounds memory use.
    compute: Callable[[Sequence[Pair]], Iterable[T]]
    keys: tuple[str, ...]  # glob patterns of the protocol keys that can change the value
    describe: Callable[[ScoringSettings, str], Iterable[str]] = lambda protocol, unit: ()

    def __deepcopy__(self, memo: object) -> Intermediate[T]:
        return self  # intermediates compare by identity, so a copy would match none


def map_over_pairs(compute: Callable[[Pair], T]) -> Callable[[Sequence[Pair]], Iterable[T]]:
    """Adapt a function of one `Pair` into a lazy `Intermediate.compute` over a sequence of pairs."""
    return lambda pairs: map(compute, pairs)


class Counts(NamedTuple):
    """The numbers of true positive, false positive, false negative and true negative voxels."""

    tp: float
    fp: float
    fn: float
    tn: float


class CountColumns(NamedTuple):
    """The `Counts` of many pairs, as one array per field."""

    tp: Floats
    fp: Floats
    fn: Floats
    tn: Floats

    def iter_rows(self) -> Iterator[Counts]:
        """Yield the `Counts` of each pair, with whole numbers as `int`."""
        for row in np.transpose(self).tolist():
            yield Counts(*(int(count) if count.is_integer() else count for count in row))


@dataclass(frozen=True)
class PairDistances:
    """The surface distances of many pairs. A pair has one *entry*, or one per slice.

    `table` holds the entries that have distances. The others have a surface on one side at most.
    """

    table: DistanceTable
    pair_indices: Ints  # for each row of `table`
    entry_indices: Ints  # for each row of `table`, its index among its pair's entries
    entry_counts: Ints  # for each pair

    def average_entries(self, values: Floats, default: Floats | float) -> Floats:
        """Average `values`, one per row of `table`, by pair. Other entries count as `default`."""
        size = len(self.entry_counts)
        default_counts = self.entry_counts - np.bincount(self.pair_indices, minlength=size)
        totals = np.bincount(self.pair_indices, values, size) + default * default_counts
        return totals / self.entry_counts

    def iter_rows(self) -> Iterator[list[Distances | None]]:
        """Yield the entries of each pair, with None for those without distances."""
        rows: list[list[Distances | None]] = [[None] * count for count in self.entry_counts]
        for pair_index, entry_index, distances in zip(
            self.pair_indices, self.entry_indices, self.table, strict=True
        ):
            rows[pair_index][entry_index] = distances
        return iter(rows)


class SoftSums(NamedTuple):
    """A structure's predicted probability, summed over the reference mask and over the whole image."""

    in_reference: float
    everywhere: float


@dataclass(kw_only=True, slots=True)
class Pair:
    """The input of a metric: one structure's predicted and reference masks in one case.

    Both are on the reference's grid, after post-processing and without ignored voxels. A metric
    that declares `needs` gets a `LookupError` if it reads an intermediate that is not among them.

    Attributes:
        structure: The structure's name.
        case: The case's id, as in cases.csv; None for an array without a name.
        penalty_mm: The distance assigned to a missed or spurious structure.
        is_withheld: True if the case has no usable prediction, and an empty mask replaces it.
    """

    structure: str
    prediction: Mask
    reference: Mask
    domain: Domain
    protocol: ScoringSettings
    penalty_mm: float
    has_voxels: tuple[bool, bool] = field(init=False)  # whether each mask is non-empty

    case: str | None = None
    grid_affine: Floats | None = None  # from the masks' indices to RAS mm

    # How the masks were obtained.
    is_withheld: bool = False  # there is no usable prediction, so `prediction` is empty
    ignored_voxels: int = 0  # predicted voxels outside the structure's extent
    annotated_axis: int | None = None  # the slice axis under `extent: drawn_slices`
    prediction_voxel_ml: float | None = None  # set only if the prediction is on a separate grid
    raw: Pair | None = None  # the pair before post-processing, if the structure has steps

    # Inputs of the lesion metrics.
    instances: tuple[LabelledRuns, LabelledRuns] | None = None  # if labels identify lesions
    bridges: BridgeSource | None = None  # if `lesions.joined_by` is set

    # Inputs of the probability metrics.
    soft_sums: SoftSums | None = None
    confidences: Confidences | None = None
    calibration: Calibration | None = None
    levels: LevelSource | None = None

    # Caches.
    cached_surface: CachedSurface | None = None  # of `reference`
    supplied: dict[Intermediate[Any], Any] = field(default_factory=dict)
    allowed: tuple[Intermediate[Any], ...] | None = None  # a plug-in's declared `needs`

    def __post_init__(self) -> None:
        self.has_voxels = bool(self.prediction), bool(self.reference)

    def __getitem__(self, intermediate: Intermediate[T]) -> T:
        """Return the value of `intermediate`, computing and caching it on first access.

        Raises `LookupError` if `allowed` is set and does not include it.
        """
        if self.allowed is not None and intermediate not in self.allowed:
            raise LookupError(f"it uses {intermediate.name}, which is not among its needs")
        if intermediate not in self.supplied:
            (self.supplied[intermediate],) = intermediate.compute([self])
        return self.supplied[intermediate]

    def with_masks(self, prediction: Mask, reference: Mask, domain: Domain | None = None) -> Pair:
        """Return a copy with the given masks and `domain`, and without cached intermediates."""
        return replace(
            self,
            prediction=prediction,
            reference=reference,
            domain=domain or self.domain,
            cached_surface=None,
            supplied={},
        )

    @property
    def counts(self) -> Counts:
        """The voxel counts `tp`, `fp`, `fn` and `tn`."""
        return self[COUNTS]

    @property
    def distances(self) -> Distances | None:
        """The sorted surface distances `from_prediction` and `from_reference`.

        Each has `values` and, for area-weighted surfaces, `areas`. None if only one mask has a
        surface.

        Raises:
            LookupError: If distances are measured per slice and only one mask occupies some of the
                slices. Read `distances_by_slice` instead.
        """
        entries = self.distances_by_slice
        if any(entries) and not all(entries):
            raise LookupError(
                "some slices have the structure on only one side, and so have no distances. Read "
                "distances_by_slice, or set surface.one_sided_slices: skip"
            )
        return _concatenate_distances(entries)

    @property
    def distances_by_slice(self) -> list[Distances | None]:
        """One entry per slice under `surface.slice_axis` or `extent: drawn_slices`, otherwise one."""
        return self[DISTANCES]

    @property
    def lesions(self) -> Matching:
        """The predicted and reference lesions, matched by the protocol's rules."""
        return self[LESIONS]

    @property
    def arrays(self) -> tuple[Bools, Bools]:
        """The prediction and reference as Boolean arrays, cropped with a one-voxel margin."""
        return self[ARRAYS]

    @property
    def affine(self) -> Floats | None:
        """The 4×4 matrix from an index into `arrays` to RAS mm; a 2-D index has 0 as its third.

        None for a structure that only other cases have.
        """
        if self.grid_affine is None:
            return None
        lower, _, dropped_axes = _compute_crop_box(self)
        origin = [index - (axis not in dropped_axes) for axis, index in enumerate(lower)]
        steps = self.grid_affine[:, [*self.domain.axes, *dropped_axes]]
        return np.column_stack([steps, self.grid_affine @ [*origin, 1]])

    @property
    def inside_image(self) -> Bools:
        """A Boolean array of the voxels of `arrays` that lie inside the reference's image."""
        return _compute_inside_image_mask(self)

    @property
    def tolerance_mm(self) -> float:
        """The structure's tolerance for `nsd`, in mm."""
        return self[TOLERANCE]

    @property
    def spacing(self) -> tuple[float, ...]:
        """The voxel size along each axis of `arrays`."""
        return tuple(self.domain.spacing[axis] for axis in self.domain.axes)

    @property
    def predicted_ml(self) -> float:
        """The predicted volume in ml."""
        return self.prediction.count * (self.prediction_voxel_ml or self.voxel_ml)

    @property
    def voxel_ml(self) -> float:
        """The volume of one voxel, in ml."""
        return self.domain.voxel_ml


def count_voxels(pairs: Sequence[Pair]) -> CountColumns:
    """Return the voxel counts of `pairs`, intersecting their masks stack by stack.

    If the two sides are on different grids, only `tp + fp` and `tp + fn` are meaningful: they are
    the two volumes, in reference voxels.
    """
    table = np.empty((4, len(pairs)))
    tp, predicted, expected, scored = table
    for indices, depth in split_into_stacks([(p.prediction, p.reference) for p in pairs]):
        predictions = MaskStack.from_masks([pair.prediction for pair in pairs[indices]], depth)
        references = MaskStack.from_masks([pair.reference for pair in pairs[indices]], depth)
        overlaps = predictions.with_mask(predictions.mask & references.mask)
        table[:3, indices] = [s.count_layers() for s in (overlaps, predictions, references)]
    # False positives outside the reference's grid do not reduce the true negatives.
    scored[:] = [p.domain.voxel_count + p.domain.count_outside(p.prediction) for p in pairs]
    for index, pair in enumerate(pairs):
        if pair.prediction_voxel_ml:
            predicted[index], scored[index] = pair.predicted_ml / pair.voxel_ml, np.nan
            tp[index] = min(predicted[index], expected[index])
    fp = predicted - tp
    return CountColumns(tp, fp, expected - tp, scored - expected - fp)


def transpose_to_slices(pair: Pair, axis: int) -> Pair:
    """Return the 3-D `pair` as a stack of 2-D slices, with `axis` transposed to z."""
    first_axis, second_axis = (other_axis for other_axis in range(3) if other_axis != axis)
    order = (first_axis, second_axis, axis)
    domain = replace(pair.domain.transpose(order), axes=(0, 1))
    return pair.with_masks(
        pair.prediction.transpose(order), pair.reference.transpose(order), domain
    )


class _MeasuredEntries(NamedTuple):
    """A part of `PairDistances`, with the entry counts other than 1 by pair index."""

    table: DistanceTable
    pair_indices: Sequence[int]
    entry_indices: Sequence[int]
    entry_counts: dict[int, int]


def measure_pairs(pairs: Sequence[Pair], rules: SurfaceRules) -> PairDistances:
    """Return the surface distances of `pairs` under `rules`.

    Whole surfaces of voxels are measured in stacks, each of which has one spacing.
    """
    is_stackable = rules.method == "voxel" and not rules.sample_points
    indices_by_grid = defaultdict(list)
    jobs: list[Callable[[], _MeasuredEntries]] = []
    for index, pair in enumerate(pairs):
        if not all(pair.has_voxels):
            continue
        if is_stackable and pair.domain.basis is None and _is_measured_whole(pair, rules):
            indices_by_grid[pair.domain.spacing, pair.domain.axes].append(index)
        else:
            jobs.append(partial(_measure_entries, pair, index, rules))
    for indices in indices_by_grid.values():
        masks = [(pairs[index].prediction, pairs[index].reference) for index in indices]
        for part, depth in split_into_stacks(masks):
            jobs.append(partial(_measure_stack, pairs, indices[part], depth, rules))
    parts = map_in_threads(call, jobs)
    entry_counts = np.ones(len(pairs), np.int64)
    for measured in parts:
        entry_counts[list(measured.entry_counts)] = list(measured.entry_counts.values())
    return PairDistances(
        DistanceTable.concatenate([measured.table for measured in parts]),
        np.fromiter(chain.from_iterable(measured.pair_indices for measured in parts), np.int64),
        np.fromiter(chain.from_iterable(measured.entry_indices for measured in parts), np.int64),
        entry_counts,
    )


def _measure_stack(
    pairs: Sequence[Pair], indices: Sequence[int], depth: int, rules: SurfaceRules
) -> _MeasuredEntries:
    """Measure the pairs at `indices` as one stack of `depth` slices per layer."""
    group = [pairs[index] for index in indices]
    domains = [pair.domain for pair in group]

    def stack_borders(masks: list[Mask]) -> MaskStack:
        is_open = rules.image_edge == "open"
        return find_borders(masks, depth, domains, RANKS[rules.connectivity], is_open=is_open)

    is_cached = rules == group[0].protocol.surface
    references = get_or_find_borders(
        [pair.cached_surface if is_cached else None for pair in group],
        depth,
        lambda: stack_borders([pair.reference for pair in group]),
    )
    predictions = stack_borders([pair.prediction for pair in group])
    table, has_distances = measure_border_stacks(predictions, references, domains[0].spacing)
    indices = list(compress(indices, has_distances))
    return _MeasuredEntries(table, indices, [0] * len(indices), {})


def _measure_entries(pair: Pair, pair_index: int, rules: SurfaceRules) -> _MeasuredEntries:
    """Measure the one `pair`, whose masks are not empty, whole or slice by slice."""
    entries = _list_entries(pair, rules)
    entry_indices = [index for index, entry in enumerate(entries) if entry]
    table = DistanceTable.from_distances(list(filter(None, entries)))
    pair_indices = [pair_index] * len(entry_indices)
    return _MeasuredEntries(table, pair_indices, entry_indices, {pair_index: len(entries)})


def _is_measured_whole(pair: Pair, rules: SurfaceRules) -> bool:
    return len(pair.domain.axes) == 2 or (rules.slice_axis is None and pair.annotated_axis is None)


def _list_entries(pair: Pair, rules: SurfaceRules) -> list[Distances | None]:
    """Return the distances of two non-empty masks: one entry, or one per slice.

    An entry is None if either side has no surface there.
    """
    if _is_measured_whole(pair, rules):
        domain, cached = pair.domain, rules == pair.protocol.surface and pair.cached_surface
        find_reference = partial(find_surface, pair.reference, domain, rules)
        reference = cached.get_or_find(find_reference) if cached else find_reference()
        prediction = find_surface(pair.prediction, domain, rules)
        return [measure_surface_distances(prediction, reference, domain, rules)]
    if rules.slice_axis is None:
        assert pair.annotated_axis is not None
        stack = transpose_to_slices(pair, pair.annotated_axis)
        return measure_annotated_slices(stack.prediction, stack.reference, stack.domain, rules)
    stack, slices = transpose_to_slices(pair, rules.slice_axis), []
    for z in np.unique(unpack_keys((stack.prediction | stack.reference).starts)[2]).tolist():
        masks = stack.prediction.extract_slice(z), stack.reference.extract_slice(z)
        slices.append(stack.with_masks(*masks, stack.domain.extract_slice(z)))
    entries = [entry for (entry,) in measure_pairs(slices, rules).iter_rows()]
    if rules.one_sided_slices == "skip":
        entries = list(filter(None, entries))
    return entries or [None]


def _concatenate_distances(entries: list[Distances | None]) -> Distances | None:
    """Concatenate the per-slice `entries` that are not None. Return None if there are none."""
    valid_entries = list(filter(None, entries))
    if len(valid_entries) < 2:
        return next(iter(valid_entries), None)
    return Distances(*(Sample.concatenate(side) for side in zip(*valid_entries, strict=True)))


def _match_pair_lesions(pair: Pair) -> Matching:
    """Match the predicted and reference lesions of `pair` by its structure's lesion rules."""
    return match_lesions(
        pair.prediction,
        pair.reference,
        pair.domain,
        pair.protocol.get_lesion_rules(pair.structure),
        pair.instances,
        pair.bridges.split_bridge_lesions(pair.structure) if pair.bridges else (),
    )


def _compute_crop_box(pair: Pair) -> tuple[Index, list[int], tuple[int, ...]]:
    """Return `(lower, upper, dropped_axes)`: both masks' bounding box and the axes that arrays omit."""
    lower, upper = (pair.prediction | pair.reference).bounds
    dropped_axes = tuple(axis for axis in range(3) if axis not in pair.domain.axes)
    return lower, np.maximum(upper, 1).tolist(), dropped_axes


def _compute_inside_image_mask(pair: Pair) -> Bools:
    """Return a mask, shaped like `pair.arrays`, of the voxels inside the reference's grid."""
    (lower, upper, dropped_axes), domain = _compute_crop_box(pair), pair.domain
    box = np.subtract(lower, 1).tolist(), np.add(upper, 1).tolist()
    return np.asarray(
        Mask.from_box(domain.corner, domain.far_corner).to_dense(*box).any(axis=dropped_axes)
    )


def _build_dense_arrays(pair: Pair) -> tuple[Bools, Bools]:
    """Return read-only `(prediction, reference)` arrays, cropped to both with a one-voxel margin."""
    lower, upper, dropped_axes = _compute_crop_box(pair)
    prediction, reference = (
        np.pad(mask.to_dense(lower, upper).any(axis=dropped_axes), 1)
        for mask in (pair.prediction, pair.reference)
    )
    # All metrics of the pair share these arrays.
    prediction.flags.writeable = reference.flags.writeable = False
    return prediction, reference


COUNTS = Intermediate("counts", lambda pairs: count_voxels(pairs).iter_rows(), ())
DISTANCES = Intermediate(
    "distances",
    lambda pairs: measure_pairs(pairs, pairs[0].protocol.surface).iter_rows(),
    (*SURFACE_KEYS, "surface.slice_axis", "surface.one_sided_slices", "surface.sample_*"),
    methods_text.describe_distances,
)
TOLERANCE = Intermediate(
    "tolerance",
    map_over_pairs(lambda pair: pair.protocol.get_tolerance_mm(pair.structure)),
    ("surface.tolerance_mm", "structures.*.tolerance_mm"),
    methods_text.describe_tolerance,
)
LESIONS = Intermediate(
    "lesions",
    map_over_pairs(_match_pair_lesions),
    (*NEIGHBOUR_KEYS, "lesions.*", "structures.*.lesions.*"),
    methods_text.describe_lesions,
)
ARRAYS = Intermediate("arrays", map_over_pairs(_build_dense_arrays), NEIGHBOUR_KEYS)
