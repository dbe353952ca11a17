import json
import shutil
import zipfile

import numpy as np
import pytest

from ccformer.common.errors import UserError
from ccformer.export.exporter import export_version
from ccformer.export.parity import HeldOutSample
from ccformer.export.reference import compute_torch_scores, make_synthetic_request
from ccformer.runtime.artifacts.embedding_table import Int8Table
from ccformer.runtime.artifacts.repository import MANIFEST, Version, VersionError, VersionRepository
from support.versions import export_random_version, make_random_parts


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    return VersionRepository(home).get_directory(
        "dlrm", export_random_version(home, "dlrm", "dlrm").version
    )


@pytest.mark.parametrize("corruption", ["truncated", "modified", "missing"])
def test_corruption_of_any_file_is_rejected(directory, tmp_path, corruption):
    for name in (path.name for path in directory.iterdir()):
        copy = shutil.copytree(directory, tmp_path / name)
        content = (copy / name).read_bytes()
        (copy / name).unlink()
        if corruption != "missing":
            (copy / name).write_bytes(content[:-1] + (b"" if corruption == "truncated" else b"?"))
        with pytest.raises(VersionError):
            Version.open(copy)


def test_a_newer_format_is_rejected(tmp_path):
    (tmp_path / MANIFEST).write_text(json.dumps({"format_version": 99}))
    with pytest.raises(VersionError, match="upgrade"):
        Version.open(tmp_path)


def test_a_name_cannot_leave_the_home(tmp_path):
    with pytest.raises(UserError, match="not a valid name"):
        VersionRepository(tmp_path).open("..", "x")


def test_loaded_table_survives_the_truncation_of_its_file(directory, tmp_path):
    values = Version.open(copy := shutil.copytree(directory, tmp_path / "copy")).table.values
    (copy / "table_values.npy").write_bytes(b"")
    assert values.dtype == np.int8
    assert np.array_equal(values, np.load(directory / "table_values.npy"))


def test_no_file_contains_a_source_path(directory):
    for path in directory.iterdir():
        assert b"/model/layers.py" not in path.read_bytes()
        if path.suffix == ".pt":
            assert not [name for name in zipfile.ZipFile(path).namelist() if "debug" in name]


def test_each_row_is_quantized_on_its_own_scale():
    weights = np.random.default_rng(0).normal(size=(4, 32)) * [[0], [1e-4], [1], [1e4]]
    errors = np.abs(
        Int8Table.quantize(weights.astype("f4")).dequantize_rows(np.arange(4)) - weights
    )
    assert (errors.max(1) <= np.abs(weights).max(1) / 254 * 1.001).all()


def test_an_export_that_loses_auc_leaves_nothing_behind(tmp_path):
    model, encoder, table = make_random_parts("dlrm", ("click",))
    request = make_synthetic_request(encoder, 5, 400, 16)
    scores = compute_torch_scores(model, table, request)
    held_out = HeldOutSample(
        [request],
        labels=scores < np.median(scores),
        trained_scores=1 - scores,
        reference_scores=scores,
    )
    options = {"tasks": ["click"], "trained_through": 0, "report": {}, "held_out": held_out}
    with pytest.raises(UserError, match="parity"):
        export_version(VersionRepository(tmp_path), "dlrm", model, encoder, table, **options)
    assert list((tmp_path / "models" / "dlrm").iterdir()) == []
