"""Lets the real CK back end serve CPU tensors.

The back end builds, links and loads its library as it would on an MI300, but against runtime.cpp,
which runs the kernels' own LLVM IR compiled for x86-64. That checks indexing, padding, scales,
alignment and barriers. It says nothing of the GPU's code generation, wait counts or speed.
"""

import contextlib
import ctypes
import os
from collections import OrderedDict
from functools import cache
from pathlib import Path
from unittest import mock

import torch

from moe_gemm.kernels import dispatch
from moe_gemm.kernels.cache import cached_build
from moe_gemm.kernels.ck import build, gpu
from moe_gemm.operators import fp8
from tests.ck import toolchain
from tests.ck.standin import retarget

MI300X = gpu.Gpu("gfx942", 304)

_HERE = Path(__file__).parent
_load_library = build.load


@contextlib.contextmanager
def installed():
    """Inside, `backend="ck"` serves CPU tensors, and FP8 means MI300's e4m3fnuz."""
    with (
        mock.patch.dict(os.environ, ROCM_PATH=str(toolchain.ROCM)),
        mock.patch.multiple(
            build, load=_load, FLAGS=(*build.FLAGS, "-Xclang", "-fembed-bitcode=all")
        ),
        mock.patch.multiple(
            gpu, describe=lambda device: MI300X, stream=lambda device: 0, capturing=lambda: False
        ),
        mock.patch.object(torch.cuda, "get_sync_debug_mode", lambda: 0),
        mock.patch.object(fp8, "fp8_dtype", lambda device: torch.float8_e4m3fnuz),
        mock.patch.object(dispatch, "cache", OrderedDict()),
    ):
        yield


@cache
def runtime():
    """Once this is loaded, its soname makes it the HIP runtime of every later library."""

    def link():
        options = ("-std=c++20", "-O2", "-march=x86-64-v3", "-U_FORTIFY_SOURCE")
        intrinsics = retarget.to_x86(retarget.intrinsics_ir())
        return toolchain.link(
            intrinsics, *options, _HERE / "runtime.cpp", "-Wl,-soname,libamdhip64.so.6"
        )

    return toolchain.open_library(cached_build("ck-standin", _sources(), link), ctypes.RTLD_GLOBAL)


def _load(binary):
    bind = runtime().standin_bind
    library = _load_library(binary)
    on_cpu = toolchain.open_library(
        cached_build(
            "ck-on-cpu",
            [binary, (_HERE / "retarget.py").read_bytes()],
            lambda: toolchain.link(retarget.to_x86(retarget.kernels_ir(binary))),
        )
    )
    for name in retarget.KERNELS:
        bind(library[name], on_cpu[name])
    return library


def _sources():
    return [file.read_bytes() for file in sorted(_HERE.iterdir()) if file.is_file()]
