"""A module's products, when its weights may be packed and may have low-rank adapters."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_gemm.arguments import as_float
from moe_gemm.functional import grouped_linear, grouped_mlp, moe_experts
from moe_gemm.kernels.activation import resolve_activation
from moe_gemm.layers.base import empty_parameter, init_like_linear
from moe_gemm.layers.packed import PackedWeight
from moe_gemm.quantized import QuantizedWeight
from moe_gemm.routing import route

ModuleWeight = Tensor | PackedWeight
Sizes = Tensor | Sequence[int] | None
RowFunction = Callable[[Tensor, Tensor], Tensor]  # of `[M,H]` rows, and each one's expert

_RANK_STEP = 8  # 16-byte rows, which the fastest kernels need


class Adapter(nn.Module):
    """Adds `alpha / rank * b[g] @ a[g]` to each group of a `[G,N,K]` weight, without forming it."""

    def __init__(
        self,
        shape: Sequence[int],
        rank: int,
        alpha: float,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        groups, n, k = shape
        self.rank, self.alpha = rank, alpha
        self.a = empty_parameter(groups, rank, k, device=device, dtype=dtype)
        self.b = empty_parameter(groups, n, rank, device=device, dtype=dtype)
        self.reset_parameters()

    @property
    def scaling(self) -> float:
        return self.alpha / self.rank

    def reset_parameters(self) -> None:
        init_like_linear(self.a)
        nn.init.zeros_(self.b)

    def forward(self, x: Tensor, group_sizes: Sizes, **options: Any) -> Tensor:
        a, b = self.a.to(x.dtype), self.b.to(x.dtype)
        if padding := -self.rank % _RANK_STEP:
            a, b = F.pad(a, (0, 0, 0, padding)), F.pad(b, (0, padding))
        low = grouped_linear(x, a, group_sizes, **options)
        if self.scaling != 1:
            low = low * self.scaling
        return grouped_linear(low, b, group_sizes, **options)

    def extra_repr(self) -> str:
        return f"rank={self.rank}, alpha={self.alpha}"


def adapter_of(module: nn.Module, name: str) -> Adapter | None:
    """The adapter of the module's weight of that name."""
    return getattr(module.lora, name, None) if "lora" in module._modules else None


def reset_weight(module: nn.Module, name: str, bias: Tensor | None) -> None:
    """Initialises the module's weight of that name, with its bias and its adapter."""
    weight = getattr(module, name)
    if isinstance(weight, PackedWeight):
        raise ValueError(
            f"{name} must be in full precision to be initialised, but is quantized: load a "
            "checkpoint, or call reset_parameters before quantize_experts"
        )
    init_like_linear(weight, bias)
    if adapter := adapter_of(module, name):
        adapter.reset_parameters()


def apply_linear(
    x: Tensor,
    weight: ModuleWeight,
    adapter: Adapter | None,
    group_sizes: Sizes,
    bias: Tensor | None,
    *,
    precision: Any = None,
    **options: Any,
) -> Tensor:
    """`grouped_linear`, plus the adapter's product, which is never in FP8."""
    y = grouped_linear(x, _unpacked(weight), group_sizes, bias, precision=precision, **options)
    return y if adapter is None else y + adapter(x.to(y.dtype), group_sizes, **options)


def apply_experts(
    module: nn.Module,
    x: Tensor,
    gate_up_proj: ModuleWeight,
    down_proj: ModuleWeight,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    after_down: RowFunction | None = None,
    **options: Any,
) -> Tensor:
    """`moe_experts`, with the module's adapters if it has any, and `after_down` before the sum."""
    adapted = "lora" in module._modules
    if not adapted and after_down is None:
        up, down = _unpacked(gate_up_proj), _unpacked(down_proj)
        return moe_experts(x, up, down, top_k_index, top_k_weights, **options)
    options.pop("max_slots", None)  # only a bound that lets the fused layer allocate less
    routing = route(top_k_index, down_proj.shape[0], backend=options.get("backend"))
    sizes = routing.group_sizes
    rows = routing.dispatch(as_float("x", x))  # autocast narrows x before it is copied k times
    if adapted:
        y = _adapted_mlp(module, rows, gate_up_proj, down_proj, sizes, **options)
    else:
        y = grouped_mlp(rows, _unpacked(gate_up_proj), _unpacked(down_proj), sizes, **options)
    if after_down is not None:
        # Dropped slots' rows are zeros, and count as the last expert's.
        row = torch.arange(y.shape[0], device=y.device)
        y = after_down(y, torch.searchsorted(sizes[:-1].cumsum(0), row, right=True))
    return routing.combine(y, top_k_weights)


def _adapted_mlp(
    module: nn.Module,
    rows: Tensor,
    gate_up_proj: ModuleWeight,
    down_proj: ModuleWeight,
    sizes: Tensor,
    *,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str | Callable[[Tensor], Tensor],
    **options: Any,
) -> Tensor:
    """The up adapter acts between a product and the activation, so the steps stay apart."""
    up_adapter = adapter_of(module, "gate_up_proj") or adapter_of(module, "up_proj")
    down_adapter = adapter_of(module, "down_proj")
    h = apply_linear(rows, gate_up_proj, up_adapter, sizes, gate_up_bias, **options)
    a = resolve_activation(activation)(h).to(h.dtype)
    return apply_linear(a, down_proj, down_adapter, sizes, down_bias, **options)


def _unpacked(weight: ModuleWeight) -> Tensor | QuantizedWeight:
    return weight.quantized() if isinstance(weight, PackedWeight) else weight
