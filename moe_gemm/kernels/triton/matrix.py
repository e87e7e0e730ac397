"""Blocks of a strided matrix: how the host describes one, and how kernels load and store them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged, to_ragged_indices

from moe_gemm.kernels.contract import VECTOR_BYTES
from moe_gemm.kernels.triton.launch import Descriptor, Memory, Pointer, Scalar
from moe_gemm.kernels.triton.numerics import narrow

POINTER = tl.constexpr("pointer")
_MAX_RAGGED_ROWS = 2**30
_MIN_RAGGED_BYTES = 2**17  # Blackwell may touch this much after the base, for rows out of bounds


class Layout(NamedTuple):
    """Of a matrix, or a stack of them."""

    group_stride: Any
    row_stride: Any
    column_stride: Any
    rows: Any
    columns: Any


class Window(NamedTuple):
    """Inside a kernel: rows `start` to `end` of one matrix of a stack."""

    source: Any  # a pointer or a descriptor
    layout: Any
    group: Any
    start: Any
    end: Any
    gather: Any


class Matrix(NamedTuple):
    """A tensor as a kernel's arguments."""

    memory: Memory
    layout: Layout | None
    access: str = "pointer"  # or by TMA: "ragged", "rows" (row-major), "columns" or "halves"


def _geometry(tensor: Tensor) -> tuple[list[int], list[int]]:
    """Shape and strides in three dimensions. A lone group or column may claim any stride."""
    shape = [1, 1, *tensor.shape][-3:]
    group, row, column = [0, 0, *tensor.stride()][-3:]
    return shape, [group if shape[0] > 1 else 0, row, column if shape[2] > 1 else 1]


def _major(strides: list[int], ragged: bool) -> int | None:
    """The contiguous dimension. Ragged rows do not count: a group may start anywhere in them."""
    return 2 if strides[2] == 1 else 1 if strides[1] == 1 and not ragged else None


def is_aligned(tensor: Tensor, ragged: bool = True) -> bool:
    """Whether whole 16-byte vectors make up the tensor."""
    shape, strides = _geometry(tensor)
    major = _major(strides, ragged)
    if major is None or tensor.data_ptr() % VECTOR_BYTES:
        return False
    strides[major] = shape[major]
    return all(s * tensor.itemsize % VECTOR_BYTES == 0 for s in strides)


def by_pointer(tensor: Tensor | None, hints: bool = True, ragged: bool = True) -> Matrix:
    """Without `hints`, one compiled kernel serves every stride and alignment."""
    if tensor is None:
        return Matrix(None, None)
    shape, strides = _geometry(tensor)
    major = _major(strides, ragged) if hints else None
    aligned = hints and is_aligned(tensor, ragged)
    vector = VECTOR_BYTES // tensor.itemsize if aligned else 1
    steps = [
        Scalar(1, "constexpr") if i == major else Scalar(stride, "i64", vector)
        for i, stride in enumerate(strides)
    ]
    extents = [Scalar(shape[i], "i32", vector if i == major else 1) for i in (1, 2)]
    if aligned and major == 1 and shape[1] % (2 * vector) == 0:
        extents[0] = Scalar(shape[1], "i32", 2 * vector)  # so that both halves are aligned
    return Matrix(Pointer(tensor.dtype, aligned), Layout(*steps, *extents))


def by_tma(tensor: Tensor, rows: int, columns: int, ragged: bool = True) -> Matrix:
    """Falls back to pointers for a tensor that TMA cannot describe."""
    plain = by_pointer(tensor, ragged=ragged)
    shape, strides = _geometry(tensor)
    broadcast = any(s == 0 and n > 1 for n, s in zip(shape, strides, strict=True))
    if not is_aligned(tensor, ragged) or broadcast or not 1 < shape[1] <= _MAX_RAGGED_ROWS:
        return plain
    if ragged:
        if tensor.nbytes < _MIN_RAGGED_BYTES:
            return plain
        made = create_ragged_descriptor(tensor, [rows, columns])
        memory = Descriptor(tensor.dtype, (*made.shape,), (*made.strides,), (*made.block_shape,))
        return Matrix(memory, plain.layout, "ragged")
    block, access = [1, rows, columns], "rows"
    if strides[2] != 1:
        access = "columns"
        shape, strides, block = ([v[0], v[2], v[1]] for v in (shape, strides, block))
    strides[0] = strides[0] or strides[1]
    memory = Descriptor(tensor.dtype, (*shape,), (*strides,), (*block,))
    return Matrix(memory, plain.layout, access)


def halves_by_tma(tensor: Tensor, rows: int, columns: int) -> Matrix:
    """For blocks made of the same rows of both halves of each matrix, as by `paired_rows`."""
    whole = by_tma(tensor, rows, columns, ragged=False)
    if not isinstance(whole.memory, Descriptor) or whole.access != "rows":
        return by_pointer(tensor, ragged=False)
    dtype, (groups, height, width), (group, row, _), _ = whole.memory
    shape, strides = (groups, 2, height // 2, width), (group, height // 2 * row, row, 1)
    return Matrix(
        Descriptor(dtype, shape, strides, (1, 2, rows // 2, columns)), whole.layout, "halves"
    )


@triton.jit
def paired_rows(window, row, ROWS: tl.constexpr):
    """ROWS / 2 rows of a whole matrix from `row` on, and then the same of its second half."""
    index = tl.arange(0, ROWS)
    return row + index % (ROWS // 2) + index // (ROWS // 2) * (window.end // 2)


@triton.jit
def source_rows(window, row, ROWS: tl.constexpr):
    """Which rows of the source hold ROWS rows of the window, from its `row` on."""
    rows = window.start + row + tl.arange(0, ROWS)
    if window.gather is not None:
        rows = tl.load(window.gather + rows, rows < window.end, other=0)
    return rows


@triton.jit
def _addresses(window, rows, row, column, COLUMNS: tl.constexpr, FLIP: tl.constexpr):
    layout = window.layout
    columns = column + tl.arange(0, COLUMNS)
    if window.gather is None:
        inside = rows < window.end
    else:
        inside = window.start + row + tl.arange(0, rows.shape[0]) < window.end
    base = window.source + tl.cast(window.group, tl.int64) * layout.group_stride
    starts = base + rows.to(tl.int64) * layout.row_stride
    offsets, within = columns.to(tl.int64) * layout.column_stride, columns < layout.columns
    # A transpose after the load would keep Ampere from pipelining it.
    ACROSS: tl.constexpr = 0 if FLIP else 1
    pointers = tl.expand_dims(starts, ACROSS) + tl.expand_dims(offsets, 1 - ACROSS)
    return pointers, tl.expand_dims(inside, ACROSS) & tl.expand_dims(within, 1 - ACROSS)


@triton.jit
def load_rows(
    window,
    rows,
    row,
    column,
    COLUMNS: tl.constexpr,
    ACCESS: tl.constexpr,
    FLIP: tl.constexpr = False,
):
    """Like `load`, for a loop that looks up `source_rows` ahead. FLIP transposes the block."""
    ROWS: tl.constexpr = rows.shape[0]
    if ACCESS == "pointer":
        pointers, inside = _addresses(window, rows, row, column, COLUMNS, FLIP)
        block = tl.load(pointers, inside, other=0.0)
    else:
        if ACCESS == "ragged":
            size = window.end - window.start
            block = load_ragged(window.source, window.start, size, [row, column])
        elif ACCESS == "rows":
            block = window.source.load([window.group, window.start + row, column])
            block = block.reshape(ROWS, COLUMNS)
        elif ACCESS == "halves":
            block = window.source.load([window.group, 0, row, column]).reshape(ROWS, COLUMNS)
        else:
            block = window.source.load([window.group, column, window.start + row])
            block = block.reshape(COLUMNS, ROWS).T
        if FLIP:
            block = block.T
    return block


@triton.jit
def load(
    window, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ACCESS: tl.constexpr = POINTER
):
    """A block of the window, with zeros for what lies outside."""
    return load_rows(window, source_rows(window, row, ROWS), row, column, COLUMNS, ACCESS)


@triton.jit
def store(window, row, column, block, ACCESS: tl.constexpr = POINTER):
    """Rounds a block to the window's dtype, and writes what lies inside."""
    if ACCESS == "ragged":
        i, j, k = to_ragged_indices(window.start, window.end - window.start, row)
        block = narrow(block, window.source.dtype).reshape(1, 1, block.shape[0], block.shape[1])
        window.source.store([i, j, k, column], block)
    elif ACCESS == "rows":
        block = narrow(block, window.source.dtype).reshape(1, block.shape[0], block.shape[1])
        window.source.store([window.group, window.start + row, column], block)
    else:
        tl.static_assert(ACCESS == "pointer")
        rows = source_rows(window, row, block.shape[0])
        pointers, inside = _addresses(window, rows, row, column, block.shape[1], False)
        tl.store(pointers, narrow(block, window.source.dtype.element_ty), inside)


@triton.jit
def element(base, layout, row, column):
    """Addresses in a matrix, for indices that broadcast."""
    row, column = tl.cast(row, tl.int64), tl.cast(column, tl.int64)
    return base + row * layout.row_stride + column * layout.column_stride
