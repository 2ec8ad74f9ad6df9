"""A case's prediction and reference, and opening them in any format.

Opening has two steps. `Case._open_side` reads the header of one side alone. `Case.open_reference`
and `Case.open_prediction` then complete that side, and never call each other: a prediction without
a grid takes the reference's as an argument, and a reference without one gets the prediction's
stored grid from `Case._apply_prediction_grid`.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple
from typing import Protocol as Interface

from segeval.errors import InputError, format_count
from segeval.files import compute_file_sha256
from segeval.findings import Code, Finding
from segeval.io.dicom.detection import SelectedMaskFile, is_dicom, is_dicom_directory
from segeval.io.dicom.scan_grids import (
    ScanlessContours,
    find_first_series,
    has_scan,
    place_on_scan,
    place_without_scan,
)
from segeval.io.files import annotate_errors, get_probabilities_path, open_file
from segeval.io.image import (
    Image,
    MaskSet,
    Source,
    UnplacedSource,
    count_frames,
    extract_frame,
    with_finding,
)
from segeval.io.mask_choice import MaskChoice
from segeval.io.organ_directory import open_structure_directory
from segeval.io.slice_stacks import find_slice_files, open_slices
from segeval.masks.geometry import Geometry
from segeval.masks.segmentation import Segmentation, Side
from segeval.protocol.model import Protocol

RATER = "rater "


class OpenedSide(NamedTuple):
    """One side of a case, of which only the header has been read."""

    source: Source
    error_prefix: (
        Path | str
    )  # the prefix of error messages: a path, or text such as "The reference"
    is_logits: bool = False  # its channels need an argmax, regardless of the protocol


class Sides(Interface):
    """The interface through which a case on disk (`Case`) or in memory (`MemoryCase`) is opened."""

    def open_reference(self, protocol: Protocol) -> OpenedSide: ...

    def open_prediction(self, reference: Geometry | None, protocol: Protocol) -> OpenedSide: ...

    @property
    def name(self) -> str | None: ...

    @property
    def region(self) -> Path | None: ...


@dataclass(frozen=True)
class Case:
    """The paths and metadata of one case on disk. `prediction` is None if it is missing."""

    name: str
    prediction: Path | None
    reference: Path
    columns: Mapping[str, str] = field(default_factory=dict)  # its fold, patient and subgroups
    image: Path | None = None  # the scan: a file, or a directory with its DICOM series
    frame: int | None = None  # the index into a time series, from 0
    region: Path | None = None  # a mask of the voxels that are scored
    # The reference of each rater by name; empty unless there are several.
    raters: Mapping[str, Path] = field(default_factory=dict)

    @property
    def paths(self) -> list[Path]:
        """The paths of the prediction, the reference and the other raters' references."""
        rater_paths = [path for path in self.raters.values() if path != self.reference]
        return [path for path in (self.prediction, self.reference, *rater_paths) if path]

    def with_absolute_paths(self) -> Case:
        """Return a copy whose prediction, reference, image, region and rater paths are absolute."""
        prediction, image, region = (
            path.absolute() if path else None for path in (self.prediction, self.image, self.region)
        )
        reference = self.reference.absolute()
        raters = {name: path.absolute() for name, path in self.raters.items()}
        return replace(
            self,
            prediction=prediction,
            reference=reference,
            image=image,
            region=region,
            raters=raters,
        )

    def with_rater_reference(self, name: str) -> Case:
        """Return this case with the file of rater `name` as its only reference."""
        return replace(self, reference=self.raters[name], image=self._scan, raters={})

    @property
    def _scan(self) -> Path | None:
        """`image`, or else the first rater's DICOM export that has image slices.

        None if there is neither.
        """
        return self.image or find_first_series(self.raters.values())

    def open_reference(self, protocol: Protocol) -> OpenedSide:
        """Open the reference on its stored grid, its scan's or, lacking both, the prediction's."""
        with annotate_errors(self.reference):
            opened, file = self._open_side(Side.REFERENCE, protocol)
            source = (
                place_on_scan(opened, self.reference, self._scan)
                if isinstance(opened, UnplacedSource)
                else opened
            )
            if isinstance(source, ScanlessContours) or source.geometry.is_blank:
                source = self._apply_prediction_grid(source, protocol)
            source = _attach_chosen_file(source, file)
            if self.frame is not None:
                source = extract_frame(source, self.reference, self.frame)
        return OpenedSide(source, self.reference)

    def open_prediction(self, reference: Geometry | None, protocol: Protocol) -> OpenedSide:
        """Open the prediction or, if `protocol` needs probabilities, nnU-Net's CASE.npz next to it.

        `reference` is the grid for DICOM contours or a SEG; None if the reference is not open.
        """
        assert self.prediction
        with annotate_errors(self.prediction):
            opened, file = self._open_side(Side.PREDICTION, protocol)
            source = _place_prediction(opened, self.prediction, reference, protocol)
            source = _attach_chosen_file(source, file)
            if self.frame is not None:
                _require_equal_frame_counts(source, self._open_side(Side.REFERENCE, protocol)[0])
                source = extract_frame(source, self.prediction, self.frame)
        npz = get_probabilities_path(self.prediction) if protocol.prediction.is_soft else None
        if not (npz and isinstance(source, Image) and npz.exists()):
            return OpenedSide(source, self.prediction)
        from segeval.io.formats.npz import open_probabilities

        with annotate_errors(npz):
            image = replace(open_probabilities(npz, source), data_files=(npz, *source.data_files))
        return OpenedSide(image, npz)

    def _open_side(
        self, side: Side, protocol: Protocol
    ) -> tuple[Source | UnplacedSource, SelectedMaskFile | None]:
        """Open `side` alone. Return its source and, for a DICOM export, the file selected from it."""
        path = getattr(self, side)
        if not path.is_dir():
            if not is_dicom(path):
                return open_file(path, side=side), None
            if protocol.get_side_rules(side).set:
                from segeval.dataset.dicom_roles import require_set_match

                require_set_match(path, side, protocol)
            return open_file(path, MaskChoice.from_protocol(protocol, side)), None
        if protocol.cases.slices and (slices := find_slice_files(path)):
            has_reference_slices = side == Side.PREDICTION and self.reference.is_dir()
            return open_slices(
                slices, list(find_slice_files(self.reference)) if has_reference_slices else ()
            ), None
        if is_dicom_directory(path):
            from segeval.dataset.dicom_roles import is_organ_directory, select_mask_file

            if not is_organ_directory(path):
                is_shared = bool(
                    self.prediction and self.prediction.resolve() == self.reference.resolve()
                )
                file = select_mask_file(path, side, protocol, is_shared)
                return open_file(file.path, MaskChoice.from_protocol(protocol, side)), file
        return open_structure_directory(path), None

    def _apply_prediction_grid(
        self, reference: Source | ScanlessContours, protocol: Protocol
    ) -> Source:
        """Give the prediction's grid to `reference`: contours without a scan, or a blank Slicer file."""
        if not isinstance(reference, ScanlessContours):
            return _build_empty_mask_set(self._read_prediction_grid(protocol) or reference.geometry)
        grid = None
        with suppress(InputError):  # an unreadable prediction must not fail the reference
            grid = self._read_prediction_grid(protocol)
        return place_without_scan(reference, grid)

    def _read_prediction_grid(self, protocol: Protocol) -> Geometry | None:
        """Return the grid stored in the prediction; None if it is missing or consists of contours."""
        source = self._open_side(Side.PREDICTION, protocol)[0] if self.prediction else None
        if isinstance(source, UnplacedSource):
            source = None if source.is_contours else source.on_grid(None)
        return source.geometry if source else None


def _place_prediction(
    opened: Source | UnplacedSource, path: Path, reference: Geometry | None, protocol: Protocol
) -> Source:
    """Return `opened`, the prediction at `path`, with DICOM contours or frames placed on a grid.

    That grid is `reference`, unless only volumes are compared and the prediction has a separate
    scan or frame of reference. Raises `InputError` if `reference` is a synthetic grid and the
    prediction is not contours, unless only volumes are compared.
    """
    is_contours = isinstance(opened, UnplacedSource) and opened.is_contours
    if reference and reference.is_synthetic and not (is_contours or protocol.is_by_volume):
        raise InputError(
            "cannot supply the grid for the reference's contours, which need one slice per contour "
            "plane and pixels of at most 1.5 mm. Put their image series in the same directory, "
            "or give it with --images."
        )
    if not isinstance(opened, UnplacedSource):
        return opened
    frames = {opened.frame, reference and reference.frame} - {None}
    if protocol.is_by_volume and (len(frames) > 1 or has_scan(opened, path)):
        source = place_on_scan(opened, path, None)
        return place_without_scan(source, None) if isinstance(source, ScanlessContours) else source
    return opened.on_grid(reference)


def _require_equal_frame_counts(prediction: Source, reference: Source | UnplacedSource) -> None:
    """Raise `InputError` if the frame counts differ. An `UnplacedSource` counts as one frame."""
    frame_count = 1 if isinstance(reference, UnplacedSource) else count_frames(reference)
    if count_frames(prediction) != frame_count:
        raise InputError(
            f"has {format_count(count_frames(prediction), 'frame')} and the reference {frame_count}. "
            "Save both with the same number of frames."
        )


def format_rater_key(name: str) -> str:
    """Return the key under which the results record the file of rater `name`."""
    return f"{RATER}{name}"


def _attach_chosen_file(source: Source, file: SelectedMaskFile | None) -> Source:
    """Return `source` with `file` as its data file, and the reason for selecting it as a finding."""
    if file and file.note:
        source = with_finding(source, Finding("info", Code.SHARED_FILE, file.note))
    return replace(source, data_files=(file.path,)) if file else source


def _build_empty_mask_set(grid: Geometry) -> MaskSet:
    """Return an empty `MaskSet` for Slicer's gridless empty file, with `grid`'s lattice but no extent."""
    grid = replace(grid, is_partial=True, covers_scan=False, is_blank=False)
    return MaskSet(grid, lambda: Segmentation(grid, {}))


def compute_content_hash(path: Path, source: Source) -> str:
    """Return the SHA-256 of `path` or, for a multi-file `source`, of the file names and hashes."""
    with annotate_errors(path):
        if not source.data_files:
            return compute_file_sha256(path)
        files = [*([] if path.is_dir() else [path]), *source.data_files]
        return hashlib.sha256(
            ascii([(file.name, compute_file_sha256(file)) for file in files]).encode()
        ).hexdigest()
