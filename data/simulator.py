"""A simulated world whose users have long-term preferences and short-term moods, and its log.

Neither is a feature, so a model has to infer them from the history: preferences from all of it,
and the mood from its newest events. Users and items are indexed from 0.
"""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from scipy.special import expit

from ccformer.common.errors import UserError
from ccformer.common.time_utils import DAY, HOUR, MINUTE, SECOND
from ccformer.data.source import LogSource, make_directory_source, stage_log_files
from ccformer.features.arrays import Array, Bools, Ints
from ccformer.features.timestamps import parse_timestamp

TASKS = ("click", "like", "share")
TABS = ("home", "explore", "following")
CATEGORIES = (
    *("art", "books", "cars", "comedy", "cooking", "fashion", "film", "fitness"),
    *("games", "gardening", "music", "news", "pets", "science", "sport", "travel"),
)
AGE_GROUPS = ("18-24", "25-34", "35-49", "50+")
MOOD_DURATION = 12 * HOUR
END_TIME = parse_timestamp("2026-01-01T00:00:00Z")
LOG_DURATION = 30 * DAY
ITEMS_PER_REQUEST = 8
REQUESTS_PER_SESSION = 4
LATE_FEEDBACK_FRACTION = 0.3
"""The fraction of likes and shares that are logged later, on a separate row."""

_TAB_EFFECTS = np.array([0.0, -0.4, 0.5])
_EVENTS_PER_CHUNK = 1_000_000
_ADJECTIVES = ("Quiet", "Bold", "Little", "Daily", "Hidden", "Modern", "Slow", "Wild", "Classic")
_NOUNS = ("guide to", "notes on", "stories of", "ideas for", "secrets of", "week in", "tour of")


class World:
    def __init__(self, users: int = 2000, items: int = 2000, seed: int = 0) -> None:
        self.users, self.items, self.seed = users, items, seed
        rng = np.random.default_rng(seed)
        self.category = np.arange(items) % len(CATEGORIES)
        self.price = rng.lognormal(3, 0.7, items).round(2)
        self.age_group = rng.integers(len(AGE_GROUPS), size=users)
        self._quality, self._shareability = rng.normal(size=(2, items))
        self._centered_log_price = np.log(self.price) - 3
        self._preferences = rng.standard_normal((users, len(CATEGORIES)), np.float32)
        self._user_bias = rng.normal(0, 0.4, users)
        self._mood_seeds = rng.integers(2**62, size=users)
        self._mood_table = rng.integers(len(CATEGORIES), size=65_537)

    @cached_property
    def user_ids(self) -> list[str]:
        return [f"u{user}" for user in range(self.users)]

    @cached_property
    def item_ids(self) -> list[str]:
        return [f"i{item}" for item in range(self.items)]

    def get_moods(self, users: Ints, times: Ints) -> Ints:
        """Return each user's currently favored category, which changes every `MOOD_DURATION`."""
        periods = (times + self._mood_seeds[users]) // MOOD_DURATION
        return self._mood_table.take(periods % len(self._mood_table))

    def compute_probabilities(
        self, users: Ints, items: Ints, times: Ints, tabs: Ints | int = 0
    ) -> Array:
        """Return probabilities [n, k, tasks] for users [n] who see items [n, k] at times [n]."""
        category, quality = self.category[items], self._quality[items]
        preference = self._preferences[users[:, None], category]
        in_mood = category == self.get_moods(users, times)[:, None]
        bias = (self._user_bias[users] + _TAB_EFFECTS[tabs])[:, None]
        price_sensitivity = (0.8 - 0.2 * self.age_group[users])[:, None]
        price_effect = price_sensitivity * self._centered_log_price[items]
        click = expit(bias + 1.2 * preference + 2.2 * in_mood + 0.5 * quality - price_effect - 1.8)
        like = click * expit(0.9 * preference + 0.6 * quality - 1.5)
        share = click * expit(1.0 * in_mood + 0.8 * self._shareability[items] - 2.4)
        return np.stack([click, like, share], axis=-1)

    def react(
        self, users: Ints, items: Ints, times: Ints, rng: np.random.Generator, tabs: Ints | int = 0
    ) -> Bools:
        """Sample labels [n, k, tasks]. Only a clicked item is liked or shared."""
        probabilities = self.compute_probabilities(users, items, times, tabs)
        probabilities[..., 1:] /= probabilities[..., :1]
        labels: Bools = rng.random(probabilities.shape) < probabilities
        labels[..., 1:] &= labels[..., :1]
        return labels

    def sample_impressions(
        self, users: Ints, times: Ints, count: int, rng: np.random.Generator
    ) -> Ints:
        """Return distinct items [n, count] from a policy that is weakly aware of the mood."""
        shape, category_count = (len(users), count), len(CATEGORIES)
        items = (rng.random(shape) ** 2 * self.items).astype(np.int64)  # Low indices are popular.
        moods = self.get_moods(users, times)[:, None]
        mood_items = items // category_count * category_count + moods
        items = np.sort(np.where(rng.random(shape) < 0.15, mood_items, items))
        steps = np.arange(count)
        distinct = np.maximum.accumulate(items - steps, axis=1).clip(max=self.items - count) + steps
        return rng.permuted(distinct, axis=1)


def write_simulated_log(
    directory: Path, world: World, events_per_user: tuple[int, int] = (20, 300)
) -> LogSource:
    """Write Parquet files. Each user's event count is uniform in the range `events_per_user`."""
    min_events, max_events = events_per_user
    if not 1 <= min_events <= max_events or world.users < 1 or world.items < ITEMS_PER_REQUEST:
        raise UserError(
            f"simulate at least 1 user, {ITEMS_PER_REQUEST} items and 1 <= min <= max events"
        )
    rng = np.random.default_rng([world.seed, 1])
    counts = rng.integers(min_events, max_events + 1, world.users)
    user_ids, item_ids = pa.array(world.user_ids), pa.array(world.item_ids)
    chunk_count = min(world.users, 1 + counts.sum() // _EVENTS_PER_CHUNK)
    with stage_log_files(directory) as paths:
        tables = (
            _simulate_events(world, users, counts[users], user_ids, item_ids, rng)
            for users in np.array_split(np.arange(world.users), chunk_count)
        )
        first_table = next(tables)
        with pq.ParquetWriter(paths["events"], first_table.schema) as writer:
            writer.write_table(first_table)
            for table in tables:
                writer.write_table(table)
        categories = [CATEGORIES[category] for category in world.category]
        titles = [
            f"{_ADJECTIVES[n % len(_ADJECTIVES)]} {_NOUNS[n % len(_NOUNS)]} {category}, no. {n}"
            for n, category in enumerate(categories)
        ]
        items = {"item_id": item_ids, "title": titles, "category": categories, "price": world.price}
        pq.write_table(pa.table(items), paths["items"])
        users = {"user_id": user_ids, "age_group": pa.array(AGE_GROUPS).take(world.age_group)}
        pq.write_table(pa.table(users), paths["users"])
    return make_directory_source(directory, TASKS, context=("tab",))


def _simulate_events(
    world: World, users: Ints, counts: Ints, user_ids: Any, item_ids: Any, rng: np.random.Generator
) -> Any:
    request_counts = -(-counts // ITEMS_PER_REQUEST)
    user = np.repeat(users, request_counts)
    first_requests = request_counts.cumsum() - request_counts
    index_in_user = np.arange(len(user)) - np.repeat(first_requests, request_counts)
    index_in_session = index_in_user % REQUESTS_PER_SESSION
    session = np.cumsum(index_in_session == 0) - 1
    session_ages = rng.integers(LOG_DURATION // SECOND, size=session[-1] + 1) * SECOND
    time = END_TIME - DAY - session_ages[session] + index_in_session * 3 * MINUTE
    tab = rng.integers(len(TABS), size=len(user))

    items = world.sample_impressions(user, time, ITEMS_PER_REQUEST, rng)
    event_indices = index_in_user[:, None] * ITEMS_PER_REQUEST + np.arange(ITEMS_PER_REQUEST)
    is_shown = event_indices < np.repeat(counts, request_counts)[:, None]
    request, position = np.nonzero(is_shown)
    item, labels = items[is_shown], world.react(user, items, time, rng, tab)[is_shown]
    times = time[request] + position * 2 * SECOND

    is_delayed = rng.random(len(labels)) < LATE_FEEDBACK_FRACTION
    late = np.flatnonzero(labels[:, 1:].any(axis=1) & is_delayed)
    late_labels = labels[late] & [False, True, True]
    labels[late, 1:] = False
    delays = (1 + rng.exponential(20 * 60, len(late)).astype(np.int64)) * SECOND
    request, item = np.append(request, request[late]), np.append(item, item[late])
    suffixes = pc.cast(index_in_user, "string")
    request_ids = pc.binary_join_element_wise(user_ids.take(user), suffixes, "-")
    return pa.table(
        {
            "user_id": user_ids.take(user[request]),
            "item_id": item_ids.take(item),
            "timestamp": pa.array(
                np.append(times, times[late] + delays), pa.timestamp("us", "UTC")
            ),
            "request_id": request_ids.take(request),
            "tab": pa.array(TABS).take(tab[request]),
            **dict(zip(TASKS, np.concatenate([labels, late_labels]).T, strict=True)),
        }
    )
