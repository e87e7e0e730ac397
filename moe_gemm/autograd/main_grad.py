"""Weight gradients that go straight into Megatron-Core's fp32 buffers."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from moe_gemm.autograd.common import creates_graph

_zeros = WeakIdKeyDictionary()  # the dummy gradient of each parameter that still awaits it


class MainGrad(NamedTuple):
    """A parameter whose gradient Megatron-Core wants added to its `main_grad`."""

    parameter: Tensor

    @staticmethod
    def of(weight: object) -> "MainGrad | None":
        """Compiled code returns an ordinary gradient, which Megatron-Core then adds itself."""
        if torch.compiler.is_compiling() or not hasattr(weight, "grad_added_to_main_grad"):
            return None
        assert isinstance(weight, Tensor)
        return MainGrad(weight)

    def buffer(self, weight: Tensor) -> Tensor | None:
        """`main_grad` in the weight's shape, if wgrad can add to it in this backward."""
        buffer = _local(getattr(self.parameter, "main_grad", None))
        if (
            creates_graph()
            or type(buffer) is not Tensor
            or buffer.dtype != torch.promote_types(weight.dtype, torch.float32)
            or buffer.device != weight.device
            or buffer.shape not in (weight.shape, weight.shape[1:])
            or buffer.numel() != weight.numel()
        ):
            return None
        return buffer.view(weight.shape)

    def mark_added(self, weight: Tensor) -> Tensor:
        """Sets the flag, and returns the dummy gradient that makes the parameter's hooks run."""
        parameter: Any = self.parameter
        parameter.grad_added_to_main_grad = True
        if getattr(parameter, "zero_out_wgrad", False):  # Megatron-Core then adds `.grad` too
            return torch.zeros_like(weight)
        if parameter not in _zeros:
            _zeros[parameter] = weight.new_zeros(())
            _add_other_uses(parameter)
        return _zeros[parameter].expand_as(weight)


def _add_other_uses(parameter: Any) -> None:
    """Megatron-Core discards the dummy, and with it any gradient that autograd has added to it."""
    reference = weakref.ref(parameter)

    def hook(total: Tensor) -> Tensor:
        handle.remove()
        parameter: Any = reference()
        local = _local(total)
        if local.data_ptr() != _zeros.pop(parameter).data_ptr():
            _local(parameter.main_grad).view_as(local).add_(local.detach())
        parameter.grad_added_to_main_grad = True  # a failed backward leaves this hook to the next
        return torch.empty_like(parameter, dtype=total.dtype)  # autograd would copy the zeros

    handle = parameter.register_hook(hook)


def _local(tensor: Any) -> Any:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
