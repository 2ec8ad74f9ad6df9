"""The types of the document that `explain` returns."""

from typing import Annotated, Any, TypedDict

from segeval.aggregation.summary import CaseCounts
from segeval.findings import EncodedFinding


class Cause(TypedDict):
    """One definition in which a tool differs from segeval, and its effect."""

    choice: str  # `key` and `value` in words
    key: str
    value: Any
    changes: dict[str, list[float | None]]  # by column: the values before and after


class ToolValues(TypedDict):
    """The means under one tool's definitions."""

    tool: str
    values: dict[str, float | None]  # by column
    causes: list[Cause]


class Definition(TypedDict):
    """A set of choices, and the value that it gives."""

    value: float
    structure: str | None  # None for the macro average
    choices: dict[str, Any]
    words: list[str]  # a description per choice
    tools: list[str]  # those that also give `value`


class Matches(TypedDict):
    """The definitions that give an expected `value`, or the nearest ones unless `matched`."""

    metric: str
    value: float
    matched: bool
    definitions: list[Definition]


class Explanation(TypedDict):
    """The output of `segeval explain --json`."""

    structure: str | None  # None for the macro average
    cases: Annotated[dict[str, Any], CaseCounts]
    complete: bool
    misses: int  # missed and spurious rows
    tolerance_mm: float
    length_unit: str
    tools: list[ToolValues]
    expected: Matches | list[Matches] | None  # a list if several values are expected
    findings: list[EncodedFinding]
