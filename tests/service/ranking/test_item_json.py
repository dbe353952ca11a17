import json

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ccformer.service.ranking.item_json import serialize_items

TEXT = st.text('a,"\\\n ]:é😀\0', max_size=6)
FLOATS = st.floats(width=32, allow_nan=False, allow_infinity=False)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.lists(TEXT, max_size=3, unique=True), st.data())
def test_serialized_items_parse_to_the_input(tasks, data):
    item = {"item_id": TEXT, "score": FLOATS, "known": st.booleans()}
    item["scores"] = st.fixed_dictionaries(dict.fromkeys(tasks, FLOATS))
    items = data.draw(st.lists(st.fixed_dictionaries(item), max_size=5))
    scores = np.array([[i["scores"][task] for task in tasks] for i in items], np.float32)
    body = serialize_items(
        [i["item_id"] for i in items],
        np.array([i["score"] for i in items], np.float32),
        scores.reshape(len(items), len(tasks)),
        np.array([i["known"] for i in items], np.bool_),
        tuple(tasks),
    )
    assert json.loads(b"[%b]" % body, parse_float=lambda text: float(np.float32(text))) == items
