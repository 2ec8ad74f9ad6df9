"""Random cohorts and the metric table, for property tests that apply to every metric."""

import numpy as np

import segeval
from segeval.metrics.intermediates import CALIBRATION
from segeval.metrics.registry import list_documented_metrics
from tests.support.strategies import make_blobs

# Calibration takes no label maps, and test_calibration.py holds it to the same rules.
METRICS = {m.name: m for m in list_documented_metrics() if CALIBRATION not in (m.needs or ())}
CASE_METRICS = [name for name, metric in METRICS.items() if not metric.is_cohort]
FAST_BOOTSTRAP = {"bootstrap_draws": 100}
SHAPE, SPACING = (9, 8, 6), (0.8, 1.0, 2.5)


def make_label_map(rng, shape=SHAPE, present=0.75):
    """Return a random map of labels 1 and 2, each generated with probability `present`."""
    labels = np.zeros(shape, np.uint8)
    for label in (1, 2):
        if rng.random() < present:
            labels[make_blobs(rng, shape) & make_blobs(rng, shape)] = label
    return labels


def make_random_cases(rng, count=4):
    """Return `count` predictions and `count` references. The first reference has both labels."""
    predictions, references = ([make_label_map(rng) for _ in range(count)] for _ in range(2))
    references[0][0, 0, :2] = 1, 2
    return predictions, references


def evaluate_cohort(predictions, references, spacing=SPACING, **protocol):
    """Return the `Results` of an `Evaluator` on in-memory cases named c0, c1 and so on."""
    evaluator = segeval.Evaluator({"aggregate": FAST_BOOTSTRAP, **protocol})
    names = [f"c{index}" for index in range(len(references))]
    evaluator.update(list(predictions), list(references), spacing, names=names)
    return evaluator.compute()


def flatten_tree(value, path=()):
    """Map the path of each leaf of nested dictionaries and lists to the leaf."""
    if not isinstance(value, dict | list):
        return {path: value}
    entries = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, entry in entries for k, v in flatten_tree(entry, (*path, key)).items()}


def flatten_results(results):
    """Flatten the rows and summary of `results`, without provenance, findings and `has_matching`."""
    metadata_keys = ("provenance", "findings", "has_matching")
    summary = {k: v for k, v in results.summary.items() if k not in metadata_keys}
    return flatten_tree({"rows": results.rows, **summary})
