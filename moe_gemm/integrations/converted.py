"""Keeps transformers and PEFT from ignoring or losing quantized experts and their adapters."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from moe_gemm.integrations.transformers import (
    chosen_forward,
    experts_forward,
    find_later_options,
    is_experts,
)
from moe_gemm.layers.packed import PackedWeight
from moe_gemm.layers.products import Adapter


def bind_forward(module: Any) -> None:
    """Makes one experts module run `experts_forward`, whatever its `experts_implementation`.

    That can be changed later, and another implementation would ignore adapters without a word.
    """
    # Accelerate's device hooks keep the forward that they wrap under another name.
    name = "_old_forward" if hasattr(module, "_old_forward") else "forward"
    setattr(module, name, _BoundForward(module, chosen_forward(module) or experts_forward))


class _BoundForward:
    """`fallback` keeps the options when the model names an implementation that is not ours."""

    def __init__(self, module: nn.Module, fallback: Callable[..., Tensor]) -> None:
        self.module, self.fallback = module, fallback
        find_later_options()
        _guard_transformers()

    def __reduce__(self) -> tuple[Any, ...]:
        # The process that unpickles the model needs the guard too, and may have registered nothing.
        return type(self), (self.module, chosen_forward(self.module) or self.fallback)

    def __call__(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, **options: Any
    ) -> Tensor:
        forward = chosen_forward(self.module) or self.fallback
        return forward(self.module, hidden_states, top_k_index, top_k_weights, **options)


@functools.cache
def _guard_transformers() -> None:
    from transformers import PreTrainedModel

    _guard(PreTrainedModel, _check_model)


@functools.cache
def guard_peft() -> None:
    """Makes PEFT, if it is installed, refuse to save a model that trains our adapters."""
    with contextlib.suppress(ImportError):
        from peft import PeftModel

        _guard(PeftModel, _check_peft_model)


def _guard(cls: Any, check: Callable[[nn.Module], None]) -> None:
    """Wraps the class, since a caller may convert one layer, which cannot reach its model."""
    save = cls.save_pretrained

    @functools.wraps(save)
    def save_pretrained(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        check(self)
        return save(self, *args, **kwargs)

    cls.save_pretrained = save_pretrained


def _check_model(model: nn.Module) -> None:
    parts = {type(p) for m in model.modules() if is_experts(m) for p in m.modules()}
    if PackedWeight in parts:
        raise ValueError(
            "save_pretrained cannot store experts from quantize_experts: from_pretrained would "
            "give them random weights. Use torch.save(model.state_dict(), path), and load that "
            "into a model converted in the same way; or save only the adapters, if it has any, "
            "with moe_gemm.save_lora(model, directory). In a Trainer, override save_model"
        )
    if Adapter in parts:
        raise ValueError(
            "save_pretrained cannot store adapters from add_lora: from_pretrained would drop "
            "them. Use moe_gemm.save_lora(model, directory), or call moe_gemm.merge_lora(model) "
            "first. In a Trainer, override save_model"
        )


def _check_peft_model(model: nn.Module) -> None:
    """PEFT saves only its own adapters, and takes all else for a frozen base model."""
    adapters = [module for module in model.modules() if isinstance(module, Adapter)]
    if any(p.requires_grad for adapter in adapters for p in adapter.parameters()):
        raise ValueError(
            "PEFT's save_pretrained cannot store adapters from add_lora, which this model trains. "
            "Save them with moe_gemm.save_lora(model.get_base_model(), other_directory), then "
            "freeze them and call this again. In a Trainer, override save_model"
        )
