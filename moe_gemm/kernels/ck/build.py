"""Compiles an instance with the user's ROCm, and loads it."""

import ctypes
import logging
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch

from moe_gemm.kernels.cache import cached_build
from moe_gemm.kernels.ck.abi import Product
from moe_gemm.kernels.ck.instances import Instance
from moe_gemm.kernels.contract import BuildError

SOURCES = Path(__file__).parents[2] / "csrc" / "ck"
FLAGS = ("-x", "hip", "-std=c++20", "-O3", "-fPIC", "-w")

# Used where the compiler has them.
_LLVM_OPTIONS = (
    "-amdgpu-early-inline-all=true",  # a call would put CK's register arrays in scratch memory
    "-amdgpu-function-calls=false",
    "-amdgpu-coerce-illegal-types=1",  # keeps FP8 vectors packed in registers
    "-greedy-reverse-local-assignment=1",  # allocates registers better on the large tiles
)
_COMPILER = "llvm/bin/clang++"
_CK_HEADER = "include/ck/tensor_operation/gpu/grid/gridwise_gemm_xdl_cshuffle_v3_multi_d.hpp"
_CK_IDENTITY = (_CK_HEADER, "include/ck/config.h", "include/ck/version.h")
_ERROR_LINES = 5


def rocm() -> Path:
    """The ROCm installation, which must have a compiler and CK's headers."""
    root = Path(os.environ.get("ROCM_PATH") or os.environ.get("ROCM_HOME") or "/opt/rocm")
    for needed in (_COMPILER, _CK_HEADER):
        if not (root / needed).exists():
            raise BuildError(
                f"{root / needed} is missing: install ROCm with Composable Kernel, "
                "or set ROCM_PATH to where it is"
            )
    return root


def compile_library(instance: Instance, architecture: str) -> bytes:
    """The instance as a shared library, from the disk cache if it was built before."""
    root = rocm()
    version, llvm_flags = _inspect(root / _COMPILER)
    flags = [
        *FLAGS,
        *llvm_flags,
        f"--offload-arch={architecture}",
        f"--rocm-path={root}",
        f"-isystem{root / 'include'}",
        f"-DMOE_GEMM_INSTANCE={instance.template_arguments()}",
    ]
    # Streams belong to one copy of the HIP runtime, so the one that torch brings comes first.
    folders = (Path(torch.__file__).parent / "lib", root / "lib")
    linking = ["-shared", "-no-hip-rt", *(f"-L{folder}" for folder in folders), "-lamdhip64"]

    def build() -> bytes:
        logging.getLogger(__name__).warning(
            "moe_gemm is compiling a CK kernel (%s). This takes a minute or two, once.", instance
        )
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "library.so")
            _run(root / _COMPILER, *flags, SOURCES / "library.hip", *linking, "-o", library)
            return library.read_bytes()

    files = [*sorted(SOURCES.iterdir()), *(root / name for name in _CK_IDENTITY)]
    contents = [file.read_bytes() for file in files if file.is_file()]
    return cached_build("ck", [version, str(torch.version.hip), *flags, *contents], build)


def load(binary: bytes) -> ctypes.CDLL:
    """Loads a compiled library."""
    # The file stays until exit, since HIP opens it again to read the device code.
    with tempfile.NamedTemporaryFile(dir=_loaded().name, suffix=".so", delete=False) as file:
        file.write(binary)
    library = ctypes.CDLL(file.name)
    library.moe_gemm_launch.argtypes = [ctypes.POINTER(Product), ctypes.c_int32, ctypes.c_void_p]
    library.moe_gemm_launch.restype = ctypes.c_char_p
    return library


@cache
def _loaded() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="moe_gemm-")


@cache
def _inspect(compiler: Path) -> tuple[str, list[str]]:
    """The compiler's version, and the flags for the LLVM options that it knows."""
    flags = []
    for option in _LLVM_OPTIONS:
        trial = [str(compiler), "-x", "c++", "-fsyntax-only", "-mllvm", option, os.devnull]
        if subprocess.run(trial, capture_output=True).returncode == 0:
            flags += ["-mllvm", option]
    return _run(compiler, "--version"), flags


def _run(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        lines = result.stderr.splitlines()
        errors = [line for line in lines if "error" in line] or lines
        summary = "\n".join(errors[:_ERROR_LINES])
        raise BuildError(f"{command[0]} ended with status {result.returncode}:\n{summary}")
    return result.stdout
