import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ccformer.common.shared_arrays import load_array

LOAD_AND_WAIT = """
import sys
from ccformer.common.shared_arrays import load_array
array = load_array(sys.argv[1])
print(array.sum(), flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("size", [0, 10, 1_000_000])
def test_array_survives_the_truncation_of_its_file(tmp_path, size):
    np.save(path := tmp_path / "array.npy", expected := np.arange(size).reshape(-1, 2))
    array = load_array(path)
    path.write_bytes(b"")
    assert np.array_equal(array, expected)
    assert not array.flags.writeable


@pytest.mark.skipif(sys.platform != "linux", reason="sharing needs Linux")
def test_sibling_processes_share_one_copy(tmp_path):
    np.save(path := tmp_path / "array.npy", np.ones(1_000_000, np.int64))
    command, pipes = [sys.executable, "-c", LOAD_AND_WAIT, path], {"stdin": -1, "stdout": -1}
    with subprocess.Popen(command, **pipes) as first, subprocess.Popen(command, **pipes) as second:
        assert [int(process.stdout.readline()) for process in (first, second)] == [1_000_000] * 2
        maps = [Path(f"/proc/{process.pid}/maps").read_text() for process in (first, second)]
    inodes = [line.split()[4] for line in "".join(maps).splitlines() if "memfd:ccformer" in line]
    assert len(inodes) == 2
    assert inodes[0] == inodes[1]


@pytest.mark.parametrize("name", ["os.memfd_create", "fcntl.F_ADD_SEALS"])
def test_array_loads_on_a_python_without_sealed_files(tmp_path, monkeypatch, name):
    np.save(path := tmp_path / "array.npy", expected := np.arange(1_000_000))
    monkeypatch.delattr(name, raising=False)
    assert np.array_equal(load_array(path), expected)
