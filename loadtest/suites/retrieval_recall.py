"""Leave-last-out recall of recommendations, for a CSV log of impressions such as MovieLens.

python -m ccformer.loadtest.suites.retrieval_recall split events.csv split/
ccformer train split/train.csv --items items.csv --users users.csv --home home/
python -m ccformer.loadtest.suites.retrieval_recall score split/ home/
"""

import csv
from collections import defaultdict
from pathlib import Path

import numpy as np
import typer

from ccformer.features.ids import hash_ids
from ccformer.service.ranker import Ranker
from ccformer.service.schemas import RecommendRequest
from ccformer.training.evaluation.top_k import compute_top_k_metrics

Row = dict[str, str]

app = typer.Typer()


@app.command("split")
def split_log(events_path: Path, split_directory: Path, held_out_count: int = 5) -> None:
    """Hold out each user's last rows. Ties in the numeric `timestamp` stay in file order."""
    train_rows, held_out_rows = [], []
    for rows in _read_rows_by_user(events_path).values():
        rows.sort(key=lambda row: float(row["timestamp"]))
        train_rows += rows[:-held_out_count]
        held_out_rows += rows[-held_out_count:]
    split_directory.mkdir(parents=True, exist_ok=True)
    for name, rows in (("train", train_rows), ("held_out", held_out_rows)):
        with (split_directory / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)


@app.command("score")
def score_recommendations(split_directory: Path, home: Path, top_k: int = 20) -> None:
    """Count the held-out rows that have the first task. Items of training rows are excluded."""
    train_rows = _read_rows_by_user(split_directory / "train.csv")
    rankings, relevant_hashes = [], []
    with Ranker.open(home, cache_mb=0) as ranker:
        assert ranker.models.default is not None
        task = ranker.models.default.tasks[0]
        for user_id, rows in _read_rows_by_user(split_directory / "held_out.csv").items():
            if relevant_ids := {row["item_id"] for row in rows if row[task] == "1"}:
                exclusion = {"item_ids": [row["item_id"] for row in train_rows[user_id]]}
                request = {"user_id": user_id, "top_k": top_k, "exclude": exclusion}
                result = ranker.recommend(RecommendRequest.model_validate(request))
                rankings.append(hash_ids(result.item_ids))
                relevant_hashes.append(hash_ids(relevant_ids))
    item_count = len({row["item_id"] for rows in train_rows.values() for row in rows})
    metrics = compute_top_k_metrics(rankings, relevant_hashes, top_k, item_count)
    recalls = [np.isin(*pair).mean() for pair in zip(relevant_hashes, rankings, strict=True)]
    standard_error = np.std(recalls) / np.sqrt(len(recalls))
    print(f"{len(rankings):,} users; standard error of recall {standard_error:.4f}")
    for name, value in metrics.items():
        print(f"{name}@{top_k}: {value:.4f}")


def _read_rows_by_user(path: Path) -> dict[str, list[Row]]:
    rows_by_user = defaultdict(list)
    with path.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            rows_by_user[row["user_id"]].append(row)
    return rows_by_user


if __name__ == "__main__":
    app()
