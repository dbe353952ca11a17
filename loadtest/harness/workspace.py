"""The benchmark's directory: a simulated home and its models, made once and copied for each run."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ccformer.loadtest.baselines import environments
from ccformer.loadtest.harness.servers import Server, split_cores
from ccformer.runtime.artifacts.repository import Version, VersionRepository
from ccformer.store import open_store

MODELS = ("ccformer", "dlrm", "dlrm-kaggle")
PLAIN_MODEL = "plain"
"""CCFormer without live counters and titles, to measure what those inputs cost."""


@dataclass(frozen=True, kw_only=True)
class Workload:
    preset: str = "standard"
    items: int = 100_000
    users: int = 400
    events: tuple[int, int] = (1_024, 4_096)
    """The minimum and maximum that a user has stored."""
    candidates: int = 200


@dataclass
class Workspace:
    root: Path
    workload: Workload
    cores: list[int]
    """All allowed cores. Servers are pinned to the first by default."""
    scratch: Path
    servers: ExitStack = field(default_factory=ExitStack)

    @classmethod
    @contextmanager
    def open(cls, root: Path, workload: Workload) -> Iterator["Workspace"]:
        """Every server that it starts is stopped on exit."""
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as scratch, split_cores() as cores:
            workspace = cls(root.resolve(), workload, cores, Path(scratch).resolve())
            with workspace.servers:
                yield workspace

    @property
    def data(self) -> Path:
        """The log, and a home whose store holds it. Every preset shares them."""
        sizes = self.workload.items, self.workload.users, *self.workload.events
        return self.root / "-".join(map(str, ("data", *sizes)))

    @property
    def versions(self) -> VersionRepository:
        return VersionRepository(self.data / self.workload.preset)

    def get_unoptimized_graph_path(self, model: str) -> Path:
        return self.data / self.workload.preset / f"{model}.onnx"

    def open_version(self, model: str = "ccformer") -> Version:
        return self.versions.open(model, self.versions.list_versions(model)[-1])

    def start_server(self, models: list[str], *options: str, cores: Sequence[int] = ()) -> Server:
        """Our server, on a copy of the store, so that every run starts from the same state."""
        home = Path(tempfile.mkdtemp(dir=self.scratch))
        shutil.copytree(self.data / "home", home, dirs_exist_ok=True)
        (home / "models").symlink_to(self.versions.root)
        with open_store(home) as store:
            for model in models:
                store.promote_version(model, self.versions.list_versions(model)[-1])
        return self.register_server(Server.start_ccformer(home, cores or self.cores[:1], *options))

    def start_baseline_server(
        self, name: str, precision: str, graph: Path | None = None, cores: Sequence[int] = ()
    ) -> Server:
        root, directory = self.root / "peers", Path(tempfile.mkdtemp(dir=self.scratch))
        environments.install_environment(name, root)
        graph = graph or self.get_unoptimized_graph_path("ccformer")
        return self.register_server(
            environments.start_baseline_server(
                name, root, graph, precision, directory, cores or self.cores[:1]
            )
        )

    def register_server(self, server: Server) -> Server:
        self.servers.callback(server.close)
        return server
