"""Memory in which a missing or stray write shows."""

import contextlib
import math
import warnings

import torch

from tests.support.machine import DEVICE

GUARD_BYTES = 1 << 16
GUARD_VALUE = 0xFF  # NaN in every floating dtype but e4m3fnuz, and -1 as an integer


@contextlib.contextmanager
def dirty_memory():
    """Makes `torch.empty` and its kin return NaN, or the largest integer, on every device.

    Torch does that in its deterministic mode, so test determinism outside this block.
    """
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*deterministic")
            yield
    finally:
        torch.set_deterministic_debug_mode(before)


class Guarded:
    """A dirty, aligned `tensor` between two bands that nothing may write."""

    def __init__(self, shape, dtype, device=DEVICE, strides=None):
        if strides is None or 0 in shape:
            span, strides = math.prod(shape), torch.empty(shape, device="meta").stride()
        else:
            span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        length = 2 * GUARD_BYTES + span * dtype.itemsize
        self._bytes = torch.full((length,), GUARD_VALUE, dtype=torch.uint8, device=device)
        self.tensor = self._bytes.view(dtype)[GUARD_BYTES // dtype.itemsize :].as_strided(
            shape, strides
        )

    def assert_intact(self):
        """Checks the bands and the gaps between rows. Call it last: it erases `tensor`."""
        bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
        self.tensor.view(bits[self.tensor.element_size()]).fill_(-1)
        stray = (self._bytes != GUARD_VALUE).nonzero().flatten() - GUARD_BYTES
        assert not len(stray), f"{len(stray)} stray bytes written, from offset {int(stray[0])}"
