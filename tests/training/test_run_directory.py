import os

from ccformer.features.ids import hash_ids
from ccformer.training.dataset.timeline import Period
from ccformer.training.run_directory import FIT_CHECKPOINT, remove_runs
from ccformer.training.trainer import train_model
from support.logs_for_training import TINY, build_timeline, make_click_rows


def test_finished_expired_and_erased_users_runs_are_removed(tmp_path):
    runs, config = tmp_path / "runs", TINY.apply_overrides({"max_steps": 1})
    for name, user_count in (("with-u4", 5), ("without-u4", 3)):
        timeline = build_timeline(tmp_path, make_click_rows(100, users=user_count))
        train_model(timeline, Period(0, 2**62), config, checkpoint=runs / name / FIT_CHECKPOINT)
    for name in ("finished", "expired", "starting"):
        (runs / name).mkdir()
    os.utime(runs / "expired", (0, 0))
    remove_runs(runs / "finished", hash_ids(["u4"]))
    assert {path.name for path in runs.iterdir()} == {"without-u4", "starting"}
