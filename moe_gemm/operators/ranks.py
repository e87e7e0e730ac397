"""Which ranks a token goes to under expert parallelism, and the message that carries it there."""

from typing import Any

import torch
from torch import Tensor

from moe_gemm.kernels.contract import Address, Label, Spread
from moe_gemm.operators.library import operator
from moe_gemm.operators.recording import run
from moe_gemm.operators.routing import accumulator_dtype

_LINE_BYTES = 128  # the kernels gather rows fastest if they start on a cache line


def _new_addresses(
    ids: Tensor, share: int, ranks: int, note: int, backend: str | None
) -> tuple[Tensor, Tensor]:
    destinations = ids.new_empty(ids.shape[0], ranks, dtype=torch.int32)
    return destinations, destinations.new_full((2 * ranks + 2,), note)


@operator(_new_addresses)
def address(
    ids: Tensor, share: int, ranks: int, note: int, backend: str | None
) -> tuple[Tensor, Tensor]:
    """`Address`'s destinations, and its counts with a spare one last, all added to `note`."""
    destinations, counts = _new_addresses(ids, share, ranks, note, backend)
    run(Address(ids, destinations, counts, share), backend)
    return destinations, counts


def _layout(x: Tensor, top_k: int) -> tuple[int, int, int, int]:
    """In bytes: the end of a message's row, the starts of its weights and ids, and their end."""
    row, wide = x.shape[1] * x.itemsize, accumulator_dtype(x.dtype).itemsize
    weights = row + -row % wide
    return row, weights, weights + top_k * wide, weights + top_k * (wide + 4)


def open_messages(messages: Tensor, x: Tensor, top_k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Views of each message's row, which is like one of x's, router weights and local ids."""
    row, weights, ids, end = _layout(x, top_k)
    return (
        messages[:, :row].view(x.dtype),
        messages[:, weights:ids].view(accumulator_dtype(x.dtype)),
        messages[:, ids:end].view(torch.int32),
    )


def _new_messages(x: Tensor, weights: Tensor, ids: Tensor, token: Tensor, *unused: Any) -> Tensor:
    end = _layout(x, ids.shape[1])[-1]
    return x.new_empty(token.shape[0], end + -end % _LINE_BYTES, dtype=torch.uint8)


@operator(_new_messages)
def write_messages(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    token: Tensor,
    row: Tensor,
    share: int,
    backend: str | None,
) -> Tensor:
    """One for each row that is sent. `token` and `row` are the `Route` of the destinations."""
    messages = _new_messages(x, weights, ids, token)
    rows, own_weights, own_ids = open_messages(messages, x, ids.shape[1])
    run(Spread(x, token, row, rows), backend)
    run(Label(ids, weights, token, row, own_ids, own_weights, share), backend)
    return messages
