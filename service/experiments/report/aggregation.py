"""Per-user activity in an experiment: events, joined to the ranking log by request id."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter

from ccformer.common.time_utils import DAY, get_current_time
from ccformer.service.experiments.config import VARIANTS, Experiment, Variant
from ccformer.store import Store

ACTIVITY_WINDOW_DAYS = 3

Row = tuple[str, tuple[int, str], int, int, float | None]
"""User id, event key (time and item id), row time, action mask and value."""


@dataclass(slots=True)
class UserActivity:
    variant: Variant
    first_seen_time: int
    returned_item_count: int = 0
    event_counts: Counter[int] = field(default_factory=Counter)
    """By action mask."""
    active_days: set[int] = field(default_factory=set)
    revenue: float = 0


class ExperimentAggregator:
    """A user is an id that was assigned a variant, even if it was later merged into another id."""

    def __init__(self, store: Store, experiment: Experiment) -> None:
        self.users: dict[str, UserActivity] = {}
        self.versions: dict[Variant, set[str]] = {variant: set() for variant in VARIANTS}
        self.start_time = experiment.since
        """Later than the experiment's if the log was trimmed and no impressions replace it."""
        self.includes_unlogged_requests = False
        self.unjoined_event_count = 0
        self.has_values = False
        self.has_impressions = False
        """Whether any event has no action."""
        self._store, self._experiment = store, experiment
        self._request_users: dict[str, str] = {}
        oldest_time = self._read_ranking_log()
        self._log_start_time = oldest_time or get_current_time()
        user_ids = list(self.users)
        # The store returns the events of a merged id under the id that it was merged into.
        self._stored_ids = dict(zip(user_ids, store.resolve_user_ids(user_ids), strict=True))
        self._participant_ids = set(self._stored_ids.values())

        if not oldest_time or (oldest_time > self.start_time and store.is_ranking_log_trimmed()):
            # Impressions identify the participants without bias, as the log does. Clicks do not.
            self.includes_unlogged_requests = self._has_stored_impressions()
            if oldest_time and not self.includes_unlogged_requests:
                self.start_time = self._log_start_time
        self._aggregate_events()

    def _read_ranking_log(self) -> int | None:
        """Return the time of the log's oldest ranking."""
        experiment, oldest_time = self._experiment, None
        for rankings in self._store.scan_rankings():
            for ranking in rankings:
                oldest_time = oldest_time or ranking.time
                if (
                    ranking.experiment == experiment.name
                    and ranking.time >= self.start_time
                    and (user_id := ranking.user_id)
                    # Just after the fraction increases, a replica may still use the old one.
                    and ranking.variant == experiment.assign_variant(user_id)
                ):
                    self._request_users[ranking.request_id] = user_id
                    user = self._add_user(user_id, ranking.time)
                    user.returned_item_count += len(ranking.items)
                    self.versions[user.variant].add(f"{ranking.model}@{ranking.version}")
        return oldest_time

    def _has_stored_impressions(self) -> bool:
        rows = self._scan_rows(list(self._participant_ids) or None)
        return any(
            not action_mask and request_id and event_time >= self.start_time
            for (_, (event_time, _), _, action_mask, _), request_id in rows
        )

    def _aggregate_events(self) -> None:
        for (user_id, _), rows in groupby(self._join_rows(), itemgetter(0, 1)):
            user, event_mask, values = self.users[user_id], 0, {}
            for _, _, time, action_mask, value in rows:
                event_mask |= action_mask
                self.has_impressions |= not action_mask
                if (day := max(0, time - user.first_seen_time) // DAY) < ACTIVITY_WINDOW_DAYS:
                    user.active_days.add(day)
                if value is not None:
                    values[action_mask] = value  # A retry may be a separate row.
            user.event_counts[event_mask] += 1
            user.revenue += sum(values.values())
            self.has_values |= bool(values)

    def _join_rows(self) -> Iterator[Row]:
        """Yield the experiment's rows, each under the user id that its request was made with."""
        stop_time, unlogged_end_time = self._experiment.stopped or 2**63, self.start_time
        user_ids: list[str] | None = list(self._participant_ids)
        if self.includes_unlogged_requests:
            unlogged_end_time, user_ids = min(self._log_start_time, stop_time), None
        for row, request_id in self._scan_rows(user_ids):
            stored_id, (event_time, _), *_ = row
            user_id = self._request_users.get(request_id or "")
            if user_id and self._stored_ids[user_id] == stored_id:
                yield user_id, *row[1:]
            elif request_id and self.start_time <= event_time < unlogged_end_time:
                self._add_user(stored_id, event_time)
                yield row
            elif self.start_time <= event_time < stop_time and (
                stored_id in self._participant_ids or stored_id in self.users
            ):
                self.unjoined_event_count += 1

    def _scan_rows(self, user_ids: list[str] | None) -> Iterator[tuple[Row, str | None]]:
        """Yield each row with its request id."""
        for batch in self._store.scan_events(user_ids):
            assert batch.event_times is not None
            nulls = [None] * len(batch)
            event_keys = zip(batch.event_times.tolist(), batch.item_ids, strict=True)
            columns = batch.times.tolist(), batch.actions.tolist(), batch.values or nulls
            rows = zip(batch.user_ids, event_keys, *columns, strict=True)
            yield from zip(rows, batch.request_ids or nulls, strict=True)

    def _add_user(self, user_id: str, time: int) -> UserActivity:
        if (user := self.users.get(user_id)) is None:
            user = UserActivity(self._experiment.assign_variant(user_id), time)
            self.users[user_id] = user
        user.first_seen_time = min(user.first_seen_time, time)
        return user
