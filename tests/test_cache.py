"""The kernel cache with ranks that start together, damaged files and unwritable folders."""

import errno
import hashlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from moe_gemm.kernels import cache

KERNEL = bytes(range(256)) * 4096
SECONDS = 300

# The module is loaded by path: importing the package would load torch eight times.
LOAD = """
import hashlib, runpy, sys
cached_build = runpy.run_path(sys.argv[1])["cached_build"]
kernel = bytes(range(256)) * 4096
"""
START_TOGETHER = """
def build():
    print("building", flush=True)
    sys.stdin.readline()
    return kernel

results = {cached_build("kernel", ["source"], build)}
results |= {cached_build("kernel", ["source"], lambda: b"missed") for _ in range(20)}
print(*(hashlib.sha256(result).hexdigest() for result in results))
"""
WRITE_PAST_QUOTA = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
print(hashlib.sha256(cached_build("kernel", ["source"], lambda: kernel)).hexdigest())
"""


class Compiler:
    def __init__(self):
        self.builds = 0

    def __call__(self):
        self.builds += 1
        return KERNEL


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_GEMM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def start(script):
    command = [sys.executable, "-c", LOAD + script, cache.__file__]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def finish(process):
    process.wait(SECONDS)
    return process.stdout.read().split()


def fetch(compiler, key=("source",)):
    return cache.cached_build("kernel", key, compiler)


def test_a_kernel_is_built_once(folder):
    compiler = Compiler()
    assert fetch(compiler) == fetch(compiler) == KERNEL
    assert compiler.builds == 1


def test_keys_that_differ_share_no_entry(folder):
    compiler = Compiler()
    keys = [["ab", "c"], ["a", "bc"], ["c", "ab"], ["abc"], ["abc", ""]]
    for key in keys:
        fetch(compiler, key)
    assert compiler.builds == len(keys)


def test_eight_processes_on_an_empty_cache_all_get_a_whole_kernel(folder):
    processes = [start(START_TOGETHER) for _ in range(8)]
    try:
        # All have missed the cache before any is let go, so that their writes and reads overlap.
        assert [process.stdout.readline() for process in processes] == ["building\n"] * 8
        for process in processes:
            process.stdin.close()
        digests = [finish(process) for process in processes]
    finally:
        for process in processes:
            with process:
                process.kill()
    assert digests == [[hashlib.sha256(KERNEL).hexdigest()]] * 8
    assert len(list(folder.iterdir())) == 1


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda stored: b"", id="empty"),
        pytest.param(lambda stored: stored[:10], id="cut in the checksum"),
        pytest.param(lambda stored: stored[:32], id="checksum alone"),
        pytest.param(lambda stored: stored[:-1], id="one byte short"),
        pytest.param(lambda stored: stored[:-1] + b"?", id="one byte changed"),
    ],
)
def test_a_damaged_file_is_rebuilt_and_replaced(folder, damage):
    compiler = Compiler()
    fetch(compiler)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert fetch(compiler) == fetch(compiler) == KERNEL
    assert compiler.builds == 2


def test_a_failed_build_raises_and_stores_nothing(folder):
    def fail():
        raise FileNotFoundError("no compiler")

    with pytest.raises(FileNotFoundError, match="no compiler"):
        fetch(fail)
    assert not list(folder.glob("*"))


def test_a_read_only_folder_serves_what_it_has_and_builds_the_rest(folder, monkeypatch):
    compiler = Compiler()
    fetch(compiler)

    def refuse(path, *args, **kwargs):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), path)

    with monkeypatch.context() as patch:  # permission bits would not stop root
        patch.setattr(os, "mkdir", refuse)
        assert fetch(compiler) == KERNEL
        assert compiler.builds == 1
        assert fetch(compiler, ["other"]) == fetch(compiler, ["other"]) == KERNEL
    assert compiler.builds == 3


def test_a_file_in_place_of_the_folder_costs_only_builds(folder):
    folder.write_text("not a folder")
    assert fetch(Compiler()) == KERNEL
    assert folder.read_text() == "not a folder"


def test_a_full_folder_is_left_without_a_partial_file(folder):
    with start(WRITE_PAST_QUOTA) as process:
        assert finish(process) == [hashlib.sha256(KERNEL).hexdigest()]
    assert not list(folder.iterdir())


def test_the_default_folder_is_in_the_users_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("MOE_GEMM_CACHE_DIR", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache.directory() == tmp_path / ".cache" / "moe_gemm"
    monkeypatch.setenv("XDG_CACHE_HOME", "/elsewhere")
    assert cache.directory() == Path("/elsewhere/moe_gemm")
