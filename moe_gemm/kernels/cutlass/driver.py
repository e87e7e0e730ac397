"""Loads and launches kernels through the CUDA driver, at a few microseconds a call."""

import ctypes
import functools
import itertools
import struct
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver as cu

from moe_gemm.kernels.contract import BuildError
from moe_gemm.kernels.cutlass.build import cubin
from moe_gemm.kernels.cutlass.variant import Tile, Work, kernel_name

SHARED_BYTES = 227 * 1024

# Params in csrc/cutlass/params.cuh: what changes with each call, then what a plan fixes.
_MAPS, _POINTERS = 5, 13
_SCRATCH = struct.Struct("q")  # a gemm's tile counter, or the address of a wgrad's partials
CONSTANTS = struct.Struct("q4I7i3?i3fi4x")
_SCRATCH_OFFSET = 128 * _MAPS + 8 * _POINTERS
_PARAMS_BYTES = _SCRATCH_OFFSET + _SCRATCH.size + CONSTANTS.size
_COUNTERS = 16384  # in tickets.cuh

_ELEMENT_TYPES = {
    1: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    2: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
    4: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT32,
    8: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT64,
}


class Layout(NamedTuple):
    """A tensor map without its address, innermost dimension first."""

    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    box: tuple[int, int]
    swizzled: bool = True


Encoder = Callable[[int], bytes]


@functools.lru_cache(maxsize=512)
def encoder(layout: Layout) -> Encoder:
    """Returns a function from an address to its tensor map. The allocator reuses addresses."""
    swizzles = cu.CUtensorMapSwizzle
    element, rank = _ELEMENT_TYPES[layout.itemsize], len(layout.shape)
    description = (
        [cu.cuuint64_t(size) for size in layout.shape],
        [cu.cuuint64_t(stride) for stride in layout.strides],
        [cu.cuuint32_t(size) for size in (*layout.box, 1, 1, 1)[:rank]],
        [cu.cuuint32_t(1)] * rank,
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        swizzles.CU_TENSOR_MAP_SWIZZLE_128B
        if layout.swizzled
        else swizzles.CU_TENSOR_MAP_SWIZZLE_NONE,
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )

    @functools.lru_cache(maxsize=256)
    def encode(address: int) -> bytes:
        tensor_map = _checked(cu.cuTensorMapEncodeTiled(element, rank, address, *description))
        return ctypes.string_at(tensor_map.getPtr(), 128)

    return encode


@functools.cache
def params(has_map: tuple[bool, ...], has_pointer: tuple[bool, ...]) -> struct.Struct:
    """Packs the tensor maps and pointers that are there, then the constants. The rest is zero."""
    maps = ["128s" if present else "128x" for present in has_map]
    maps += ["128x"] * (_MAPS - len(maps))
    pointers = ["Q" if present else "8x" for present in has_pointer]
    pointers += ["8x"] * (_POINTERS - len(pointers))
    return struct.Struct("".join([*maps, *pointers, f"{_SCRATCH.size}x{CONSTANTS.size}s"]))


class _Thread(threading.local):
    """A thread's argument buffer: the driver reads it with the GIL released."""

    def __init__(self) -> None:
        self.params = ctypes.create_string_buffer(_PARAMS_BYTES)
        self.pointers = (ctypes.c_void_p * 1)(ctypes.addressof(self.params))
        self.address = ctypes.addressof(self.pointers)
        self.has_context = False


_thread = _Thread()


def arguments() -> ctypes.Array[ctypes.c_char]:
    """The buffer that `Kernel.launch` passes on. Call this first: it readies the thread."""
    if not _thread.has_context:
        # Torch leaves a new thread, such as autograd's, with no context until it calls the runtime.
        if not int(_checked(cu.cuCtxGetCurrent())):
            device = _checked(cu.cuDeviceGet(torch.cuda.current_device()))
            _checked(cu.cuCtxSetCurrent(_checked(cu.cuDevicePrimaryCtxRetain(device))))
        _thread.has_context = True
    return _thread.params


class Kernel:
    """One variant, loaded on the current device."""

    def __init__(self, work: Work, tile: Tile, device: int) -> None:
        binary = cubin(work, tile)
        arguments()
        try:
            module = _checked(cu.cuModuleLoadData(binary))
        except RuntimeError as error:
            raise BuildError(f"the driver cannot load the compiled kernel: {error}") from error
        self._check, self._product, self._add_parts = (
            _checked(cu.cuModuleGetFunction(module, name.encode()))
            for name in ("moe_check_sizes", kernel_name(work, tile), "moe_add_parts")
        )
        self._device, self._threads = device, tile.threads
        self._counters: dict[tuple[int, int], int] = {}
        self._numbers = itertools.count(1)
        shared = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(cu.cuFuncSetAttribute(self._product, shared, SHARED_BYTES))

    def launch(self, blocks: int, check_sizes: bool, counted: bool, partials: int) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        if counted or partials:
            _SCRATCH.pack_into(_thread.params, _SCRATCH_OFFSET, partials or self._counter(stream))
        check, product, add_parts = _configurations(blocks, self._threads, stream)
        _checked(cu.cuLaunchKernelEx(product, self._product, _thread.address, 0))
        if partials:
            _checked(cu.cuLaunchKernelEx(add_parts, self._add_parts, _thread.address, 0))
        if check_sizes:  # last, so that the product does not wait for this launch
            _checked(cu.cuLaunchKernelEx(check, self._check, _thread.address, 0))

    def _counter(self, stream: int) -> int:
        """A tile counter that no launch beside this one uses, or 0 when all are taken."""
        # A graph can be replayed on any stream, beside work on the one that captured it.
        capture = 0
        if torch.cuda.is_current_stream_capturing():
            capture = int(cu.cuStreamGetCaptureInfo(stream)[2])
        if (stream, capture) not in self._counters:
            if (free := next(self._numbers)) >= _COUNTERS:
                return 0
            self._counters[stream, capture] = free
        return self._counters[stream, capture]


def load(work: Work, tile: Tile, device: int) -> Kernel:
    kernel = _load_once(work, tile, device)
    if isinstance(kernel, str):
        raise BuildError(kernel)
    return kernel


@functools.cache
def _load_once(work: Work, tile: Tile, device: int) -> Kernel | str:
    # A failure is kept too: each new row count would wait for the compiler again.
    try:
        return Kernel(work, tile, device)
    except BuildError as error:
        return str(error)


@functools.lru_cache(maxsize=1024)
def _configurations(blocks: int, threads: int, stream: int) -> tuple[Any, Any, Any]:
    overlap = cu.CUlaunchAttribute()
    overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    check, product, add_parts = cu.CUlaunchConfig(), cu.CUlaunchConfig(), cu.CUlaunchConfig()
    for config, grid, block in (
        (check, 1, 32),
        (product, blocks, threads),
        (add_parts, blocks, 1024),
    ):
        config.gridDimX, config.gridDimY, config.gridDimZ = grid, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = block, 1, 1
        config.hStream = cu.CUstream(stream)
        config.attrs, config.numAttrs = [overlap], 1
    product.sharedMemBytes = SHARED_BYTES
    return check, product, add_parts


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"CUDA error: {cu.cuGetErrorString(result[0])[1].decode()}")
    return result[-1]
