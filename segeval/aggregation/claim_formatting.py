"""Formatting of a claim's numbers, so that rounding cannot contradict its verdict."""

from __future__ import annotations

import numpy as np

from segeval.aggregation.formatting import format_value
from segeval.metrics.metric import Metric

_MAX_DIGITS = 17
_MIN_SHOWN_P = 0.001


def format_confidence_level(alpha: float) -> str:
    """Return 1 − `alpha` as a percentage, such as "95%"."""
    return f"{100 * (1 - alpha):g}%"


def format_difference(value: float | None, metric: Metric, margin: float | None = None) -> str:
    """Format `value` with its sign, and with decimals that keep it on its side of 0 and `margin`."""
    if value is None:
        return "–"
    size, thresholds = abs(value), np.array([0, margin or 0])
    text = format_value(size, metric)
    for decimals in range(len(text.partition(".")[2]) + 1, _MAX_DIGITS):
        if (np.sign(float(text) - thresholds) == np.sign(size - thresholds)).all():
            break
        text = f"{size:.{decimals}f}"
    return ("+" if value > 0 else "−" if value else "") + text


def format_p_relation(p: float, alpha: float) -> str:
    """Return "< 0.001" or "= 0.049", with as many significant digits as tell `p` from `alpha`."""
    if p < min(alpha, _MIN_SHOWN_P):
        return f"< {min(alpha, _MIN_SHOWN_P):g}"
    texts = (f"{p:.{digits}g}" for digits in range(2, _MAX_DIGITS))
    return "= " + next(
        (t for t in texts if np.sign(float(t) - alpha) == np.sign(p - alpha)), f"{p}"
    )
