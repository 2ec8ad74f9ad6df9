"""The protocol's `metadata` section: the user's own labels of a run, such as a commit or an epoch."""

import re
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BeforeValidator

METADATA = "metadata"
MAX_KEY_COUNT = 100
MAX_VALUE_LENGTH = 1000


def _validate_key(key: str) -> str:
    if not re.fullmatch(r"\w[\w./-]{0,63}", key):
        raise ValueError(
            f"{key!r:.80} is not a valid key. Use up to 64 letters, digits and '_./-', as in epoch."
        )
    return key


def _convert_to_text(value: Any) -> str:
    """Return the scalar `value` as one line of text. Raises `ValueError` for any other value."""
    if not isinstance(value, str | int | float | np.generic):
        raise ValueError(f"should be one text or number, not {value!r:.60}.")
    text = str(value).strip()
    if len(text) > MAX_VALUE_LENGTH or not text.isprintable():
        raise ValueError(
            f"should be one line of at most {MAX_VALUE_LENGTH:,} printable characters, not "
            f"{text!r:.60}."
        )
    return text


def _validate_key_count(metadata: dict[str, str]) -> dict[str, str]:
    if len(metadata) > MAX_KEY_COUNT:
        raise ValueError(f"has {len(metadata):,} keys. Keep at most {MAX_KEY_COUNT}.")
    return metadata


# Values are text, because a commit such as 0123456 or 1e10 would not survive as a number.
Metadata = Annotated[
    dict[
        Annotated[str, AfterValidator(_validate_key)],
        Annotated[str, BeforeValidator(_convert_to_text)],
    ],
    BeforeValidator(lambda section: {} if section is None else section),
    AfterValidator(_validate_key_count),
]
