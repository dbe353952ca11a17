"""Model versions with random weights, for tests that need no learning."""

import shutil

import numpy as np
import torch

from ccformer.export.exporter import export_version
from ccformer.export.parity import HeldOutSample
from ccformer.export.reference import make_synthetic_request
from ccformer.features.encoder import Encoder
from ccformer.features.history import HistoryRule
from ccformer.features.ids import NO_ID, hash_ids
from ccformer.features.spec import CounterSpec, Feature, FeatureGroup, FeatureSpec
from ccformer.model.config import ModelConfig
from ccformer.model.registry import build_model
from ccformer.runtime.artifacts.embedding_table import Int8Table
from ccformer.runtime.artifacts.repository import VersionRepository

ACTIONS = ("click", "like", "share")
TINY = {"width": 32, "blocks": 3, "history": 64}
ITEM_FEATURES = (
    Feature(name="category", kind="category"),
    Feature(name="tags", kind="list", slots=2),
    Feature(name="price", kind="number", edges=(10, 20, 30)),
)


def make_item_features(number):
    return {
        "category": f"c{number % 7}",
        "tags": f"t{number % 3}|t{number % 5}",
        "price": number % 40,
    }


def make_user_features(number):
    return {"country": f"k{number % 4}"}


def make_random_parts(
    model="ccformer",
    tasks=ACTIONS,
    seed=0,
    actions=ACTIONS,
    sees_ignored=True,
    features=ITEM_FEATURES,
    has_counters=False,
    **sizes,
):
    """A model, encoder and table that know items i0..i199, users u0..u49 and tabs "0" to "2".

    With `has_counters`, scores depend on the clock unless a request sets `at`.
    """
    sizes = TINY | sizes
    counted = tuple(actions[:3])
    crossed = tuple(feature.name for feature in features if feature.kind in ("category", "list"))
    counters = CounterSpec(actions=counted, rates=(0.3,) * len(counted), cross_features=crossed)
    spec = FeatureSpec(
        history=HistoryRule(sizes["history"], tuple(actions), sees_ignored),
        item=FeatureGroup(features=features),
        user=FeatureGroup(features=(Feature(name="country", kind="category"),)),
        context=FeatureGroup(features=(Feature(name="tab", kind="category"),)),
        counters=counters if has_counters else None,
    )
    empty = Encoder(spec)
    seen = (
        (empty.item, hash_ids(f"i{n}" for n in range(200)), map(make_item_features, range(200))),
        (empty.user, hash_ids(f"u{n}" for n in range(50)), map(make_user_features, range(50))),
        (empty.context, np.full(3, NO_ID), ({"tab": n} for n in range(3))),
    )
    keys = [
        k
        for group, ids, records in seen
        for k in group.list_vocabulary_keys(group.tokenize(ids, list(records)))
    ]
    encoder = empty.extend_vocabulary(np.concatenate(keys))

    config = ModelConfig(
        model=model,
        tasks=len(tasks),
        actions=len(actions),
        item_slots=encoder.item.column_count,
        user_slots=encoder.user.column_count,
        context_slots=encoder.context.column_count,
        counter_count=encoder.counter_count,
        **sizes,
    )
    torch.manual_seed(seed)
    weights = np.random.default_rng(seed).normal(0, 0.1, (encoder.table_row_count, config.width))
    weights[0] = 0
    return build_model(config).eval(), encoder, Int8Table.quantize(weights.astype(np.float32))


def make_parity_sample(model, encoder, table, request_count=4):
    """Stands in for held-out rows, without which no lower precision is a default."""
    lengths = np.linspace(0, model.config.history - 1, request_count).astype(int).tolist()
    requests = [make_synthetic_request(encoder, n, 1, model.alignment, seed=2) for n in lengths]
    return HeldOutSample.from_unlabeled_requests(model, table, requests)


def export_random_version(
    home, name="ccformer", model="ccformer", tasks=ACTIONS, seed=0, **options
):
    """Export `make_random_parts` under `home`, and return the manifest. It is not made live."""
    from support.retrieval import write_test_artifacts  # It imports this module.

    network, encoder, table = make_random_parts(model, tasks, seed, **options)
    return export_version(
        VersionRepository(home),
        name,
        network,
        encoder,
        table,
        tasks=tasks,
        trained_through=0,
        report={},
        held_out=make_parity_sample(network, encoder, table),
        write_artifacts=write_test_artifacts,
    )


def copy_version(home, source, name):
    return shutil.copytree(home / "models/ccformer" / source, home / "models/ccformer" / name)
