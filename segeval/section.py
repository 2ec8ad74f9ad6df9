"""Base classes and validators for protocol sections, each defined beside the code it configures."""

from enum import StrEnum
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_serializer,
)


class Part(StrEnum):
    """The part of a protocol that a key belongs to, given as an annotation of its field.

    A key without the annotation inherits the part of its section. Top-level keys default to `TEST`.
    """

    TEST = "test"  # references, structures and definitions, which comparable results must share
    MODEL = "model"  # how one model's files are read and processed
    ANALYSIS = "analysis"  # how the scores are aggregated, gated and reported


class Section(BaseModel):
    """Base class of protocol sections: immutable, and rejecting unknown keys, NaN and infinity."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        defer_build=True,  # workers receive finished protocols and need no validators
    )


class SparseSection(Section):
    """A section whose serialized form omits the keys that are None."""

    @model_serializer(mode="wrap")
    def _omit_none_values(self, serialize: Any) -> Any:
        return {key: value for key, value in serialize(self).items() if value is not None}


def _normalize_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _reject_boolean(value: Any) -> Any:
    """Return `value`, or raise `ValueError` if it is a bool."""
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}.")
    return value


def ensure_list(value: Any) -> Any:
    """Return `value` if it is a list or tuple, and otherwise `[value]`."""
    return value if isinstance(value, list | tuple) else [value]


def build_union_validator(expected: str) -> WrapValidator:
    """Return a validator that replaces pydantic's per-type errors with one that names `expected`."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValueError:
            raise ValueError(f"should be {expected}, not {value!r:.60}.") from None

    return WrapValidator(validate)


AnyCase = BeforeValidator(_normalize_case)  # strips and lowercases a string
OneOrMore = BeforeValidator(ensure_list)  # accepts a single value in place of a list
Number = Annotated[float, BeforeValidator(_reject_boolean)]
Integer = Annotated[int, BeforeValidator(_reject_boolean)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
# A string that may be written as an integer, as YAML parses a name such as 1.
Text = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value)]
