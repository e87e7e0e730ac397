"""Allocation for the launch path."""

from collections.abc import Callable

import torch
from torch import Tensor

Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]


def direct_allocator(device: torch.device) -> Allocator | None:
    """Inductor's `empty_strided`, which skips the dispatcher, if it can stand in for torch's.

    It takes a shape, strides and a dtype, and allocates on the current device.
    """
    if torch.are_deterministic_algorithms_enabled():  # under which torch fills new memory
        return None
    if device.type == "cuda" and device.index == torch.cuda.current_device():
        return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    return torch._C._dynamo.guards._empty_strided_cpu if device.type == "cpu" else None  # type: ignore[attr-defined]
