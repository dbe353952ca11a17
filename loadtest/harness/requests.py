"""What the load generator sends. Bodies are built in advance, except events, which must be new."""

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ccformer.common.time_utils import get_current_time
from ccformer.data.simulator import TABS, TASKS
from ccformer.features.encoder import EncodedRequest, get_padded_length
from ccformer.features.ids import NO_ID, hash_id, hash_ids
from ccformer.loadtest.harness.load_generator import Traffic, format_request
from ccformer.loadtest.harness.workspace import Workload
from ccformer.runtime.artifacts.repository import Version
from ccformer.service.ranking.counters import ItemCounterCache
from ccformer.store import Store

Body = dict[str, Any]

ACTIVE_USERS = 200


def make_rank_bodies(workload: Workload, count: int, users: int | None = None) -> list[Body]:
    """Cycle through the users, each time with other random candidates from the catalog."""
    rng = random.Random(0)
    return [
        {
            "user_id": f"u{number % (users or workload.users)}",
            "candidates": [f"i{n}" for n in rng.sample(range(workload.items), workload.candidates)],
            "context": {"tab": rng.choice(TABS)},
        }
        for number in range(count)
    ]


def cycle_posts(path: str, bodies: Sequence[Body]) -> Traffic:
    return itertools.cycle([[format_request("POST", path, body)] for body in bodies])


def generate_events(workload: Workload, users: Iterator[str]) -> Iterator[Body]:
    """Current events, at least a microsecond apart, so that each extends its history."""
    rng, time = random.Random(1), 0
    for user in users:
        time = max(get_current_time(), time + 1)
        yield {
            "user_id": user,
            "item_id": f"i{rng.randrange(workload.items)}",
            "timestamp": time / 1e6,
            "actions": TASKS[: rng.choice((0, 0, 0, 1, 1, 2))],
        }


def generate_writes(workload: Workload, batch: int) -> Traffic:
    """Batches in which each event belongs to a random user, as from a site's event stream."""
    rng = random.Random(2)
    events = generate_events(
        workload, (f"u{rng.randrange(workload.users)}" for _ in itertools.count())
    )
    while True:
        yield [
            format_request("POST", "/v1/events", {"events": list(itertools.islice(events, batch))})
        ]


def generate_browsing(workload: Workload, bodies: Sequence[Body]) -> Traffic:
    """Each ranking follows 1 to 5 new events of its user."""
    rng, ranks = random.Random(3), [format_request("POST", "/v1/rank", body) for body in bodies]
    events = generate_events(workload, itertools.repeat(""))
    for body, rank in itertools.cycle(zip(bodies, ranks, strict=True)):
        batch = [next(events) | {"user_id": body["user_id"]} for _ in range(rng.randint(1, 5))]
        yield [format_request("POST", "/v1/events", {"events": batch}), rank]


def encode_requests(
    version: Version, store: Store, bodies: Sequence[Body], time: int
) -> list[EncodedRequest]:
    """Return each body's model inputs at `time`: the work that the baselines do not have."""
    encoder, alignment = version.encoder, version.manifest.graphs.alignment
    users = {u: store.read_user(u, encoder.spec.history) for u in {b["user_id"] for b in bodies}}
    candidates = [hash_ids(body["candidates"]) for body in bodies]
    items = np.unique(np.concatenate([*candidates, *(u.history.items for u in users.values())]))
    records = [record.features if record else {} for record in store.get_items(items)]
    feature_ids, counter_cache = encoder.item.encode(items, records), ItemCounterCache(store)

    encoded = []
    for body, hashes in zip(bodies, candidates, strict=True):
        user = users[body["user_id"]]
        history, length = user.history, get_padded_length(len(user.history.times), alignment)
        history_ids, item_ids = (
            feature_ids[items.searchsorted(x)] for x in (history.items, hashes)
        )
        user_ids = encoder.user.encode(np.array([hash_id(body["user_id"])]), [user.features])
        context_ids = encoder.context.encode(np.array([NO_ID]), [body["context"]])
        encoded.append(
            EncodedRequest(
                encoder.encode_history(history, history_ids, length),
                encoder.user.get_embedding_indices(user_ids, time)[0],
                encoder.context.get_embedding_indices(context_ids, time)[0],
                encoder.item.get_embedding_indices(item_ids, time),
                counter_cache.compute_counters(
                    encoder, history, history_ids, hashes, item_ids, time, is_replay=True
                ),
            )
        )
    return encoded
