import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layerwise.json_limits import check_json
from layerwise.schema import Mismatch

TEXTS = st.text('"\\[]{},é', max_size=5)
VALUES = st.recursive(TEXTS | st.none(), lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=20)


def measure(value):
    """The depth, and the longest list."""
    if not isinstance(value, list | dict):
        return 0, 0
    depths, lengths = zip((0, 0), *map(measure, value.values() if isinstance(value, dict) else value), strict=True)
    return 1 + max(depths), max(len(value) * isinstance(value, list), *lengths)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(VALUES, min_size=2, max_size=4), st.integers(1, 40))
def test_limits_are_exact_wherever_the_text_is_cut(value, size):
    text, (depth, length) = json.dumps(value, ensure_ascii=False).encode(), measure(value)
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    check_json(pieces, depth, length)
    with pytest.raises(Mismatch, match="nested deeper"):
        check_json(pieces, depth - 1)
    with pytest.raises(Mismatch, match="entries"):
        check_json(pieces, depth, length - 1)
