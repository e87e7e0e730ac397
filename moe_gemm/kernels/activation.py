"""The activations that kernels can fuse, and their definition in plain PyTorch."""

import math
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Function = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]


class Activation(NamedTuple):
    """`f(h)`, or, when gated, `f(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`.

    "silu" is `v * sigmoid(alpha * v)`. Gate and up are the two halves of h's last dimension, or its
    even and odd columns when `interleaved`. As in `torch.clamp`, a NaN passes a clamp, and so does
    the gradient of a value that equals the limit.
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
        gate, up = (h[..., ::2], h[..., 1::2]) if self.interleaved else h.chunk(2, dim=-1)
        if self.limit != math.inf:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return self._function(gate) * (up + self.up_offset if self.up_offset else up)

    def _function(self, v: Tensor) -> Tensor:
        if self.function == "silu":
            return F.silu(v) if self.alpha == 1 else v * torch.sigmoid(self.alpha * v)
        if self.function in ("gelu", "gelu_tanh"):
            return F.gelu(v, approximate="tanh" if self.function == "gelu_tanh" else "none")
        return F.relu(v).square() if self.function == "relu2" else F.relu(v)
