"""One launch for matrices that share N and K but lie in allocations of their own."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from moe_gemm.kernels.compose import members
from moe_gemm.kernels.contract import Gemm, QuantizeRows, Scattered
from moe_gemm.kernels.sizes import upload
from moe_gemm.operators.library import Options, operator
from moe_gemm.operators.recording import run

_MAX_UNIT = 512  # the allocator's alignment; a larger unit would only make more plans


def _new_result(
    xs: Sequence[Tensor], weights: Sequence[Tensor], options: Options, *unused: object
) -> Tensor:
    rows = sum(x.shape[0] for x in xs)
    return xs[0].new_empty(rows, weights[0].shape[0], dtype=options.dtype)


def _flops(xs: Sequence[Tensor], weights: Sequence[Tensor], *unused: object) -> int:
    return 2 * sum(x.shape[0] for x in xs) * weights[0].numel()


def _locate(tensors: Sequence[Tensor]) -> tuple[Tensor, list[int], int] | None:
    """The lowest member, each one's offset from it and the offsets' unit, if one base serves."""
    if len(set(map(Tensor.stride, tensors))) > 1:
        return None
    addresses = list(map(Tensor.data_ptr, tensors))
    lowest = min(addresses)
    unit = math.gcd(_MAX_UNIT, *[address - lowest for address in addresses])
    offsets = [(address - lowest) // unit for address in addresses]
    return (tensors[offsets.index(0)], offsets, unit) if max(offsets) < 2**31 else None


def _send_tables(
    rows: list[int], x_offsets: list[int], weight_offsets: list[int], device: torch.device
) -> Sequence[Tensor]:
    padding = [0] * (-len(rows) % 4)  # keeps each one 16-byte aligned
    tables = upload(rows + padding + x_offsets + padding + weight_offsets, device)
    return tables.unfold(0, len(rows), len(rows) + len(padding)).unbind()


@operator(_new_result, _flops)
def gemm_list(
    xs: Sequence[Tensor],
    weights: Sequence[Tensor],
    options: Options,
    bias: Tensor | None,
    x_scale: Tensor | None,
    weight_scale: Tensor | None,
) -> Tensor:
    """Each `x @ weight.T + bias[g]`, stacked. FP8 scales are `[M]` and `[G,N]`."""
    rows = [x.shape[0] for x in xs]
    out = xs[0].new_empty(sum(rows), weights[0].shape[0], dtype=options.dtype)
    if out.numel() == 0:
        return out
    if weight_scale is not None and x_scale is None:
        stacked = torch.cat(list(xs))
        data = torch.empty_like(stacked, dtype=weights[0].dtype)
        x_scale = stacked.new_empty(len(stacked), dtype=torch.float32)
        run(QuantizeRows(stacked, data, x_scale), options.backend)
        xs = data.split_with_sizes(rows)
    # A member with no rows has no address worth the name: it stands at another's.
    some = next(x for x in xs if x.shape[0])
    x_at = _locate([x if count else some for x, count in zip(xs, rows, strict=True)])
    weight_at = _locate(weights)
    problem = Gemm(
        some,
        weights[0],
        None,
        out,
        bias,
        options.num_sms,
        zero_tail=False,
        check_sizes=False,
        x_scale=x_scale,
        weight_scale=weight_scale,
        fast_accum=options.fast_accum,
    )
    if x_at is None or weight_at is None:
        for member in members(problem, xs, weights):
            run(member, options.backend)
        return out
    (x, x_offsets, x_unit), (weight, weight_offsets, weight_unit) = x_at, weight_at
    sizes, x_table, weight_table = _send_tables(rows, x_offsets, weight_offsets, out.device)
    problem = problem._replace(
        # One row, so that a plan serves every split of the same number of rows.
        x=x.as_strided((1, x.shape[1]), x.stride()),
        weight=weight.expand(len(weights), -1, -1),
        sizes=sizes,
        xs=Scattered(xs, x_table, x_unit),
        weights=Scattered(weights, weight_table, weight_unit),
    )
    run(problem, options.backend)
    return out
