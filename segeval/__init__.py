"""Exact, fast scores for medical image segmentations."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from segeval.errors import InputError, MetricError, ProtocolError, SegevalError, UsageError
from segeval.version import __version__

if TYPE_CHECKING:
    from segeval.api.agreements import agreement
    from segeval.api.arrays import evaluate
    from segeval.api.audits import audit
    from segeval.api.checks import check, explain
    from segeval.api.comparisons import compare
    from segeval.api.diagnoses import diagnose
    from segeval.api.evaluator import Evaluator
    from segeval.api.gates import gate
    from segeval.api.reports import error_maps, write_report, write_workbook
    from segeval.api.runs import run
    from segeval.api.tuning import apply, tune
    from segeval.metrics.decorators import cohort_metric, metric
    from segeval.metrics.pair import Pair
    from segeval.protocol.loading import load_protocol
    from segeval.protocol.model import Protocol
    from segeval.results.results import Results, load_results

# Imported on first use, so that `import segeval` and --help stay fast.
_EXPORT_MODULES = {
    "Evaluator": "api.evaluator",
    "evaluate": "api.arrays",
    "Protocol": "protocol.model",
    "Results": "results.results",
    "agreement": "api.agreements",
    "audit": "api.audits",
    "check": "api.checks",
    "compare": "api.comparisons",
    "diagnose": "api.diagnoses",
    "tune": "api.tuning",
    "apply": "api.tuning",
    "explain": "api.checks",
    "gate": "api.gates",
    "load_protocol": "protocol.loading",
    "load_results": "results.results",
    "metric": "metrics.decorators",
    "cohort_metric": "metrics.decorators",
    "Pair": "metrics.pair",
    "error_maps": "api.reports",
    "write_report": "api.reports",
    "write_workbook": "api.reports",
    "run": "api.runs",
}

__all__ = [
    "Evaluator",
    "InputError",
    "MetricError",
    "Pair",
    "Protocol",
    "ProtocolError",
    "Results",
    "SegevalError",
    "UsageError",
    "__version__",
    "agreement",
    "apply",
    "audit",
    "check",
    "cohort_metric",
    "compare",
    "diagnose",
    "error_maps",
    "evaluate",
    "explain",
    "gate",
    "load_protocol",
    "load_results",
    "metric",
    "run",
    "tune",
    "write_report",
    "write_workbook",
]


def __getattr__(name: str) -> Any:
    """Import and return the public export `name`. Raises `AttributeError` for any other name."""
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'segeval' has no attribute {name!r}")
    return getattr(import_module(f"segeval.{_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
