"""The retrieval index: the catalog, neighbor tables, vectors and popularity."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from ccformer.features.arrays import Array, Bools, Floats, Ints
from ccformer.retrieval.arrays import load_array, save_array
from ccformer.retrieval.ease import EaseMatrix, EaseModel
from ccformer.retrieval.neighbors import EventSequences, NeighborTable, build_cooccurrence_table
from ccformer.retrieval.vectors import ItemVectors

_RECENT_HALF_LIFE_FRACTION = 0.05
"""Recent popularity halves with each such fraction of the log's engagements."""
_ARRAY_FIELDS = ("item_hashes", "popularity", "popular_item_hashes")


@dataclass(frozen=True)
class RetrievalIndex:
    item_hashes: Ints
    """Sorted. An item's catalog index is its position here."""
    popularity: Floats
    """[items, 3]: log1p of the counts of events, engagements and recent engagements."""
    popular_item_hashes: Ints
    """By recent engagements, highest first."""
    neighbors: NeighborTable
    """Three tables, stacked: co-occurrence of engagements, EASE, co-occurrence of all events."""
    ease: EaseMatrix
    """Of all events."""
    vectors: ItemVectors

    @classmethod
    def build(
        cls, item_hashes: Ints, events: EventSequences, is_engagement: Bools, vectors: ItemVectors
    ) -> Self:
        item_count, engagements = len(item_hashes), events.select(is_engagement)
        # In an action log, every event is an engagement, and the last table would repeat the first.
        is_action_log = is_engagement.all()
        all_events = events.select(np.zeros(0, np.int64)) if is_action_log else events
        with ThreadPoolExecutor() as pool:
            arguments = (engagements, all_events), (item_count, item_count)
            cooccurrence_tables = pool.map(build_cooccurrence_table, *arguments)
            engagement_model, event_model = pool.map(EaseModel.fit, *arguments)
        engagement_table, event_table = cooccurrence_tables
        tables = engagement_table, engagement_model.build_neighbor_table(item_count), event_table
        newest_first = engagements.items[np.argsort(-engagements.times, kind="stable")]
        recency = 0.5 ** (np.linspace(0, 1, len(newest_first)) / _RECENT_HALF_LIFE_FRACTION)
        counts: list[Array] = [
            np.bincount(events.items, minlength=item_count),
            np.bincount(engagements.items, minlength=item_count),
            np.bincount(newest_first, recency, item_count),
        ]
        return cls(
            item_hashes,
            np.log1p(np.column_stack(counts), dtype=np.float32),
            item_hashes[np.lexsort([-count for count in counts])],
            NeighborTable.concatenate(tables),
            EaseMatrix.quantize(engagement_model if is_action_log else event_model),
            vectors,
        )

    @classmethod
    def load(cls, directory: Path) -> Self:
        neighbors = (load_array(directory, f"table_{name}") for name in NeighborTable._fields)
        return cls(
            **{name: load_array(directory, name) for name in _ARRAY_FIELDS},
            neighbors=NeighborTable._make(neighbors),
            ease=EaseMatrix._make(load_array(directory, f"ease_{x}") for x in EaseMatrix._fields),
            vectors=ItemVectors.load(directory),
        )

    def save(self, directory: Path) -> None:
        for name in _ARRAY_FIELDS:
            save_array(directory, name, getattr(self, name))
        for name, array in self.neighbors._asdict().items():
            save_array(directory, f"table_{name}", array)
        for name, array in self.ease._asdict().items():
            save_array(directory, f"ease_{name}", array)
        self.vectors.save(directory)
