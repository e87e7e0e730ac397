"""A stable sort of slots by expert.

Few slots take one launch, in which each slot counts those that sort before it. More take a counting
sort: chunks of slots count their experts, the counts are scanned, and the chunks place their slots.
"""

import torch
import triton
import triton.language as tl

from moe_gemm.kernels.contract import Launch, Route
from moe_gemm.kernels.triton.launch import Kernel, Pointer
from moe_gemm.kernels.triton.target import Target

_FEW_SLOTS = 4096
_OWN = tl.constexpr(16)  # slots, or experts, of a program that compares with all slots
_STEP = tl.constexpr(128)  # slots that a chunk takes at a time
_MOST_CHUNKS = tl.constexpr(1024)


def _chunk_limit(slots: int, experts: int) -> int:
    """Keeps the table of counts within a multiple of slots plus experts."""
    return min(_MOST_CHUNKS.value, max(128, 2 * slots // experts))


def plan(problem: Route, target: Target) -> Launch:
    slots, experts = problem.ids.numel(), problem.sizes.numel()
    shape = {"slots": slots, "experts": experts, "top_k": problem.ids.shape[-1]}
    results = (problem.sizes, problem.token, problem.row, problem.row_weights)
    weights = None if problem.row_weights is None else problem.weights

    def memory(p: Route) -> tuple[torch.Tensor | None, ...]:
        given = None if p.weights is None or p.row_weights is None else p.weights.contiguous()
        return p.ids.contiguous(), given, p.sizes, p.token, p.row, p.row_weights

    if slots <= _FEW_SLOTS:
        programs = triton.cdiv(slots, _OWN.value) + triton.cdiv(experts, _OWN.value)
        arguments = (problem.ids, weights, *results)
        sort = Kernel(_sort_few, target, programs, arguments, num_warps=8, **shape)
        return Launch(lambda p: sort(*memory(p)), "rank by comparison")

    chunk = triton.cdiv(slots, _chunk_limit(slots, experts) * _STEP.value) * _STEP.value
    chunks = triton.cdiv(slots, chunk)
    table = Pointer(torch.int32)
    count = Kernel(_count, target, chunks, (problem.ids, problem.row, table), chunk=chunk, **shape)
    scan = Kernel(_scan, target, experts + 1, (table, problem.sizes), chunks=chunks, **shape)
    place = Kernel(
        _place, target, chunks, (problem.ids, weights, *results, table), chunk=chunk, **shape
    )

    def run(p: Route) -> None:
        tensors = memory(p)
        counts = torch.empty(chunks * (experts + 1), dtype=torch.int32, device=p.ids.device)
        count(tensors[0], p.row, counts)
        scan(counts, p.sizes)
        place(*tensors, counts)

    return Launch(run, f"counting sort in {chunks} chunks")


@triton.jit
def _bins(ids, slot, slots, experts):
    """Each slot's expert, or `experts` if it is dropped, bad or past the end."""
    expert = tl.load(ids + slot, slot < slots, other=-1)
    return tl.where((expert >= 0) & (expert < experts), expert, experts).to(tl.int32)


@triton.jit
def _write(ids, weights, token, row, row_weights, slot, position, slots, experts, top_k):
    inside = slot < slots
    expert = tl.load(ids + slot, inside, other=-1)
    tl.store(token + position, slot // top_k, inside)
    tl.store(row + slot, tl.where((expert >= 0) & (expert < experts), position, -1), inside)
    if weights is not None:
        tl.store(row_weights + position, tl.load(weights + slot, inside), inside)
    tl.device_assert(
        (expert >= -1) & (expert <= experts),
        "top_k_index must lie in [0, num_experts), or be -1 or num_experts for a dropped slot",
    )


@triton.jit
def _sort_few(ids, weights, sizes, token, row, row_weights, slots, experts, top_k):
    WIDTH: tl.constexpr = 1024
    sorters = tl.cdiv(slots, _OWN)
    hits = tl.zeros([_OWN, WIDTH], tl.int32)
    if tl.program_id(0) < sorters:
        slot = tl.program_id(0) * _OWN + tl.arange(0, _OWN)
        key = _bins(ids, slot, slots, experts) * slots + slot
        for first in range(0, slots, WIDTH):
            other = first + tl.arange(0, WIDTH)
            other_key = _bins(ids, other, slots, experts) * slots + other
            hits += (other_key[None, :] < key[:, None]).to(tl.int32)
        _write(ids, weights, token, row, row_weights, slot, tl.sum(hits, 1), slots, experts, top_k)
    else:
        expert = (tl.program_id(0) - sorters) * _OWN + tl.arange(0, _OWN)
        for first in range(0, slots, WIDTH):
            bins = _bins(ids, first + tl.arange(0, WIDTH), slots, experts)
            hits += (bins[None, :] == expert[:, None]).to(tl.int32)
        tl.store(sizes + expert, tl.sum(hits, 1), expert < experts)


@triton.jit
def _count(ids, ranks, counts, slots, experts, chunk):
    """Counts a chunk's slots by expert, and ranks each among the chunk's slots of its expert."""
    counts += tl.program_id(0) * (experts + 1)
    for first in range(0, experts + 1, _STEP):
        expert = first + tl.arange(0, _STEP)
        tl.store(counts + expert, 0, expert <= experts)
    begin = tl.program_id(0) * chunk
    for first in range(begin, begin + tl.minimum(chunk, slots - begin), _STEP):
        slot = first + tl.arange(0, _STEP)
        bins = _bins(ids, slot, slots, experts)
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
def _place(ids, weights, sizes, token, row, row_weights, counts, slots, experts, top_k, chunk):
    WIDTH: tl.constexpr = 256  # no fewer than the threads, so that one thread owns each update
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
        position = tl.load(counts + _bins(ids, slot, slots, experts)) + rank
        tl.debug_barrier()  # every rank is read before its place in `row` is overwritten
        _write(ids, weights, token, row, row_weights, slot, position, slots, experts, top_k)
