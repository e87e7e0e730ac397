"""What can run on this machine."""

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
ON_HOPPER = ON_GPU and torch.version.hip is None and torch.cuda.get_device_capability() == (9, 0)


def backends():
    """Judged by the hardware alone, so that a back end that fails to load fails its tests."""
    if not ON_GPU:
        return ["reference", "triton"]
    native = ["cutlass"] if ON_HOPPER else ["ck"] if torch.version.hip else []
    return [*native, "triton", "reference"]


def dtypes(backend):
    """The dtypes that a back end must serve, its usual one first."""
    if backend in ("cutlass", "ck"):
        return [torch.bfloat16, torch.float16]
    if interpreted(backend):
        return [torch.float16, torch.float32]  # the interpreter's bf16 dot is wrong
    return [torch.bfloat16, torch.float16, torch.float32]


def interpreted(backend):
    return backend == "triton" and not ON_GPU


def for_unaligned(backend):
    """CUTLASS declines unaligned tensors, so its turn goes to the default, which must take them."""
    return None if backend == "cutlass" else backend


def sized(cpu, gpu):
    """A small case for the CPU, where kernels are interpreted, and a large one for a GPU."""
    return gpu if ON_GPU else cpu
