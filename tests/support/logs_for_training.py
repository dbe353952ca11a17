"""Small synthetic logs, and the config of a model that trains on them quickly."""

import csv

import numpy as np
import torch

from ccformer.common.time_utils import SECOND
from ccformer.data.preparation.pipeline import prepare_log
from ccformer.data.source import LogSource
from ccformer.training.config import TrainingConfig
from ccformer.training.dataset.timeline import Timeline

START = 1_700_000_000
TINY_CHANGES = {"width": 16, "blocks": 2, "history": 16, "heads": 2, "user_tokens": 2}
TINY_CHANGES |= {"precision": "fp32"}
TINY = TrainingConfig().apply_overrides({**TINY_CHANGES, "epochs": 1})


def to_timestamp(seconds):
    return (START + seconds) * SECOND


def make_click_rows(count=2000, users=40, items=30, seed=0, start=0):
    """One impression a minute. Everyone clicks the even items far more than the odd ones."""
    rng = np.random.default_rng(seed)
    user, item = rng.integers(users, size=count), rng.integers(items, size=count)
    click = rng.random(count) < np.where(item % 2, 0.1, 0.8)
    return [
        {
            "user_id": f"u{user[n]}",
            "item_id": f"i{item[n]}",
            "timestamp": START + 60 * (start + n),
            "click": int(click[n]),
        }
        for n in range(count)
    ]


def write_csv(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def build_timeline(directory, rows, items=None, **options):
    events = write_csv(directory / "events.csv", rows)
    items = write_csv(directory / "items.csv", items) if items else None
    return Timeline(prepare_log(LogSource(events=(events,), items=items, **options), directory))


def flatten_weights(trainable):
    tensors = [*trainable.model.state_dict().values(), trainable.table.values]
    return torch.cat([tensor.flatten().float() for tensor in tensors])
