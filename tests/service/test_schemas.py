import json
import subprocess
import sys
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from pydantic.json_schema import models_json_schema

from ccformer.common.time_utils import from_datetime
from ccformer.features.values import parse_timestamp
from ccformer.service import schemas
from ccformer.service.schemas import EventsWrite, ItemsWrite, RankRequest, RecommendRequest


def parse_event(**fields):
    event = {"user_id": "u", "item_id": "a", "actions": []} | fields
    return EventsWrite.model_validate_json(json.dumps({"events": [event]})).events[0]


def get_error_field(model, **fields):
    with pytest.raises(ValidationError) as raised:
        model.model_validate_json(json.dumps(fields))
    return ".".join(map(str, raised.value.errors()[0]["loc"]))


@pytest.mark.parametrize("placeholder", ["undefined", "null", "", "-1", None])
def test_placeholder_request_id_is_absent(placeholder):
    assert parse_event(request_id=placeholder)["request_id"] is None
    history = [{"item_id": "a", "timestamp": 1.7e9, "actions": [], "request_id": placeholder}]
    assert RecommendRequest(history=history).history[0]["request_id"] is None


@pytest.mark.parametrize("placeholder", ["undefined", "null", "[object Object]"])
def test_placeholder_id_is_rejected_in_writes_and_anonymous_in_rankings(placeholder):
    for field in ("user_id", "item_id"):
        with pytest.raises(ValidationError, match="placeholder"):
            parse_event(**{field: placeholder})
    request = RankRequest(user_id=placeholder, candidates=[placeholder])
    assert (request.user_id, request.candidates) == (None, [placeholder])


@pytest.mark.parametrize("timestamp", [20270105, "20270105", "26-05-01", "01/02/2026", True, {}])
def test_ambiguous_timestamp_is_rejected(timestamp):
    event = {"user_id": "u", "item_id": "a", "actions": [], "timestamp": timestamp}
    assert get_error_field(EventsWrite, events=[event]) == "events.0.timestamp"
    assert get_error_field(RecommendRequest, at=timestamp) == "at"


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    st.integers(10**9, 17 * 10**8)
    | st.integers(10**12, 17 * 10**11)
    | st.floats(1e9, 1.7e9)
    | st.datetimes(datetime(2000, 1, 1), datetime(2100, 1, 1)).flatmap(
        lambda moment: st.sampled_from(["", "Z", "+05:30", "-08:00"]).map(
            moment.isoformat().__add__
        )
    )
)
def test_timestamps_follow_the_rules_for_files(timestamp):
    assert from_datetime(parse_event(timestamp=timestamp)["timestamp"]) == parse_timestamp(
        timestamp
    )


@pytest.mark.parametrize(
    ("fields", "expected_field"),
    [
        ({"filter": {"price": {"le": 5}}}, "filter.price.le"),
        ({"filter": {"price": {}}}, "filter.price"),
        ({"filter": {"price": {"lt": [1]}}}, "filter.price.lt"),
        ({"filter": {"price": None}}, "filter.price"),
        ({"filter": {"genres": ["drama"]}}, "filter.genres"),
        ({"filter": {"genres": {"in": "drama"}}}, "filter.genres.in"),
        ({"exclude": {"bought": True}}, "exclude.bought"),
        ({"max_per": {"category": 0}}, "max_per.category"),
        ({"top_k": 10_001}, "top_k"),
        ({"candidates": ["a"]}, "candidates"),
    ],
)
def test_invalid_recommend_field_is_named(fields, expected_field):
    assert get_error_field(RecommendRequest, **fields) == expected_field


@pytest.mark.filterwarnings("error")
def test_request_survives_a_json_round_trip():
    request = RecommendRequest(
        at=datetime(2026, 5, 1, tzinfo=UTC),
        top_k=None,
        filter={"in_stock": True, "price": {"lte": 50}, "genres": {"in": ["drama", 7]}},
        exclude={"seen": False},
    )
    assert request.top_k == 20
    assert RecommendRequest.model_validate_json(request.model_dump_json()) == request


def test_only_a_list_of_numbers_may_have_the_length_of_a_vector():
    assert ItemsWrite(items=[{"item_id": "a", "features": {"vector": [0.5] * 4096}}])
    for value in ([0.5] * 4097, ["tag"] * 1001):
        items = [{"item_id": "a", "features": {"x": value}}]
        assert get_error_field(ItemsWrite, items=items) == "items.0.features.x"


def test_openapi_schema_names_are_stable():
    models = (schemas.RankResponse, schemas.WriteResponse, schemas.UserResponse)
    models += (schemas.ModelsResponse, schemas.ErrorResponse)
    definitions = models_json_schema([(model, "serialization") for model in models])[1]["$defs"]
    expected = {"RankReply", "Written", "UserReply", "HeldEvent", "ModelsReply", "Problem"}
    assert expected | {"ErrorReply"} <= set(definitions)


def test_importing_schemas_loads_no_engine():
    code = "import sys, ccformer.service.schemas; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "scipy", "numba", "ccformer.runtime", "ccformer.store"} & set(modules)


@settings(max_examples=2000)
@given(st.integers(10**9, 19 * 10**8), st.text("0123456789", min_size=1, max_size=7), st.booleans())
def test_fractional_epoch_seconds_are_parsed_as_in_files(seconds, digits, is_text):
    value = f"{seconds}.{digits}" if is_text else float(f"{seconds}.{digits}")
    request = RankRequest.model_validate_json(json.dumps({"candidates": [], "at": value}))
    assert from_datetime(request.at) == parse_timestamp(value)
