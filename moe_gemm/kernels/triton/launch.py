"""Compiles a kernel for stated argument types and launches it with little host time.

`kernel[grid](...)` would inspect every argument on every call, and compile anew whenever an integer
is 1 or changes its remainder by 16. Here the planner says what the compiler may assume, once.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.tools.tensor_descriptor import TensorDescriptor

from moe_gemm.kernels.contract import FP8_DTYPES, VECTOR_BYTES
from moe_gemm.kernels.triton.target import Target

_TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e4m3fnuz: "fp8e4b8",
    torch.uint8: "u8",
    torch.int32: "i32",
    torch.int64: "i64",
}


class Pointer(NamedTuple):
    dtype: torch.dtype
    aligned: bool = False


class Descriptor(NamedTuple):
    """A TMA descriptor, less its address."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]


class Scalar(NamedTuple):
    value: Any
    type: str = "i32"  # or "i64", "fp32", "constexpr"
    divisor: int = 1


Memory = torch.Tensor | Pointer | Descriptor | None  # a tensor stands for an unaligned pointer


class Kernel:
    """A kernel bound to everything but its memory arguments, which lead its parameter list.

    Of the others, those named in capitals are compile-time constants. The rest are ints, floats,
    `Scalar`s, named tuples of `Scalar`s, or None.
    """

    def __init__(
        self,
        function: Any,
        target: Target,
        programs: int,
        memory: tuple[Memory, ...],
        *,
        num_warps: int = 4,
        num_stages: int = 1,
        **arguments: Any,
    ) -> None:
        self._function, self._target, self._grid = function, target, (programs, 1, 1)
        names = function.arg_names[len(memory) :]
        scalars = [_scalar(name, arguments[name]) for name in names]
        self._values = [_map(scalar, lambda s: s.value) for scalar in scalars]
        self._descriptors = [(i, m) for i, m in enumerate(memory) if isinstance(m, Descriptor)]
        self._describers = [(i, _describer(m)) for i, m in self._descriptors]
        self.shared = 0  # bytes
        if target.backend == "interpreter":
            return
        types = [_memory_type(m, target) for m in memory] + [_map(s, _erase) for s in scalars]
        compiled = build(function, target, tuple(types), num_warps, num_stages)
        self.shared = compiled.metadata.shared
        if target.device is not None and self.shared <= target.shared:
            self._run = compiled.run  # which loads the kernel
            # Indexing `compiled` with the grid would add the launch hooks, and their host time.
            self._header = compiled.function, compiled.packed_metadata, None, None, None
            self._stream = triton.runtime.driver.active.get_current_stream

    def __call__(self, *tensors: torch.Tensor | None) -> None:
        if self._target.backend == "interpreter":
            views = [t.view(torch.uint8) if _is_fp8(t) else t for t in tensors]  # type: ignore[union-attr]
            for i, descriptor in self._descriptors:
                views[i] = _described(views[i], descriptor)
            self._function[self._grid](*views, *self._values)
            return
        # Given a tensor rather than its address, Triton asks the driver about it.
        memory = [None if t is None else t.data_ptr() for t in tensors]
        for i, describe in self._describers:
            memory[i] = describe(memory[i])
        stream = self._stream(self._target.device)
        self._run(*self._grid, stream, *self._header, *memory, *self._values)


class _Address(NamedTuple):
    """What a descriptor needs of its tensor, which a plan may not keep."""

    value: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.value


def _described(base: Any, descriptor: Descriptor) -> Any:
    return TensorDescriptor(base, *map(list, descriptor[1:]))


@functools.lru_cache(maxsize=512)
def _describer(descriptor: Descriptor) -> Callable[[Any], Any]:
    """From an address to its descriptor, checked only once: the allocator reuses addresses."""
    return functools.lru_cache(maxsize=64)(
        lambda address: _described(_Address(address, descriptor.dtype), descriptor)
    )


@functools.cache
def build(
    function: Any,
    target: Target,
    types: tuple[Any, ...],
    num_warps: int,
    num_stages: int,
) -> CompiledKernel:
    leaves: dict[tuple[int, ...], Scalar] = {}
    for i, entry in enumerate(types):
        if isinstance(entry, Scalar):
            leaves[(i,)] = entry
        else:
            leaves.update({(i, j): member for j, member in enumerate(entry)})
    source = ASTSource(
        function,
        {
            name: _map(t, lambda s: s.type)
            for name, t in zip(function.arg_names, types, strict=True)
        },
        {path: _constant(s.value) for path, s in leaves.items() if s.type == "constexpr"},
        {path: [["tt.divisibility", s.divisor]] for path, s in leaves.items() if s.divisor > 1},
    )
    options = {
        "num_warps": num_warps,
        "num_stages": num_stages,
        "debug": True,  # keeps the kernels' own assertions,
        "sanitize_overflow": False,  # and adds none
        "enable_fp_fusion": True,  # which Triton 3.10 no longer does unasked
    }
    gpu = GPUTarget(target.backend, target.arch, target.warp_size)
    return triton.compile(source, target=gpu, options=options)


def _constant(value: Any) -> Any:
    """Marks a policy's fields too as compile-time values, so that kernels can pass them on."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return value
    fields = {name: tl.constexpr(_constant(field)) for name, field in vars(value).items()}
    return dataclasses.replace(value, **fields)


def _is_fp8(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and tensor.dtype in FP8_DTYPES


def _map(argument: Any, function: Callable[[Scalar], Any]) -> Any:
    if isinstance(argument, Scalar):
        return function(argument)
    return type(argument)(*map(function, argument))


def _scalar(name: str, value: Any) -> Any:
    if name.isupper() or value is None:
        return Scalar(value, "constexpr")
    if isinstance(value, tuple):
        return value
    return Scalar(value, "fp32" if isinstance(value, float) else "i32")


def _erase(scalar: Scalar) -> Scalar:
    return scalar if scalar.type == "constexpr" else scalar._replace(value=None)


def _memory_type(memory: Memory, target: Target) -> Scalar:
    if memory is None:
        return Scalar(None, "constexpr")
    as_bytes = memory.dtype in FP8_DTYPES and memory.dtype != target.fp8
    element = _TYPES[torch.uint8 if as_bytes else memory.dtype]
    if isinstance(memory, Descriptor):
        return Scalar(None, f"tensordesc<{element}{list(memory.block)}>")
    aligned = isinstance(memory, Pointer) and memory.aligned
    return Scalar(None, f"*{element}", VECTOR_BYTES if aligned else 1)
