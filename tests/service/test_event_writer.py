import threading
from contextlib import closing, contextmanager

import pytest

from ccformer.common.errors import OverloadedError, UserError
from ccformer.service import event_writer
from ccformer.service.event_writer import EventWriter
from ccformer.store import Event, open_store


@pytest.fixture
def store(tmp_path):
    with open_store(tmp_path) as store:
        store.add_actions(["click"])
        yield store


@contextmanager
def open_blocked_writer(store, transaction_sizes):
    """Yield a writer that is inside a commit until the block ends, so that writes queue up."""
    add_events, is_blocked, is_released = store.add_events, threading.Event(), threading.Event()

    def add_events_when_released(events):
        is_blocked.set()
        is_released.wait()
        transaction_sizes.append(len(events))
        return add_events(events)

    store.add_events = add_events_when_released
    with closing(EventWriter(store)) as writer:
        writer.submit([Event("first", "a", 1)])
        is_blocked.wait()
        try:
            yield writer
        finally:
            is_released.set()


def test_queued_writes_share_a_transaction_and_close_drains_them(store):
    with open_blocked_writer(store, transaction_sizes := []) as writer:
        futures = [writer.submit([Event(f"u{n}", "a", t) for t in range(n)]) for n in (1, 0, 3)]
        assert not futures[0].cancel()
    assert [future.result(0) for future in futures] == [1, 0, 3]
    assert transaction_sizes == [1, 4]
    with pytest.raises(OverloadedError):
        writer.submit([Event("u", "a", 1)])


def test_each_write_of_a_group_has_its_own_result(store):
    store.erase_user("erased")
    with open_blocked_writer(store, []) as writer:
        valid = writer.submit([Event("u1", "a", 1)])
        invalid = writer.submit([Event("u2", "a", 1), Event("u2", "b", 1, ["unregistered"])])
        partial = writer.submit([Event("u3", "a", 1), Event("erased", "a", 1)])
    assert (valid.result(), partial.result()) == (1, 1)
    assert isinstance(invalid.exception(), UserError)
    assert invalid.exception().field == "events.1.actions"
    assert [len(store.list_user_events(user)[0]) for user in ("u1", "u2", "u3")] == [1, 0, 1]


def test_a_full_queue_rejects_writes(store, monkeypatch):
    monkeypatch.setattr(event_writer, "MAX_QUEUED_EVENTS", 2)
    with open_blocked_writer(store, []) as writer:
        writer.submit([Event("u", "a", 1), Event("u", "a", 2)])
        with pytest.raises(OverloadedError, match="2 events are waiting"):
            writer.submit([Event("u", "a", 3)])
    assert len(store.list_user_events("u")[0]) == 2
