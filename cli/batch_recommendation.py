"""Recommendations for many users, computed by worker processes and written as Parquet."""

import csv
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import ValidationError
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from threadpoolctl import threadpool_limits

from ccformer.common.errors import UserError
from ccformer.common.files import stage_file
from ccformer.service.ranker import Ranker
from ccformer.service.schemas import RecommendRequest

_USER_BATCH_SIZE = 256
_MIN_USERS_PER_WORKER = 1_000
"""A worker takes about as long to load the model as to serve this many users."""
_ROW_GROUP_SIZE = 250_000
_PER_USER_FIELDS = ("user_id", "history", "top_k", "explain")


class BatchJob(NamedTuple):
    home: Path
    store_url: str | None
    model_name: str
    template: RecommendRequest


class BatchSummary(NamedTuple):
    row_count: int
    cold_user_count: int


class _Batch(NamedTuple):
    table: Any
    user_count: int
    cold_user_count: int


def parse_request_template(text: str, top_k: int) -> RecommendRequest:
    try:
        fields = orjson.loads(text)
        if not isinstance(fields, dict) or fields.keys() & _PER_USER_FIELDS:
            raise UserError(f"--request must be an object without {', '.join(_PER_USER_FIELDS)}")
        return RecommendRequest.model_validate_json(orjson.dumps(fields | {"top_k": top_k}))
    except orjson.JSONDecodeError as error:
        raise UserError(f"--request is not JSON: {error}") from None
    except ValidationError as error:
        detail = error.errors()[0]
        raise UserError(f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}") from None


def read_user_ids(path: Path) -> list[str]:
    """Return the distinct ids in file order."""
    try:
        if path.suffix.lower() == ".parquet":
            table = pq.read_table(path, columns=["user_id"])
            user_ids = table["user_id"].cast(pa.string()).to_pylist()
        else:
            user_ids = path.read_text("utf-8-sig").split("\n")
            if "user_id" in next(csv.reader(user_ids), ()):
                user_ids = [row["user_id"] for row in csv.DictReader(user_ids)]
    except (UnicodeError, csv.Error, pa.ArrowException) as error:
        raise UserError(
            f"{path} is not UTF-8 text or Parquet with a user_id column: {error}"
        ) from None
    return list(dict.fromkeys(filter(None, (user_id and user_id.strip() for user_id in user_ids))))


def write_recommendations(
    job: BatchJob, user_ids: Sequence[str], output_path: Path, max_workers: int
) -> BatchSummary:
    """Rows follow the order of `user_ids`."""
    worker_count = min(max_workers, len(user_ids) // _MIN_USERS_PER_WORKER)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    row_count = cold_user_count = completed_count = 0
    with ExitStack() as stack:
        staged_path = stack.enter_context(stage_file(output_path))
        progress = stack.enter_context(Progress(*columns, console=Console(stderr=True)))
        task = progress.add_task("recommending", total=len(user_ids))
        writer, tables = None, []
        for batch in stack.enter_context(closing(_compute_batches(job, user_ids, worker_count))):
            writer = writer or stack.enter_context(
                pq.ParquetWriter(staged_path, batch.table.schema)
            )
            if not batch.table.schema.equals(writer.schema, check_metadata=True):
                raise UserError(f"{job.model_name} was promoted while the workers started: retry")
            tables.append(batch.table)
            row_count += len(batch.table)
            cold_user_count += batch.cold_user_count
            completed_count += batch.user_count
            if sum(map(len, tables)) >= _ROW_GROUP_SIZE or completed_count == len(user_ids):
                writer.write_table(pa.concat_tables(tables))
                tables.clear()
            progress.update(task, completed=completed_count)
    return BatchSummary(row_count, cold_user_count)


def _compute_batches(
    job: BatchJob, user_ids: Sequence[str], worker_count: int
) -> Generator[_Batch, None, None]:
    starts = range(0, len(user_ids), _USER_BATCH_SIZE)
    id_batches = (user_ids[start : start + _USER_BATCH_SIZE] for start in starts)
    if worker_count <= 1:
        with Ranker.open(job.home, job.store_url, cache_mb=0) as ranker:
            yield from (_recommend_batch(ranker, job, ids) for ids in id_batches)
        return
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(worker_count, context, _initialize_worker) as pool:
        # Executor.map would submit everything at once, and buffer without a bound.
        pending: deque[Future[_Batch]] = deque()
        for ids in id_batches:
            pending.append(pool.submit(_recommend_in_worker, job, ids))
            if len(pending) > 2 * worker_count:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _initialize_worker() -> None:
    """The parent handles Ctrl-C, and a worker exits if the parent is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def exit_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


@cache
def _open_worker_ranker(home: Path, store_url: str | None) -> Ranker:
    threadpool_limits(1, "blas")  # There is a worker on every core.
    return Ranker.open(home, store_url, cache_mb=0)


def _recommend_in_worker(job: BatchJob, user_ids: Sequence[str]) -> _Batch:
    return _recommend_batch(_open_worker_ranker(job.home, job.store_url), job, user_ids)


def _recommend_batch(ranker: Ranker, job: BatchJob, user_ids: Sequence[str]) -> _Batch:
    results = [
        ranker.recommend(job.template.model_copy(update={"user_id": user_id}), job.model_name)
        for user_id in user_ids
    ]
    counts, first = [len(result.item_ids) for result in results], results[0]
    task_scores = np.concatenate([result.scores for result in results])
    columns = {
        "user_id": pa.array(user_ids).take(np.arange(len(counts)).repeat(counts)),
        "rank": np.concatenate([np.arange(1, count + 1, dtype=np.int32) for count in counts]),
        "item_id": pa.array([i for result in results for i in result.item_ids], pa.string()),
        "score": np.concatenate([result.score for result in results]),
        **{f"score_{task}": task_scores[:, index] for index, task in enumerate(first.tasks)},
    }
    table = pa.table(columns, metadata={"model": first.model, "version": first.version})
    return _Batch(table, len(results), sum(not result.history_length for result in results))
