import json
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from appliance.protocol import json_text
from appliance.protocol.base import invalid_request
from appliance.protocol.requests import ResponseRequest

TEXT = st.text('",[{\\ a', max_size=6)
JSON = st.recursive(
    TEXT | st.integers() | st.none(),
    lambda inner: st.lists(inner, min_size=1) | st.dictionaries(TEXT, inner, min_size=1),
    max_leaves=12,
)
MANY = 1000


def values_in(data):
    if isinstance(data, dict):
        data = list(data.values())
    return 1 + (sum(map(values_in, data)) if isinstance(data, list) else 0)


@given(JSON, st.integers(1, 40))
def test_values_are_counted_and_punctuation_in_strings_is_not(data, slice_bytes):
    with patch.object(json_text, "_SLICE_BYTES", slice_bytes):
        assert json_text.count_values(json.dumps(data).encode()) == values_in(data)


@pytest.mark.parametrize(
    "fields",
    [
        {"input": [0] * MANY},
        {"input": [{"role": "user", "content": [0] * MANY}]},
        {"input": [{"role": "user", "content": [{"type": "x" * 10**5}]}]},
        {"logit_bias": {f"x{number}": 0 for number in range(MANY)}},
        {"metadata": dict.fromkeys(map(str, range(MANY)), 0)},
        {"metadata": {"x" * 10**5: ""}},
    ],
    ids=range(6),
)
def test_a_refusal_does_not_grow_with_what_is_wrong(fields):
    with pytest.raises(ValidationError) as caught:
        ResponseRequest.model_validate({"model": "m", "input": "x", **fields})
    assert caught.value.error_count() == 1
    assert len(invalid_request(caught.value).detail) < 1000
