"""The expert layer, fused and composed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_gemm.autograd import routing
from moe_gemm.autograd.common import (
    apply,
    creates_graph,
    in_memory,
    needed_gradients,
    needs_graph,
    packed_rows,
    taken_over,
)
from moe_gemm.autograd.main_grad import MainGrad
from moe_gemm.autograd.products import gemm
from moe_gemm.kernels.activation import Activation, Gate
from moe_gemm.operators import experts as fused
from moe_gemm.operators import fp8
from moe_gemm.operators.library import Options, Order, Weight, already_checked, is_eager
from moe_gemm.operators.replay import by_value, replayed

MainGrads = tuple[MainGrad | None, MainGrad | None]


@by_value
class _Settings(NamedTuple):
    gate_up_packing: Sequence[int]
    down_packing: Sequence[int]
    activation: Activation
    options: Options


def experts(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    order: Order,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: Gate,
    options: Options,
    main_grads: MainGrads,
) -> Tensor:
    """`down(activation(gate_up(x)))` for each row, summed for each token if `order` routes them."""
    biases = gate_up_bias, down_bias
    if type(activation) is not Activation:
        return _composed(x, gate_up, down, order, *biases, activation, options, main_grads)
    trainable = x, order.weights, gate_up.data, down.data, *biases
    if not needs_graph(*trainable):
        return fused.experts(x, gate_up, down, order, False, *biases, activation, options)[0]
    constants = _Settings(gate_up.packing, down.packing, activation, options), *main_grads
    indices = order.sizes, order.token, order.row, order.row_weights, order.ids
    scales = gate_up.scale, gate_up.zero, down.scale, down.zero
    return apply(_Experts, constants, *trainable, *indices, *scales)


def _composed(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    order: Order,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: Gate,
    options: Options,
    main_grads: MainGrads = (None, None),
) -> Tensor:
    if order.row is not None and order.token is not None:
        x = routing.dispatch(x, order.token, order.row, options.backend)
    h = gemm(x, None, gate_up, order.sizes, gate_up_bias, False, options, main_grads[0])
    a = activation(h)
    if a.shape != (h.shape[0], down.in_features):
        raise ValueError(
            f"activation must map {list(h.shape)} to [{h.shape[0]}, {down.in_features}], the input "
            f"of down_proj, got {list(a.shape)}"
        )
    y = gemm(a.to(h.dtype), None, down, order.sizes, down_bias, False, options, main_grads[1])
    if order.row is None or order.token is None:
        return y
    return routing.combine(y, order.weights, order.token, order.row, options.backend)


def _unpack(settings: _Settings, tensors: Sequence[Any]) -> tuple[Tensor, Weight, Weight, Order]:
    x, weights, gate_up, down, _, _, sizes, token, row, row_weights, ids, *scales = tensors
    return (
        x,
        Weight(gate_up, scales[0], scales[1], settings.gate_up_packing),
        Weight(down, scales[2], scales[3], settings.down_packing),
        Order(sizes, token, row, weights, row_weights, ids),
    )


class _Experts(torch.autograd.Function):
    """Takes the six tensors that can have a gradient, then the routing, then the scales."""

    @staticmethod
    def forward(ctx: Any, constants: Any, *tensors: Any) -> Tensor:
        settings = constants[0]
        rest = tensors[4], tensors[5], settings.activation, settings.options
        x, gate_up, down, order = _unpack(settings, tensors)
        gate_up = fp8.for_fprop(gate_up, settings.options)
        down = fp8.for_fprop(down, settings.options)
        out, h = fused.experts(x, gate_up, down, order, True, *rest)
        ctx.save_for_backward(h, *tensors[:-4], gate_up.scale, gate_up.zero, down.scale, down.zero)
        ctx.constants = constants
        return out

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dy, (h, *tensors) = in_memory(dy), ctx.saved_tensors
        needs = needed_gradients(ctx, h, tensors[2], any(ctx.constants[1:]))[1:7]
        if not any(needs):  # `inputs=` names only the output
            results = []
        elif creates_graph():
            results = _differentiable_gradients(dy, needs, ctx.constants[0], tensors)
        else:
            h = taken_over(ctx, h)
            results = _fused_gradients(dy, *ctx.constants, *needs, h, *tensors)
        unused = [None] * (len(tensors) - len(needs))
        return None, *[results.pop(0) if needed else None for needed in needs], *unused


@replayed
def _fused_gradients(dy: Tensor, settings: _Settings, *rest: Any) -> list[Tensor]:
    """`rest` is flat, for a quick key: two MainGrads, six needs, h and the Function's tensors."""
    main_grads, needs, h, tensors = rest[:2], rest[2:8], rest[8], rest[9:]
    x, gate_up, down, order = _unpack(settings, tensors)
    dy, options = packed_rows(dy), already_checked(settings.options)
    arguments = dy, gate_up, down, order, needs, x, h, tensors[5], settings.activation, options
    if not is_eager(*arguments):
        return list(fused.experts_backward(*arguments))
    buffers = [
        main_grad.buffer(tensors[index]) if main_grad is not None and needs[index] else None
        for index, main_grad in enumerate(main_grads, 2)
    ]
    results = fused.gradients(*arguments, buffers, frees_h=True)
    for index, (main_grad, buffer) in enumerate(zip(main_grads, buffers, strict=True), 2):
        if buffer is not None:
            results[sum(needs[:index])] = main_grad.mark_added(tensors[index])
    return results


def _differentiable_gradients(
    dy: Tensor, needs: tuple[bool, ...], settings: _Settings, tensors: Sequence[Any]
) -> list[Tensor]:
    # The router weights usually depend on x. Fresh views keep that path out of these derivatives.
    tensors = [t.view_as(t) if t is not None and t.requires_grad else t for t in tensors]
    rest = tensors[4], tensors[5], settings.activation, settings.options
    out = _composed(*_unpack(settings, tensors), *rest)
    inputs = [tensor for tensor, needed in zip(tensors, needs, strict=False) if needed]
    return list(torch.autograd.grad(out, inputs, dy, create_graph=True))
