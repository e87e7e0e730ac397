"""A stable sort of slots by expert.

Few slots take one launch, in which a program for each expert reads them all. More take a counting
sort: chunks of slots count their experts, the counts are scanned, and the chunks place their slots.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from moe_gemm.kernels.contract import Launch, Route
from moe_gemm.kernels.triton.launch import Kernel, Pointer, Scalar
from moe_gemm.kernels.triton.matrix import Layout, by_pointer, element
from moe_gemm.kernels.triton.target import Target

_FEW_SLOTS = 2**14  # that a multiprocessor reads in less time than two more launches take
_FEW_STEP = tl.constexpr(4096)  # and how many it takes at a time
_STEP = tl.constexpr(128)  # slots that a chunk takes at a time
_MOST_CHUNKS = tl.constexpr(1024)
_FREE_CHUNKS = 128  # allowed however many experts there are, to keep the GPU busy


class _Shape(NamedTuple):
    slots: Any
    experts: Any
    top_k: Any
    rows: Any


def _chunk_limit(slots: int, experts: int) -> int:
    """Keeps the table of counts within a multiple of slots plus experts."""
    return min(_MOST_CHUNKS.value, max(_FREE_CHUNKS, 2 * slots // experts))


def _strides(tensor: torch.Tensor | None) -> Layout | None:
    """None for a contiguous tensor, whose slots are found without a division."""
    return None if tensor is None or tensor.is_contiguous() else by_pointer(tensor, False).layout


def plan(problem: Route, target: Target) -> Launch:
    slots, experts = problem.ids.numel(), problem.sizes.numel()
    shape = _Shape(*map(Scalar, (slots, experts, problem.ids.shape[-1], len(problem.token))))
    layouts = {"ids_layout": _strides(problem.ids), "weights_layout": _strides(problem.weights)}
    common: dict[str, Any] = {"shape": shape, **layouts}

    if max(slots, _FEW_STEP.value) * triton.cdiv(experts + 1, target.sms) <= _FEW_SLOTS:
        sort = Kernel(_sort_few, target, experts + 1, problem, num_warps=16, **common)
        return Launch(lambda p: sort(*p), "a program for each expert")

    chunk = triton.cdiv(slots, _chunk_limit(slots, experts) * _STEP.value) * _STEP.value
    chunks = triton.cdiv(slots, chunk)
    table = Pointer(torch.int32)
    count = Kernel(_count, target, chunks, (problem.ids, problem.row, table), chunk=chunk, **common)
    scan = Kernel(
        _scan, target, experts + 1, (table, problem.sizes), chunks=chunks, experts=experts
    )
    place = Kernel(_place, target, chunks, (*problem, table), chunk=chunk, **common)

    def run(p: Route) -> None:
        counts = p.sizes.new_empty(chunks * (experts + 1))
        count(p.ids, p.row, counts)
        scan(counts, p.sizes)
        place(*p, counts)

    return Launch(run, f"counting sort in {chunks} chunks")


@triton.jit
def _address(base, layout, slot, shape):
    if layout is None:
        address = base + slot
    else:
        address = element(base, layout, slot // shape.top_k, slot % shape.top_k)
    return address


@triton.jit
def _bins(ids, layout, slot, shape):
    """Each slot's expert, or the number of experts if it is dropped, bad or past the end."""
    expert = tl.load(_address(ids, layout, slot, shape), slot < shape.slots, other=-1)
    return tl.where((expert >= 0) & (expert < shape.experts), expert, shape.experts).to(tl.int32)


@triton.jit
def _write(
    ids, token, row, weights, row_weights, ids_layout, weights_layout, shape, slot, position
):  # fmt: skip
    inside = slot < shape.slots
    expert = tl.load(_address(ids, ids_layout, slot, shape), inside, other=-1)
    kept, has_row = (expert >= 0) & (expert < shape.experts), inside & (position < shape.rows)
    tl.store(token + position, slot // shape.top_k, has_row)
    tl.store(row + slot, tl.where(kept & has_row, position, -1), inside)
    if row_weights is not None:
        weight = tl.load(_address(weights, weights_layout, slot, shape), has_row)
        tl.store(row_weights + position, weight, has_row)
    tl.device_assert(
        (expert >= -1) & (expert <= shape.experts),
        "top_k_index must lie in [0, num_experts), or be -1 or num_experts for a dropped slot",
    )
    tl.device_assert(has_row | ~kept, "max_slots must cover every slot that is not dropped")


@triton.jit
def _sort_few(ids, sizes, token, row, weights, row_weights, ids_layout, weights_layout, shape):
    """A program finds one expert's slots, or the dropped ones."""
    expert, before = tl.program_id(0), tl.zeros([_FEW_STEP], tl.int32)
    for first in range(0, shape.slots, _FEW_STEP):
        bins = _bins(ids, ids_layout, first + tl.arange(0, _FEW_STEP), shape)
        before += (bins < expert).to(tl.int32)
    start, count = tl.sum(before), 0
    for first in range(0, shape.slots, _FEW_STEP):
        slot = first + tl.arange(0, _FEW_STEP)
        hits = (_bins(ids, ids_layout, slot, shape) == expert).to(tl.int32)
        own, position = (
            tl.where(hits > 0, slot, shape.slots),
            start + count + tl.cumsum(hits, 0) - 1,
        )
        _write(
            ids, token, row, weights, row_weights, ids_layout, weights_layout, shape, own, position
        )
        count += tl.sum(hits)
    tl.store(sizes + expert, count, expert < shape.experts)


@triton.jit
def _count(ids, ranks, counts, ids_layout, shape, chunk):
    """Counts a chunk's slots by expert, and ranks each among the chunk's slots of its expert."""
    slots, experts = shape.slots, shape.experts
    counts += tl.program_id(0) * (experts + 1)
    for first in range(0, experts + 1, _STEP):
        expert = first + tl.arange(0, _STEP)
        tl.store(counts + expert, 0, expert <= experts)
    begin = tl.program_id(0) * chunk
    for first in range(begin, begin + tl.minimum(chunk, slots - begin), _STEP):
        slot = first + tl.arange(0, _STEP)
        bins = _bins(ids, ids_layout, slot, shape)
        # The other slot's place if it has the same expert, and otherwise something larger.
        place = tl.arange(0, _STEP)
        peer = (bins * _STEP + place)[:, None] ^ (bins * _STEP)[None, :]
        before = tl.sum((peer < place[None, :]).to(tl.int32), 0)
        equal = tl.sum((peer < _STEP).to(tl.int32), 0)
        tl.debug_barrier()
        rank = tl.load(counts + bins) + before
        tl.store(ranks + slot, rank, slot < slots)
        tl.debug_barrier()
        tl.store(counts + bins, rank + 1, before + 1 == equal)


@triton.jit
def _scan(counts, sizes, experts, chunks):
    """Turns one expert's counts into the number of its slots in earlier chunks."""
    expert = tl.program_id(0)
    chunk = tl.arange(0, _MOST_CHUNKS)
    column = counts + chunk * (experts + 1) + expert
    count = tl.load(column, chunk < chunks, other=0)
    tl.store(column, tl.cumsum(count, 0) - count, chunk < chunks)
    tl.store(sizes + expert, tl.sum(count), expert < experts)


@triton.jit
def _place(
    ids, sizes, token, row, weights, row_weights, counts, ids_layout, weights_layout, shape, chunk
):  # fmt: skip
    WIDTH: tl.constexpr = 256  # no fewer than the threads, so that one thread owns each update
    slots, experts = shape.slots, shape.experts
    counts += tl.program_id(0) * (experts + 1)
    total = 0
    for first in range(0, experts + 1, WIDTH):
        expert = first + tl.arange(0, WIDTH)
        size = tl.load(sizes + expert, expert < experts, other=0)
        earlier = tl.load(counts + expert, expert <= experts)
        tl.store(counts + expert, earlier + total + tl.cumsum(size, 0) - size, expert <= experts)
        total += tl.sum(size)
    tl.debug_barrier()
    begin = tl.program_id(0) * chunk
    for first in range(begin, begin + tl.minimum(chunk, slots - begin), _STEP):
        slot = first + tl.arange(0, _STEP)
        rank = tl.load(row + slot, slot < slots, other=0)
        position = tl.load(counts + _bins(ids, ids_layout, slot, shape)) + rank
        tl.debug_barrier()  # every rank is read before its place in `row` is overwritten
        _write(
            ids, token, row, weights, row_weights, ids_layout, weights_layout, shape, slot, position
        )
