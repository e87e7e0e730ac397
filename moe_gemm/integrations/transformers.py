"""`experts_implementation="moe_gemm"` for Hugging Face transformers."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moe_gemm.integrations.gates import activation_of
from moe_gemm.layers.products import apply_experts

__all__ = ["activation_of", "experts_forward", "register"]

# What transformers' use_experts_implementation sets on a module.
_FLAGS = ("has_gate", "has_bias", "is_transposed", "is_concatenated")
_KNOWN_OPTIONS = {"experts_class", "experts_interface", "has_post_expert_norm", *_FLAGS}
_later_options: dict[str, Any] = {}  # any others that it takes, with their defaults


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

    find_later_options()
    forward = functools.partial(
        experts_forward,
        precision=precision,
        fast_accum=fast_accum,
        backend=backend,
        num_sms=num_sms,
    )
    ALL_EXPERTS_FUNCTIONS.register(name, forward)


def find_later_options() -> None:
    """A new option may change what experts compute, so those that set one have to be refused."""
    from transformers.integrations.moe import use_experts_implementation

    for name, option in inspect.signature(use_experts_implementation).parameters.items():
        if name not in _KNOWN_OPTIONS:
            _later_options[name] = option.default


def is_experts(module: nn.Module) -> bool:
    """Whether these are transformers' experts, which have no base class."""
    return all(hasattr(module, flag) for flag in _FLAGS)


def chosen_forward(module: Any) -> Callable[..., Tensor] | None:
    """The module's `experts_implementation`, if that is one from `register`."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    chosen = ALL_EXPERTS_FUNCTIONS.get(module.config._experts_implementation)
    ours = isinstance(chosen, functools.partial) and chosen.func is experts_forward
    return chosen if ours else None


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, **options: Any
) -> Tensor:
    """The forward of a class marked `use_experts_implementation`; `options` go to `moe_experts`."""
    for name, default in _later_options.items():
        if getattr(module, name, default) != default:
            raise NotImplementedError(
                f"{type(module).__name__} sets {name}, which this moe_gemm does not know: upgrade "
                "it, or choose another experts_implementation"
            )
    has_norm = getattr(module, "has_post_expert_norm", False)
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
        module._apply_post_expert_norm if has_norm else None,
        gate_up_bias=up_bias,
        down_bias=down_bias,
        activation=activation_of(module),
        **options,
    )
    return y if y.dtype == hidden_states.dtype else y.to(hidden_states.dtype)
