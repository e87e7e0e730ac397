"""What the planners need to know about a GPU."""

import functools
from typing import NamedTuple

import torch
import triton

INTERPRETED: bool = triton.knobs.runtime.interpret


class Target(NamedTuple):
    backend: str  # "cuda", "hip" or "interpreter"
    arch: int | str  # 90, or "gfx942"
    sms: int
    shared: int  # bytes of shared memory that one program may use
    device: int | None = None  # that kernels are loaded on; None only compiles them

    @property
    def warp_size(self) -> int:
        return 64 if str(self.arch).startswith("gfx9") else 32

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability times ten, and zero elsewhere."""
        return self.arch if isinstance(self.arch, int) else 0

    @property
    def has_tma(self) -> bool:
        return self.capability >= 90 or self.backend == "interpreter"

    @property
    def has_tf32(self) -> bool:
        return self.capability >= 80 or self.arch == "gfx942"

    @property
    def fp8(self) -> torch.dtype | None:
        """The FP8 format that the GPU has arithmetic for. Kernels see any other as bytes."""
        if self.arch == "gfx942":
            return torch.float8_e4m3fnuz
        return torch.float8_e4m3fn if self.capability >= 89 or self.arch == "gfx950" else None


@functools.cache
def target_of(device: torch.device) -> Target:
    if INTERPRETED:
        return Target("interpreter", "", sms=3, shared=2**20)
    gpu = torch.cuda.get_device_properties(device)
    shared = triton.runtime.driver.active.utils.get_device_properties(device.index)[
        "max_shared_mem"
    ]
    if torch.version.hip:
        arch = gpu.gcnArchName.partition(":")[0]
        return Target("hip", arch, gpu.multi_processor_count, shared, device.index)
    return Target(
        "cuda", gpu.major * 10 + gpu.minor, gpu.multi_processor_count, shared, device.index
    )
