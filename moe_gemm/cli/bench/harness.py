"""Checks and times the contenders of one case."""

import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

Call = Callable[[], Any]  # returns a tensor or a sequence of them
Setup = Callable[[Any], Call]  # takes the case's data; its own time is not measured
Result = dict[str, Any]

SAMPLED_ROWS = 509
FLUSH_BYTES = 256 * 2**20
HOST_CALLS = 100  # few enough that the launch queue never fills
WARM_TURNS = 3  # for the allocator, and for a repeated call to be recorded
# A contender this many times slower than the fastest gets only this many timings.
FAR_BEHIND, FEW_REPEATS = 5, 3


@dataclass
class Case:
    """One row of a table. `clock` is "eager", "graph", "host", or "own": calls return seconds."""

    labels: dict[str, str]
    data: Any
    contenders: dict[str, Setup]
    reference: Setup | None
    tolerance: float = 0.03
    clock: str = "eager"


@dataclass
class Timed:
    """A call with untimed companions."""

    run: Call
    comparable: Callable[[Any], Any] = lambda result: result  # into the reference's layout
    extras: Callable[[], Result] = dict  # further figures, on a GPU

    def __call__(self) -> Any:
        return self.run()


class _DeviceLost(Exception):
    pass


@dataclass
class Measurement:
    """`run` fills `results`. It stops if a contender leaves this process unable to use the GPU."""

    case: Case
    repeats: int
    kernels: bool = False
    results: dict[str, Result] = field(default_factory=dict)
    calls: dict[str, Timed] = field(default_factory=dict)

    def run(self) -> bool:
        """Returns whether the device is still usable."""
        try:
            self._run()
        except _DeviceLost:
            return False
        return True

    def _run(self) -> None:
        case, expected = self.case, []
        if case.reference:
            with self._reporting("reference"):
                reference = _as_timed(case.reference(case.data))
                expected = _sample(reference.comparable(reference()))
                del self.results["reference"], reference
            if not expected:
                return
        for name, setup in case.contenders.items():
            with self._reporting(name) as result:
                call = _as_timed(setup(case.data))
                if case.clock == "own":
                    result["us"] = call() * 1e6
                else:
                    # "dense" is a ceiling: the same arithmetic, with another result.
                    self.calls[name] = self._ready(
                        call, result, [] if name == "dense" else expected
                    )
        self._take_turns()
        if case.data.device.type == "cuda":
            for name, call in list(self.calls.items()):
                with self._reporting(name) as result:
                    result.update(call.extras())
                    if self.kernels:
                        result["kernels"] = _kernel_times(call)

    def _ready(self, call: Timed, result: Result, expected: list[Tensor]) -> Timed:
        device = self.case.data.device
        if self.case.clock == "graph" and device.type == "cuda":
            if graph := _captured(call):
                call = graph
            else:
                result["note"] = "waits for the GPU, so it is timed without a graph"
        output = call()
        if expected:
            got = _sample(call.comparable(output))[: len(expected)]
            result["error"] = relative_error(got, expected)
            if not result["error"] <= self.case.tolerance:
                result["failure"] = f"wrong result: relative error {result['error']:.3g}"
        synchronize(device)
        return call

    def _take_turns(self) -> None:
        clock = _host_time if self.case.clock == "host" else _device_time
        times: dict[str, list[float]] = {name: [] for name in self.calls}
        for turn in range(-WARM_TURNS, self.repeats):
            fastest = min((min(t) for n, t in times.items() if t and n != "dense"), default=0)
            # In a fixed order, one contender would always follow the one that heats the GPU most.
            for name, call in random.Random(turn).sample([*self.calls.items()], len(self.calls)):
                if turn >= FEW_REPEATS and min(times[name]) > FAR_BEHIND * fastest:
                    continue
                with self._reporting(name) as result:
                    taken = clock(call.run, self.case.data.device)
                    if turn >= 0:
                        times[name].append(taken)
                        result.update(us=statistics.median(times[name]), repeats=len(times[name]))

    @contextmanager
    def _reporting(self, name: str) -> Iterator[Result]:
        result = self.results.setdefault(name, {})
        try:
            yield result
        except Exception as error:
            result["failure"] = describe(error)
            self.calls.pop(name, None)
            try:
                torch.rand(1, device=self.case.data.device).item()
            except RuntimeError:
                result["crashed"] = True
                raise _DeviceLost from error


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def relative_error(got: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The worst over the pairs; NaN if any holds one."""
    pairs = zip(got, expected, strict=True)
    errors = [(a.to(b) - b).norm() / b.norm().clamp_min(1e-30) for a, b in pairs]
    return torch.stack(errors).max().item()


def _as_timed(call: Call) -> Timed:
    return call if isinstance(call, Timed) else Timed(call)


def _sample(result: Tensor | Sequence[Tensor]) -> list[Tensor]:
    """Evenly spaced rows of each tensor, the first and last among them."""
    samples = []
    for tensor in [result] if isinstance(result, Tensor) else result:
        rows = tensor.detach().flatten(0, -2)
        chosen = torch.arange(SAMPLED_ROWS + 1, device=rows.device) * (len(rows) - 1)
        samples.append(rows[chosen // SAMPLED_ROWS].float())
    return samples


def _captured(call: Timed) -> Timed | None:
    """The call as a graph replay; None if it synchronizes, as a failed capture harms later ones."""
    call()
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return None
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = call()

    def replay(owner: Timed = call) -> Any:  # the graph reads tensors that `call` keeps alive
        graph.replay()
        return output

    return Timed(replay, call.comparable)


@cache
def _flush_buffer(device: torch.device) -> Tensor:
    return torch.empty(FLUSH_BYTES // 4, device=device)


def _device_time(call: Call, device: torch.device) -> float:
    """Microseconds from an idle GPU with a flushed L2 to the call's end, host time included."""
    if device.type != "cuda":
        return _host_time(call, device, calls=1)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    stream = torch.cuda.current_stream()
    _flush_buffer(device).zero_()
    end.record(stream)  # an event is created by its first record, which should not be timed
    stream.synchronize()
    start.record(stream)
    call()
    end.record(stream)
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def _host_time(call: Call, device: torch.device, calls: int = HOST_CALLS) -> float:
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls * 1e6


def _kernel_times(call: Call) -> list[tuple[str, float]]:
    """Each kernel of one call, in order, with its microseconds."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    events = [e for e in profile.events() or [] if e.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.start)
    return [(event.name[:100], event.time_range.elapsed_us()) for event in events]
