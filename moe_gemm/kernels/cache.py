"""The disk cache of compiled kernels."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    """`MOE_GEMM_CACHE_DIR`, or `moe_gemm` in the user's cache folder."""
    if chosen := os.environ.get("MOE_GEMM_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "moe_gemm")


def cached_build(name: str, key: Iterable[str | bytes], build: Callable[[], bytes]) -> bytes:
    """Returns what `build` gave for this key: sources, flags, compiler and architecture.

    The cache only saves time. A damaged entry is rebuilt, and a folder that cannot be written
    costs a build in each process.
    """
    digest = hashlib.sha256()
    for part in key:
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    path = directory() / f"{name}-{digest.hexdigest()[:32]}.bin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        checksum, binary = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if hashlib.sha256(binary).digest() == checksum:
            return binary
    binary = build()
    with contextlib.suppress(OSError):
        _publish(path, hashlib.sha256(binary).digest() + binary)
    return binary


def _publish(path: Path, content: bytes) -> None:
    # Ranks start together: with a rename, each sees a whole file or none.
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        draft.replace(path)
