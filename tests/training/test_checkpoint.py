import resource

import pytest
import torch

from ccformer.common.errors import UserError
from ccformer.training.checkpoint import FORMAT_VERSION, load_checkpoint, save_checkpoint


def test_newer_or_truncated_checkpoint_is_rejected(tmp_path):
    path = tmp_path / "fit.pt"
    save_checkpoint(path, {"format_version": FORMAT_VERSION + 1})
    with pytest.raises(UserError, match="upgrade"):
        load_checkpoint(path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(UserError, match="corrupt"):
        load_checkpoint(path)


@pytest.mark.parametrize("max_file_bytes", [10, 20_000, 400_500])
def test_failed_write_is_a_user_error_and_keeps_the_previous_checkpoint(tmp_path, max_file_bytes):
    path = tmp_path / "fit.pt"
    save_checkpoint(path, {"step": 1})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, limits[1]))
    try:
        with pytest.raises(UserError, match=r"cannot write the checkpoint .*fit\.pt: File too"):
            save_checkpoint(path, {"step": 2, "weights": torch.ones(100_000)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [path]
    assert load_checkpoint(path)["step"] == 1
