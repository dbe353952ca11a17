"""A home with millions of items, made without the log that it would take to train on them."""

import shutil
from dataclasses import replace

import numpy as np

from ccformer.common.files import stage_directory
from ccformer.data.simulator import CATEGORIES, TASKS
from ccformer.export.exporter import export_version
from ccformer.features.ids import hash_ids
from ccformer.loadtest.harness.report import print_progress
from ccformer.loadtest.harness.workspace import Workspace
from ccformer.runtime.artifacts.embedding_table import Int8Table
from ccformer.store import open_store
from ccformer.training.config import TrainingConfig
from ccformer.training.dataset.feature_spec import HASHING_DIVISOR
from ccformer.training.trainable_model import TrainableModel


def enlarge_workspace(workspace: Workspace, items: int) -> Workspace:
    """The same users and histories, with more items in the store and in the model."""
    workload = replace(workspace.workload, items=max(items, workspace.workload.items))
    large = replace(workspace, root=workspace.root / "large", workload=workload)
    if not (large.data / "home").exists():
        print_progress(f"storing {workload.items:,} items")
        with stage_directory(large.data / "home") as home:
            shutil.copytree(workspace.data / "home", home, dirs_exist_ok=True)
            with open_store(home) as store:
                store.import_items(
                    (f"i{n}", {"category": CATEGORIES[n % len(CATEGORIES)], "price": n % 100})
                    for n in range(workspace.workload.items, workload.items)
                )
    if not large.versions.list_versions("ccformer"):
        _export_random_weights(workspace, large)
    return large


def _export_random_weights(small: Workspace, large: Workspace) -> None:
    """With a table of the size, and with the fraction of hashed ids, that training would choose."""
    items, config = large.workload.items, TrainingConfig(preset=large.workload.preset)
    pool_rows = -(-items // HASHING_DIVISOR) if items > config.hash_above else 0
    trained = small.open_version().encoder
    group = trained.spec.item.model_copy(update={"pool_rows": pool_rows})
    ranker = TrainableModel.create(
        trained.spec.model_copy(update={"item": group}), len(TASKS), config
    )

    empty = ranker.encoder
    ids = np.array_split(hash_ids(f"i{n}" for n in range(items)), 100)
    keys = np.concatenate(
        [empty.item.list_vocabulary_keys(empty.item.tokenize(p, [{}] * len(p)))[0] for p in ids]
    )
    encoder = empty.extend_vocabulary(keys, np.arange(items) >= (pool_rows or items))
    encoder = encoder.extend_vocabulary(trained.vocabulary.keys)

    shape = encoder.table_row_count, ranker.model.config.width
    values = np.random.default_rng(0).integers(-127, 128, shape, np.int8)
    table = Int8Table(values, np.full(len(values), 1e-3, np.float32))
    # Random weights have no held-out rows, so the server is told which precision to use.
    parts = ranker.model, encoder, table
    export_version(large.versions, "ccformer", *parts, tasks=TASKS, trained_through=0, report={})
