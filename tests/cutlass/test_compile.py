"""The variants compile with NVRTC and no GPU, into code that has none of the known slow paths."""

import re
from pathlib import Path

import pytest

from moe_gemm.kernels.contract import BuildError
from moe_gemm.kernels.cutlass import build, tiles
from tests.cutlass.variants import IDS, VARIANTS, WORKS
from tests.support import machine

pytestmark = pytest.mark.skipif(machine.ON_GPU, reason="on a GPU, the other tests compile and run")


@pytest.mark.parametrize(("family", "tile"), VARIANTS, ids=IDS)
def test_no_spills_and_no_serialised_wgmma(family, tile):
    _, report = build.compile_variant(WORKS[family], tile)
    assert set(re.findall(r"(\d+) bytes (?:spill stores|stack frame)", report)) == {"0"}, report
    assert "Performance Loss" not in report
    assert "warning" not in report
    registers = 65536 // tile.threads // 8 * 8  # what setmaxnreg's shares add up to
    assert f"Used {registers} registers" in report


def test_a_failed_build_gives_the_compilers_reason():
    work = WORKS["fprop"]
    with pytest.raises(BuildError, match="kStages >= 2"):
        build.compile_variant(work, tiles.candidates(work)[0]._replace(slices=64))


def test_cccl_may_be_installed_apart_from_torch(tmp_path, monkeypatch):
    """As after `pip install --user` or `--target`, or in a venv that sees the system's torch."""
    find = build.pathfinder.find_nvidia_header_directory
    for entry in Path(find("cudart")).iterdir():
        if entry.name != "cccl":
            (tmp_path / entry.name).symlink_to(entry)
    folders = {"cudart": str(tmp_path), "cccl": None}
    monkeypatch.setattr(build.pathfinder, "find_nvidia_header_directory", folders.get)
    monkeypatch.setattr(build, "toolchain", build.toolchain.__wrapped__)
    work = WORKS["wgrad"]
    assert build.compile_variant(work, tiles.candidates(work)[0])[0].startswith(b"\x7fELF")


def test_the_cache_key_covers_the_sources(tmp_path, monkeypatch):
    before = build.toolchain().key
    for source in build.SOURCES.iterdir():
        (tmp_path / source.name).write_bytes(source.read_bytes())
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    assert build.toolchain.__wrapped__().key == before
    (tmp_path / "int4.cuh").write_text("// changed")
    assert build.toolchain.__wrapped__().key != before
