"""The small case on which an instance must equal the reference before it serves a device."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe_gemm.kernels.ck import gpu, launch
from moe_gemm.kernels.ck.instances import Choice, Instance
from moe_gemm.kernels.contract import FP8_ROW_ALIGNMENT, BuildError, Gemm, Wgrad

_STEPS = 3  # of the reduction: more than any pipeline prefetches
_TAIL = 3  # rows in no group
_WORKGROUPS = 64  # more than any trial has tiles


@gpu.allowing_syncs()
def compare(
    library: ctypes.CDLL,
    choice: Choice,
    kind: type[Gemm] | type[Wgrad],
    device: torch.device,
    reference: Callable[[Gemm | Wgrad], None],
) -> None:
    """Raises BuildError unless every element of the two results is equal."""
    instance = choice.instance
    split = 2 * instance.tile_k if choice.split else 0
    expected = _wgrad(instance) if kind is Wgrad else _gemm(instance, dense=bool(split))
    fields: list[Any] = [f.to(device, copy=True) if isinstance(f, Tensor) else f for f in expected]
    actual = kind(*fields)
    reference(expected)
    workgroups = 2 if instance.looped else _WORKGROUPS
    try:
        launch.run(library, Choice(instance, workgroups, split), actual)
    except RuntimeError as error:
        raise BuildError(f"{instance} does not run: {error}") from error
    wrong = int((actual.out.cpu() != expected.out).sum())
    if wrong:
        raise BuildError(
            f"{instance} differs from the reference in {wrong} of {expected.out.numel()} elements"
        )


class _Values:
    """Tensors whose products and sums every dtype holds exactly. Leaves torch's seed alone."""

    def __init__(self) -> None:
        generator = torch.Generator().manual_seed(0)
        self._draw = partial(torch.randint, generator=generator, device="cpu")

    def integers(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return self._draw(-1, 2, shape).to(dtype)

    def scales(self, instance: Instance, *shape: int) -> Tensor | None:
        if instance.formats.dtype.itemsize > 1:
            return None
        return self._draw(1, 3, shape).float() / 2


def _length(instance: Instance, dimension: str, whole_tiles: int) -> int:
    """Ends one vector into a further tile, if the instance checks that dimension's bounds."""
    return whole_tiles + (instance.width if dimension in instance.padding else 0)


def _gemm(instance: Instance, dense: bool) -> Gemm:
    (dtype, out_dtype, _, b_k_major), tile, values = instance.formats, instance.tile, _Values()
    sizes = [tile.m + 1] if dense else [tile.m + 1, 0, 5]
    groups, m = len(sizes), sum(sizes) + (0 if dense else _TAIL)
    n, k = _length(instance, "N", tile.n), _length(instance, "K", _STEPS * instance.tile_k)
    weight = values.integers(dtype, groups, n, k)
    return Gemm(
        values.integers(dtype, m, k),
        weight if b_k_major else weight.mT.contiguous().mT,
        None if dense else torch.tensor(sizes, device="cpu"),
        torch.full((m, n), torch.nan, dtype=out_dtype, device="cpu"),
        bias=values.integers(out_dtype, groups, n),
        x_scale=values.scales(instance, m),
        weight_scale=values.scales(instance, groups, n),
    )


def _wgrad(instance: Instance) -> Wgrad:
    (dtype, out_dtype, k_major, _), tile, values = instance.formats, instance.tile, _Values()
    unit = FP8_ROW_ALIGNMENT if k_major else 1
    sizes = [_STEPS * instance.tile_k + unit, 0, unit]
    rows = sum(sizes) + _TAIL * unit
    m, n = _length(instance, "M", tile.m), _length(instance, "N", tile.n)
    dy, x = (
        values.integers(dtype, width, rows).T if k_major else values.integers(dtype, rows, width)
        for width in (m, n)
    )
    return Wgrad(
        dy,
        x,
        torch.tensor(sizes, device="cpu"),
        values.integers(out_dtype, len(sizes), m, n),
        accumulate=out_dtype == torch.float32,
        dy_scale=values.scales(instance, len(sizes), m),
        x_scale=values.scales(instance, len(sizes), n),
    )
