"""Group sizes: checking them, finding each group's rows, and sending them to the device."""

from array import array
from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

# CUDA queues up to 64 KiB from ordinary memory as it does a launch. HIP may wait for the GPU.
_INLINE_VALUES = 0 if torch.version.hip else 2**14


def check_sizes(sizes: Sequence[int], rows: int, slab: int = 0, name: str = "group_sizes") -> None:
    """Raises ValueError unless the groups fit in `rows` rows, or each in its slab."""
    if min(sizes) < 0:
        group = sizes.index(min(sizes))
        raise ValueError(f"{name} must not be negative, got {sizes[group]} for group {group}")
    if slab:
        if max(sizes) > slab:
            raise ValueError(f"{name} must be at most the {slab} rows of a slab, got {max(sizes)}")
    elif sum(sizes) > rows:
        cumulative = sizes[-1] <= rows and all(a <= b for a, b in pairwise(sizes))
        hint = "; they look like cumulative ends, which go in offsets=" if cumulative else ""
        raise ValueError(f"{name} must sum to at most the {rows} rows, got {sum(sizes)}{hint}")


def sizes_from_offsets(offsets: Sequence[int], rows: int) -> list[int]:
    """Turns cumulative ends into checked row counts."""
    sizes = [end - start for start, end in pairwise([0, *offsets])]
    if min(sizes) < 0:
        group = sizes.index(min(sizes))
        raise ValueError(
            f"offsets must not be negative or decrease, got {offsets[group]} for group {group}"
        )
    if offsets[-1] > rows:
        raise ValueError(f"offsets must end at or before the {rows} rows, got {offsets[-1]}")
    return sizes


def group_rows(sizes: Tensor | None, rows: int, slab: int = 0) -> list[slice]:
    """The rows of each group. This reads `sizes` on the host."""
    if sizes is None:
        return [slice(0, rows)]
    counts = sizes.tolist()
    check_sizes(counts, rows, slab, "valid_rows" if slab else "group_sizes")
    starts = range(0, len(counts) * slab, slab) if slab else accumulate(counts, initial=0)
    return [slice(start, start + count) for start, count in zip(starts, counts, strict=False)]


def tail_mask(sizes: Tensor, rows: int, slab: int = 0) -> Tensor:
    """`[rows, 1]`, true for the rows that are in no group."""
    row = torch.arange(rows, device=sizes.device)
    if slab:
        return (row % slab >= sizes[row // slab])[:, None]
    return (row >= sizes.sum())[:, None]


def assert_sizes(sizes: Tensor, rows: int, slab: int = 0) -> None:
    """Checks sizes where they live, for a problem that launches no kernel."""
    if sizes.is_cpu:
        check_sizes(sizes.tolist(), rows, slab)
        return
    fits = (sizes.max() <= slab) if slab else (sizes.sum() <= rows)
    message = "group_sizes must not be negative or sum to more than the rows"
    torch._assert_async(fits & (sizes.min() >= 0), message)


def upload(values: Sequence[int], device: torch.device) -> Tensor:
    """An int32 tensor on the device, sent without waiting for the GPU."""
    if device.type == "cuda" and device.index not in (None, torch._C._cuda_getDevice()):
        with torch.cuda.device(device):  # whose stream is the one that may be capturing
            return upload(values, device)
    host = torch.frombuffer(array("i", values), dtype=torch.int32)  # far quicker than torch.tensor
    if device.type != "cuda":
        return host.to(device)
    if len(values) > _INLINE_VALUES or torch.cuda.is_current_stream_capturing():
        host = host.pin_memory()  # torch never reuses a block that a captured graph will read again
    return host.to(device, non_blocking=True)
