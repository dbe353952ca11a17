"""Retrieval artifacts for a version with random weights, and a log with a planted order."""

import numpy as np

from ccformer.common.time_utils import MINUTE
from ccformer.features.ids import hash_ids
from ccformer.retrieval.artifacts import ItemIds, RetrievalArtifacts
from ccformer.retrieval.combiner import Combiner
from ccformer.retrieval.index import RetrievalIndex
from ccformer.retrieval.neighbors import EventSequences
from ccformer.retrieval.vectors import ItemVectors
from support.versions import make_item_features

ITEM_COUNT = 200
SEQUENCE_ITEM_COUNT = 300
START_SECONDS = 1_700_000_000


def write_test_artifacts(version):
    """For `export_version(write_artifacts=...)`: index items i0..i199 with the prior combiner.

    Each synthetic user engages with 10 consecutive items, so i{n+1} is the nearest neighbor of
    i{n}. Low numbers are more popular.
    """
    hashes = hash_ids(f"i{n}" for n in range(ITEM_COUNT))
    numbers = hashes.argsort()
    starts = np.repeat(np.arange(ITEM_COUNT - 9), 4 - np.arange(ITEM_COUNT - 9) // 50)
    items = numbers.argsort()[(starts[:, None] + np.arange(10)).ravel()]
    users = np.arange(len(starts)).repeat(10)
    times = (np.tile(np.arange(10), len(starts)) + 10 * (len(starts) - users)) * MINUTE

    encoder = version.encoder.item
    feature_ids = encoder.encode(hashes[numbers], [make_item_features(n) for n in numbers.tolist()])
    indices = encoder.get_embedding_indices(feature_ids, 0)
    vectors = ItemVectors.build(version.table, indices, np.arange(ITEM_COUNT))
    events = EventSequences(users, items, times)
    index = RetrievalIndex.build(hashes[numbers], events, np.ones(len(users), np.bool_), vectors)
    item_ids = ItemIds.from_strings([f"i{n}" for n in numbers])
    combiner = Combiner.create_prior(len(version.manifest.tasks))
    RetrievalArtifacts(index, item_ids, combiner).save(version.directory)


def make_sequence_rows(shape, user_count=400, session_length=20):
    """Each user visits 20 items, in a row within a session, and likes only the even ones."""
    rng, rows = np.random.default_rng(0), []
    for user in range(user_count):
        for step in range(20):
            if step % session_length == 0:
                first_item = rng.integers(SEQUENCE_ITEM_COUNT)
            item = (first_item + step) % SEQUENCE_ITEM_COUNT
            row = {"user_id": f"u{user}", "item_id": f"i{item}"}
            seconds = 60 * (step - step % session_length) + 5 * (step % session_length)
            row["timestamp"] = START_SECONDS + 1_200 * user + seconds
            rows.append(row | ({"like": 1 - item % 2} if shape == "impressions" else {}))
    return rows
