"""Pickling of user-defined metrics by value, for worker processes."""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from segeval.errors import UsageError
from segeval.metrics import intermediates
from segeval.metrics.metric import Metric
from segeval.metrics.pair import Intermediate
from segeval.metrics.source_hash import get_source_filename, is_user_file

_LRU_CACHE_TYPE: Any = type(lru_cache(print))


def pickle_by_value(metric_class: type[Metric], fields: dict[str, Any]) -> tuple[Any, ...]:
    """Return a `__reduce__` tuple that includes the metric's code, so workers need no plug-in file.

    `fields` holds the arguments of `metric_class`. Raises `UsageError` if one cannot be pickled.
    """
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> str | None:
            """Refer to shared intermediates by name, because they are compared by identity."""
            return (
                value.name
                if isinstance(value, Intermediate) and value in intermediates.BY_NAME.values()
                else None
            )

        def reducer_override(self, value: Any) -> Any:
            """Pickle a user's `lru_cache` function by value; functools would pickle it by name."""
            if type(value) is _LRU_CACHE_TYPE and is_user_file(get_source_filename(value)):
                return _restore_lru_cache, (value.__wrapped__, value.cache_parameters())
            return super().reducer_override(value)

    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [
        module
        for name, module in list(sys.modules.items())
        if name not in registered and _is_sibling_module(module, fields["source_path"])
    ]
    try:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        Pickler(stream := io.BytesIO()).dump(fields)
    except Exception as error:
        raise UsageError(
            f"The metric '{fields['name']}' cannot be sent to workers ({error}). Create that object "
            "inside its function, or pass --jobs 1."
        ) from None
    finally:
        for module in modules:
            with suppress(ValueError):
                cloudpickle.unregister_pickle_by_value(module)
    return _unpickle_metric, (metric_class, stream.getvalue())


def _restore_lru_cache(
    function: Callable[..., Any], parameters: dict[str, Any]
) -> Callable[..., Any]:
    return lru_cache(**parameters)(function)


def _is_sibling_module(module: Any, plugin_path: str) -> bool:
    """Return True if `module` is user code in the same directory as `plugin_path`."""
    filename = getattr(module, "__dict__", {}).get("__file__") or ""
    return is_user_file(filename) and Path(filename).parent == Path(plugin_path).parent


def _unpickle_metric(metric_class: type[Metric], pickled: bytes) -> Metric:
    """Rebuild a metric from the fields that `pickle_by_value` serialized as `pickled`."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: str) -> Intermediate[Any]:
            return intermediates.BY_NAME[name]

    return metric_class(**Unpickler(io.BytesIO(pickled)).load())
