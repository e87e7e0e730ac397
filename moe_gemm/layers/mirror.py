"""Makes the plain-order copy in a state dict act as an alias of a shuffled INT4 buffer.

Loaders such as `torch.distributed.checkpoint.load` write into a state dict's tensors, and never
tell the module.
"""

import threading
import weakref
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from moe_gemm.quantized import Int4Weight, reorder_into


@dataclass
class _Loan:
    buffer: weakref.ref[Tensor]  # a state dict must not keep a deleted model on the GPU
    plain: Tensor  # the memory that was lent, under a storage and a version counter of our own
    lease: weakref.ref[Any]  # an array that lives as long as any tensor on that memory but `plain`
    counter: Tensor  # empty; shares those tensors' version counter
    version: int = 0
    checksums: Any = None


class Mirror:
    """The copy of one buffer. All state dicts share it, and it is freed with the last of them."""

    def __init__(self) -> None:
        self.lent = False  # all that compiled code guards on
        self._loan: _Loan | None = None
        self._lock = threading.RLock()  # an asynchronous save drops its dict on another thread

    def lend(self, buffer: Tensor) -> Tensor:
        """Returns the buffer in the plain order, on the CPU: a GPU may have no room for it."""
        # Inference tensors count no writes, and fake ones have no memory.
        with self._lock, torch.inference_mode(False), _disable_current_modes():
            self.sync(thorough=True)
            loan = self._loan
            lease = loan.lease() if loan is not None and loan.buffer() is buffer else None
            if loan is None or lease is None:
                plain = torch.empty_like(buffer, device="cpu")
                lease = plain.numpy()
                loan = _Loan(weakref.ref(buffer), plain, weakref.ref(lease), plain.new_empty(0))
                weakref.finalize(lease, self._on_drop).atexit = False
            self._fill(loan, buffer)
            tensor = loan.counter.detach()
            tensor.data = torch.from_numpy(lease)  # this keeps the version counter
            return tensor

    def refresh(self, buffer: Tensor) -> None:
        """Shows the state dicts what was loaded into the buffer, as their scales already do."""
        with self._lock:
            if self._loan is not None:
                self._fill(self._loan, buffer)

    def sync(self, thorough: bool = False) -> None:
        """Shuffles the copy into the buffer if it was written, in place as CUDA graphs need.

        Collectives, NumPy and `.data` write without counting. `thorough` reads the copy to notice.
        """
        with self._lock:
            if (loan := self._loan) is None:
                return
            buffer, dropped = loan.buffer(), loan.lease() is None
            if buffer is not None and (
                loan.counter._version != loan.version
                or ((thorough or dropped) and (_checksums(loan) != loan.checksums).any())
            ):
                with _disable_current_modes(), torch.inference_mode():  # may write to any tensor
                    reorder_into(buffer, loan.plain, shuffled=True)
                _mark_equal(loan)
            if buffer is None or dropped:
                self.release()

    def release(self) -> None:
        """Leaves the state dicts with a copy of their own."""
        with self._lock:
            self._loan, self.lent = None, False

    def synced(self, weight: Int4Weight) -> Int4Weight:
        """The weight on the mirrored buffer, ready for use."""
        if not torch.compiler.is_compiling():
            self.sync()
        elif not _is_exporting():
            return replace(weight, zero=torch.ops.moe_gemm.sync_mirror(weight.data, weight.zero))
        return weight

    def _fill(self, loan: _Loan, buffer: Tensor) -> None:
        reorder_into(loan.plain, buffer, shuffled=False)
        loan.buffer = weakref.ref(buffer)
        _mark_equal(loan)
        self._loan, self.lent = loan, True
        _BY_STORAGE[buffer.untyped_storage()._cdata] = self

    def _on_drop(self) -> None:
        # The collector may run anywhere. What cannot be done here is left for the next use.
        if torch.compiler.is_dynamo_compiling():
            return
        if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            self.sync()


def _is_exporting() -> bool:
    # Dynamo 2.11 takes the function for True, and later releases drop the flag behind it.
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def _checksums(loan: _Loan) -> Any:
    """One for each row."""
    with _disable_current_modes():
        return loan.plain.numpy().view("uint64").sum(-1)


def _mark_equal(loan: _Loan) -> None:
    loan.version, loan.checksums = loan.counter._version, _checksums(loan)


_BY_STORAGE: weakref.WeakValueDictionary[int, Mirror] = weakref.WeakValueDictionary()


def _sync_mirror(data: Tensor, zero: Tensor) -> Tensor:
    """`Mirror.sync` for compiled code. The product reads the copy of `zero`, so it runs later."""
    if (mirror := _BY_STORAGE.get(data.untyped_storage()._cdata)) is not None:
        mirror.sync()
    return zero.clone()


_LIBRARY = torch.library.Library("moe_gemm", "FRAGMENT")
_LIBRARY.define("sync_mirror(Tensor data, Tensor zero) -> Tensor", tags=torch.Tag.cudagraph_unsafe)
_LIBRARY.impl("sync_mirror", _sync_mirror, "CompositeExplicitAutograd")
torch.library.register_fake("moe_gemm::sync_mirror", lambda _, zero: zero.clone(), lib=_LIBRARY)
