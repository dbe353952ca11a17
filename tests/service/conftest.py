import shutil
from types import SimpleNamespace

import pytest

from ccformer.features.spec import Feature
from ccformer.store import open_store
from support.server import Server
from support.versions import ACTIONS, export_random_version, make_item_features, make_user_features


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """Two versions of ccformer that differ in tasks, actions and features, and a DLRM."""
    home = tmp_path_factory.mktemp("exported")
    first = export_random_version(home)
    second = export_random_version(
        home,
        tasks=("like", "click"),
        actions=("like", "click"),
        sees_ignored=False,
        features=(Feature(name="price", kind="number", edges=(5, 25)),),
        seed=1,
    )
    dlrm = export_random_version(home, name="dlrm", model="dlrm")
    return SimpleNamespace(home=home, first=first.version, second=second.version, dlrm=dlrm.version)


@pytest.fixture(scope="session")
def new_home(exported, tmp_path_factory):
    """Creates a home with the first version live, and with features for items and users."""

    def create_home(store_url=None, with_dlrm=False):
        home = tmp_path_factory.mktemp("home")
        shutil.copytree(exported.home / "models", home / "models")
        with open_store(home, store_url) as store:
            store.add_actions([*ACTIONS, "hide"])
            store.import_items((f"i{n}", make_item_features(n)) for n in range(200))
            store.import_users((f"u{n}", make_user_features(n)) for n in range(50))
            store.promote_version("ccformer", exported.first)
            if with_dlrm:
                store.promote_version("dlrm", exported.dlrm)
        return home

    return create_home


@pytest.fixture(scope="session")
def serve():
    """Starts a single-process server on the default engine."""

    def start_server(home, *options, **keywords):
        return Server(home, "--threads", 2, "--workers", 1, *options, **keywords)

    return start_server


@pytest.fixture(scope="session")
def server(serve, new_home):
    """Shared by many tests, so each test uses its own user IDs."""
    with serve(new_home(with_dlrm=True)) as running_server:
        yield running_server
