"""Chooses a back end for each problem, and remembers the choice."""

import importlib
import os
import warnings
from collections import OrderedDict
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from moe_gemm.kernels import compose, shortcuts
from moe_gemm.kernels.activation import Activation
from moe_gemm.kernels.contract import Backend, BuildError, Gemm, Launch, Problem, Scattered, Wgrad

BACKENDS = ("cutlass", "ck", "triton", "reference")

_MAX_PLANS = 8192  # each new row count makes a plan, though it compiles nothing
_BACKEND_VARIABLE = os.environ.encodekey("MOE_GEMM_BACKEND")
_CONSTANTS = frozenset({int, bool, Activation})


class Plan(NamedTuple):
    """The back end that serves a problem, and the reason of each one that was passed over."""

    backend: str
    launch: Launch
    declined: dict[str, str]


cache = OrderedDict[Any, Any]()  # launches by signature, and recordings of the calls that make them
_warned: set[str] = set()


def run(problem: Problem, backend: str | None = None) -> None:
    """Solves the problem on its tensors' device and that device's current stream."""
    first = problem[0]
    if first.is_cuda and first.get_device() != torch._C._cuda_getDevice():
        with torch.cuda.device(first.device):
            return run(problem, backend)
    prepare(problem, backend)(problem)


def prepare(problem: Problem, backend: str | None) -> compose.Solve:
    """The cached launch for problems like this one, whose device must be current."""
    backend, device = backend or default_backend(), problem[0].device
    key = (type(problem), backend, device, *_signature(problem))
    launch = cache.get(key)
    if launch is None:
        launch = plan(problem, backend).launch.run
        remember(key, launch, device.type == "cuda")
    return launch


def remember(key: Any, value: Any, on_gpu: bool) -> None:
    """Adds to the cache, except during a capture, when a back end may decline what it can serve."""
    if on_gpu and torch.cuda.is_current_stream_capturing():
        return
    cache[key] = value
    # One at a time: a cache that emptied and grew again would set off full garbage collections.
    if len(cache) > _MAX_PLANS:
        cache.popitem(last=False)


def forget_plans() -> None:
    """Makes the next calls plan again, and warn again."""
    cache.clear()
    _warned.clear()


def default_backend() -> str | None:
    """The back end that the environment names."""
    # For an unset name, `os.environ.get` raises and catches two exceptions.
    name = os.environ._data.get(_BACKEND_VARIABLE)  # type: ignore[attr-defined]
    return os.environ.decodevalue(name) if name else None


def _signature(fields: tuple[Any, ...]) -> list[Any]:
    return [
        field
        if field is None or type(field) in _CONSTANTS
        else (field.dtype, field.shape, field.stride(), field.data_ptr() & 15)
        if isinstance(field, Tensor)
        else (len(field.tensors), field.unit)
        if isinstance(field, Scattered)
        else (type(field), *_signature(field))
        for field in fields
    ]


def plan(problem: Problem, backend: str | None = None) -> Plan:
    """Asks each candidate in turn. Raises RuntimeError if the named back end cannot serve."""
    backend = backend or default_backend()
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"backend (or MOE_GEMM_BACKEND) must be in {BACKENDS}, got {backend!r}")
    solve = partial(run, backend=backend)
    if compose.is_empty(problem):
        launch = Launch(partial(compose.solve_empty, solve=solve), "an empty dimension")
        return Plan(backend or "reference", launch, {})
    device, candidates = problem[0].device, _candidates(problem, backend)
    declined: dict[str, str] = {}
    for name in candidates:
        try:
            answer = unavailable(name, device) or _plan_on(name, problem, solve)
        except BuildError as error:
            if len(candidates) == 1:
                raise
            answer = f"its kernel could not be built: {error}"
            if name not in _warned:
                _warned.add(name)
                warnings.warn(f"moe_gemm falls back from {name}, as {answer}", stacklevel=2)
        if isinstance(answer, Launch):
            return Plan(name, answer, declined)
        declined[name] = answer
    raise RuntimeError(f"backend {backend!r} cannot serve this call: {answer}")


def unavailable(name: str, device: torch.device) -> str | None:
    """Why the back end cannot serve the device at all, or None if it can."""
    try:
        return _load(name).unavailable(device)
    except ImportError as error:
        return f"it cannot be imported: {error}"


def _load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"moe_gemm.kernels.{name}"))


def _candidates(problem: Problem, backend: str | None) -> tuple[str, ...]:
    is_product, device = isinstance(problem, Gemm | Wgrad), problem[0].device
    if backend is not None and (is_product or backend == "reference"):
        return (backend,)
    if any(isinstance(field, Tensor) and field.dtype == torch.float64 for field in problem):
        return ("reference",)
    if device.type != "cuda":
        return ("triton", "reference") if backend == "triton" else ("reference",)
    if is_product and torch.version.hip:
        return ("ck", "triton", "reference")
    if is_product and _properties(device).major == 9:
        return ("cutlass", "triton", "reference")
    return ("triton", "reference")


@lru_cache
def _properties(device: torch.device) -> Any:
    return torch.cuda.get_device_properties(device)


def _multiprocessors(device: torch.device) -> int:
    return _properties(device).multi_processor_count if device.type == "cuda" else 1


def _plan_on(name: str, problem: Problem, solve: compose.Solve) -> Launch | str:
    backend = _load(name)
    rewrites = shortcuts.find(problem, _multiprocessors(problem[0].device), name == "cutlass")
    if rewrites and name != "reference":
        answer = _plan_rewritten(backend, problem, rewrites, solve)
        if isinstance(answer, Launch):
            return answer
    return _plan_composed(backend, problem, compose.FALLBACKS, solve)


def _plan_rewritten(
    backend: Backend, problem: Problem, rewrites: Sequence[compose.Rewrite], solve: compose.Solve
) -> Launch | str:
    """Offers the problem under all of the rewrites, each of which must apply."""
    if not rewrites:
        return _plan_composed(backend, problem, compose.FALLBACKS, solve)
    step = rewrites[0](problem)
    assert step is not None
    inner = _plan_rewritten(backend, step.problem, rewrites[1:], solve)
    return _wrap(rewrites[0], step.name, inner, solve) if isinstance(inner, Launch) else inner


def _plan_composed(
    backend: Backend, problem: Problem, rewrites: Sequence[compose.Rewrite], solve: compose.Solve
) -> Launch | str:
    """Offers the problem as it is, then under each set of rewrites, subsets first."""
    answer = backend.plan(problem)
    if isinstance(answer, Launch):
        if answer.verify is not None:
            answer.verify(_solve_on_reference)
        return answer
    for index, rewrite in reversed(list(enumerate(rewrites))):
        if (step := rewrite(problem)) is not None:
            inner = _plan_composed(backend, step.problem, rewrites[index + 1 :], solve)
            if isinstance(inner, Launch):
                return _wrap(rewrite, step.name, inner, solve)
            answer = inner
    return answer


def _solve_on_reference(problem: Problem) -> None:
    cast(Launch, _load("reference").plan(problem)).run(problem)


def _wrap(rewrite: compose.Rewrite, name: str, inner: Launch, solve: compose.Solve) -> Launch:
    def run_step(problem: Problem) -> None:
        step = rewrite(problem)
        assert step is not None
        step.run(inner.run, solve)

    return Launch(run_step, f"{inner.description}, {name}")
