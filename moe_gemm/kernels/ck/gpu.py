"""All that this back end asks torch about the GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch


class Gpu(NamedTuple):
    architecture: str
    compute_units: int


@cache
def describe(device: torch.device) -> Gpu | None:
    """None unless the device is an AMD GPU, which torch also calls "cuda"."""
    if device.type != "cuda" or torch.version.hip is None:
        return None
    properties = torch.cuda.get_device_properties(device)
    return Gpu(properties.gcnArchName.split(":")[0], properties.multi_processor_count)


def stream(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream


def capturing() -> bool:
    return torch.cuda.is_current_stream_capturing()


@contextmanager
def allowing_syncs() -> Iterator[None]:
    """Suspends torch's sync debug mode. Setting it warns, so it is left alone if it is off."""
    if mode := torch.cuda.get_sync_debug_mode():
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)
