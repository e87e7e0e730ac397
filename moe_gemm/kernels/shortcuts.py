"""Rewrites for speed, on any GPU, which are offered before the product itself."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe_gemm.kernels.compose import Rewrite, Solve, Step, epilogue_after
from moe_gemm.kernels.contract import (
    VECTOR_BYTES,
    Gemm,
    Problem,
    Wgrad,
    has_aligned_rows,
    is_column_major,
)

_TILE = 128  # the side of the smallest wgrad tile that runs near full speed
_MIN_PART_ROWS = 512
_MIN_SAVED_ROWS = 6000  # a tile reduces this many rows in the time of a split's extra launches

# Unaligned operands are read element by element, several times more slowly. On an H200, copies pay
# from about this many multiply-adds in all, and for each element of the operands.
_MIN_ALIGNED_TERMS = 2**29
_MIN_ALIGNED_REUSE = 64


def find(p: Problem, multiprocessors: int, cuts_groups: bool) -> list[Rewrite]:
    """The rewrites that pay, in order, for a back end that `cuts_groups` itself or does not."""
    if not isinstance(p, Gemm | Wgrad):
        return []
    found: list[Rewrite] = []
    if _aligning_pays(p):
        found += [epilogue_after] * _epilogue_would_move(p) + [align_first]
    if not cuts_groups and (parts := reduction_parts(p, multiprocessors)) > 1:
        found.append(partial(split_reduction, parts=parts))
    return found


def _matrices(p: Gemm | Wgrad) -> dict[str, Tensor]:
    names = ("x", "weight", "out") if isinstance(p, Gemm) else ("dy", "x", "out")
    return {name: getattr(p, name) for name in names}


def _stays_column_major(t: Tensor) -> bool:
    """Only a stack of weights or of their gradients can be read that way at full speed."""
    return t.ndim == 3 and t.itemsize > 1 and is_column_major(t)


def _is_aligned(t: Tensor) -> bool:
    return has_aligned_rows(t.mT if _stays_column_major(t) else t)


def _aligning_pays(p: Gemm | Wgrad) -> bool:
    is_plain = p.x_scale is None if isinstance(p, Wgrad) else not (p.int4 or p.xs or p.weights)
    groups, n, k = (p.weight if isinstance(p, Gemm) else p.out).shape
    rows = len(p.out) if isinstance(p, Gemm) else p.rows
    elements = rows * (n + k) + groups * n * k
    if rows * n * k < max(_MIN_ALIGNED_TERMS, _MIN_ALIGNED_REUSE * elements):
        return False
    return is_plain and not all(map(_is_aligned, _matrices(p).values()))


def _epilogue_would_move(p: Gemm | Wgrad) -> bool:
    """Padding after N would part an epilogue's tensors from the columns that they belong to."""
    if not isinstance(p, Gemm) or p.epilogue is None:
        return False
    widths, vector = (p.weight.shape[1], p.out.shape[1]), VECTOR_BYTES // p.x.itemsize
    return any(width % vector for width in widths) or not _is_aligned(p.out)


def align_first(p: Problem) -> Step:
    """Works on copies of the unaligned tensors, with N and K padded to whole vectors."""
    assert isinstance(p, Gemm | Wgrad)
    vector = VECTOR_BYTES // p.x.itemsize
    originals, copies = _matrices(p), dict[str, Any]()
    if isinstance(p, Gemm) and p.out.shape[1] % vector:
        vectors = {"bias": p.bias, "weight_scale": p.weight_scale}
        originals |= {name: t for name, t in vectors.items() if t is not None}
    for name, t in originals.items():
        shape = [len(t), *(size + -size % vector for size in t.shape[1:])]
        if shape != list(t.shape) or not _is_aligned(t):
            flipped = _stays_column_major(t)
            copies[name] = (
                t.new_empty(shape[0], *shape[:0:-1]).mT if flipped else t.new_empty(shape)
            )
    inner = p._replace(**copies)

    def own_part(name: str) -> Tensor:
        return copies[name][tuple(map(slice, originals[name].shape))]

    def run(launch: Solve, solve: Solve) -> None:
        for name in copies:
            if name != "out" or (isinstance(p, Wgrad) and p.accumulate):
                own_part(name).copy_(originals[name])
        # Only a gemm sums over padding. Any other ends up in the padding of the result.
        if isinstance(inner, Gemm) and (k := p.x.shape[1]) % vector:
            inner.x[:, k:].zero_()
            inner.weight[..., k:].zero_()
        launch(inner)
        if "out" in copies:
            p.out.copy_(own_part("out"))

    return Step("aligned copies", inner, run)


def reduction_parts(p: Gemm | Wgrad, multiprocessors: int) -> int:
    """Into how many parts to cut each group of a wgrad whose tiles would leave the GPU idle."""
    if not isinstance(p, Wgrad) or p.slab or p.x_scale is not None:
        return 1
    groups, n, k = p.out.shape
    rows = p.rows // groups
    tiles = groups * -(-n // _TILE) * -(-k // _TILE)
    usable = min(multiprocessors, p.num_sms or multiprocessors)
    parts = max(1, min(usable // tiles, rows // _MIN_PART_ROWS))
    return parts if rows - rows // parts >= _MIN_SAVED_ROWS else 1


def split_reduction(p: Problem, parts: int) -> Step:
    """Reduces each part of each group on its own, in fp32, and adds the parts in a fixed order."""
    assert isinstance(p, Wgrad)
    groups, n, k = p.out.shape
    sums = p.out.new_empty(groups, parts, n, k, dtype=torch.float32)
    sizes = p.out.new_empty(groups, parts, dtype=torch.int64)
    inner = p._replace(sizes=sizes.flatten(), out=sums.flatten(0, 1), accumulate=False)

    def run(launch: Solve, solve: Solve) -> None:
        # The values (size + i) // parts sum to size, so a bad size stays bad for the kernel.
        whole = p.rows if p.sizes is None else p.sizes[:, None]
        shifted = torch.arange(parts, device=sizes.device)[None] + whole
        torch.floor_divide(shifted, parts, out=sizes)
        launch(inner)
        (p.out.add_ if p.accumulate else p.out.copy_)(sums.sum(1))

    return Step(f"reduction split in {parts}", inner, run)
