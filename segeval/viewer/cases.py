"""Metadata and slice images of the case that is open in the viewer."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from segeval.aggregation.formatting import format_value, format_with_unit, select_headline_metrics
from segeval.aggregation.summary import FORMAT_VERSION
from segeval.analysis.comparable import make_comparable
from segeval.analysis.error_components import ErrorAnalysis
from segeval.analysis.error_types import ErrorType
from segeval.analysis.grades import Grades
from segeval.analysis.outdated import format_rescore_advice
from segeval.dataset.pairing import find_images
from segeval.errors import InputError, UsageError, format_list
from segeval.files import get_stat_signature
from segeval.io.scans import Scan, read_scan
from segeval.masks.geometry import Geometry
from segeval.report.planes import (
    Pixels,
    Window,
    apply_window,
    choose_default_window,
    compute_full_frame,
    list_planes,
    render_layer,
)
from segeval.results.results import Results
from segeval.scoring.rows import Status
from segeval.viewer.focus import (
    Focus,
    compute_component_focus,
    compute_lesion_focus,
    compute_position_focus,
    compute_structure_focus,
)
from segeval.viewer.panels import Panel, open_panels
from segeval.viewer.review import Review

logger = logging.getLogger("segeval")


class Viewer:
    """Answers the page's requests for `models` (name → results), with scans from `images`.

    It caches one case and one scan, so its memory use is bounded. It is not thread-safe.
    """

    def __init__(
        self, models: Mapping[str, Results], images: Path | None, review: Review | None = None
    ) -> None:
        """Require that `models` share references, grade them, and find the scans in `images`.

        With `review`, the rows are those of that audit.
        """
        _require_same_references(models)
        self.models, self.review = models, review
        self.grades = {
            name: Grades.from_results(results, results.protocol.report)
            for name, results in models.items()
        }
        cases = sorted({case for results in models.values() for case in results.table.cases})
        self.scans = find_images(images, cases) if images else None
        self._case: tuple[str, list[Panel]] | None = None
        self._scan: tuple[Any, Scan] | None = None

    def get_panels(self, case: str, *, retry_failed: bool = False) -> list[Panel]:
        """Return the panels of `case`, reloading them if an input file changed.

        Panels that failed to load are retried only if `retry_failed`.
        """
        case_panels = self._case[1] if self._case and self._case[0] == case else []
        if not case_panels or any(
            cached_panel.is_stale
            for cached_panel in case_panels
            if cached_panel.aligned_case or retry_failed
        ):
            self._case = None
            case_panels = [
                panel
                for name, results in self.models.items()
                if case in results.statistics.provenance.reference_fingerprints
                for panel in open_panels(name, results, case)
            ]
            self._case = case, case_panels
        return case_panels

    def _find_main_panel(self, model: str, case: str, structure: str) -> Panel:
        """Return the panel of `model` (one per rater) with the most false voxels in `structure`.

        If the inputs of `model` cannot be loaded, the first other model with `structure` replaces it.
        """
        panels = self.get_panels(case)
        usable_models = [
            panel.model
            for panel in panels
            if panel.aligned_case and structure in self.models[panel.model].statistics.structures
        ]
        if usable_models and model not in usable_models:
            model = usable_models[0]
        first, *others = (panel for panel in panels if panel.model == model)

        def count_false_voxels(panel: Panel) -> float:
            counts = panel.get_errors(
                panel.stored_case.row_names.get(structure, structure)
            ).pair.counts
            return counts.fp + counts.fn

        return max([first, *others], key=count_false_voxels) if others else first

    def _compute_max_distance(self, model: str, case: str, structure: str) -> float:
        """Return the upper limit of the distance colour scale, which all panels share."""
        loaded_panels = [panel for panel in self.get_panels(case) if panel.aligned_case]
        return max(
            self._get_panel_errors(loaded_panel, model, structure).max_distance
            for loaded_panel in loaded_panels
        )

    def _load_scan(self, case: str, geometry: Geometry) -> Scan:
        """Return the scan of `case`, from the cache unless its file changed."""
        path = (self.scans or {}).get(case)
        key = path, path and get_stat_signature(path)
        if not (self._scan and self._scan[0] == key):
            self._scan = None
            self._scan = key, read_scan(path, geometry)
        return self._scan[1]

    def _get_panel_errors(
        self, panel: Panel, model: str, structure: str, only_type: ErrorType | None = None
    ) -> ErrorAnalysis:
        """Return the errors in `panel` of `structure`, as `model` names it.

        The panel may belong to another model. Raises KeyError if `model` lacks the structure.
        """
        main = self._find_main_panel(model, panel.stored_case.name, structure)
        if structure not in self.models[model].statistics.structures:
            raise KeyError(structure)
        row_names = {**main.stored_case.row_names, **panel.stored_case.row_names}
        return panel.get_errors(row_names.get(structure, structure), only_type)

    def describe_row(
        self, model: str, case: str, structure: str, selection: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Return a row's scores and the view of one error component or lesion.

        `selection` may hold a component number under "piece", or a side and a lesion number under
        "lesion", and under "type" the one error type whose components count.
        The response has only "panels" if the row cannot be rendered. Otherwise it also has the
        planes and bounds, and the view: "at" (the cursor), "centre" and "width".
        """
        self._find_cell(model, case, structure)  # raises ValueError for an unknown row
        panels = self.get_panels(case, retry_failed=True)
        main = self._find_main_panel(model, case, structure)
        response: dict[str, Any] = {
            "panels": [self._describe_panel(p, main, case, structure) for p in panels]
        }
        if self.review:
            response["reason"] = self.review.get_reason(case, structure)
        if not main.aligned_case or not response["panels"][panels.index(main)]["drawn"]:
            return response | {"panels": [info | {"drawn": False} for info in response["panels"]]}
        if main.model != model:  # the lesion numbers of `model` do not apply to another model
            selection = {key: value for key, value in selection.items() if key != "lesion"}
        errors = self._get_panel_errors(main, model, structure, selection.get("type"))
        domain = main.aligned_case.domain
        corner, (full_centre, full_width) = np.array(domain.corner), compute_full_frame(errors.pair)
        focus = self._choose_focus(main, structure, errors, selection)
        return response | {
            "planes": [plane._asdict() for plane in list_planes(main.geometry, domain.axes)],
            "spacing": domain.spacing,
            "bounds": [(-corner).tolist(), (main.geometry.shape - corner).tolist()],
            "unit": self.models[main.model].statistics.length_unit,
            "whole": {"centre": (full_centre - corner).tolist(), "width": full_width},
            "pieces": len(errors),
            "largest": self._compute_max_distance(model, case, structure),
            "subject": (model if focus.lesion_bounds else main.title) if panels[1:] else None,
            **focus.to_dict(corner),
        }

    def _find_cell(self, model: str, case: str, structure: str) -> tuple[int, int]:
        """Return the case and structure indices of a row. Raises ValueError if `model` lacks it."""
        table = self.models[model].table
        return table.cases.index(case), table.structures.index(structure)

    def _choose_focus(
        self, main: Panel, structure: str, errors: ErrorAnalysis, selection: Mapping[str, Any]
    ) -> Focus:
        """Return the focus on the selected lesion, an audit's position, or a component of `errors`."""
        case, unit = main.stored_case.name, self.models[main.model].statistics.length_unit
        if "lesion" in selection:
            pair = main.get_lesion_pair(main.stored_case.row_names.get(structure, structure))
            side, lesion_id = selection["lesion"]
            return compute_lesion_focus(pair, side, lesion_id, unit)
        component_index = selection.get("piece")
        is_default_view = component_index is None and not errors.only_type
        if (
            self.review
            and is_default_view
            and (position := self.review.get_position(case, structure))
        ):
            return compute_position_focus(errors.pair, main.geometry, position)
        if not len(errors):
            return compute_structure_focus(errors.pair)
        if component_index is None:
            cell = self._find_cell(main.model, case, structure)
            component_index = errors.find_dominant_component(
                self.grades[main.model].find_worst_score(*cell)
            )
        return compute_component_focus(errors, (component_index or 0) % len(errors), unit)

    def _describe_panel(
        self, panel: Panel, main: Panel, case: str, structure: str
    ) -> dict[str, Any]:
        """Return the title, scores and note of `panel`, and whether it can be drawn beside `main`.

        The keys are `title`, `scores`, `note` and `drawn`.
        """
        results, note, scores = self.models[panel.model], panel.note, ""
        is_rendered = bool(panel.aligned_case and main.aligned_case)
        if is_rendered and not _have_same_grid(panel, main):
            is_rendered, note = False, "It was scored on another grid."
        row = main.stored_case.row_names.get(structure, structure)
        if is_rendered and structure not in results.statistics.structures:
            is_labelled = not results.protocol.declared_structures and row.isdecimal()
            if not is_labelled:
                is_rendered, note = False, "It has no such structure."
        if structure in results.statistics.structures:
            table, units = results.table, results.statistics.units
            cell = self._find_cell(panel.model, case, structure)
            metrics = {metric.name: metric for metric in results.protocol.case_metrics}
            values = [
                f"{format_with_unit(name, units)} {format_value(table.column(name)[cell], metrics[name])}"
                for name in select_headline_metrics(list(metrics))
            ]
            if self.review and table.statuses[cell] == Status.MISSING:
                return {"title": panel.title, "scores": "", "note": note, "drawn": is_rendered}
            if table.statuses[cell] == Status.NOT_ANNOTATED:
                is_rendered = False
                note = "The reference does not annotate it, so it was not scored."
            scores = ", ".join([Status(table.statuses[cell]).display_name, *values])
            scores += " (the raters' mean)" * (panel.title != panel.model)
        return {"title": panel.title, "scores": scores, "note": note, "drawn": is_rendered}

    def choose_window(self, model: str, case: str, structure: str, *view: Any) -> Window:
        """Load the scan and return its default (level, width) for `view`: cursor, centre and width.

        Raises `InputError` if the scan does not cover `view`.
        """
        main = self._find_main_panel(model, case, structure)
        pair = self._get_panel_errors(main, model, structure).pair
        viewports = [
            main.build_viewport(n, *view)
            for n in range(len(list_planes(main.geometry, pair.domain.axes)))
        ]
        if window := choose_default_window(
            self._load_scan(case, main.geometry), main.geometry, pair, viewports
        ):
            return window
        raise InputError("It does not cover this position.")

    def render_slice(
        self,
        row: tuple[str, str, str],
        panel: int,
        plane: int,
        view: Any,
        window: Window | None,
        layer: str,
        only_type: ErrorType | None = None,
    ) -> Pixels:
        """Return the RGB pixels of `layer`, for the `panel` and `plane` indices.

        `row` is (model, case, structure), and `view` is (cursor, centre, width). The scan is
        included only if `window` is given.
        """
        model, case, structure = row
        selected_panel = self.get_panels(case)[panel]
        errors = self._get_panel_errors(selected_panel, model, structure, only_type)
        viewport = selected_panel.build_viewport(plane, *view)
        max_distance, greys = self._compute_max_distance(*row) if layer == "distances" else 0, None
        if window:
            greys = apply_window(
                viewport.sample_scan(
                    self._load_scan(case, selected_panel.geometry), selected_panel.geometry
                ),
                window,
            )
        return render_layer(errors, viewport, greys, layer, max_distance)


def _have_same_grid(first: Panel, second: Panel) -> bool:
    """Return True if two panels' references have the same shape and, to 0.001, the same affine."""
    assert first.aligned_case and second.aligned_case
    a, b = (
        case.reference.segmentation.geometry for case in (first.aligned_case, second.aligned_case)
    )
    return a.shape == b.shape and np.allclose(a.affine, b.affine, atol=1e-3)


def _require_same_references(models: Mapping[str, Results]) -> None:
    """Raise UsageError if two results share no case, or have different references for one.

    Anything else that `compare` would refuse, such as a subset or another tolerance, is logged.
    """
    for (first_name, first), (second_name, second) in combinations(models.items(), 2):
        first_hashes, second_hashes = (
            results.statistics.provenance.reference_fingerprints for results in (first, second)
        )
        shared_cases = sorted(first_hashes.keys() & second_hashes.keys())
        differing_cases = [
            case
            for case in shared_cases
            if len({first_hashes[case], second_hashes[case]} - {None}) > 1
        ]
        if differing_cases or not shared_cases:
            cause = f"these cases differ: {format_list(differing_cases)}"
            advice = "View them separately, or score both against one reference directory."
            oldest = min(first, second, key=lambda results: results.statistics.format_version)
            if oldest.statistics.format_version < FORMAT_VERSION:
                advice += f" {format_rescore_advice(oldest)}"
            raise UsageError(
                f"{first_name} and {second_name} were scored on different references; "
                f"{cause if shared_cases else 'they share no case'}. {advice}"
            )
    if len(models) > 1:
        try:
            make_comparable(models, ())
        except UsageError as error:
            logger.warning("warning: the scores are not comparable. %s", error)
