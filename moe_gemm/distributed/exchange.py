"""Differentiable all-to-all: rows go to the ranks that need them, and come back summed.

The two moves are each other's adjoint, so each is the other's backward.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_gemm.operators.ranks import open_messages, write_messages
from moe_gemm.operators.routing import combine

# torch's functional collectives. Their Python wrappers would add a tensor subclass, which costs
# host time while the GPU is idle; selective checkpointing sees these operators either way.
collectives = torch.ops._c10d_functional


class Exchange(NamedTuple):
    """Which rows travel in one call of a layer."""

    group: str  # the process group's name
    token: Tensor  # of each row sent, in order of destination
    row: Tensor  # [T, ranks]: a token's row for each rank, or -1
    sent: list[int]  # rows, by destination
    received: list[int]  # rows, by source
    share: int  # of the experts, that each rank holds
    gradient_divisor: int  # of every gradient between `send` and `collect`
    backend: str | None

    def send(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Copies each row of each `[T,C]` tensor to its ranks; returns what arrives here."""
        return _Send.apply(self, *tensors)

    def dispatch(self, x: Tensor, weights: Tensor, ids: Tensor) -> tuple[Tensor, ...]:
        """`send` in one collective. The ids arrive as the receiving rank counts its experts."""
        return _Dispatch.apply(self, x, weights, ids)

    def collect(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Returns each row to the rank that it came from, which sums those of one token."""
        return _Collect.apply(self, *tensors)


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: Exchange, *tensors: Tensor) -> tuple[Tensor, ...]:
        pending = [
            collectives.all_to_all_single(
                tensor.index_select(0, exchange.token),
                exchange.received,
                exchange.sent,
                exchange.group,
            )
            for tensor in tensors
        ]
        return _finish(ctx, exchange, [collectives.wait_tensor(rows) for rows in pending])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        divisor = ctx.exchange.gradient_divisor
        sums = ctx.exchange.collect(*_needed(ctx, gradients))
        return _by_input(ctx, sums if divisor == 1 else [s * divisor for s in sums])


class _Dispatch(_Send):
    @staticmethod
    def forward(ctx: Any, exchange: Exchange, *tensors: Tensor) -> tuple[Tensor, ...]:
        x, weights, ids = tensors
        group, token, row, sent, received, share, _, backend = exchange
        messages = write_messages(x, weights, ids, token, row, share, backend)
        pending = collectives.all_to_all_single(messages, received, sent, group)
        parts = open_messages(collectives.wait_tensor(pending), x, ids.shape[1])
        return _finish(ctx, exchange, list(parts))


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: Exchange, *tensors: Tensor) -> tuple[Tensor, ...]:
        pending = [
            collectives.all_to_all_single(
                tensor.contiguous(), exchange.sent, exchange.received, exchange.group
            )
            for tensor in tensors
        ]
        sums = [
            combine(collectives.wait_tensor(rows), exchange.row, None, exchange.backend)
            for rows in pending
        ]
        return _finish(ctx, exchange, sums)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        divisor = ctx.exchange.gradient_divisor
        needed = _needed(ctx, gradients)
        if divisor != 1:
            # Dividing here and multiplying in _Send's backward scales the experts' gradients with
            # no pass over them, in main_grad too. A second derivative would miss the division.
            if torch.is_grad_enabled():
                raise RuntimeError(
                    "create_graph=True needs parallelize_experts(..., average_gradients=False)"
                )
            needed = [gradient / divisor for gradient in needed]
        return _by_input(ctx, ctx.exchange.send(*needed))


def _finish(ctx: Any, exchange: Exchange, outputs: list[Tensor]) -> tuple[Tensor, ...]:
    ctx.exchange = exchange
    needs = ctx.needs_input_grad[1:]
    ctx.mark_non_differentiable(*(y for y, need in zip(outputs, needs, strict=True) if not need))
    return tuple(outputs)


def _needed(ctx: Any, gradients: Sequence[Tensor]) -> list[Tensor]:
    # Not narrowed to this backward's `inputs=`: all ranks must run the same collectives.
    return [g for g, need in zip(gradients, ctx.needs_input_grad[1:], strict=True) if need]


def _by_input(ctx: Any, gradients: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    remaining = iter(gradients)
    return tuple(next(remaining) if need else None for need in ctx.needs_input_grad)
