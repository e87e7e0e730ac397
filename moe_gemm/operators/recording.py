"""Writes down the torch calls and launches of one call, as a function that makes them again.

Only what is done to tensors is kept. The checks, the planning and the choices between paths leave
no trace, which is sound while they depend on no more than `replay.py` puts in its key. A call that
looks at anything else of a tensor, such as its values, spoils its recording.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from moe_gemm.kernels import dispatch
from moe_gemm.kernels.contract import Problem
from moe_gemm.kernels.memory import direct_allocator

_KEYED_PROPERTIES = (
    "device dtype is_cpu is_cuda is_meta itemsize layout ndim requires_grad shape".split()
)
_KEYED_READS = frozenset(
    [getattr(Tensor, name).__get__ for name in _KEYED_PROPERTIES]
    + [Tensor.__len__, Tensor.dim, Tensor.is_contiguous, Tensor.numel, Tensor.size, Tensor.stride]
    + [Tensor.is_neg]
)
_CONSTANTS = (int, float, str, slice, type(...), torch.dtype, torch.device, torch.memory_format)


class _Thread(threading.local):
    recorder: "Recorder | None" = None


thread = _Thread()


class Recording(NamedTuple):
    """`play` takes the call's tensors, and holds none."""

    play: Callable[..., Any]
    gpu: int | None  # which has to be current


class _Step(NamedTuple):
    result: str | None
    source: str
    reads: list[str]
    only_allocates: bool = False


class Recorder(TorchFunctionMode):
    """Turns a call into Python source, made of generated names and torch's keywords alone."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._names: dict[int, tuple[weakref.ref[Tensor], str]] = {}
        self._inputs = [self._name(tensor, f"x{i}") for i, tensor in enumerate(inputs)]
        self._constants: list[Any] = []
        self._steps: list[_Step] = []
        self._grad_enabled = torch.is_grad_enabled()
        self._gpu: int | None = None
        self._spoiled = len(self._names) < len(inputs)  # the next call's tensors may all differ

    def record(self, call: Callable[[], Any]) -> tuple[Any, Recording | None]:
        """Makes the call. Returns its result, and its recording unless that was spoiled."""
        thread.recorder = self
        try:
            with self:
                result = call()
        finally:
            thread.recorder = None
        reads: list[str] = []
        self._steps.append(_Step(None, f"return {self._write(result, reads)}", reads))
        if self._spoiled:
            return result, None
        return result, Recording(_compile(self._source())(*self._constants), self._gpu)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if thread.recorder is not self or func in _KEYED_READS:
            return func(*args, **(kwargs or {}))
        return self.step(func, *args, **(kwargs or {}))

    def step(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a function that returns a tensor or None, and records it as a whole."""
        # A change of mode that `set_grad_enabled` did not make is the inside of a Function.
        self._spoiled |= torch.is_grad_enabled() != self._grad_enabled
        reads: list[str] = []
        arguments = [self._write(arg, reads) for arg in args]
        arguments += [f"{keyword}={self._write(arg, reads)}" for keyword, arg in kwargs.items()]
        source = f"{self._constant(function)}({', '.join(arguments)})"
        result, name = self._unrecorded(function, *args, **kwargs), None
        if isinstance(result, Tensor):
            # A DTensor's shard may be another argument too, which the next call's need not be.
            self._spoiled |= self._name_of(result) not in ("", *reads)
            name = self._name(result, f"t{len(self._steps)}")
        elif result is not None:
            self._spoiled = True
        allocates = function is Tensor.new_empty
        if allocates and (direct := self._allocation(result)):
            source, reads = direct, []
        self._steps.append(_Step(name, source, reads, allocates))
        return result

    def _allocation(self, tensor: Tensor) -> str | None:
        """A quicker way to make its like, if there is one."""
        if (allocate := direct_allocator(tensor.device)) is None:
            return None
        if tensor.is_cuda:
            self._gpu = tensor.device.index
        layout = map(self._constant, ((*tensor.shape,), tensor.stride(), tensor.dtype))
        return f"{self._constant(allocate)}({', '.join(layout)})"

    def launch(self, problem: Problem, backend: str | None) -> None:
        """Solves the problem, and records the launch that was planned for it."""
        device = problem[0].device
        if device.type == "cuda":
            if device.index != torch.cuda.current_device():
                self.step(dispatch.run, problem, backend)
                return
            self._gpu = device.index
        self.step(self._unrecorded(dispatch.prepare, problem, backend), problem)

    def set_grad_enabled(self, enabled: bool) -> None:
        self.step(torch._C._set_grad_enabled, enabled)
        self._grad_enabled = enabled

    def _unrecorded(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        thread.recorder = None
        try:
            return function(*args, **kwargs)
        finally:
            thread.recorder = self

    def _name(self, tensor: Tensor, name: str) -> str:
        self._names[id(tensor)] = weakref.ref(tensor), name  # temporaries still die on time
        return name

    def _name_of(self, tensor: Tensor) -> str:
        """Empty for a tensor that the recording has not met."""
        known, name = self._names.get(id(tensor), (None, ""))
        return name if known is not None and known() is tensor else ""

    def _constant(self, value: Any) -> str:
        self._constants.append(value)
        return f"c{len(self._constants) - 1}"

    def _write(self, value: Any, reads: list[str]) -> str:
        """An expression for the value. Adds the tensors in it to `reads`."""
        if value is None or isinstance(value, bool):
            return repr(value)
        if isinstance(value, Tensor):
            name = self._name_of(value)
            self._spoiled |= not name
            reads.append(name)
            return name
        if not isinstance(value, tuple | list):
            self._spoiled |= not isinstance(value, _CONSTANTS)
            return self._constant(value)
        tensors, constants = len(reads), len(self._constants)
        items = "".join([f"{self._write(item, reads)}, " for item in value])
        if isinstance(value, list):
            return f"[{items}]"
        if len(reads) == tensors:
            del self._constants[constants:]
            return self._constant(value)
        if type(value) is tuple:
            return f"({items})"
        return f"new({self._constant(type(value))}, ({items}))"

    def _source(self) -> str:
        """Leaves out allocations that nothing uses, and frees each tensor after its last use."""
        lines: list[str] = []  # last first
        needed = set(self._inputs)
        for result, source, reads, only_allocates in reversed(self._steps):
            if only_allocates and result not in needed:
                continue
            if last_used := sorted(set(reads) - needed):
                lines.append(f"del {', '.join(last_used)}")
            lines.append(f"{result} = {source}" if result in needed else source)
            needed.update(reads)
        constants = ", ".join([f"c{i}" for i in range(len(self._constants))])
        lines.append(f"def bind({constants}):\n def play({', '.join(self._inputs)}):")
        return "\n  ".join(reversed(lines)) + "\n return play"


@functools.lru_cache(maxsize=256)
def _compile(source: str) -> Callable[..., Callable[..., Any]]:
    """Calls that differ only in their shapes share a source."""
    namespace: dict[str, Any] = {"new": tuple.__new__}
    exec(compile(source, "<moe_gemm recording>", "exec"), namespace)
    return namespace["bind"]


def current() -> Recorder | None:
    """The recorder of the call that this thread is in."""
    return None if torch.compiler.is_compiling() else thread.recorder


def run(problem: Problem, backend: str | None) -> None:
    """`dispatch.run`, for the operators."""
    if thread.recorder is None:
        dispatch.run(problem, backend)
    else:
        thread.recorder.launch(problem, backend)


def every_time[Function: Callable[..., Any]](function: Function) -> Function:
    """Marks a function that reads values or addresses, or frees memory: a replay calls it."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        recorder = current()
        return function(*args) if recorder is None else recorder.step(function, *args)

    return cast(Function, call)
