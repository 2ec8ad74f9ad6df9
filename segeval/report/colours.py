"""The report's colours, from Okabe and Ito's palette for colour-blind readers."""

from __future__ import annotations

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex, to_rgb

from segeval.kernels import Floats

REFERENCE, PREDICTION = "#56b4e9", "#e69f00"
TRUE_POSITIVE, IGNORED = "#565c66", "#cc79a7"
POINT, ALERT, FOREGROUND, GRID = "#0072b2", "#d55e00", "#1c2430", "#e3e7ec"
GRADE_COLOURS = ("#009e73", "#e69f00", "#56b4e9", "#cc79a7", "#d55e00")
# By CSS variable: the light colour, which charts are drawn in, and its replacement in the dark theme.
THEME = {
    "surface": ("#ffffff", "#1b1f25"),
    "text": (FOREGROUND, "#e3e7ec"),
    "border": (GRID, "#343b45"),
    "accent": (POINT, "#559df0"),
}
ERROR_TYPE_COLOURS = {
    "confusion": "#cc79a7",
    "island": "#d55e00",
    "missed_component": "#0072b2",
    "hole": "#f0e442",
    "end": "#009e73",
    "boundary": "#a7afba",
    "region": "#8b5fd6",
}
SERIES = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")


def to_rgb_array(colour: str) -> Floats:
    """Return the matplotlib `colour` as three floats from 0 to 255."""
    return 255 * np.array(to_rgb(colour))


def compute_heat_colours(fractions: Floats) -> Floats:
    """Map `fractions` in [0, 1] to RGB, omitting the darkest colours so that 0 is visible on black."""
    return 255 * colormaps["plasma"](0.1 + 0.9 * fractions.clip(0, 1))[..., :3]


def list_heat_gradient_stops() -> list[str]:
    """Return seven evenly spaced hex colours of the distance scale, for a CSS gradient."""
    return [to_hex(colour / 255) for colour in compute_heat_colours(np.linspace(0, 1, 7))]
