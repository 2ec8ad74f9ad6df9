"""The masks of one case as one model was scored on them, reloaded from the input files."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from segeval.analysis.error_components import ErrorAnalysis
from segeval.analysis.error_types import ErrorClassifier, ErrorType
from segeval.analysis.stored_case import StoredCase, require_same_grid
from segeval.errors import InputError
from segeval.files import get_stat_signature
from segeval.kernels import Floats
from segeval.masks.geometry import Geometry
from segeval.masks.segmentation import Side
from segeval.metrics.pair import Pair
from segeval.report.planes import Viewport, list_planes
from segeval.results.results import Results
from segeval.scoring.aligned_case import AlignedCase
from segeval.scoring.reader import CaseReader
from segeval.scoring.rows import Status

SIZE = 512  # pixels per side of a rendered slice


@dataclass(eq=False)
class Panel:
    """One model against one reference. Voxel indices passed in are those of the reference's grid."""

    model: str
    title: str
    stored_case: StoredCase
    aligned_case: AlignedCase | None = None  # None if loading failed; `note` has the cause
    note: str = ""
    stat_signatures: dict[Path, Any] = field(default_factory=dict)
    consensus_reader: CaseReader | None = None  # set if the reference is one of several raters
    _errors: dict[tuple[str, ErrorType | None], ErrorAnalysis] = field(default_factory=dict)

    @property
    def is_stale(self) -> bool:
        """True if loading failed or an input file has changed since."""
        return not self.aligned_case or any(
            get_stat_signature(path) != signature
            for path, signature in self.stat_signatures.items()
        )

    def get_errors(self, row: str, only_type: ErrorType | None = None) -> ErrorAnalysis:
        """Return the errors of structure `row`, all or of one type. Raises InputError if not loaded.

        Those of the last `row` are cached.
        """
        if not self.aligned_case:
            raise InputError(self.note)
        if (row, None) not in self._errors:
            pair, classifier = self.aligned_case.build_pair(row), ErrorClassifier(self.aligned_case)
            self._errors = {(row, None): ErrorAnalysis(pair, classifier)}
        if (row, only_type) not in self._errors:
            self._errors[row, only_type] = replace(self._errors[row, None], only_type=only_type)
        return self._errors[row, only_type]

    def get_lesion_pair(self, row: str) -> Pair:
        """Return the masks of structure `row` that the lesion table describes.

        If the scores are the raters' mean, that table uses their consensus as the reference.
        """
        if self.consensus_reader:
            return self.consensus_reader.aligned_case.build_pair(row)
        return self.get_errors(row).pair

    @property
    def geometry(self) -> Geometry:
        assert self.aligned_case
        return self.aligned_case.geometry

    def build_viewport(self, plane: int, cursor: Floats, centre: Floats, width: float) -> Viewport:
        """Return the slice through `cursor` of the `plane` index. `width` is in the length unit."""
        assert self.aligned_case
        domain = self.aligned_case.domain
        selected_plane = list_planes(self.geometry, domain.axes)[plane]
        index = round(cursor[selected_plane.normal]) + domain.corner[selected_plane.normal]
        return Viewport(selected_plane, index, centre + domain.corner, width, domain.spacing, SIZE)


def open_panels(model: str, results: Results, case: str) -> list[Panel]:
    """Load `case` as one panel, or as one per rater if the scores are the raters' mean.

    On an InputError, returns one panel with the message as its note.
    """
    stored_case = StoredCase.from_results(results, case)
    statuses = results.table.statuses[results.table.cases.index(case)]
    is_scored = (
        stored_case.recorded_files.get(Side.PREDICTION) and not (statuses == Status.ERROR).all()
    )
    # Take the signatures before reading, so that a concurrent change makes the panel stale.
    stat_signatures = {path: get_stat_signature(path) for path in stored_case.paths}
    try:
        reader, files = stored_case.open_reader(with_prediction=bool(is_scored))
        stat_signatures = {path: get_stat_signature(path) for path in files} | stat_signatures
        references, panels = {model: reader.reference}, []
        if results.protocol.reference.raters == "mean":
            references = {
                f"{model} against {n}": rater_reference
                for n, rater_reference in reader.reference.raters.items()
            }
        for title, reference in references.items():
            if not is_scored:
                causes = [
                    f.message for f in results.findings if (f.case, f.level) == (case, "error")
                ]
                aligned_case = AlignedCase.without_prediction(
                    reference, stored_case.resolved_protocol
                )
                note = " ".join(causes)
            else:
                rater_reader = (
                    reader if reference is reader.reference else reader.with_rater(reference)
                )
                aligned_case, note = require_same_grid(rater_reader.aligned_case), ""
            panel = Panel(model, title, stored_case, aligned_case, note, stat_signatures)
            if is_scored and reference is not reader.reference:
                panel.consensus_reader = reader
            panels.append(panel)
    except InputError as error:
        return [Panel(model, model, stored_case, None, str(error))]
    return panels
