"""A whole mixture-of-experts block: a top-k router and the fused experts."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_gemm.kernels.contract import MAX_DIMENSION, MAX_GROUPS
from moe_gemm.layers.base import Device, check_size, empty_parameter, init_like_linear
from moe_gemm.layers.experts import ActivationLike, MoEExperts

Scoring = Literal["softmax", "sigmoid"]


class RouterOutput(NamedTuple):
    top_k_index: Tensor  # [T,k] int64
    top_k_weights: Tensor  # [T,k] fp32, or float64 for float64
    balance_loss: Tensor
    expert_counts: Tensor


class MoEOutput(NamedTuple):
    """The loss is returned rather than kept on the module, where it would be stale or detached
    under checkpointing, and would stop `deepcopy`."""

    output: Tensor  # like x
    balance_loss: Tensor  # a scalar: 1 when the load is even, up to num_experts / top_k
    expert_counts: Tensor  # [G] int64: the tokens that each expert got in this call


class TopKRouter(nn.Module):
    """Chooses each token's `top_k` experts by their scores, without a host sync.

    The weights are the chosen scores, divided by their sum if `normalize`, times `routing_scale`.
    By default they are normalised unless `top_k` is 1, where that would leave the router with no
    gradient from the output.

    The balance loss is `G * sum(f * p)`, with f each expert's share of the `T * k` slots and p its
    mean share of a token's scores.
    """

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        scoring: Scoring = "softmax",
        normalize: bool | None = None,
        routing_scale: float = 1.0,
    ) -> None:
        super().__init__()
        check_size("hidden_size", hidden_size, 1, MAX_DIMENSION)
        check_size("num_experts", num_experts, 1, MAX_GROUPS)
        check_size("top_k", top_k, 1, num_experts)
        if scoring not in ("softmax", "sigmoid"):
            raise ValueError(f"scoring must be 'softmax' or 'sigmoid', got {scoring!r}")
        self.hidden_size = hidden_size
        self.num_experts = num_experts
        self.top_k = top_k
        self.scoring = scoring
        self.normalize = top_k > 1 if normalize is None else normalize
        self.routing_scale = routing_scale
        self.weight = empty_parameter(num_experts, hidden_size, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init_like_linear(self.weight)

    def forward(self, x: Tensor) -> RouterOutput:
        """Routes `[T,H]`; any further leading dimensions count as tokens too."""
        logits = F.linear(x, self.weight)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        # Logarithms keep apart, and normalisable, the scores that would round to 0 or 1.
        log_scores = F.logsigmoid(logits) if self.scoring == "sigmoid" else logits
        shares = log_scores.softmax(-1)
        index = logits.detach().topk(self.top_k).indices
        if self.normalize:
            weights = log_scores.gather(-1, index).softmax(-1)
        elif self.scoring == "sigmoid":
            weights = logits.gather(-1, index).sigmoid()
        else:
            weights = shares.gather(-1, index)
        if self.routing_scale != 1:
            weights = weights * self.routing_scale

        slots = index.flatten()
        # bincount would read its largest value back to the host.
        counts = slots.new_zeros(self.num_experts).scatter_add_(0, slots, torch.ones_like(slots))
        shares = shares if x.ndim == 2 else shares.reshape(-1, self.num_experts)
        tokens = max(shares.shape[0], 1)
        loss = (counts * shares.sum(0)).sum() * (self.num_experts / self.top_k / tokens / tokens)
        return RouterOutput(index, weights, loss, counts)

    def extra_repr(self) -> str:
        return (
            f"hidden_size={self.hidden_size}, num_experts={self.num_experts}, top_k={self.top_k}, "
            f"scoring={self.scoring!r}, normalize={self.normalize}, "
            f"routing_scale={self.routing_scale}"
        )


class MoE(nn.Module):
    """`router`, a TopKRouter, and `experts`, an MoEExperts; the options are theirs."""

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        activation: ActivationLike = "swiglu",
        bias: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        scoring: Scoring = "softmax",
        normalize: bool | None = None,
        routing_scale: float = 1.0,
        gated: bool | None = None,
        precision: str | None = None,
        fast_accum: bool = False,
        backend: str | None = None,
        num_sms: int | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.router = TopKRouter(
            hidden_size,
            num_experts,
            top_k,
            device,
            dtype,
            scoring=scoring,
            normalize=normalize,
            routing_scale=routing_scale,
        )
        self.experts = MoEExperts(
            num_experts,
            hidden_size,
            intermediate_size,
            activation,
            bias,
            device,
            dtype,
            gated=gated,
            precision=precision,
            fast_accum=fast_accum,
            backend=backend,
            num_sms=num_sms,
        )

    def reset_parameters(self) -> None:
        self.router.reset_parameters()
        self.experts.reset_parameters()

    def forward(self, x: Tensor) -> MoEOutput:
        """Takes `[..., H]`; returns the output, the balance loss and the experts' counts."""
        if x.shape[-1:] != (self.hidden_size,):
            raise ValueError(f"x must have shape [..., {self.hidden_size}], got {list(x.shape)}")
        tokens = x if x.ndim == 2 else x.reshape(-1, self.hidden_size)
        index, weights, balance_loss, counts = self.router(tokens)
        y = self.experts(tokens, index, weights)
        if x.ndim != 2:  # as in matmul: a view that is changed in place would lose FSDP's hook
            y = torch.ops.aten._unsafe_view(y.contiguous(), x.shape)
        return MoEOutput(y, balance_loss, counts)
