"""The text of a JSON result file."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

# `to_json` spells some floats differently from `repr`. With indentation, only a number ends a line
# without a quote or bracket. Each pattern starts with a literal, which `re` finds quickly.
_SHORT_EXPONENT = re.compile(r"e(?:-\d|\d+)(?=,?\n)")
_SMALL_DECIMAL = re.compile(r"0\.0000(?<=[ -]0\.0000)\d+(?=,?\n)")
_UNESCAPED_TEXT = re.compile(r"[^\x00-\x7e]+")


def format_json(encoded: Mapping[str, Any]) -> str:
    """Return the text of `json.dumps(encoded, indent=1)` and a newline, in a tenth of its time.

    Raises ValueError for NaN or infinity.
    """
    # `to_json` rejects the surrogates of an undecodable file name, and accepts NaN and infinity.
    with suppress(PydanticSerializationError):
        text = to_json(encoded, indent=1).decode()
        if "NaN" not in text and "Infinity" not in text:
            text = _SHORT_EXPONENT.sub(lambda match: f"e{int(match[0][1:]):+03}", text)
            text = _SMALL_DECIMAL.sub(lambda match: repr(float(match[0])), text)
            if not text.isascii() or "\x7f" in text:
                text = _UNESCAPED_TEXT.sub(lambda match: json.dumps(match[0])[1:-1], text)
            return text + "\n"
    return json.dumps(encoded, indent=1, allow_nan=False) + "\n"
