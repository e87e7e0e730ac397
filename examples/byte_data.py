"""Training data for the examples: any file, as bytes."""

import sysconfig
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

HELD_OUT_SHARE = 0.05


def read_text(path: Path | None = None) -> Tensor:
    """The file's bytes, or by default the Python standard library's sources."""
    if path is not None:
        return torch.from_numpy(np.frombuffer(bytearray(path.read_bytes()), np.uint8))
    root = Path(sysconfig.get_path("stdlib"))
    packages = [init.parent for init in root.glob("*/__init__.py") if init.parent.name != "test"]
    sources = [*root.glob("*.py"), *(file for p in packages for file in p.rglob("*.py"))]
    return torch.frombuffer(
        bytearray().join(file.read_bytes() for file in sorted(sources)), dtype=torch.uint8
    )


def split(text: Tensor, context: int) -> tuple[Tensor, Tensor]:
    """The part to train on, and the held-out end."""
    window = context + 1
    if len(text) < 2 * window:
        raise ValueError(
            f"the text must have at least {2 * window} bytes for a context of {context}, "
            f"got {len(text)}"
        )
    held_out = max(int(len(text) * HELD_OUT_SHARE), window)
    return text[:-held_out], text[-held_out:]


def batch(text: Tensor, size: int, context: int, step: int, seed: int = 0) -> Tensor:
    """`[size, context + 1]` bytes from random places, which depend on `step` and `seed` alone."""
    starts = np.random.default_rng([seed, step]).integers(len(text) - context, size=size)
    windows = text.unfold(0, context + 1, 1)
    return windows[torch.from_numpy(starts).to(text.device, non_blocking=True)].long()
