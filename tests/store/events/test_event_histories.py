"""The store against a slow reference implementation of the rules for events and histories."""

import random
from itertools import combinations

import numpy as np
import pytest

from ccformer.features.history import HistoryRule
from ccformer.features.ids import hash_id
from ccformer.store import ANY_ACTION, Event, EventBatch, ImportCounts
from ccformer.store.events import reader

pytestmark = pytest.mark.usefixtures("tiny_pages")

ACTIONS = ("click", "like", "share")
USERS = ("007", "a/b", "NA")
RULES = [
    HistoryRule(32, ACTIONS, sees_ignored=True),
    HistoryRule(48, ("like", "click"), sees_ignored=False),
    HistoryRule(8, ("share", "unregistered"), sees_ignored=False),
    HistoryRule(8, ("like",), sees_ignored=True),
    HistoryRule(512, ACTIONS, sees_ignored=True),
]


def parametrize_seeds(sqlite_count):
    """The event logic is shared by the backends, so the slowest one gets a single seed."""
    cases = [("sqlite", seed) for seed in range(sqlite_count)] + [("cluster", sqlite_count)]
    return pytest.mark.parametrize(("url", "seed"), cases, indirect=["url"])


def generate_log(rng, size=400):
    """Return rows with ties, duplicates, and feedback that is late or joins two events."""
    log, time_span = [], rng.choice([20, 300, 3000])
    for _ in range(size):
        user, item = rng.choices(USERS, [8, 2, 0.2])[0], f"i{rng.randrange(40)}"
        time, request = rng.randrange(time_span), rng.choice([None, f"r{rng.randrange(60)}"])
        if log and rng.random() < 0.4:
            earlier = rng.choice(log)
            user, item = earlier[:2]
            time = earlier.time + rng.choice([0, 0, 1, time_span // 50, rng.randrange(time_span)])
            request = rng.choice([earlier.request_id, earlier.request_id, request])
        actions = rng.sample(ACTIONS, rng.choice([0, 0, 1, 1, 2]))
        context = rng.choice([None, {"tab": "1"}, {"tab": "2"}, {"page": "x\n"}])
        log.append(Event(user, item, time, actions, request, context, rng.choice([None, 1.5, 4.0])))
    return log


def deduplicate_rows(log):
    """Return one row for each user, item, time and request."""
    duplicates = {}
    for row in log:
        duplicates.setdefault((*row[:3], row.request_id), []).append(row)
    return [
        rows[0]._replace(
            actions=[name for name in ACTIONS if any(name in row.actions for row in rows)],
            context=dict(sorted(p for row in rows for p in (row.context or {}).items())) or None,
            value=max((row.value for row in rows if row.value), default=None),
        )
        for rows in duplicates.values()
    ]


def build_reference_events(log, user):
    """Return each event's rows, in history order."""
    events = []
    for row in (row for row in deduplicate_rows(log) if row.user_id == user):
        joined = [
            event
            for event in events
            if event[0].item_id == row.item_id
            and any(row.time == r.time or (row.request_id or 0) == r.request_id for r in event)
        ]
        events = [event for event in events if event not in joined]
        events.append(sorted([row, *(r for event in joined for r in event)], key=lambda r: r.time))
    return sorted(events, key=lambda event: (event[0].time, hash_id(event[0].item_id)))


def build_reference_history(events, rule, cutoff_time, expired_before=0):
    history = []
    for rows in events:
        past_rows = [row for row in rows if cutoff_time is None or row.time < cutoff_time]
        flags = [any(name in row.actions for row in past_rows) for name in rule.actions]
        if any(flags) or (rule.sees_ignored and any(not row.actions for row in past_rows)):
            history.append((hash_id(rows[0].item_id), rows[0].time, flags))
    while len(history) > rule.length - 1:
        history = history[max(1, rule.length // 16) :]
    return [event for event in history if event[1] >= expired_before]


def build_reference_rows(events):
    def get_sort_key(row):
        return row.time, hash_id(row.request_id) if row.request_id else 0

    return [row for rows in events for row in sorted(rows, key=get_sort_key)]


def read_history(store, user, rule, cutoff_time=None):
    columns = store.read_user(user, rule, cutoff_time).history
    return list(zip(*(column.tolist() for column in columns), strict=True))


def build_batch(rows):
    names = ACTIONS[::-1]
    users, items, times, actions, *optional = zip(*rows, strict=True)
    masks = [sum(1 << names.index(name) for name in row_actions) for row_actions in actions]
    return EventBatch(names, users, items, np.array(times), np.array(masks), *optional)


def write_log(store, log, rng):
    """Write nearly in order or shuffled, live or imported, in any batch size, with retries."""
    jitter = rng.choice([0, 10, 10_000])
    pending = sorted(log, key=lambda row: row.time + rng.uniform(0, jitter))
    while pending:
        size = rng.choice([1, 1, 2, 3, 5, 5, 60])
        rows, pending = pending[:size], pending[size:]
        if rng.random() < 0.2:
            rows += rng.sample(log, 2)
        if rng.random() < 0.3:
            store.import_events([build_batch(rows)])
        else:
            store.add_events(rows)


def scan_rows(store, users=None):
    return [row for batch in store.scan_events(users) for row in batch.to_events()]


def paginate_rows(store, user, limit):
    rows, cursor = store.list_user_events(user, limit=limit)
    while cursor:
        page, cursor = store.list_user_events(user, cursor, limit)
        assert page
        rows += page
    return rows[::-1]


def assert_matches_reference(store, log, users, rng):
    all_rows = scan_rows(store)
    for user in users:
        events = build_reference_events(log, user)
        for rule in RULES:
            for cutoff_time in (None, 0, *(row.time for row in rng.sample(log, 4))):
                expected = build_reference_history(events, rule, cutoff_time)
                assert read_history(store, user, rule, cutoff_time) == expected
        rows = build_reference_rows(events)
        assert [row for row in all_rows if row.user_id == user] == rows
        assert scan_rows(store, [user, user]) == rows
        assert paginate_rows(store, user, rng.choice([1, 7, 100])) == rows
        event_times = [time for batch in store.scan_events([user]) for time in batch.event_times]
        assert event_times == [event[0].time for event in events for _ in event]


@parametrize_seeds(6)
def test_result_is_independent_of_order_write_path_and_retries(store, seed):
    rng = random.Random(seed)
    log = generate_log(rng)
    write_log(store, log, rng)
    assert_matches_reference(store, log, (*USERS, "unknown"), rng)


@parametrize_seeds(3)
def test_deleting_a_time_range_equals_never_writing_it(store, seed):
    rng = random.Random(seed)
    log = deduplicate_rows(generate_log(rng))
    write_log(store, log, rng)
    for user_ids in ([USERS[0]], None):
        start, end = sorted(row.time for row in rng.sample(log, 2))
        deleted = [r for r in log if start <= r.time <= end and r.user_id in (user_ids or USERS)]
        assert store.delete_events(user_ids, start, end) == len(deleted)
        assert_matches_reference(store, [row for row in log if row not in deleted], USERS, rng)
        write_log(store, deleted * 2, rng)
        assert_matches_reference(store, log, USERS[:1], rng)


@parametrize_seeds(3)
def test_merging_users_equals_writing_under_the_target_id(store, seed):
    rng = random.Random(seed)
    log, (source, target, other) = generate_log(rng), USERS
    write_log(store, log[:300], rng)
    assert store.merge_users(source, target)
    write_log(store, log[300:], rng)
    log = [row._replace(user_id=target) if row.user_id == source else row for row in log]
    assert_matches_reference(store, log, (target, other), rng)
    assert {row.user_id for row in scan_rows(store)} <= {target, other}
    assert read_history(store, source, RULES[0]) == read_history(store, target, RULES[0])


@parametrize_seeds(3)
def test_expiry_removes_old_events_and_preserves_the_window_position(store, seed):
    rng = random.Random(seed)
    log = generate_log(rng)
    write_log(store, log, rng)
    events = {user: build_reference_events(log, user) for user in USERS}
    start_times = sorted(rows[0].time for user in USERS for rows in events[user])

    removed_count = 0
    thresholds = [*start_times[:: len(start_times) // 6], start_times[-3], start_times[-1] + 1]
    for before in sorted(thresholds):
        removed_count += store.delete_expired(before)
        assert removed_count == sum(time < before for time in start_times)
        for user in USERS:
            retained = [rows for rows in events[user] if rows[0].time >= before]
            assert scan_rows(store, [user]) == build_reference_rows(retained)
            for rule in RULES:
                expected = build_reference_history(events[user], rule, None, before)
                assert read_history(store, user, rule) == expected
    assert scan_rows(store) == []


def test_acted_items_and_event_item_ids_cover_the_whole_history(store):
    log, user = generate_log(random.Random(1)), USERS[0]
    store.add_events(log)
    for actions, cutoff_time in [(None, None), (["share", "unregistered"], None), (None, 5)]:
        expected = {
            hash_id(row.item_id)
            for row in log
            if row.user_id == user and row.time < (cutoff_time or 10**9)
            if set(row.actions) & set(actions or ACTIONS)
        }
        assert store.list_acted_items(user, actions, cutoff_time).tolist() == sorted(expected)
        state = store.read_user(user, RULES[2], cutoff_time, acted_on=actions or ANY_ACTION)
        assert state.acted_items.tolist() == sorted(expected)
    assert len(store.list_acted_items("unknown")) == len(store.list_acted_items(user, [])) == 0

    events = [rows[0] for rows in build_reference_events(log, user)[::9]]
    times, items = np.array([(e.time, hash_id(e.item_id)) for e in events] + [(10**9, 1)]).T
    assert store.get_event_item_ids(user, times, items) == [*(e.item_id for e in events), None]


def test_acted_items_read_a_bounded_number_of_pages(store, monkeypatch):
    monkeypatch.setattr(reader, "MAX_ACTED_PAGES", 3)
    store.add_events([Event("u", f"i{n}", n, ["click"] * (n < 40)) for n in range(400)])
    assert set(store.list_acted_items("u").tolist()) == {hash_id(f"i{n}") for n in range(28, 40)}


def test_feedback_joins_the_events_that_expiry_retained(store):
    store.add_events([Event("u", f"i{n}", n, [], f"r{n}") for n in range(100)])
    store.delete_expired(50)
    store.add_events([Event("u", "i60", 500, ["like"], "r60"), Event("u", "i9", 501, [], "r9")])
    history = read_history(store, "u", RULES[-1])
    assert [time for _, time, _ in history] == [*range(50, 100), 501]
    assert history[10] == (hash_id("i60"), 60, [False, True, False])


def test_a_late_row_joins_events_in_different_pages(store):
    store.add_events([Event("u", f"i{n}", n) for n in range(200)])
    store.add_events([Event("u", "x", 5, [], "a"), Event("u", "x", 100, ["click"], "b")])
    store.add_events([Event("u", "x", 900, ["like"], "a"), Event("u", "x", 900, [], "b")])
    events = [event for event in read_history(store, "u", RULES[-1]) if event[0] == hash_id("x")]
    assert events == [(hash_id("x"), 5, [True, True, False])]


def test_importing_a_scan_changes_nothing(store):
    store.add_events(generate_log(random.Random(0)))
    rows = scan_rows(store)
    assert store.import_events(list(store.scan_events())) == ImportCounts(unchanged=len(rows))
    assert scan_rows(store) == rows


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "unchanged"),
        ({"context": None}, "unchanged"),
        ({"time": 6}, "added"),
        ({"actions": ["click", "like"]}, "added"),
        ({"context": {"tab": "1", "page": "2"}}, "added"),
        ({"actions": []}, "conflicting"),
        ({"actions": ["like"]}, "conflicting"),
        ({"value": 1.0}, "conflicting"),
        ({"context": {"tab": "2"}}, "conflicting"),
        ({"user_id": "erased"}, "skipped"),
    ],
)
def test_an_import_counts_how_a_row_compares_with_the_stored_one(store, changes, expected):
    row = Event("u", "a", 5, ["click"], "r", {"tab": "1"}, 2.0)
    store.erase_user("erased")
    assert store.import_events([build_batch([row])]) == ImportCounts(added=1)
    counts = store.import_events([build_batch([row._replace(**changes)])])
    assert counts == ImportCounts(**{expected: 1})


def test_the_63rd_action_is_usable(store):
    names = store.add_actions(f"a{n}" for n in range(60))
    pairs = list(combinations(names[-12:], 2))
    store.add_events([Event("u", "i", time, pair) for time, pair in enumerate(pairs)])
    history = read_history(store, "u", HistoryRule(4, ("a59",), sees_ignored=False))
    assert [time for _, time, _ in history] == [n for n, p in enumerate(pairs) if "a59" in p][-3:]
