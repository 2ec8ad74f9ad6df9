"""The signals that an audit could not apply, with the reason for each."""

from __future__ import annotations

from itertools import compress

import numpy as np

from segeval.auditing.features import MIN_DICE_CASES, CohortFeatures
from segeval.auditing.flags import MIN_CASES, Signal
from segeval.auditing.shapes import Shapes
from segeval.errors import format_list

_MODEL_SIGNALS = (Signal.MODELS_AGREE, Signal.LOW_DICE, Signal.TRUNCATED, Signal.CONFIDENT)


def list_skipped_signals(features: CohortFeatures, shapes: Shapes) -> dict[str, str]:
    """Map each signal that was skipped, for all structures or for some, to what it needs."""
    case_count = np.count_nonzero(features.stack("is_usable").any(axis=1))
    present_counts = np.count_nonzero(shapes["count"], axis=0)
    uncut_counts = np.count_nonzero(~np.isnan(shapes["extent"]), axis=0).max(axis=1, initial=0)
    skipped: dict[str, str] = {}
    for signal, min_count in MIN_CASES.items():
        needs_bounds = signal in (Signal.EXTENT, Signal.POSITION)
        is_rare = (present_counts > 0) & (
            (uncut_counts if needs_bounds else present_counts) < min_count
        )
        if case_count < min_count:
            skipped[signal] = f"needs {min_count} cases"
        elif signal in (Signal.SIDE, Signal.POSITION) and np.count_nonzero(present_counts) < 2:
            skipped[signal] = "needs 2 structures"
        elif signal not in (Signal.MISSING, Signal.DUPLICATE, Signal.SPACING) and is_rare.any():
            names = format_list(
                "label " * name.isdecimal() + name
                for name in compress(features.structure_names, is_rare)
            )
            skipped[signal] = f"needs {min_count} {'uncut ' * needs_bounds}masks of {names}"
    model_count = features.model_counts.max(initial=0)
    if not model_count:
        return skipped | dict.fromkeys(_MODEL_SIGNALS, "needs a usable --model")
    predicted_count = np.count_nonzero(features.model_counts.any(axis=1))
    if model_count < 2:
        skipped[Signal.MODELS_AGREE] = "needs 2 models of one case"
        if predicted_count < (min_count := MIN_CASES[Signal.MISSING]):
            skipped[Signal.TRUNCATED] = f"needs 2 models or {min_count} predicted cases"
    if predicted_count < MIN_DICE_CASES:
        skipped[Signal.LOW_DICE] = f"needs {MIN_DICE_CASES} predicted cases"
    if np.isnan(features.stack("confident_fraction")).all():
        skipped[Signal.CONFIDENT] = "needs probabilities, with prediction.kind"
    return skipped
