"""Expert parallelism's bookkeeping, which as torch operators would leave the GPU waiting."""

import triton
import triton.language as tl

from moe_gemm.kernels.contract import Address, Label, Launch
from moe_gemm.kernels.triton.launch import Kernel
from moe_gemm.kernels.triton.matrix import by_pointer, element
from moe_gemm.kernels.triton.target import Target

_ROWS = tl.constexpr(128)
_ACROSS = tl.constexpr(8)  # ranks, or slots, at a time


def plan_address(problem: Address, target: Target) -> Launch:
    ids, (tokens, ranks) = by_pointer(problem.ids, hints=False), problem.destinations.shape
    kernel = Kernel(
        _address,
        target,
        triton.cdiv(tokens, _ROWS.value) * triton.cdiv(ranks, _ACROSS.value),
        (ids.memory, problem.destinations, problem.counts),
        ids_layout=ids.layout,
        ranks=ranks,
        share=problem.share,
    )
    return Launch(lambda p: kernel(p.ids, p.destinations, p.counts), "count by rank")


def plan_label(problem: Label, target: Target) -> Launch:
    p = problem
    ids, weights, out_ids, out_weights = (
        by_pointer(t, hints=False) for t in (p.ids, p.weights, p.out_ids, p.out_weights)
    )
    kernel = Kernel(
        _label,
        target,
        triton.cdiv(len(p.token), _ROWS.value),
        (ids.memory, weights.memory, p.token, p.row, out_ids.memory, out_weights.memory),
        ids_layout=ids.layout,
        weights_layout=weights.layout,
        out_ids_layout=out_ids.layout,
        out_weights_layout=out_weights.layout,
        ranks=p.row.shape[1],
        share=p.share,
    )
    return Launch(lambda p: kernel(*p[:6]), "local ids for each row")


@triton.jit
def _address(ids, destinations, counts, ids_layout, ranks, share):
    blocks = tl.cdiv(ranks, _ACROSS)
    token = tl.program_id(0) // blocks * _ROWS + tl.arange(0, _ROWS)[:, None]
    rank = tl.program_id(0) % blocks * _ACROSS + tl.arange(0, _ACROSS)
    inside = token < ids_layout.rows
    slots, invalid = tl.zeros([_ROWS, _ACROSS], tl.int32), tl.zeros([_ROWS, 1], tl.int32)
    for slot in range(ids_layout.columns):
        expert = tl.load(element(ids, ids_layout, token, slot), inside, other=-1)
        slots += ((expert >= rank[None, :] * share) & (expert < (rank[None, :] + 1) * share)).to(
            tl.int32
        )
        invalid += ((expert < -1) | (expert > ranks * share)).to(tl.int32)
    own = destinations + token.to(tl.int64) * ranks + rank[None, :]
    tl.store(own, tl.where(slots > 0, rank[None, :], -1), inside & (rank < ranks)[None, :])
    tl.atomic_add(counts + rank, tl.sum(tl.minimum(slots, 1), 0), rank < ranks, sem="relaxed")
    tl.atomic_add(counts + ranks + rank, tl.sum(slots, 0), rank < ranks, sem="relaxed")
    if tl.program_id(0) % blocks == 0:
        tl.atomic_add(counts + 2 * ranks, tl.sum(invalid), sem="relaxed")


@triton.jit
def _label(
    ids, weights, token, row, out_ids, out_weights,
    ids_layout, weights_layout, out_ids_layout, out_weights_layout, ranks, share,
):  # fmt: skip
    own = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)[:, None]
    source = tl.load(token + own, own < out_ids_layout.rows, other=0).to(tl.int64)
    for first in range(0, ids_layout.columns, _ACROSS):
        slot = first + tl.arange(0, _ACROSS)[None, :]
        inside = (own < out_ids_layout.rows) & (slot < ids_layout.columns)
        expert = tl.load(element(ids, ids_layout, source, slot), inside, other=-1).to(tl.int32)
        kept = (expert >= 0) & (expert < ranks * share)
        is_here = tl.load(row + source * ranks + expert // share, kept, other=-1) == own
        local = tl.where(is_here, expert % share, -1)
        tl.store(element(out_ids, out_ids_layout, own, slot), local, inside)
        weight = tl.load(element(weights, weights_layout, source, slot), inside)
        tl.store(element(out_weights, out_weights_layout, own, slot), weight, inside)
