"""The activations that kernels can fuse, and their definition in plain PyTorch."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

Function = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]
_FUNCTIONS = get_args(Function)


def _clamp_cuts_ties() -> bool:
    """Whether `torch.clamp` gives no gradient to a value that equals its limit: releases differ."""
    with _disable_current_modes(), torch.inference_mode(False), torch.enable_grad():
        one = torch.ones((), device="cpu", requires_grad=True)
        node: Any = one.clamp(max=1).grad_fn
        return not node(one)  # autograd's engine would start the GPU's driver


_CUTS_TIES = _clamp_cuts_ties()


class Activation(NamedTuple):
    """`f(h)`, or, when gated, `f(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`.

    "silu" is `v * sigmoid(alpha * v)`. Gate and up are the two halves of h's last dimension, or its
    even and odd columns when `interleaved`. A NaN, and the gradient of a value that equals the
    limit, are treated as `torch.clamp` treats them.
    """

    function: Function
    gated: bool = True
    interleaved: bool = False
    alpha: float = 1.0
    limit: float = math.inf
    up_offset: float = 0.0

    def __call__(self, h: Tensor) -> Tensor:
        if not self.gated:
            return self._function(h)
        gate, up = self._clamp(*self._split(h))
        return self._function(gate) * up

    def backward(self, h: Tensor, da: Tensor, dh: Tensor) -> Tensor:
        """Writes h's gradient to dh and returns the activation. Operators run below autograd."""
        if not self.gated:
            dh.copy_(self._function_backward(h, da))
            return self._function(h)
        raw_gate, raw_up = self._split(h)
        gate, up = self._clamp(raw_gate, raw_up)
        dgate, dup = self._split(dh)
        dgate.copy_(self._function_backward(gate, da * up))
        activated = self._function(gate)
        torch.mul(da, activated, out=dup)
        if self.limit != math.inf:
            is_cut = torch.ge if _CUTS_TIES else torch.gt
            dgate.masked_fill_(is_cut(raw_gate, self.limit), 0)
            dup.masked_fill_(is_cut(raw_up.abs(), self.limit), 0)
        return activated.mul_(up)

    def kernel_limit(self) -> float:
        """The limit for kernels, which work in fp32 and cut the gradient only beyond it."""
        if not self.gated or self.limit == math.inf:
            return math.inf
        return float(np.nextafter(self.limit, 0, dtype=np.float32) if _CUTS_TIES else self.limit)

    def _split(self, h: Tensor) -> tuple[Tensor, Tensor]:
        if self.interleaved:
            return h[..., ::2], h[..., 1::2]
        half = h.shape[-1] // 2
        return h[..., :half], h[..., half:]

    def _clamp(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        if self.limit != math.inf:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return gate, up + self.up_offset if self.up_offset else up

    def _function(self, v: Tensor) -> Tensor:
        if self.function == "silu":
            return F.silu(v) if self.alpha == 1 else v * torch.sigmoid(self.alpha * v)
        if self.function in ("gelu", "gelu_tanh"):
            return F.gelu(v, approximate="tanh" if self.function == "gelu_tanh" else "none")
        return F.relu(v).square() if self.function == "relu2" else F.relu(v)

    def _function_backward(self, v: Tensor, grad: Tensor) -> Tensor:
        if self.function == "silu":
            return torch.ops.aten.silu_backward(grad, v if self.alpha == 1 else self.alpha * v)
        if self.function in ("gelu", "gelu_tanh"):
            approximate = "tanh" if self.function == "gelu_tanh" else "none"
            return torch.ops.aten.gelu_backward(grad, v, approximate=approximate)
        return (2 * v * grad if self.function == "relu2" else grad).masked_fill(v <= 0, 0)


ACTIVATIONS = {
    "swiglu": Activation("silu"),
    "geglu": Activation("gelu"),
    "geglu_tanh": Activation("gelu_tanh"),
    "reglu": Activation("relu"),
    "swiglu_gpt_oss": Activation("silu", alpha=1.702, limit=7.0, up_offset=1.0),
    "swiglu_deepseek_v4": Activation("silu", limit=10.0),
    "gelu": Activation("gelu", gated=False),
    "gelu_tanh": Activation("gelu_tanh", gated=False),
    "relu": Activation("relu", gated=False),
    "relu2": Activation("relu2", gated=False),
    "silu": Activation("silu", gated=False),
}


Gate = Activation | Callable[[Tensor], Tensor]


def resolve_activation(activation: str | Gate) -> Gate:
    """The Activation that a name stands for; an Activation or another callable as it is."""
    if isinstance(activation, str):
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {list(ACTIVATIONS)}, got {activation!r}")
        return ACTIVATIONS[activation]
    if isinstance(activation, Activation):
        _check(activation)
    elif not callable(activation):
        raise TypeError(f"activation must be a name or a callable, got {type(activation).__name__}")
    return activation


def _check(activation: Activation) -> None:
    function, gated, _, alpha, limit, up_offset = activation
    if isinstance(alpha, Tensor) or isinstance(limit, Tensor) or isinstance(up_offset, Tensor):
        raise TypeError(
            "activation's constants must be numbers, got a tensor: one that changes or is trained "
            "needs a callable"
        )
    if function not in _FUNCTIONS or not limit >= 0:
        expected = f"a function in {_FUNCTIONS} and a limit of at least 0"
    elif alpha != 1 and function != "silu":
        expected = 'no alpha, which only "silu" uses'
    elif not gated and (limit != math.inf or up_offset != 0):
        expected = "no limit or up_offset, which only a gated one uses"
    else:
        return
    raise ValueError(f"activation must have {expected}, got {activation}")
