"""`explain`: which kernel a product would run on, and why."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_gemm import arguments
from moe_gemm.kernels import dispatch
from moe_gemm.operators.products import gemm_problem, new_product
from moe_gemm.quantized import Fp8Rows


class Explanation(NamedTuple):
    """The back end and tile chosen, and for each back end that was passed over, the reason."""

    backend: str
    description: str
    declined: dict[str, str]

    def __str__(self) -> str:
        reasons = [f"  not {name}: {reason}" for name, reason in self.declined.items()]
        return "\n".join([f"{self.backend}: {self.description}", *reasons])


@torch.no_grad()
def explain(
    x: Tensor | Fp8Rows,
    weight: arguments.AnyWeight,
    group_sizes: arguments.Sizes,
    *,
    precision: arguments.Precision = None,
    fast_accum: bool = False,
    num_sms: int | None = None,
    backend: str | None = None,
) -> Explanation:
    """Plans the forward of `grouped_linear`, which may compile its kernel but does not run it."""
    x, x_scale, dtype = arguments.as_input("x", x)
    matrices = arguments.as_weight("weight", weight, x, dtype)
    arguments.check_rows("x", x, matrices.in_features)
    check_sizes = arguments.on_device(group_sizes)
    options = arguments.as_options(dtype, num_sms, backend, precision, fast_accum, check_sizes)
    sizes = arguments.as_sizes("group_sizes", group_sizes, matrices.data.shape[0], x)
    call = x, x_scale, matrices, sizes, None, False, options
    with torch.cuda.device_of(x):
        plan = dispatch.plan(gemm_problem(*call, new_product(*call)), backend)
    declined = dict(plan.declined)
    for name in dispatch.BACKENDS[: dispatch.BACKENDS.index(plan.backend)]:
        if name not in declined:
            declined[name] = (
                dispatch.unavailable(name, x.device) or "it was not chosen for this call"
            )
    return Explanation(plan.backend, plan.launch.description, declined)
