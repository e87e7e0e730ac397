"""Compiles a variant with NVRTC, against headers that come from pip packages."""

import functools
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from cuda import pathfinder
from cuda.bindings import nvrtc

from moe_gemm.kernels.cache import cached_build
from moe_gemm.kernels.contract import BuildError
from moe_gemm.kernels.cutlass.variant import Tile, Work, header, kernel_name

SOURCES = Path(__file__).parents[2] / "csrc" / "cutlass"
FLAGS = (
    "-arch=sm_90a",
    "-std=c++17",
    "-default-device",
    "--device-int128",
    "-DNDEBUG",
    "--ptxas-options=-v",
)


class Toolchain(NamedTuple):
    includes: tuple[str, ...]
    key: tuple[str, ...]  # everything but the variant that decides the binary


@functools.cache
def toolchain() -> Toolchain:
    """Finds NVRTC and the headers, or raises BuildError."""
    try:
        version = _checked(nvrtc.nvrtcVersion())
        cutlass, cccl = map(metadata.distribution, ("nvidia-cutlass", "nvidia-cuda-cccl"))
        runtime = pathfinder.find_nvidia_header_directory("cudart")
    except (ImportError, RuntimeError) as error:
        raise BuildError(f"NVRTC or the CUTLASS headers are missing: {error}") from error
    if runtime is None:
        raise BuildError("the headers of cudart are missing")
    # CUTLASS includes <cccl/...>, and CCCL may lie in another site folder than torch's packages.
    outer = Path(str(cccl.locate_file("nvidia/cu13/include")))
    headers = cutlass.locate_file("cutlass_library/source/include")
    includes = SOURCES, headers, outer / "cccl", outer, runtime
    sources = [path.read_text(encoding="utf-8") for path in sorted(SOURCES.glob("*.cu*"))]
    versions = str(version), cutlass.version, cccl.version
    return Toolchain(tuple(map(str, includes)), (*versions, *FLAGS, *sources))


def cubin(work: Work, tile: Tile) -> bytes:
    """The variant's binary, from the disk cache if it is there."""
    key = (*toolchain().key, header(work, tile))
    return cached_build(kernel_name(work, tile), key, lambda: compile_variant(work, tile)[0])


def compile_variant(work: Work, tile: Tile) -> tuple[bytes, str]:
    """Returns the binary and the compiler's report of its registers and spills."""
    options = [text.encode() for text in (*FLAGS, *(f"-I{path}" for path in toolchain().includes))]
    source, variant = b'#include "kernel.cu"', header(work, tile).encode()
    (program,) = _checked(
        nvrtc.nvrtcCreateProgram(source, b"main.cu", 1, [variant], [b"variant.h"])
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(*_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        report = log.decode(errors="replace").rstrip("\0")
        if status:
            raise BuildError(f"NVRTC could not compile {kernel_name(work, tile)}:\n{report}")
        binary = bytearray(*_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, binary))
        return bytes(binary), report
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise BuildError(f"NVRTC failed with {result[0].name}")
    return result[1:]
