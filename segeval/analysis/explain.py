"""Scoring under other tools' metric definitions, and search for those matching a published value."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal, InvalidOperation
from hashlib import sha256
from itertools import product
from typing import Any, TypeAlias

import numpy as np

from segeval.analysis.explanation import Cause, Definition, Explanation, Matches, ToolValues
from segeval.analysis.tool_definitions import (
    COLUMNS,
    SURFACE_KEYS,
    SURFACES,
    TOOLS,
    describe_choice,
)
from segeval.errors import UsageError, format_suggestion
from segeval.kernels import Floats
from segeval.metrics.intermediates import DISTANCES
from segeval.metrics.methods_text import PERCENTILE_RULES
from segeval.metrics.registry import get_metric
from segeval.protocol.loading import with_keys
from segeval.protocol.model import Protocol
from segeval.results.results import Results
from segeval.scoring.rows import Status
from segeval.stats.descriptive import to_json_number

# Departures from segeval's defaults, such as {"connectivity": 26}; see tool_definitions.py.
Choices: TypeAlias = Mapping[str, Any]

_MEAN_DISTANCES = ("assd", "masd", "asd_pred_to_ref", "asd_ref_to_pred")
_TOLERANCES = (0.5, 1, 1.5, 2, 3, 5)
_PERCENTILE_METRIC_PATTERN = re.compile(r"hd[\d.]+")
_MAX_MATCHES = 8


@dataclass(frozen=True)
class Expectation:
    """A published metric value from `--expect`, with its rounding margin."""

    metric: str
    value: float
    rounding_margin: float  # half of the last digit given

    @classmethod
    def parse(cls, text: str) -> Expectation:
        """Parse `text` such as "hd95=7.77" or "dice=91%". Raises UsageError if it is invalid."""
        name, _, number = text.lower().replace(" ", "").partition("=")
        try:
            digits = Decimal(number.removesuffix("%"))
            rounding_margin = 10.0 ** int(digits.as_tuple().exponent) / 2
        except (ValueError, InvalidOperation, OverflowError):
            raise UsageError(f"Write --expect as in hd95=7.77, not {text}.") from None
        try:
            metric = get_metric(name)
        except ValueError as error:
            raise UsageError(f"--expect {text}: {error}") from None
        if metric.is_cohort:
            raise UsageError(
                f"--expect takes a metric that has a value in each case, and {name} has none."
            )
        is_percent = number.endswith("%") or (metric.is_fraction and digits > 1)
        scale = 0.01 if is_percent else 1
        return cls(name, float(digits) * scale, rounding_margin * scale * (1 + 1e-9))


@dataclass
class Explainer:
    """Scores one cohort under each tool's definitions, and searches for `expectations`."""

    score: Callable[[Protocol], Results]  # scores the cohort under a protocol
    protocol: Protocol  # supplies the structures, tolerances and penalty
    structure: str | None = None  # None selects the macro average
    expectations: Sequence[Expectation] = ()
    _results_cache: dict[str, Results] = field(default_factory=dict)
    _aggregates_cache: dict[object, list[float | None]] = field(default_factory=dict)

    def explain(self) -> Explanation:
        """Return the JSON document of `segeval explain`: each tool's values, and any matches.

        Raises `UsageError` if `structure` is not in the results.
        """
        default_results = self._get_results({})
        if self.structure and self.structure not in default_results.table.structures:
            hint = format_suggestion(self.structure, default_results.table.structures)
            raise UsageError(f"There is no structure '{self.structure}'. {hint}")
        scope = self.structure or (
            default_results.table.structures[0]
            if len(default_results.table.structures) == 1
            else None
        )
        matches = list(map(self._find_matching_definitions, self.expectations))
        return {
            "structure": scope,
            "cases": dict(vars(default_results.statistics.cases)),
            "complete": default_results.complete,
            "misses": sum(
                statistics.counts["missed"] + statistics.counts["spurious"]
                for name, statistics in default_results.statistics.structures.items()
                if scope in (None, name)
            ),
            "tolerance_mm": self.protocol.get_tolerance_mm(scope or ""),
            "length_unit": default_results.statistics.length_unit,
            "tools": [
                self._explain_tool(tool.name, tool.all_choices, tool.columns, scope)
                for tool in TOOLS
            ],
            "expected": matches if len(matches) > 1 else next(iter(matches), None),
            "findings": [finding.to_dict() for finding in default_results.findings],
        }

    def _explain_tool(
        self, name: str, choices: Choices, columns: tuple[str, ...], scope: str | None
    ) -> ToolValues:
        """Apply a tool's `choices` cumulatively, and return its values and each choice's effect.

        A choice is listed if it changes one of `columns`. `scope` is a structure, or None for all.
        """

        def compute_columns(applied_choices: Choices) -> dict[str, float | None]:
            return {
                column: self._compute_aggregates(column, applied_choices).get(scope)
                for column in columns
            }

        applied_choices: dict[str, Any] = {}
        before, causes = compute_columns(applied_choices), list[Cause]()
        for key, value in choices.items():
            applied_choices[key] = value
            after = compute_columns(applied_choices)
            changes = {
                c: [before[c], after[c]] for c in columns if not _is_close(before[c], after[c])
            }
            if changes:
                causes.append(
                    {
                        "choice": describe_choice(key, value),
                        "key": key,
                        "value": value,
                        "changes": changes,
                    }
                )
            before = after
        return {"tool": name, "values": dict.fromkeys(COLUMNS) | before, "causes": causes}

    def _get_results(self, choices: Choices) -> Results:
        """Return the results under `choices`, cached by surface settings and spacing.

        One run covers all percentile rules and mean distances, since metric names select those.
        """
        surface = {k: v for k, v in choices.items() if k in SURFACE_KEYS and k != "percentile_rule"}
        cache_key = repr((sorted(surface.items()), choices.get("spacing")))
        if cache_key in self._results_cache:
            return self._results_cache[cache_key]
        metrics = [*COLUMNS, *(expected.metric for expected in self.expectations)]
        metrics += [
            f"{name}_{rule}"
            for name in ["hd", *filter(_PERCENTILE_METRIC_PATTERN.fullmatch, metrics)]
            for rule in PERCENTILE_RULES
        ]
        metrics += [*_MEAN_DISTANCES, *(f"nsd_{tolerance:g}mm" for tolerance in _TOLERANCES)]
        keys = self.protocol.to_dict()
        keys |= {
            "preset": "default",
            "gates": [],
            "metrics": list(dict.fromkeys(metrics)),
            "surface": {"tolerance_mm": self.protocol.surface.tolerance_mm, **surface},
            "empty": keys["empty"] | {"both": "skip"},
        }
        keys["geometry"]["spacing"] = choices.get("spacing", keys["geometry"]["spacing"])
        self._results_cache[cache_key] = self.score(with_keys(self.protocol, **keys))
        return self._results_cache[cache_key]

    def _compute_aggregates(self, metric: str, choices: Choices) -> dict[str | None, float | None]:
        """Return `metric` under `choices` by structure, with the macro average under the key None."""
        results = self._get_results(choices)
        table = results.table
        values = results.table.column(_get_column_name(metric, choices)).copy()
        is_miss = (table.statuses != Status.OK) & (table.statuses != Status.ABSENT)
        if choices.get("misses") == "rewarded":
            values[table.statuses != Status.OK] = 0.0
            values[table.statuses == Status.SPURIOUS] = get_metric(metric).is_fraction
        elif "misses" in choices:
            values[is_miss] = 0.0 if choices["misses"] == "zero" else np.nan
        if "absent" in choices and np.isfinite(get_metric(metric).best):
            values[table.statuses == Status.ABSENT] = get_metric(metric).best
        in_macro = tuple(structure.in_macro for structure in results.statistics.structures.values())
        # Most choices leave a cohort's values unchanged, and masked arrays are slow.
        statistic = choices.get("statistic")
        cache_key = sha256(values.tobytes()).digest(), in_macro, statistic
        if cache_key not in self._aggregates_cache:
            self._aggregates_cache[cache_key] = _aggregate_values(values, in_macro, statistic)
        return dict(zip([*table.structures, None], self._aggregates_cache[cache_key], strict=True))

    def _find_matching_definitions(self, expected: Expectation) -> Matches:
        """Find the simplest definitions that reproduce `expected`, or the 3 nearest if none does."""
        evaluated: list[tuple[float, dict[str, Any], str | None]] = []
        for choices in sorted(_generate_candidate_choices(expected.metric), key=len):
            for structure, value in self._compute_aggregates(expected.metric, choices).items():
                if value is not None and self.structure in (None, structure):
                    evaluated.append((value, choices, structure))
        matches = [
            entry
            for entry in evaluated
            if abs(entry[0] - expected.value) <= expected.rounding_margin
        ]
        nearest = sorted(evaluated, key=lambda entry: round(abs(entry[0] - expected.value), 9))
        selected: list[tuple[float, dict[str, Any], str | None]] = []
        for value, choices, structure in matches or nearest:
            # Skip a superset of selected choices that gives the same value.
            if not any(
                _is_close(value, v) and c.items() <= choices.items() for v, c, _ in selected
            ):
                selected.append((value, choices, structure))
            if len(selected) == (_MAX_MATCHES if matches else 3):
                break
        return {
            "metric": expected.metric,
            "value": expected.value,
            "matched": bool(matches),
            "definitions": [
                self._describe_definition(expected.metric, *entry) for entry in selected
            ],
        }

    def _describe_definition(
        self, metric: str, value: float, choices: Choices, structure: str | None
    ) -> Definition:
        """Return the JSON entry for one match, including the tools that also give `value`."""
        usage_choices = {
            key: choice
            for key, choice in choices.items()
            if key not in (*SURFACE_KEYS, "mean_distance")
        }
        column = (
            "hd95"
            if _PERCENTILE_METRIC_PATTERN.fullmatch(metric)
            else "assd"
            if metric == "masd"
            else metric
        )
        return {
            "value": value,
            "structure": structure,
            "choices": dict(choices),
            "words": [describe_choice(key, choice) for key, choice in choices.items()],
            "tools": [
                tool.name
                for tool in TOOLS
                if column in tool.columns
                and _is_close(
                    value,
                    self._compute_aggregates(metric, tool.all_choices | usage_choices)[structure],
                )
            ],
        }


def _aggregate_values(
    values: Floats, in_macro: Sequence[bool], statistic: str | None
) -> list[float | None]:
    """Reduce case × structure `values` to one value per structure, followed by their macro average."""
    average = np.ma.median if statistic == "median" else np.ma.mean
    masked = np.ma.masked_invalid(values)
    per_structure = average(masked, axis=0)
    if statistic == "structures_first":
        parts = masked[:, list(in_macro)].mean(axis=1)
    else:
        parts = per_structure[list(in_macro)]
    aggregates = np.ma.append(per_structure, parts.mean() if parts.count() else np.nan)
    return list(map(to_json_number, aggregates.filled(np.nan)))


def _get_column_name(metric: str, choices: Choices) -> str:
    """Return the name of the score table's column that holds `metric` under `choices`."""
    rule = choices.get("percentile_rule")
    if rule and (
        _PERCENTILE_METRIC_PATTERN.fullmatch(metric) or (metric == "hd" and "_to_" in rule)
    ):
        return f"{metric}_{rule}"
    if metric == "nsd" and "tolerance" in choices:
        return f"nsd_{choices['tolerance']:g}mm"
    return choices.get("mean_distance", metric) if metric in _MEAN_DISTANCES else metric


def _generate_candidate_choices(metric: str) -> Iterator[dict[str, Any]]:
    """Yield every combination of the choices that can affect `metric`."""

    def list_alternatives(key: str, values: Any) -> list[Choices]:
        return [{}, *({key: value} for value in values)]

    alternatives = [
        list_alternatives("misses", ("dropped", "zero", "rewarded")),
        list_alternatives("absent", ["perfect"]),
        list_alternatives("statistic", ("median", "structures_first")),
    ]
    if DISTANCES in (get_metric(metric).needs or ()) or get_metric(metric).is_distance:
        tool_surfaces = [
            {
                k: v
                for k, v in tool.all_choices.items()
                if k in SURFACE_KEYS and k != "percentile_rule"
            }
            for tool in TOOLS
        ]
        alternatives = [
            [*SURFACES, *tool_surfaces],
            list_alternatives("spacing", ("voxel", "reversed")),
            *alternatives,
        ]
        if metric.startswith("hd"):
            alternatives.insert(1, list_alternatives("percentile_rule", [*PERCENTILE_RULES][1:]))
        elif metric == "nsd":
            alternatives.insert(1, list_alternatives("tolerance", _TOLERANCES))
        elif metric in _MEAN_DISTANCES:
            alternatives.insert(1, list_alternatives("mean_distance", _MEAN_DISTANCES[1:]))
    for parts in product(*alternatives):
        yield {key: value for part in parts for key, value in part.items()}


def _is_close(a: float | None, b: float | None) -> bool:
    """Return True if `a` and `b` are both None or differ by at most 1e-9."""
    return a == b if a is None or b is None else abs(a - b) <= 1e-9
