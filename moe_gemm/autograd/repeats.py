"""A short cut for a plain eager product whose twin has been validated and planned before.

Small layers are bound by the host. What validation and planning decide depends only on dtypes,
shapes, strides, alignment, devices and options, so one look-up can stand for both.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from moe_gemm.autograd.common import needs_graph
from moe_gemm.autograd.products import GemmFunction
from moe_gemm.kernels import dispatch
from moe_gemm.kernels.compose import Solve
from moe_gemm.kernels.contract import Gemm
from moe_gemm.operators.library import Options, already_checked, is_intercepted


class Repeat(NamedTuple):
    """Everything about a call but its tensors."""

    launch: Solve
    rows: int
    width: int
    num_sms: int | None
    backward_constants: tuple[Any, ...]

    def __call__(
        self, x: Tensor, weight: Tensor, sizes: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        if needs_graph(x, weight, bias):
            return _apply(x, bias, weight, sizes, self)
        return self.multiply(x, weight, sizes, bias)

    def multiply(
        self, x: Tensor, weight: Tensor, sizes: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        out = x.new_empty(self.rows, self.width)
        self.launch(Gemm(x, weight, sizes, out, bias, self.num_sms))
        return out


def describe(x: Any, weight: Any, sizes: Any, bias: Any, num_sms: Any, backend: Any) -> Any:
    """The key of a call in `dispatch.cache`, or None if the call cannot take the short cut."""
    if is_intercepted() or torch._C._is_any_autocast_enabled():
        return None
    key = [type(num_sms), num_sms, backend or dispatch.default_backend()]
    for t in (x, weight, sizes, bias):
        if t is None:
            key.append(None)
        elif type(t) is Tensor or type(t) is Parameter:
            key += t.dtype, t.shape, t.stride(), t.data_ptr() & 15, t.device
        else:
            return None
    if hasattr(weight, "grad_added_to_main_grad"):
        return None
    if x is not None and x.is_cuda and x.get_device() != torch._C._cuda_getDevice():
        return None
    return tuple(key)


def remember(key: Any, problem: Gemm, options: Options) -> None:
    """Records a call that succeeded. `problem` holds the caller's own tensors."""
    x, sizes, backend = problem.x, problem.sizes, options.backend or dispatch.default_backend()
    if sizes is not None and (sizes.device != x.device or not sizes.is_contiguous()):
        return
    # On a CPU, only the reference raises the ValueError that host-side sizes are promised.
    if x.is_cuda or (x.is_cpu and backend is None):
        constants = (), False, already_checked(options), None
        rows, width = problem.out.shape
        repeat = Repeat(dispatch.prepare(problem, backend), rows, width, options.num_sms, constants)
        dispatch.remember(key, repeat, x.device)


class _RepeatedGemm(GemmFunction):
    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        weight: Tensor,
        sizes: Tensor | None,
        repeat: Repeat,
    ) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight, None, None, sizes)
        ctx.constants = repeat.backward_constants
        return repeat.multiply(x, weight, sizes, bias)


# Function.apply only adds handling for functorch, which `describe` has ruled out.
_apply = super(torch.autograd.Function, _RepeatedGemm).apply  # type: ignore[misc]
