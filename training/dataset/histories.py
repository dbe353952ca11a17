"""An index of a log's events that finds any history at a cost independent of the user's size."""

import numpy as np

from ccformer.data.preparation.prepared_log import PreparedLog
from ccformer.features.arrays import Ints, mark_run_starts
from ccformer.features.history import History, HistoryRule
from ccformer.training.dataset import kernels
from ccformer.training.dataset.timeline import spill_to_disk


class HistoryIndex:
    def __init__(self, log: PreparedLog, rule: HistoryRule) -> None:
        self.log, self.rule = log, rule
        late_rows = [np.zeros(0, np.int64)]

        def find_event_rows(span: slice, users: Ints) -> Ints:
            rows = log.rows[span]
            visible = np.flatnonzero(rule.mark_visible_rows(rows, log.info.actions))
            times, items = rows["event_time"][visible], rows["item"][visible]
            firsts = visible[mark_run_starts(users[visible], times, items)]
            late_rows.append(
                span.start + firsts[rows["time"][firsts] != rows["event_time"][firsts]]
            )
            event_rows: Ints = span.start + firsts
            return event_rows

        chunks = (find_event_rows(*chunk) for chunk in log.iter_chunks())
        event_rows = spill_to_disk(chunks, np.dtype(np.int64), log.directory)
        self.arrays: kernels.IndexArrays = (
            log.rows,
            log.offsets,
            event_rows,
            np.concatenate(late_rows),
            *rule.get_kernel_arguments(log.info.actions),
        )

    def find_ranges(self, users: Ints, min_cutoffs: Ints, max_cutoffs: Ints) -> Ints:
        """Return each request's range of rows, with the columns that kernels.py names."""
        ranges = np.empty((len(users), kernels.EVENT_COUNT + 1), np.int64)
        columns = (np.ascontiguousarray(x, np.int64) for x in (users, min_cutoffs, max_cutoffs))
        users, min_cutoffs, max_cutoffs = columns
        kernels.find_ranges(self.arrays, users, min_cutoffs, max_cutoffs, ranges)
        return ranges

    def get_lengths(self, users: Ints, cutoffs: Ints) -> Ints:
        """Return the number of events in each user's history at the corresponding cutoff."""
        return self.find_ranges(users, cutoffs, cutoffs)[:, kernels.EVENT_COUNT]

    def get_history(self, user: int, cutoff: int) -> History:
        cutoffs = np.array([cutoff])
        bounds = self.find_ranges(np.array([user]), cutoffs, cutoffs)[0]
        user_start, start, end, _ = bounds.tolist()
        older_count = kernels.count_events(self.arrays, user_start, start, cutoff)
        rows, action_names = self.log.rows[start:end], self.log.info.actions
        return self.rule.build_history(rows, action_names, cutoff, older_count)
