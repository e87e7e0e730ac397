"""Refuses an `out` whose elements are also an input's, or each other's."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from moe_gemm.operators.recording import every_time


@every_time
def check_unshared(out: Tensor, *inputs: Tensor) -> None:
    if out.numel() == 0:
        return
    if not out.is_contiguous():
        extent = 1
        for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
            if size > 1 and stride < extent:
                raise ValueError(f"out must not overlap itself, got strides {out.stride()}")
            extent += stride * (size - 1)
    for tensor in inputs:
        if tensor.numel() and _share_memory(out, tensor):
            raise ValueError("out must not share memory with an input, but it does")


def _share_memory(a: Tensor, b: Tensor) -> bool:
    low, high = (a, b) if a.data_ptr() <= b.data_ptr() else (b, a)
    storage = low.untyped_storage()
    if high.data_ptr() >= storage.data_ptr() + storage.nbytes():
        return False
    # Views of one buffer may interleave without sharing an element.
    return np.shares_memory(_addresses(a), _addresses(b))


def _addresses(tensor: Tensor) -> Any:
    """An array that lies where the tensor does. It must never be read: that may be on a GPU."""
    layout = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{tensor.itemsize}",
        "shape": tuple(tensor.shape),
        "strides": tuple([stride * tensor.itemsize for stride in tensor.stride()]),
    }
    return SimpleNamespace(__array_interface__=layout)
