"""A list of nn.Linear layers as one module."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from moe_gemm.kernels.contract import MAX_DIMENSION, MAX_GROUPS
from moe_gemm.layers.base import (
    Device,
    KernelModule,
    check_linears,
    check_size,
    empty_parameter,
    stack_parameters,
)
from moe_gemm.layers.products import adapter_of, apply_linear, reset_weight


class GroupedLinear(KernelModule):
    """`num_groups` linear layers, each applied to its own run of consecutive rows.

    `weight` is `[num_groups, out_features, in_features]` and `bias` `[num_groups, out_features]`.
    The keyword options are those of `grouped_linear`. `load_state_dict` also takes the state dict
    of an `nn.ModuleList` of `nn.Linear`.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        precision: str | None = None,
        fast_accum: bool = False,
        backend: str | None = None,
        num_sms: int | None = None,
    ) -> None:
        super().__init__(precision, fast_accum, backend, num_sms)
        check_size("num_groups", num_groups, 1, MAX_GROUPS)
        check_size("in_features", in_features, 0, MAX_DIMENSION)
        check_size("out_features", out_features, 0, MAX_DIMENSION)
        self.num_groups = num_groups
        self.in_features = in_features
        self.out_features = out_features
        shape = (num_groups, out_features)
        self.weight = empty_parameter(*shape, in_features, device=device, dtype=dtype)
        self.register_parameter(
            "bias", empty_parameter(*shape, device=device, dtype=dtype) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_weight(self, "weight", self.bias)

    def forward(
        self,
        x: Tensor,
        group_sizes: Tensor | Sequence[int] | None = None,
        *,
        offsets: Tensor | Sequence[int] | None = None,
    ) -> Tensor:
        """Maps `[M, in_features]`, sorted by group, to `[M, out_features]`."""
        return apply_linear(
            x,
            self.weight,
            adapter_of(self, "weight"),
            group_sizes,
            self.bias,
            offsets=offsets,
            precision=self.precision,
            fast_accum=self.fast_accum,
            num_sms=self.num_sms,
            backend=self.backend,
        )

    @classmethod
    @torch.enable_grad()  # or a parametrized weight would look frozen
    def from_linears(cls, linears: Iterable[nn.Linear], **options: Any) -> Self:
        """Copies the layers, keeping their dtype, device and `requires_grad`."""
        layers = check_linears("linears", linears)
        out_features, in_features = layers[0].weight.shape
        module = cls(len(layers), in_features, out_features, False, "meta", None, **options)
        module.weight = stack_parameters([layer.weight for layer in layers])
        if layers[0].bias is not None:
            module.bias = stack_parameters([layer.bias for layer in layers])
        return module.train(layers[0].training)

    def to_linears(self) -> nn.ModuleList:
        """Returns a copy of each group as an nn.Linear."""
        if self._modules:
            raise ValueError(
                "to_linears needs a full-precision weight with no adapter or parametrization"
            )
        linears = nn.ModuleList(
            nn.Linear(self.in_features, self.out_features, bias=False, device="meta")
            for _ in range(self.num_groups)
        )
        for name, stacked in (("weight", self.weight), ("bias", self.bias)):
            if stacked is not None:
                for linear, tensor in zip(linears, stacked.detach(), strict=True):
                    setattr(linear, name, nn.Parameter(tensor.clone(), stacked.requires_grad))
        return linears.train(self.training)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        # state_dict is torch's own shallow copy, so the caller's keys stay as they are.
        for name, parameter in self._parameters.items():
            pattern = re.compile(rf"{re.escape(prefix)}\d+\.{name}")
            found = list(filter(pattern.fullmatch, state_dict))
            if parameter is None or prefix + name in state_dict or not found:
                continue
            shape = parameter.shape[1:]
            faults = [
                f"{key} must have shape {list(shape)}, got {list(state_dict[key].shape)}"
                for key in found
                if state_dict[key].shape != shape
            ]
            keys = [f"{prefix}{group}.{name}" for group in range(self.num_groups)]
            if set(found) != set(keys):  # a wrong size is an error even with strict=False
                faults.append(
                    f"{prefix}{name} needs {len(keys)} linear layers, got {len(found)}: "
                    f"expected {keys[0]} to {keys[-1]}"
                )
            error_msgs.extend(faults)
            if not faults:
                state_dict[prefix + name] = torch.stack([state_dict.pop(k).detach() for k in keys])
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def extra_repr(self) -> str:
        return (
            f"num_groups={self.num_groups}, in_features={self.in_features}, "
            f"out_features={self.out_features}, bias={self.bias is not None}{super().extra_repr()}"
        )
