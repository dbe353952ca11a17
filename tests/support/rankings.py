"""Synthetic events, and comparisons of /v1/rank responses."""

import pytest

START_TIME = 1_700_000_000
REQUEST_TIME = START_TIME + 10 * 86_400
"""An `at` for responses that are compared. Without one, item counters lag and the clock moves."""
ITEM_IDS = [f"i{n}" for n in range(20)]


def make_history(count, start=START_TIME):
    actions = ([], ["click"], ["click", "like"])
    return [
        {"item_id": f"i{n * 7 % 200}", "timestamp": start + 60 * n, "actions": actions[n % 3]}
        for n in range(count)
    ]


def make_events(user_id, count, start=START_TIME):
    return [event | {"user_id": user_id} for event in make_history(count, start)]


def get_item_ids(response):
    return [item["item_id"] for item in response["items"]]


def get_scores(response):
    items = response["items"]
    return {(i["item_id"], task): score for i in items for task, score in i["scores"].items()}


def have_equal_scores(left, right, tolerance=1e-5):
    return get_scores(left) == pytest.approx(get_scores(right), abs=tolerance, rel=0)
