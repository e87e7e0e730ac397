"""`experts_implementation="moe_gemm"` for Hugging Face transformers."""

import functools
from typing import Any

import torch
from torch import Tensor

from moe_gemm.integrations.gates import activation_of
from moe_gemm.layers.products import apply_experts

__all__ = ["activation_of", "experts_forward", "register"]


def register(
    name: str = "moe_gemm",
    *,
    precision: str | None = None,
    fast_accum: bool = False,
    backend: str | None = None,
    num_sms: int | None = None,
) -> None:
    """Makes `experts_implementation=name` run `moe_experts`, with these options."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    forward = functools.partial(
        experts_forward,
        precision=precision,
        fast_accum=fast_accum,
        backend=backend,
        num_sms=num_sms,
    )
    ALL_EXPERTS_FUNCTIONS.register(name, forward)


def bind_forward(module: Any) -> None:
    """Makes one experts module run `experts_forward`, with the options it has from `register`.

    Quantized weights and adapters cannot rely on the model's `experts_implementation`: it can be
    changed later, and another implementation would ignore adapters without a word.
    """
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    chosen: Any = ALL_EXPERTS_FUNCTIONS.get(module.config._experts_implementation)
    options = chosen.keywords if getattr(chosen, "func", None) is experts_forward else {}
    # Accelerate's device hooks keep the forward that they wrap under another name.
    name = "_old_forward" if hasattr(module, "_old_forward") else "forward"
    setattr(module, name, functools.partial(experts_forward, module, **options))


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, **options: Any
) -> Tensor:
    """The forward of a class marked `use_experts_implementation`; `options` go to `moe_experts`."""
    # Each weight is read once: under PEFT, a read computes W + BA.
    up = module.gate_up_proj if module.has_gate else module.up_proj
    down = module.down_proj
    if module.is_transposed and isinstance(up, Tensor):  # quantized weights are [G,N,K]
        up, down = up.mT, down.mT
    up_bias = down_bias = None
    if module.has_bias:
        up_bias = module.gate_up_proj_bias if module.has_gate else module.up_proj_bias
        down_bias = module.down_proj_bias
    x = hidden_states
    if x.dtype != down.dtype and not torch.is_autocast_enabled(x.device.type):
        x = x.to(down.dtype)  # some models keep their norms in fp32
    y = apply_experts(
        module,
        x,
        up,
        down,
        top_k_index,
        top_k_weights,
        gate_up_bias=up_bias,
        down_bias=down_bias,
        activation=activation_of(module),
        **options,
    )
    return y if y.dtype == hidden_states.dtype else y.to(hidden_states.dtype)
