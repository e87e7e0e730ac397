"""The experts of a mixture-of-experts block, as one fused layer."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from moe_gemm.kernels.activation import Activation, resolve_activation
from moe_gemm.kernels.contract import MAX_DIMENSION, MAX_GROUPS
from moe_gemm.layers.base import (
    Device,
    KernelModule,
    check_alike,
    check_linears,
    check_size,
    empty_parameter,
    stack_parameters,
)
from moe_gemm.layers.products import apply_experts, reset_weight

ActivationLike = str | Activation | Callable[[Tensor], Tensor]


class MoEExperts(KernelModule):
    """`num_experts` two-layer MLPs; each token gets the weighted sum of those that it chose.

    `gate_up_proj` is `[G,2I,H]`, gate rows first, or `[G,I,H]` for an ungated activation, and
    `down_proj` is `[G,H,I]`. A callable activation gets the whole pre-activation and is taken to
    halve its width, unless `gated=False`. The other keyword options are those of `moe_experts`.
    """

    gate_up_proj: nn.Parameter
    down_proj: nn.Parameter
    gate_up_bias: nn.Parameter | None
    down_bias: nn.Parameter | None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        activation: ActivationLike = "swiglu",
        bias: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        gated: bool | None = None,
        precision: str | None = None,
        fast_accum: bool = False,
        backend: str | None = None,
        num_sms: int | None = None,
    ) -> None:
        super().__init__(precision, fast_accum, backend, num_sms)
        check_size("num_experts", num_experts, 1, MAX_GROUPS)
        check_size("hidden_size", hidden_size, 0, MAX_DIMENSION)
        check_size("intermediate_size", intermediate_size, 0, MAX_DIMENSION // 2)
        self.num_experts = num_experts
        self.hidden_size = hidden_size
        self.intermediate_size = intermediate_size
        self.activation = activation
        up_shape = (num_experts, intermediate_size * (2 if _is_gated(activation, gated) else 1))
        down_shape = (num_experts, hidden_size)
        self.gate_up_proj = empty_parameter(*up_shape, hidden_size, device=device, dtype=dtype)
        self.down_proj = empty_parameter(*down_shape, intermediate_size, device=device, dtype=dtype)
        for name, shape in (("gate_up_bias", up_shape), ("down_bias", down_shape)):
            self.register_parameter(
                name, empty_parameter(*shape, device=device, dtype=dtype) if bias else None
            )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_weight(self, "gate_up_proj", self.gate_up_bias)
        reset_weight(self, "down_proj", self.down_bias)

    def forward(
        self, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor, *, max_slots: int | None = None
    ) -> Tensor:
        """Maps `[T,H]` to `[T,H]`, given each token's experts and their weights, both `[T,k]`."""
        return apply_experts(
            self,
            x,
            self.gate_up_proj,
            self.down_proj,
            top_k_index,
            top_k_weights,
            gate_up_bias=self.gate_up_bias,
            down_bias=self.down_bias,
            activation=self.activation,
            precision=self.precision,
            fast_accum=self.fast_accum,
            num_sms=self.num_sms,
            backend=self.backend,
            max_slots=max_slots,
        )

    @classmethod
    @torch.enable_grad()  # or a parametrized weight would look frozen
    def from_linears(
        cls,
        gates: Iterable[nn.Linear] | None,
        ups: Iterable[nn.Linear],
        downs: Iterable[nn.Linear],
        activation: ActivationLike = "swiglu",
        **options: Any,
    ) -> Self:
        """Copies the experts `down(f(gate(x)) * up(x))`, or `down(f(up(x)))` if `gates` is None.

        The layers' dtype, device and `requires_grad` are kept.
        """
        ups, downs = check_linears("ups", ups), check_linears("downs", downs)
        gates = None if gates is None else check_linears("gates", gates)
        _check_experts(gates, ups, downs)
        inner, hidden = ups[0].weight.shape
        gated = gates is not None
        module = cls(
            len(ups), hidden, inner, activation, False, "meta", None, gated=gated, **options
        )

        # Along the rows, an expert's gate and up layers either alternate or follow each other.
        pair_dim = 1 if isinstance(activation, Activation) and activation.interleaved else 0
        for name, up_name, down_name in (
            ("weight", "gate_up_proj", "down_proj"),
            ("bias", "gate_up_bias", "down_bias"),
        ):
            if getattr(ups[0], name) is not None:
                parts = [getattr(layer, name) for layer in ups]
                if gates is not None:
                    stacked = _stack_pairs([getattr(g, name) for g in gates], parts, pair_dim)
                else:
                    stacked = stack_parameters(parts)
                setattr(module, up_name, stacked)
            if getattr(downs[0], name) is not None:
                setattr(module, down_name, stack_parameters([getattr(d, name) for d in downs]))
        return module.train(ups[0].training)

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, activation={self.activation!r}, "
            f"bias={self.down_bias is not None}{super().extra_repr()}"
        )


def _is_gated(activation: ActivationLike, gated: bool | None) -> bool:
    known = resolve_activation(activation)
    if not isinstance(known, Activation):
        return gated is None or gated
    if gated is not None and gated != known.gated:
        expected = "gated" if gated else "ungated"
        raise ValueError(f"activation must be {expected}, as the experts are, got {activation!r}")
    return known.gated


def _check_experts(
    gates: list[nn.Linear] | None, ups: list[nn.Linear], downs: list[nn.Linear]
) -> None:
    for name, layers in (("gates", gates), ("downs", downs)):
        if layers is not None and len(layers) != len(ups):
            raise ValueError(f"{name} must hold {len(ups)} layers, as ups does, got {len(layers)}")
    if gates is not None:
        check_alike("gates[0]", gates[0], "ups[0]", ups[0])
    up, down = ups[0].weight, downs[0].weight
    if (down.shape, down.dtype, down.device) != (up.shape[::-1], up.dtype, up.device):
        raise ValueError(
            f"downs must have {up.dtype} weights {list(up.shape[::-1])} on {up.device} to match "
            f"ups, got {down.dtype} {list(down.shape)} on {down.device}"
        )


def _stack_pairs(gates: Sequence[Tensor], ups: Sequence[Tensor], pair_dim: int) -> nn.Parameter:
    rows, *rest = ups[0].shape
    stacked = ups[0].new_empty(len(ups), 2 * rows, *rest)
    for expert, gate, up in zip(stacked, gates, ups, strict=True):
        expert.copy_(torch.stack((gate.detach(), up.detach()), pair_dim).flatten(0, 1))
    return nn.Parameter(stacked, ups[0].requires_grad)
