"""Checks the public functions' arguments and puts them in the form that operators take.

These run on every call, so a valid argument costs a few comparisons and builds no message.
"""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import Parameter

from moe_gemm.kernels.contract import MAX_DIMENSION, MAX_GROUPS
from moe_gemm.kernels.dispatch import BACKENDS
from moe_gemm.operators.library import Options, Weight
from moe_gemm.operators.products import send_sizes
from moe_gemm.operators.recording import every_time
from moe_gemm.quantized import Fp8Rows, Fp8Weight, Int4Weight

AnyWeight = Tensor | Fp8Weight | Int4Weight
Sizes = Tensor | Sequence[int]
Precision = Literal["fp8"] | None

_AUTOCAST_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
FLOAT_DTYPES = (*_AUTOCAST_DTYPES, torch.float64)
_INDEX_DTYPES = (torch.int32, torch.int64)


def check_tensor(name: str, value: Any) -> None:
    """Refuses anything but a local tensor."""
    if type(value) is Tensor or type(value) is Parameter:
        if torch.compiler.is_compiling():  # Dynamo lets a backward ask neither question
            return
        # Kernels read memory, and would miss a sign that is only a flag.
        if value.is_neg():
            raise ValueError(f"{name} is a lazily negated view; pass {name}.resolve_neg()")
        if value.layout != torch.strided:
            raise TypeError(f"{name} must be dense, got {value.layout}; pass {name}.to_dense()")
        return
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if hasattr(value, "placements"):
        raise TypeError(f"{name} must be a local tensor, got a DTensor; pass {name}.to_local()")


def check_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} must be on the input's device, {device}, got {tensor.device}")


def check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")


def check_limit(name: str, size: int, unit: str) -> None:
    if torch.compiler.is_compiling():  # the size may depend on data, and so allow no branch
        torch._check(size <= MAX_DIMENSION)
    elif size > MAX_DIMENSION:
        raise ValueError(f"{name} must have at most {MAX_DIMENSION} {unit}, got {size}")


def check_group_count(name: str, groups: int) -> None:
    if not 1 <= groups <= MAX_GROUPS:
        raise ValueError(f"{name} must have from 1 to {MAX_GROUPS} groups, got {groups}")


def check_rows(name: str, x: Tensor, features: int | None = None, source: str = "weight") -> None:
    """Checks that x is a matrix, as wide as `source` needs."""
    shape = x.shape
    if len(shape) != 2:
        raise ValueError(f"{name} must be 2-D, [rows, features], got shape {list(shape)}")
    if features is not None and shape[1] != features:
        raise ValueError(
            f"{name} must have {features} features to match {source}, got shape {list(shape)}"
        )
    check_limit(name, shape[0], "rows")


def _autocast_dtype(tensor: Tensor) -> torch.dtype:
    if torch._C._is_any_autocast_enabled() and not tensor.is_meta:
        kind = tensor.device.type
        if torch.is_autocast_enabled(kind) and tensor.dtype in _AUTOCAST_DTYPES:
            return torch.get_autocast_dtype(kind)
    return tensor.dtype


def as_float(name: str, x: Any, autocast: bool = True) -> Tensor:
    """A floating-point input, cast as autocast casts that of `nn.Linear`."""
    check_tensor(name, x)
    dtype = x.dtype
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be bfloat16, float16, float32 or float64, got {dtype}")
    return x.to(cast) if autocast and (cast := _autocast_dtype(x)) != dtype else x


def detached(tensor: Tensor) -> Tensor:
    hidden = torch._C._are_functorch_transforms_active()  # vmap's wrappers hide requires_grad
    return tensor.detach() if tensor.requires_grad or hidden else tensor


def as_input(name: str, x: Any, autocast: bool = True) -> tuple[Tensor, Tensor | None, torch.dtype]:
    """An input's values, its scales if it is in FP8, and the dtype of the result."""
    if isinstance(x, Fp8Rows):
        return detached(x.data), detached(x.scale), x.dtype
    x = as_float(name, x, autocast)
    return x, None, x.dtype


@every_time
def _to_local(dtensor: Any) -> Tensor:
    return dtensor.to_local()


def _as_parameter(name: str, value: Any, x: Tensor, dtype: torch.dtype, autocast: bool) -> Tensor:
    if hasattr(value, "placements"):  # a DTensor, known without the slow import
        if any(placement.is_partial() for placement in value.placements):
            raise ValueError(f"{name} must be sharded or replicated, got {value.placements}")
        value = _to_local(value)
    check_tensor(name, value)
    check_device(name, value, x.device)
    if value.dtype == dtype:
        return value
    if not autocast or _autocast_dtype(value) != dtype:
        raise TypeError(f"{name} must have the input's dtype, {dtype}, got {value.dtype}")
    return value.to(dtype)


def as_weight(
    name: str, weight: Any, x: Tensor, dtype: torch.dtype, ndim: int = 3, autocast: bool = True
) -> Weight:
    """A weight in any format, with `ndim` dimensions, that can multiply x."""
    # Quantizing by hand keeps requires_grad, and a gradient of the data would lack its scale.
    if isinstance(weight, Fp8Weight):
        result = Weight(detached(weight.data), detached(weight.scale))
        check_device(name, weight.data, x.device)
    elif isinstance(weight, Int4Weight):
        packing = weight.group_size, int(weight.shuffled), weight.in_features
        result = Weight(weight.data, detached(weight.scale), detached(weight.zero), packing)
        check_device(name, weight.data, x.device)
    else:
        result = Weight(_as_parameter(name, weight, x, dtype, autocast))
    if x.dtype != dtype and result.data.dtype != x.dtype:
        raise TypeError(
            f"{name} must be an Fp8Weight of {x.dtype} beside Fp8Rows, got {result.data.dtype}"
        )
    shape = result.data.shape
    if len(shape) != ndim:
        expected = "3-D, [G,N,K]" if ndim == 3 else "2-D, [N,K]"
        raise ValueError(f"{name} must be {expected}, got shape {list(shape)}")
    if ndim == 3:
        check_group_count(name, shape[0])
    if shape[-2] > MAX_DIMENSION or shape[-1] > MAX_DIMENSION:
        check_limit(name, max(shape[-2:]), "features")
    return result


def one_group(weight: Weight) -> Weight:
    """`[N,K]` as `[1,N,K]`."""
    data, scale, zero, packing = weight
    if scale is None:
        return Weight(data.unsqueeze(0))
    zero = None if zero is None else zero.unsqueeze(0)
    return Weight(data.unsqueeze(0), scale.unsqueeze(0), zero, packing)


def as_bias(name: str, bias: Any, weight: Weight, dtype: torch.dtype) -> Tensor | None:
    if bias is None:
        return None
    bias = _as_parameter(name, bias, weight.data, dtype, True)
    check_shape(name, bias, weight.data.shape[:-1])
    return bias


def on_device(sizes: Any) -> bool:
    """Whether these sizes are left for a kernel to check."""
    return isinstance(sizes, Tensor) and not sizes.is_cpu


def as_sizes(
    name: str, sizes: Any, groups: int | None, x: Tensor, cumulative: bool = False
) -> Tensor:
    """Row counts on x's device, checked here if they come from the host.

    The rows are those of a matrix x, or those of each slab of a 3-D x.
    """
    if not isinstance(sizes, Tensor):
        if not isinstance(sizes, list | tuple):
            raise TypeError(f"{name} must be a tensor or a list, got {type(sizes).__name__}")
        try:
            sizes = torch.tensor(sizes, dtype=None if sizes else torch.int64, device="cpu")
        except (OverflowError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(f"{name} must hold integers that fit int64, got {sizes}") from error
    if sizes.dtype not in _INDEX_DTYPES:
        raise TypeError(f"{name} must be int32 or int64, got {sizes.dtype}")
    shape = sizes.shape
    if len(shape) != 1 or (groups is not None and shape[0] != groups):
        expected = "[G]" if groups is None else f"[{groups}]"
        raise ValueError(f"{name} must have shape {expected}, one a group, got {list(shape)}")
    if groups is None:
        check_group_count(name, shape[0])
    if not sizes.is_cpu and sizes.device != x.device:
        sizes = sizes.to(x.device)
    if sizes.is_cpu:
        padded = x.ndim == 3
        rows = x.shape[0] * x.shape[1] if padded else x.shape[0]
        return send_sizes(sizes, rows, cumulative, padded, x.device)
    return sizes.diff(prepend=sizes.new_zeros(1)) if cumulative else sizes.contiguous()


def check_ids(name: str, ids: Any) -> None:
    check_tensor(name, ids)
    if ids.dtype not in _INDEX_DTYPES:
        raise TypeError(f"{name} must be int32 or int64, got {ids.dtype}")
    if ids.ndim != 2:
        raise ValueError(f"{name} must be 2-D, [tokens, top_k], got shape {list(ids.shape)}")
    check_limit(name, ids.numel(), "slots")


def check_room(rows: int, sizes: Tensor) -> None:
    """Checks, where the sizes live, that the slots not dropped fit in this many rows."""
    message = "y's rows must cover every slot that is not dropped"
    if not sizes.is_cpu or torch.compiler.is_compiling():
        torch._assert_async(sizes.sum() <= rows, message)
    elif (kept := int(sizes.sum())) > rows:
        raise ValueError(f"{message}, {kept} in all, got {rows}")


def as_router_weights(name: str, weights: Any, ids: Tensor, dtype: torch.dtype) -> Tensor:
    """Router weights keep their own dtype, except that they are float64 just when the rows are."""
    weights = as_float(name, weights, autocast=False)
    check_shape(name, weights, ids.shape)
    check_device(name, weights, ids.device)
    if (weights.dtype == torch.float64) == (dtype == torch.float64):
        return weights
    return weights.to(torch.promote_types(dtype, torch.float32))


def check_backend(backend: Any) -> None:
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"backend must be None or one of {BACKENDS}, got {backend!r}")


def as_options(
    dtype: torch.dtype,
    num_sms: Any,
    backend: Any,
    precision: Any = None,
    fast_accum: bool = False,
    check_sizes: bool = False,
    padded: bool = False,
) -> Options:
    if num_sms is not None and (type(num_sms) is not int or num_sms < 1):
        raise ValueError(f"num_sms must be None or a positive integer, got {num_sms!r}")
    if precision is not None and precision != "fp8":
        raise ValueError(f'precision must be None or "fp8", got {precision!r}')
    check_backend(backend)
    fp8 = precision is not None
    return Options(dtype, num_sms, backend, fp8, bool(fast_accum), padded, check_sizes)
