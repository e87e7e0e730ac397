"""The expert layer, for routed tokens and for rows that are already sorted."""

from torch import Tensor

from moe_gemm.arguments import (
    AnyWeight,
    Precision,
    Sizes,
    as_bias,
    as_float,
    as_options,
    as_router_weights,
    as_sizes,
    as_weight,
    check_device,
    check_ids,
    check_rows,
    on_device,
)
from moe_gemm.autograd.common import needs_graph
from moe_gemm.autograd.experts import experts
from moe_gemm.autograd.main_grad import MainGrad
from moe_gemm.kernels.activation import Activation, Gate, resolve_activation
from moe_gemm.operators.library import Order, Weight
from moe_gemm.operators.replay import replayed
from moe_gemm.operators.routing import route


@replayed
def moe_experts(
    x: Tensor,
    gate_up_proj: AnyWeight,
    down_proj: AnyWeight,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str | Gate = "swiglu",
    max_slots: int | None = None,
    precision: Precision = None,
    fast_accum: bool = False,
    num_sms: int | None = None,
    backend: str | None = None,
) -> Tensor:
    """Each token's weighted sum of its experts' MLPs: `[T,H]` to `[T,H]`.

    `gate_up_proj` is `[G,2I,H]` (`[G,I,H]` for an ungated activation) and `down_proj` `[G,H,I]`.
    `top_k_index` and `top_k_weights` are `[T,k]`, and an id of -1 or G drops its slot. If many are
    dropped, `max_slots`, a bound on the number that are not, shrinks every temporary.
    """
    activation = resolve_activation(activation)
    x, gate_up, down = _as_operands(x, gate_up_proj, down_proj, activation)
    gate_up_bias = as_bias("gate_up_bias", gate_up_bias, gate_up, x.dtype)
    down_bias = as_bias("down_bias", down_bias, down, x.dtype)
    options = as_options(x.dtype, num_sms, backend, precision, fast_accum)
    check_ids("top_k_index", top_k_index)
    check_device("top_k_index", top_k_index, x.device)
    if top_k_index.shape[0] != x.shape[0]:
        raise ValueError(
            f"top_k_index must have a row for each of x's {x.shape[0]} tokens, "
            f"got shape {list(top_k_index.shape)}"
        )
    weights = as_router_weights("top_k_weights", top_k_weights, top_k_index, x.dtype)
    if max_slots is not None and (not isinstance(max_slots, int) or max_slots < 0):
        raise ValueError(f"max_slots must be None or an integer of at least 0, got {max_slots!r}")

    training = needs_graph(x, weights, gate_up.data, down.data, gate_up_bias, down_bias)
    to_sort = weights.detach() if training else None
    rows = top_k_index.numel() if max_slots is None else min(top_k_index.numel(), max_slots)
    sizes, token, row, row_weights = route(top_k_index, to_sort, down.data.shape[0], rows, backend)
    ids = None if down_bias is None else top_k_index
    order = Order(sizes, token, row, weights, row_weights, ids)
    main_grads = MainGrad.of(gate_up_proj), MainGrad.of(down_proj)
    return experts(
        x, gate_up, down, order, gate_up_bias, down_bias, activation, options, main_grads
    )


@replayed
def grouped_mlp(
    x: Tensor,
    gate_up_proj: AnyWeight,
    down_proj: AnyWeight,
    group_sizes: Sizes,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str | Gate = "swiglu",
    precision: Precision = None,
    fast_accum: bool = False,
    num_sms: int | None = None,
    backend: str | None = None,
) -> Tensor:
    """Each expert's MLP on rows that are sorted by expert: `[M,H]` to `[M,H]`.

    Rows past the last group are zero in the result and in x's gradient.
    """
    activation = resolve_activation(activation)
    x, gate_up, down = _as_operands(x, gate_up_proj, down_proj, activation)
    gate_up_bias = as_bias("gate_up_bias", gate_up_bias, gate_up, x.dtype)
    down_bias = as_bias("down_bias", down_bias, down, x.dtype)
    options = as_options(x.dtype, num_sms, backend, precision, fast_accum, on_device(group_sizes))
    order = Order(as_sizes("group_sizes", group_sizes, down.data.shape[0], x))
    main_grads = MainGrad.of(gate_up_proj), MainGrad.of(down_proj)
    return experts(
        x, gate_up, down, order, gate_up_bias, down_bias, activation, options, main_grads
    )


def _as_operands(
    x: Tensor, gate_up_proj: AnyWeight, down_proj: AnyWeight, activation: Gate
) -> tuple[Tensor, Weight, Weight]:
    x = as_float("x", x)
    gate_up = as_weight("gate_up_proj", gate_up_proj, x, x.dtype)
    down = as_weight("down_proj", down_proj, x, x.dtype)
    check_rows("x", x, gate_up.in_features, "gate_up_proj")
    groups, width, _ = gate_up.data.shape
    if down.data.shape[0] != groups:
        raise ValueError(
            f"down_proj must have gate_up_proj's {groups} experts, got {down.data.shape[0]}"
        )
    if type(activation) is Activation:
        expected = down.in_features * (2 if activation.gated else 1)
        if width != expected:
            raise ValueError(
                f"gate_up_proj must have {expected} rows an expert, for down_proj's "
                f"{down.in_features} input features and "
                f"{'a gated' if activation.gated else 'an ungated'} activation, got {width}"
            )
    return x, gate_up, down
