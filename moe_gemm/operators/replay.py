"""Replays a call whose like has been made before: one look-up, then only allocations and launches.

Small layers are bound by the host. What validation and planning decide depends only on dtypes,
shapes, strides, alignment, devices, options and a few modes, so one key can stand for both.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Parameter

from moe_gemm.kernels import dispatch
from moe_gemm.kernels.activation import Activation
from moe_gemm.operators.recording import Recorder, Recording, thread

# Recording costs several plain calls, and a row count that changes every step still comes twice
# under activation checkpointing.
PLAIN_CALLS = 2

_DEVICE_TYPES = ("cuda", "cpu")
_BY_VALUE: set[type] = {int, bool, str, Activation}
_BY_FIELDS: set[type] = set()


def is_intercepted() -> bool:
    """Whether a compiler, tracer, dispatch mode or functorch transform has to see operators."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def by_value[Class: type](cls: Class) -> Class:
    """Lets replayed functions take a hashable class that holds no tensor."""
    _BY_VALUE.add(cls)
    return cls


def by_fields[Class: type](cls: Class) -> Class:
    """Lets replayed functions take a dataclass of tensors and constants."""
    _BY_FIELDS.add(cls)
    return cls


def replayed[Function: Callable[..., Any]](function: Function) -> Function:
    """Replays the function's repeated calls. It must have no effect but on tensors.

    A call with any other kind of argument, such as a list or a fake tensor, runs as written.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_intercepted() or thread.recorder is not None or forward_ad._current_level >= 0:
            return function(*args, **kwargs)
        grad_enabled = torch.is_grad_enabled()
        parts = [
            function,
            grad_enabled,
            torch.is_inference_mode_enabled(),
            torch._C._get_deterministic_algorithms(),
            torch._C._is_any_autocast_enabled() and _autocast_dtypes(),
            dispatch.default_backend(),
            *kwargs,
        ]
        tensors: list[Tensor] = []
        if not _describe((*args, *kwargs.values()) if kwargs else args, parts, tensors):
            return function(*args, **kwargs)
        key = tuple(parts)
        known = dispatch.cache.get(key, 0)
        if type(known) is int:
            return _learn(functools.partial(function, *args, **kwargs), key, tensors, known)
        if known is None or (known.gpu is not None and known.gpu != torch._C._cuda_getDevice()):
            return function(*args, **kwargs)
        try:
            return known.play(*tensors)
        except BaseException:
            torch._C._set_grad_enabled(grad_enabled)  # it is off during a Function's launches
            raise

    # torch.compile limits the recompilations of each code object, so the functions share none.
    wrapper: Any = call
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__)
    return cast(Function, call)


def _autocast_dtypes() -> tuple[Any, ...]:
    return tuple(
        [torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in _DEVICE_TYPES]
    )


def _describe(values: Iterable[Any], key: list[Any], tensors: list[Tensor]) -> bool:
    """Adds the values to the key, and their tensors to the list. Returns whether all could be."""
    for value in values:
        if value is None:
            key.append(None)
        elif (kind := type(value)) is Tensor or kind is Parameter:
            try:
                key += (
                    value.dtype,
                    value.shape,
                    value.stride(),
                    value.data_ptr() & 15,
                    value.device,
                    value.requires_grad,
                    value.is_neg(),
                    hasattr(value, "grad_added_to_main_grad"),
                )
            except RuntimeError:  # it has no strides or no storage
                return False
            tensors.append(value)
        elif kind in _BY_VALUE or kind is torch.dtype:
            key += kind, value  # True equals 1, but is no number of SMs
        elif kind in _BY_FIELDS:
            key.append(kind)
            if not _describe(vars(value).values(), key, tensors):
                return False
        elif hasattr(value, "placements"):  # a DTensor, which each replay unwraps
            key += value.placements, value.requires_grad, hasattr(value, "grad_added_to_main_grad")
            if not _describe((value._local_tensor,), key, []):
                return False
            tensors.append(value)
        else:
            return False
    return True


def _learn(call: Callable[[], Any], key: Any, tensors: list[Tensor], calls: int) -> Any:
    """Makes the call. Remembers how often it has succeeded, and then its recording or None."""
    entry: int | Recording | None
    if calls < PLAIN_CALLS:
        result, entry = call(), calls + 1
    elif all(tensor.device.type in _DEVICE_TYPES for tensor in tensors):
        result, entry = Recorder(tensors).record(call)
    else:
        result, entry = call(), None
    dispatch.remember(key, entry, any(tensor.is_cuda for tensor in tensors))
    return result
