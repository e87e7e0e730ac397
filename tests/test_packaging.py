"""The wheel, built from a copy of the sources and used outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

USE = """
import sys, torch, moe_gemm
assert moe_gemm.__file__.startswith(sys.argv[1]), moe_gemm.__file__
assert not torch.cuda.is_initialized()
assert not {"transformers", "peft", "matplotlib", "moe_gemm.kernels.cutlass"} & sys.modules.keys()
layer = moe_gemm.GroupedLinear(2, 4, 3)
layer(torch.ones(5, 4), [5, 0]).sum().backward()
assert layer.bias.grad.tolist() == [[5] * 3, [0] * 3]
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "moe_gemm", source / "moe_gemm")
    for path in [ROOT / "pyproject.toml", *ROOT.glob("README.md")]:
        shutil.copy(path, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, timeout=300)
    (built,) = source.glob("dist/*.whl")
    return built


def test_the_wheel_is_pure_python_and_holds_every_source(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    files = [p for p in ROOT.glob("moe_gemm/**/*") if p.is_file() and p.suffix != ".pyc"]
    sources = {path.relative_to(ROOT).as_posix() for path in files}
    assert {name for name in zipfile.ZipFile(wheel).namelist() if "-info/" not in name} == sources
    assert {"cutlass", "ck"} <= {path.parent.name for path in files if "csrc" in path.parts}


def test_the_installed_package_trains_and_starts_no_cuda(wheel, tmp_path):
    site = tmp_path / "site"
    zipfile.ZipFile(wheel).extractall(site)
    environment = {**os.environ, "PYTHONPATH": str(site)}
    command = [sys.executable, "-c", USE, site]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=300)
