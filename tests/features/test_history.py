import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ccformer.features.events import make_rows, merge_rows
from ccformer.features.history import HistoryRule

ACTION_NAMES = ["click", "new", "like"]
RULE = HistoryRule(64, ("like", "click"), sees_ignored=True)
CLICK, NEW, LIKE = 1, 2, 4

logs = st.lists(st.tuples(*(st.integers(0, maximum) for maximum in (2, 9, 4, 7))), max_size=30)


def merge_log(log):
    """Each row of a log is (item, time, request, actions)."""
    return merge_rows(make_rows(*np.array(log, np.int64).reshape(-1, 4).T)).rows


def list_events(history):
    return list(zip(history.times, history.items, *history.actions.T, strict=True))


def build_literal_history(log, rule, cutoff):
    groups = []
    for row in log:
        item, time, request, _ = row
        joined = [
            group
            for group in groups
            if any(i == item and (t == time or r == request != 0) for i, t, r, _ in group)
        ]
        groups = [g for g in groups if g not in joined] + [[row, *(r for g in joined for r in g)]]
    events = []
    for group in groups:
        masks = {}
        for _, time, request, actions in group:
            if time < cutoff:
                masks[time, request] = masks.get((time, request), 0) | actions
        known = [m for m in masks.values() if m & (CLICK | LIKE) or (rule.sees_ignored and not m)]
        if known:
            actions = (any(m & bit for m in known) for bit in (LIKE, CLICK))
            events.append((min(row[1] for row in group), group[0][0], *actions))
    return sorted(events)


@given(logs, st.integers(0, 10), st.booleans(), st.randoms())
def test_a_history_is_the_literal_one_in_any_arrival_order(log, cutoff, sees_ignored, random):
    rule = HistoryRule(64, RULE.actions, sees_ignored)
    retried = random.sample(log * 2, 2 * len(log))
    assert list_events(
        rule.build_history(merge_log(retried), ACTION_NAMES, cutoff)
    ) == build_literal_history(log, rule, cutoff)


def test_late_feedback_shows_only_after_it_arrived():
    rows = merge_log([(5, 1000, 9, 0), (5, 1030, 9, LIKE)])
    assert list_events(RULE.build_history(rows, ACTION_NAMES, 1000)) == []
    assert list_events(RULE.build_history(rows, ACTION_NAMES, 1030)) == [(1000, 5, False, False)]
    assert list_events(RULE.build_history(rows, ACTION_NAMES, 1031)) == [(1000, 5, True, False)]


def test_a_long_chain_of_rows_is_one_event():
    chain = [(1, step // 2, (step + 1) // 2 + 1, 0) for step in range(20_000)]
    assert set(merge_log(chain)["event_time"]) == {0}


def test_users_never_merge():
    rows = make_rows([1, 1], [10, 20], 7, CLICK)
    assert merge_rows(rows, np.array([1, 2])).rows["event_time"].tolist() == [10, 20]


@pytest.mark.parametrize("count", [0, 1, 7, 8, 9, 63, 64, 67, 68, 192])
def test_the_window_moves_in_steps(count):
    rows = merge_log([(n, n, 0, CLICK) for n in range(count)])
    dropped = math.ceil(max(0, count - 63) / 4) * 4
    assert RULE.build_history(rows, ACTION_NAMES).times.tolist() == list(range(dropped, count))
    older = max(0, count - 63)
    assert RULE.build_history(rows[older:], ACTION_NAMES, older=older).times.tolist() == list(
        range(dropped, count)
    )
