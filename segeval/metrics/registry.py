"""Registry of built-in and user-defined metrics, by name."""

from __future__ import annotations

import copyreg
import pkgutil
import re
from collections.abc import Callable
from dataclasses import fields, replace
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from segeval.errors import UsageError, format_suggestion
from segeval.metrics.metric import CaseMetric, CohortMetric, Metric
from segeval.metrics.pickling import pickle_by_value
from segeval.metrics.source_hash import hash_definition

FAMILIES_PACKAGE = "segeval.metrics.families"
ENTRY_POINT_GROUP = "segeval.metrics"
# A number inside a metric name. It has no redundant zeros, so that each metric has one name.
NUMBER_REGEX = r"(?:0|[1-9]\d{0,5})(?:\.\d{0,5}[1-9])?"
# The names of the result files' other columns, which a metric must not reuse.
_RESERVED_NAME_REGEX = (
    r"case|structure|status|threshold|resampled|fold|patient|length|t[pn]|f[pn]|raw_.*"
    r"|(ref|pred)_volume_ml|removed_true_lesions"
)


class MetricPattern(NamedTuple):
    """A parameterised metric name, such as hd95. `declare` registers a match on first use."""

    expression: str  # a regular expression that must match the whole name
    examples: tuple[str, ...]  # the names that the documentation lists
    declare: Callable[[re.Match[str]], object]


patterns: list[MetricPattern] = []
user_metrics: dict[str, Metric] = {}
_built_in_metrics: dict[str, Metric] = {}

# Space-separated normalized names that other tools use → the hint for a user who lists one.
_HINTS = {
    "sensitivity tpr truepositiverate": "segeval calls it 'recall'.",
    "jaccard jc jaccardindex": "segeval calls it 'iou'.",
    "ppv positivepredictivevalue": "segeval calls it 'precision'.",
    "tnr": "segeval calls it 'specificity'.",
    "dsc dc f1 dicescore": "segeval calls it 'dice'.",
    "ravd arvd rvd": "segeval calls it 'rve' if absolute and 'signed_rve' if not.",
    "vs": "segeval calls it 'volume_similarity'.",
    "biou": "segeval calls it 'boundary_iou'.",
    "pixelaccuracy meaniou miou meanclassaccuracy classweightedaccuracy": "It is not per structure, "
    "and is always written to accuracy.csv and summary.json.",
    "fbeta": "Write the β in its name, as in f2 or f0.5.",
    "avd": "segeval calls it 'abs_volume_difference_ml', or 'rve' if relative.",
    "ap map averageprecision": "'lesion_ap' is of lesions, and 'voxel_ap' of voxels.",
    "auc auroc rocauc": "'patient_auroc' is of cases, and 'voxel_auroc' of voxels.",
    "froc": "List a point of it, such as lesion_recall_at_1fp. The curve is then in froc.csv.",
    "hausdorff hausdorffdistance": "segeval calls it 'hd'.",
    "hausdorff95 95hd 95hausdorff": "segeval calls it 'hd95'.",
    "surfacedice sdsc": "segeval calls it 'nsd'.",
    "asd msd": "Tools mean different things by it: 'assd' is the mean over both surfaces, "
    "'masd' the mean of the two directed means, and 'asd_pred_to_ref' one direction.",
    "volume volumes refvolumeml predvolumeml tp fp fn": "Counts and volumes are always written and "
    "need no entry.",
}


def register_metric(metric: Metric) -> None:
    """Add `metric` to the registry. Raises `ValueError` if a plug-in's name is reserved or invalid."""
    if metric.source is None:
        _built_in_metrics[metric.name] = metric
    elif _find_built_in_metric(metric.name) or re.fullmatch(_RESERVED_NAME_REGEX, metric.name):
        raise ValueError("the name is reserved by segeval. Rename the function")
    elif not metric.name.isidentifier():
        raise ValueError("its name is not an identifier. Define it with def")
    else:
        user_metrics[metric.name] = metric


def find_metric(name: str) -> Metric | None:
    """Return the metric called `name`, or None. Entry points are loaded only as a last resort."""
    if built_in := _find_built_in_metric(name):
        return built_in
    if name not in user_metrics and name in _load_installed_metrics():
        user_metrics[name] = _load_installed_metrics()[name]
    if not (user_metric := user_metrics.get(name)):
        return None
    # Hash at lookup, not at declaration, to include helpers and constants that are defined later.
    return replace(user_metric, source=hash_definition(*user_metric.definition))


def get_metric(name: str) -> Metric:
    """Return the metric called `name`, or raise `ValueError` with a hint."""
    if metric := find_metric(name):
        return metric
    normalized = re.sub(r"[\W_]", "", name)
    hint = next((hint for names, hint in _HINTS.items() if normalized in names.split()), None)
    known_names = [*(known.name for known in list_documented_metrics()), *user_metrics]
    if "," in name:
        hint = f"Write a list in brackets: [{name}]."
    hint = (
        hint
        or f"For a custom metric, pass its file with --plugin. {format_suggestion(name, known_names)}"
    )
    raise ValueError(f"'{name}' is not a metric. {hint}")


def list_documented_metrics() -> list[Metric]:
    """List every built-in metric that has a fixed name, and examples of each pattern."""
    examples = [
        *_load_built_in_metrics(),
        *(name for pattern in patterns for name in pattern.examples),
    ]
    return list(map(get_metric, examples))


@cache
def _load_built_in_metrics() -> tuple[str, ...]:
    """Import all metric families once and return the names that they register on import."""
    modules = pkgutil.iter_modules(import_module(FAMILIES_PACKAGE).__path__)
    # Tables list the metrics in this order.
    for name in ["overlap", "distance", *(module.name for module in modules)]:
        import_module(f"{FAMILIES_PACKAGE}.{name}")
    return tuple(_built_in_metrics)


def _find_built_in_metric(name: str) -> Metric | None:
    """Return the built-in metric `name`, declaring it first if it matches a pattern, or None."""
    _load_built_in_metrics()
    for pattern in patterns if name not in _built_in_metrics else ():
        if match := re.fullmatch(pattern.expression, name):
            pattern.declare(match)
    return _built_in_metrics.get(name)


@cache
def _load_installed_metrics() -> dict[str, Metric]:
    """Load the `segeval.metrics` entry points once and return the metrics that they add, by name.

    Raises `UsageError` if an entry point fails to load.
    """
    from importlib.metadata import entry_points

    saved_metrics = dict(user_metrics)
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry.load()
        except Exception as error:
            raise UsageError(
                f"The installed metrics '{entry.value}' cannot be loaded ({error!r}). Repair or "
                "uninstall that package."
            ) from None
    installed = {name: metric for name, metric in user_metrics.items() if name not in saved_metrics}
    user_metrics.update(saved_metrics)
    return installed


def has_plugins() -> bool:
    """Return True if any user-defined metric is registered."""
    return bool(user_metrics)


def _reduce_metric(metric: Metric) -> tuple[Any, ...]:
    """Pickle a built-in metric by name, and a user-defined metric by value with its code."""
    if metric.source is None:
        return get_metric, (metric.name,)
    return pickle_by_value(type(metric), {f.name: getattr(metric, f.name) for f in fields(metric)})


# pickle looks a reducer up by exact type, so each subclass needs an entry.
for _metric_class in (Metric, CaseMetric, CohortMetric):
    copyreg.pickle(_metric_class, _reduce_metric)
