"""Refuses the kinds of differentiation that would otherwise come out as zero, without a word."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.autograd import forward_ad


def refuse_tangents(tensors: Iterable[Tensor | None]) -> None:
    """For a call inside `forward_ad.dual_level`, which `torch.func.jvp` enters too."""
    hidden = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    if hidden or any(t is not None and forward_ad.unpack_dual(t)[1] is not None for t in tensors):
        raise NotImplementedError("moe_gemm has no forward-mode derivatives: use backward()")


def refuse_wrapped_gradients(tensors: Iterable[Tensor | None]) -> None:
    """For a call inside a `torch.func` transform, whose wrappers hide who needs a gradient."""
    for tensor in tensors:
        if tensor is not None and _needs_gradient(tensor):
            raise NotImplementedError(
                "moe_gemm has no gradients inside torch.func's transforms: use backward() or "
                "torch.autograd.grad outside them, or torch.no_grad() if none is wanted"
            )


def _needs_gradient(tensor: Tensor) -> bool:
    inner = torch.func.debug_unwrap(tensor, recurse=False)
    return tensor.requires_grad or (inner is not tensor and _needs_gradient(inner))
