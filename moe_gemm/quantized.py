"""Frozen FP8 and INT4 weights, and `quantize`, which makes them."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor

from moe_gemm.kernels import int4
from moe_gemm.kernels.contract import FP8_DTYPES
from moe_gemm.operators import fp8
from moe_gemm.operators.replay import by_fields

Format = Literal["fp8", "int4"]
Device = torch.device | str | int

_HALF_DTYPES = (torch.bfloat16, torch.float16)
_SCALE_DTYPES = (*_HALF_DTYPES, torch.float32)
FLOAT_DTYPES = (*_SCALE_DTYPES, torch.float64)
_BLOCK_ELEMENTS = 2**24  # converted at a time, which keeps temporaries near 200 MiB
# Rounding an fp16 scale and zero moves a group's ends by up to 76, which must not pass 65504.
_FP16_REACH = 65408


@dataclass(frozen=True, eq=False)
class _RowScaled:
    data: Tensor
    scale: Tensor
    dtype: torch.dtype = torch.bfloat16

    def __post_init__(self) -> None:
        data = self.data
        check_dtype("data", data.dtype, FP8_DTYPES)
        check_dtype("dtype", self.dtype, FLOAT_DTYPES)
        _check_beside("scale", self.scale, data.shape[:-1], (torch.float32,), data)

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.scale.nbytes

    def __getitem__(self, index: int | slice) -> Self:
        """A view of part of the first dimension."""
        return replace(self, data=self.data[index], scale=self.scale[index])

    def to(self, device: Device) -> Self:
        return replace(self, data=_move(self.data, device), scale=_move(self.scale, device))

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Returns `data * scale`, by default in `self.dtype`."""
        dtype = dtype or self.dtype
        wide = self.data.to(torch.promote_types(dtype, torch.float32))
        return wide.mul_(self.scale.unsqueeze(-1)).to(dtype)


@by_fields
@dataclass(frozen=True, eq=False)
class Fp8Rows(_RowScaled):
    """An activation that is already in FP8: `data` `[..., K]` with fp32 `scale` `[...]`.

    It is accepted as `x` beside an `Fp8Weight`, and the result has `dtype`.
    """


@by_fields
@dataclass(frozen=True, eq=False)
class Fp8Weight(_RowScaled):
    """FP8 `data` `[G,N,K]` or `[N,K]`, with one fp32 `scale` for each output feature.

    `dtype` is that of the weight it stands for.
    """

    def __post_init__(self) -> None:
        check_matrices("data", self.data)
        _RowScaled.__post_init__(self)


@by_fields
@dataclass(frozen=True, eq=False)
class Int4Weight:
    """`q * scale + zero`, with q in [-8, 7] and a scale and zero for each `group_size` inputs.

    `data` is uint8 `[G, N, ceil(K/2)]`, and `scale` and `zero` are `[G, ceil(K/group_size), N]`;
    one matrix has no G. `dtype` is that of the weight it stands for. The shuffled order belongs to
    this release's kernels: store the tensors of `plain()` weights, as pickling does.
    """

    data: Tensor
    scale: Tensor
    zero: Tensor
    group_size: int
    in_features: int
    shuffled: bool = False
    dtype: torch.dtype = torch.bfloat16

    def __post_init__(self) -> None:
        data, k = self.data, self.in_features
        check_matrices("data", data)
        check_dtype("data", data.dtype, (torch.uint8,))
        check_dtype("dtype", self.dtype, FLOAT_DTYPES)
        check_group_size(self.group_size)
        *groups, n, width = data.shape
        if width != (k + 1) // 2:
            raise ValueError(
                f"data must have {(k + 1) // 2} bytes a row for {k} input features, got {width}"
            )
        if self.shuffled and not int4.can_shuffle(n, k):
            raise ValueError(f"a shuffled weight needs N and K divisible by 16, got N={n}, K={k}")
        shape = (*groups, (k + self.group_size - 1) // self.group_size, n)
        _check_beside("scale", self.scale, shape, _SCALE_DTYPES, data)
        _check_beside("zero", self.zero, shape, (self.scale.dtype,), data)
        if not data.is_contiguous():
            object.__setattr__(self, "data", data.contiguous())

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.data.shape[:-1], self.in_features))

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.scale.nbytes + self.zero.nbytes

    def __getitem__(self, index: int | slice) -> Self:
        """A view of one expert, or of a range of experts."""
        if self.data.ndim != 3:
            raise IndexError(f"only a [G,N,K] weight can be indexed, got {list(self.shape)}")
        return replace(self, data=self.data[index], scale=self.scale[index], zero=self.zero[index])

    def to(self, device: Device) -> Self:
        data, scale, zero = (_move(t, device) for t in (self.data, self.scale, self.zero))
        return replace(self, data=data, scale=scale, zero=zero)

    def plain(self) -> Self:
        """The same weight in the plain order."""
        return self._reordered(False)

    def preshuffled(self) -> Self:
        """The same weight in the order that the kernels read fastest, if its shape has one."""
        return self._reordered(int4.can_shuffle(*self.shape[-2:]))

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Returns `q * scale + zero`, by default in `self.dtype`."""
        layout = self.group_size, self.in_features, self.shuffled
        return int4.dequantize(self.data, self.scale, self.zero, *layout, dtype or self.dtype)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self.plain())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(**copy.deepcopy(vars(self), memo))  # not stored, so it keeps its order

    def _reordered(self, shuffled: bool) -> Self:
        if shuffled == self.shuffled:
            return self
        data = torch.empty_like(self.data)
        reorder_into(data, self.data, shuffled)
        return replace(self, data=data, shuffled=shuffled)


QuantizedWeight = Fp8Weight | Int4Weight


@torch.no_grad()
def quantize(
    weight: Tensor, format: Format, *, group_size: int = 128, device: Device | None = None
) -> QuantizedWeight:
    """Returns a frozen "fp8" or "int4" copy of a `[G,N,K]` or `[N,K]` weight.

    `group_size` is the number of input features that share an INT4 scale: 32, 64, 128 or 256.
    The work is done, a few experts at a time, on `device` (by default the weight's), where the
    result stays. A weight that holds NaN or Inf is refused.
    """
    check_format(format)
    check_group_size(group_size)
    check_matrices("weight", weight)
    check_dtype("weight", weight.dtype, FLOAT_DTYPES)
    target = check_target("weight", weight, device)
    result = _empty(weight.shape, format, group_size, weight.dtype, target)
    if target.type == "meta":
        return result
    for block in _blocks(weight.shape):
        part = weight[block].to(target)
        if isinstance(result, Fp8Weight):
            rows = quantize_rows(part)
            result.data[block], result.scale[block] = rows.data, rows.scale
        else:
            q, scale, zero = round_to_int4(part, group_size, result.scale.dtype)
            result.data[block] = int4.shuffle(int4.pack(q)) if result.shuffled else int4.pack(q)
            result.scale.mT[block], result.zero.mT[block] = scale.mT, zero.mT
    if not is_finite(result):
        raise ValueError("weight must be finite, but holds NaN, Inf or values too large to scale")
    return result


def _empty(
    shape: Sequence[int], format: Format, group_size: int, dtype: torch.dtype, device: torch.device
) -> QuantizedWeight:
    """An uninitialised weight, laid out as `quantize` would lay it out."""
    *groups, n, k = shape
    if format == "fp8":
        data = torch.empty(tuple(shape), dtype=fp8.fp8_dtype(device), device=device)
        return Fp8Weight(data, data.new_ones((*groups, n), dtype=torch.float32), dtype)
    data = torch.empty((*groups, n, (k + 1) // 2), dtype=torch.uint8, device=device)
    scale_dtype = dtype if dtype in _HALF_DTYPES else torch.bfloat16
    scale = data.new_empty((*groups, (k + group_size - 1) // group_size, n), dtype=scale_dtype)
    zero = torch.empty_like(scale)
    return Int4Weight(data, scale, zero, group_size, k, int4.can_shuffle(n, k), dtype)


def reorder_into(out: Tensor, data: Tensor, shuffled: bool) -> None:
    """Writes INT4 data in the other order, working on a GPU if either tensor is on one."""
    reorder = int4.shuffle if shuffled else int4.unshuffle
    device = out.device if data.is_cpu else data.device
    for block in _blocks((*data.shape[:-1], 2 * data.shape[-1])):
        out[block] = reorder(data[block].to(device))


def is_finite(weight: QuantizedWeight) -> bool:
    """Whether the scales are finite. Both formats carry a NaN or Inf of their input into them."""
    finite = weight.scale.isfinite()
    return bool(
        (finite & weight.zero.isfinite() if isinstance(weight, Int4Weight) else finite).all()
    )


def quantize_rows(x: Tensor, limit: Tensor | None = None) -> Fp8Rows:
    """FP8 with a scale for each row of `x` `[..., K]`, from its largest magnitude up to `limit`."""
    check_dtype("x", x.dtype, FLOAT_DTYPES)
    if x.ndim == 0:
        raise ValueError("x must be [..., K], got a scalar")
    if limit is not None:
        limit = limit.flatten()
        _check_beside("limit", limit, (1,), (torch.float32,), x)
    rows = x.shape[:-1]
    data, scale = fp8.quantize_rows(x.detach().reshape(math.prod(rows), x.shape[-1]), limit, None)
    return Fp8Rows(data.view(x.shape), scale.view(rows), x.dtype)


def round_to_int4(
    weight: Tensor, group_size: int, scale_dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns int8 q `[..., N, K]`, and scales and zeros `[..., ceil(K/group_size), N]`."""
    k = weight.shape[-1]
    short = -k % group_size
    if short:  # repeating the last column leaves the last group's range as it is
        weight = torch.cat((weight, weight[..., -1:].expand(*weight.shape[:-1], short)), dim=-1)
    groups = weight.unflatten(-1, ((k + short) // group_size, group_size))
    low, high = groups.amin(-1, keepdim=True).float(), groups.amax(-1, keepdim=True).float()
    if scale_dtype == torch.float16:  # an Inf has to reach the scale, to be refused
        low, high = (t.where(t.isinf(), t.clamp(-_FP16_REACH, _FP16_REACH)) for t in (low, high))
    scale = ((high - low).clamp(min=1e-6) / 15).to(scale_dtype)
    zero = (low + 8 * scale.float()).to(scale_dtype)
    if scale_dtype != torch.float32:  # q is chosen against the rounded scale and zero
        low = zero.float() - 8 * scale.float()
    q = (groups - low).div_(scale).round_().clamp_(0, 15).to(torch.int8).sub_(8)
    return q.flatten(-2)[..., :k], scale.squeeze(-1).mT, zero.squeeze(-1).mT


def check_format(format: str) -> None:
    if format not in ("fp8", "int4"):
        raise ValueError(f'format must be "fp8" or "int4", got {format!r}')


def check_group_size(group_size: int) -> None:
    if not isinstance(group_size, int) or group_size not in int4.GROUP_SIZES:
        raise ValueError(f"group_size must be one of {int4.GROUP_SIZES}, got {group_size!r}")


def check_target(name: str, weight: Tensor, device: Device | None) -> torch.device:
    """Returns the device on which the weight is to be quantized."""
    target = weight.device if device is None else torch.device(device)
    if weight.is_meta and target.type != "meta":
        raise ValueError(f"{name} is on the meta device: it has no values to put on {target}")
    return target


def _blocks(shape: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Indices that cover a weight in whole rows: a few experts, or whole tiles of a large one."""
    *groups, n, k = shape
    if n == 0 or k == 0:
        return
    rows = max(_BLOCK_ELEMENTS // (k * int4.BLOCK), 1) * int4.BLOCK
    experts = max(rows // n, 1)
    for g in range(0, groups[0] if groups else 1, experts):
        for row in range(0, n, rows):
            yield (slice(g, g + experts),) * len(groups) + (slice(row, row + rows),)


def _move(tensor: Tensor, device: Device) -> Tensor:
    if isinstance(device, torch.dtype):
        raise TypeError(f"device must be a device, got {device}; dequantize() takes a dtype")
    return tensor.to(device)


def check_matrices(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.ndim not in (2, 3):
        raise ValueError(f"{name} must be [G,N,K] or [N,K], got shape {list(tensor.shape)}")


def check_dtype(name: str, dtype: torch.dtype, allowed: tuple[torch.dtype, ...]) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} must be {' or '.join(map(str, allowed))}, got {dtype}")


def _check_beside(
    name: str, tensor: Tensor, shape: Sequence[int], dtypes: tuple[torch.dtype, ...], data: Tensor
) -> None:
    """Checks a tensor that describes `data`."""
    check_dtype(name, tensor.dtype, dtypes)
    if tensor.shape != shape:
        raise ValueError(
            f"{name} must have shape {list(shape)} for data of shape {list(data.shape)}, "
            f"got {list(tensor.shape)}"
        )
    if tensor.device != data.device:
        raise ValueError(f"{name} must be on data's device, {data.device}, got {tensor.device}")
