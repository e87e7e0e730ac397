"""The fused expert layer: two products forward, four backward, and the sums over each token."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moe_gemm.kernels.activation import Activation
from moe_gemm.kernels.contract import (
    DOT_SPAN,
    Activate,
    ActivateBackward,
    Combine,
    GroupSum,
    RouterGrad,
    is_column_major,
)
from moe_gemm.operators.library import Options, Order, Weight, already_checked, operator
from moe_gemm.operators.products import (
    gemm_problem,
    new_weight_gradient,
    run_wgrad,
)
from moe_gemm.operators.recording import every_time, run
from moe_gemm.operators.routing import accumulator_dtype


def _row_count(x: Tensor, order: Order) -> int:
    return (x if order.token is None else order.token).shape[0]


def _from_tokens(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    transposed: bool,
    order: Order,
    options: Options,
    out: Tensor,
    epilogue: Activate | ActivateBackward,
) -> None:
    """A product that gathers its rows. What it leaves past the last group is never read."""
    sizes, token = order.sizes, order.token
    problem = gemm_problem(
        x, None, weight, sizes, bias, transposed, options, out, False, token, epilogue
    )
    run(problem, options.backend)


def _to_tokens(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    transposed: bool,
    order: Order,
    options: Options,
    weights: Tensor | None,
) -> Tensor:
    """A product, then each token's sum of its rows."""
    sizes, row = order.sizes, order.row
    y = x.new_empty(x.shape[0], weight.in_features if transposed else weight.data.shape[1])
    run(
        gemm_problem(x, None, weight, sizes, bias, transposed, options, y, row is None),
        options.backend,
    )
    if row is None:
        return y
    out = y.new_empty(row.shape[0], y.shape[1])
    run(Combine(y, row, out, weights), options.backend)
    return out


def _new_forward(
    x: Tensor, gate_up: Weight, down: Weight, order: Order, keep_h: bool, *unused: object
) -> tuple[Tensor, Tensor]:
    h = x.new_empty(_row_count(x, order) if keep_h else 0, gate_up.data.shape[1])
    return x.new_empty(x.shape[0], down.data.shape[1]), h


def _product_flops(rows: int, weight: Weight) -> int:
    return 2 * rows * weight.data.shape[1] * weight.in_features


def _forward_flops(x: Tensor, gate_up: Weight, down: Weight, order: Order, *unused: object) -> int:
    rows = _row_count(x, order)
    return _product_flops(rows, gate_up) + _product_flops(rows, down)


@operator(_new_forward, _forward_flops)
def experts(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    order: Order,
    keep_h: bool,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: Activation,
    options: Options,
) -> tuple[Tensor, Tensor]:
    """The layer's output, and the pre-activation h, which has no rows unless it is kept."""
    rows = _row_count(x, order)
    h = x.new_empty(rows if keep_h else 0, gate_up.data.shape[1])
    a = x.new_empty(rows, down.in_features)
    epilogue = Activate(activation, h if keep_h else None)
    _from_tokens(x, gate_up, gate_up_bias, False, order, options, a, epilogue)
    options = already_checked(options)
    return _to_tokens(a, down, down_bias, False, order, options, order.weights), h


def _new_gradient(dy: Tensor, weight: Weight) -> Tensor:
    groups, n, k = weight.data.shape
    return new_weight_gradient(dy, groups, n, k, is_column_major(weight.data))


def _weight_gradient(
    dy: Tensor,
    x: Tensor,
    weight: Weight,
    sizes: Tensor,
    options: Options,
    main_grad: Tensor | None,
    gathers: tuple[Tensor | None, Tensor | None],
) -> Tensor:
    out = _new_gradient(dy, weight) if main_grad is None else main_grad
    run_wgrad(dy, x, sizes, options, out, main_grad is not None, *gathers)
    return out


def _router_gradient(
    dy: Tensor, dots: Tensor, down_bias: Tensor | None, order: Order, backend: str | None
) -> Tensor:
    """Each slot's `<dy, y>`, as `<a, da> + <dy, bias>`, so that y need not be saved."""
    assert order.row is not None
    assert order.weights is not None
    dtype = order.weights.dtype if down_bias is None else dots.dtype
    out = dots.new_empty(order.row.shape, dtype=dtype)
    run(RouterGrad(dots, order.row, out), backend)
    if down_bias is None:
        return out
    assert order.ids is not None
    groups = down_bias.shape[0]
    if dy.dtype == torch.float16 != order.weights.dtype:  # a scaled loss's sums can overflow fp16
        dy, down_bias = dy.float(), down_bias.float()
    by_expert = torch.mm(dy, down_bias.T, out=dy.new_empty(dy.shape[0], groups))
    by_slot = by_expert.gather(1, order.ids.clamp(0, groups - 1).long())
    return out.add_(by_slot.masked_fill_(order.row < 0, 0)).to(order.weights.dtype)


@every_time
def _free(tensor: Tensor) -> None:
    """Lets go of the memory, though the callers still hold the tensor."""
    tensor.set_()  # type: ignore[call-overload]


def gradients(
    dy: Tensor,
    gate_up: Weight,
    down: Weight,
    order: Order,
    needs: Sequence[bool],
    x: Tensor,
    h: Tensor,
    down_bias: Tensor | None,
    activation: Activation,
    options: Options,
    main_grads: Sequence[Tensor | None] = (None, None),
    frees_h: bool = False,
) -> list[Tensor]:
    """The gradients asked for, of x, the router weights, the two weights and the two biases.

    A weight's gradient is added to its entry of `main_grads`, if there is one. The steps are
    ordered for peak memory: the largest temporary is gone before the largest gradient is made, and
    so is h, which `frees_h` leaves empty.
    """
    needs_x, needs_router, needs_gate_up, needs_down, needs_gate_up_bias, needs_down_bias = needs
    sizes, token, backend = order.sizes, order.token, options.backend
    dx = drouter = dgate_up = ddown = dgate_up_bias = ddown_bias = None
    if needs_down_bias:
        ddown_bias = dy.new_empty(sizes.shape[0], dy.shape[1])
        run(GroupSum(dy, sizes, ddown_bias, 0, token, order.row_weights), backend)
        if not any(needs[:-1]):
            return [ddown_bias]

    rows, width = h.shape[0], down.in_features
    dh, a, dots = h.new_empty(h.shape), h.new_empty(rows, width) if needs_down else None, None
    if needs_router:
        dots = h.new_empty(rows, -(-width // DOT_SPAN), dtype=accumulator_dtype(h.dtype))
    epilogue = ActivateBackward(activation, h, order.row_weights, a, dots)
    _from_tokens(dy, down, None, True, order, options, dh, epilogue)
    if frees_h:
        _free(h)
    if dots is not None:
        drouter = _router_gradient(dy, dots, down_bias, order, backend)
    if a is not None:
        ddown = _weight_gradient(dy, a, down, sizes, options, main_grads[1], (token, None))
    del epilogue, a, dots

    if needs_x:
        dx = _to_tokens(dh, gate_up, None, True, order, options, None)
    if needs_gate_up:
        dgate_up = _weight_gradient(dh, x, gate_up, sizes, options, main_grads[0], (None, token))
    if needs_gate_up_bias:
        dgate_up_bias = dh.new_empty(sizes.shape[0], dh.shape[1])
        run(GroupSum(dh, sizes, dgate_up_bias), backend)
    results = (dx, drouter, dgate_up, ddown, dgate_up_bias, ddown_bias)
    return [result for result in results if result is not None]


def _new_backward(
    dy: Tensor, gate_up: Weight, down: Weight, order: Order, needs: Sequence[bool], *unused: object
) -> list[Tensor]:
    results = (
        dy.new_empty(dy.shape[0], gate_up.in_features),
        dy if order.weights is None else order.weights.new_empty(order.weights.shape),
        _new_gradient(dy, gate_up),
        _new_gradient(dy, down),
        dy.new_empty(gate_up.data.shape[:2]),
        dy.new_empty(down.data.shape[:2]),
    )
    return [result for result, needed in zip(results, needs, strict=True) if needed]


def _backward_flops(
    dy: Tensor, gate_up: Weight, down: Weight, order: Order, needs: Sequence[bool], *unused: object
) -> int:
    rows = _row_count(dy, order)
    up_products, down_products = needs[0] + needs[2], any(needs[:-1]) + needs[3]
    return up_products * _product_flops(rows, gate_up) + down_products * _product_flops(rows, down)


@operator(_new_backward, _backward_flops)
def experts_backward(
    dy: Tensor,
    gate_up: Weight,
    down: Weight,
    order: Order,
    needs: Sequence[bool],
    x: Tensor,
    h: Tensor,
    down_bias: Tensor | None,
    activation: Activation,
    options: Options,
) -> list[Tensor]:
    """`gradients`, mutating nothing."""
    return gradients(dy, gate_up, down, order, needs, x, h, down_bias, activation, options)
