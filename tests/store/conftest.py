import pytest

from ccformer.store import open_store
from ccformer.store.events import bulk, deletion, pages, writer
from support.stores import RedisClusterNodes, RedisServer


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    with RedisClusterNodes(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def redis_url(shared_redis):
    shared_redis.client.flushall()
    return shared_redis.url


@pytest.fixture
def cluster_url(shared_cluster):
    shared_cluster.flush()
    return shared_cluster.url


@pytest.fixture(params=["sqlite", "redis", "cluster"])
def url(request):
    return None if request.param == "sqlite" else request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def store(tmp_path, url):
    with open_store(tmp_path, url) as store:
        store.add_actions(["click", "like", "share"])
        yield store


@pytest.fixture
def tiny_pages(monkeypatch):
    """Makes a hundred events fill pages and index pages, and a bulk job take many steps."""
    for module, name, size in [
        (pages, "HEAD_ROWS", 3),
        (pages, "PAGE_EVENTS", 4),
        (pages, "INDEX_FANOUT", 8),
        (pages, "RECENT_PAGES", 2),
        (writer, "STEP_ROWS", 40),
        (writer, "STEP_USERS", 2),
        (deletion, "STEP_PAGES", 3),
        (bulk, "BATCH_ROWS", 50),
        (bulk, "_DELETION_STEP_EVENTS", 20),
    ]:
        monkeypatch.setattr(module, name, size)
