"""`format_json` against the standard library's encoder."""

import json
from math import inf, nan

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from segeval.storage.json_text import format_json

TEXTS = st.text(st.characters(exclude_categories=())) | st.text('0.1e-,\n "\x7f×')
SCALARS = st.none() | st.booleans() | st.integers() | TEXTS
FLOATS = st.floats(allow_nan=False, allow_infinity=False) | st.floats(-1e-3, 1e-3)
VALUES = st.recursive(
    SCALARS | FLOATS, lambda values: st.lists(values) | st.dictionaries(TEXTS, values), max_leaves=8
)


@given(st.dictionaries(TEXTS, VALUES, max_size=4))
@example({"floats": [1e-4, 1e-5, -1.5e-5, 1e-6, 1e-10, 10.00001, 1e15, 1e16, 1e21, 1e100, -0.0]})
@example({"1e-6": "1e-6", " 0.00001": " 0.00001,\n", "text": "é×😀\x7f", "empty": [[], {}]})
@example({"undecodable": "case\udcff.nii"})
@example({"NaN": "Infinity"})
def test_text_equals_that_of_json_dumps(document):
    assert format_json(document) == json.dumps(document, indent=1) + "\n"


@pytest.mark.parametrize("value", [nan, inf, -inf])
def test_non_finite_number_is_rejected(value):
    with pytest.raises(ValueError, match="not JSON compliant"):
        format_json({"mean": [value]})
