import resource
from contextlib import closing

import apsw
import pytest

from ccformer.common.errors import UserError
from ccformer.store import Event, StoreUnavailable, open_store


class QuotaVfs(apsw.VFS):
    """Becomes the default VFS, and fails a write as a disk with `capacity_bytes` would."""

    def __init__(self, directory):
        super().__init__("quota", "", makedefault=True)
        self.directory, self.capacity_bytes = directory, 2**62

    def get_used_bytes(self):
        return sum(path.stat().st_size for path in self.directory.iterdir())

    def xOpen(self, name, flags):
        return QuotaFile(self, name, flags)


class QuotaFile(apsw.VFSFile):
    def __init__(self, vfs, name, flags):
        super().__init__("unix", name, flags)
        self._vfs = vfs

    def xWrite(self, data, offset):
        growth = offset + len(data) - self.xFileSize()
        if growth > 0 and self._vfs.get_used_bytes() + growth > self._vfs.capacity_bytes:
            raise apsw.FullError("database or disk is full")
        super().xWrite(data, offset)


@pytest.fixture
def quota(tmp_path):
    vfs = QuotaVfs(tmp_path)
    yield vfs
    vfs.unregister()


def count_events(store, user="u"):
    return sum(map(len, store.scan_events([user])))


def test_the_bundled_sqlite_has_the_wal_reset_fix():
    assert tuple(map(int, apsw.sqlite_lib_version().split("."))) >= (3, 51, 3)


def test_a_file_that_is_not_a_store_is_named(tmp_path):
    (tmp_path / "store.db").write_text("user_id,item_id\n" * 100)
    with pytest.raises(UserError, match=r"store\.db.*not a database"):
        open_store(tmp_path)


def test_a_deleted_file_fails_the_health_check(tmp_path):
    with open_store(tmp_path) as store:
        store.check_health()
        (tmp_path / "store.db").unlink()
        with pytest.raises(StoreUnavailable, match="deleted or replaced"):
            store.check_health()


def test_a_failed_write_changes_nothing_and_succeeds_once_there_is_space(tmp_path):
    events = [Event("u", "i", n) for n in range(4000)]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with open_store(tmp_path) as store:
        store.add_events(events[:1])
        wal_bytes = (tmp_path / "store.db-wal").stat().st_size
        resource.setrlimit(resource.RLIMIT_FSIZE, (wal_bytes + 20_000, limits[1]))
        try:
            with pytest.raises(StoreUnavailable):
                store.add_events(events)
            assert count_events(store) == 1
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        store.add_events(events)
        assert count_events(store) == 4000


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_erasure_uses_the_reserve_on_a_full_disk(tmp_path, quota):
    with open_store(tmp_path) as store:
        store.add_events([Event(user, user, n) for n in range(500) for user in ("u", "<erased>")])
        quota.capacity_bytes = quota.get_used_bytes()
        with pytest.raises(StoreUnavailable, match="full"):
            store.add_events([Event("u", "i", 1000)])
        store.erase_user("<erased>")
        assert count_events(store) == 500
        assert b"<erased>" not in b"".join(path.read_bytes() for path in tmp_path.iterdir())


def test_a_held_write_lock_times_out_writes_and_not_reads(tmp_path):
    with open_store(tmp_path) as store, closing(apsw.Connection(store.location)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreUnavailable, match="locked"):
            store.backend.write(lambda _: None, timeout=0.05)
        with open_store(tmp_path) as second_store:
            assert count_events(second_store) == 0
        other.execute("ROLLBACK")
        assert store.add_events([Event("u", "i", 1)]) == 1
