"""The item counts of a log at every time, as the store would have served them."""

from collections.abc import Iterator

import numpy as np

from ccformer.data.preparation.prepared_log import PreparedLog
from ccformer.features.arrays import Floats
from ccformer.features.count_entries import build_entries
from ccformer.features.item_counts import HALF_LIVES, ItemCounts
from ccformer.training.dataset.timeline import spill_to_disk

PARTITION_ROWS = 8_000_000


def build_item_counts(log: PreparedLog) -> ItemCounts:
    """Build them one range of item hashes at a time, so that the sums need not fit in memory."""
    partition_count = max(1, -(-len(log.rows) // PARTITION_ROWS))
    edges = [-(2**63) + 2**64 * index // partition_count for index in range(1, partition_count)]
    items, sizes, periods = [], [np.zeros(1, np.int64)], []

    def iter_sums() -> Iterator[Floats]:
        for partition in range(partition_count):
            entries = []
            for span, users in log.iter_chunks():
                rows = log.rows[span]
                if edges:
                    is_selected = np.searchsorted(edges, rows["item"]) == partition
                    rows, users = rows[is_selected], users[is_selected]
                entries.append(build_entries(rows, users))
            counts = ItemCounts().add_entries(np.concatenate(entries), log.info.actions)
            items.append(counts.items.copy())
            sizes.append(np.diff(counts.offsets))
            periods.append(counts.periods)
            yield counts.sums

    sums = spill_to_disk(iter_sums(), np.dtype(np.float32), log.directory)
    all_periods = np.concatenate(periods)
    return ItemCounts(
        log.info.actions,
        np.concatenate(items),
        np.concatenate(sizes).cumsum(),
        all_periods,
        sums.reshape(len(all_periods), len(HALF_LIVES), -1),
    )
