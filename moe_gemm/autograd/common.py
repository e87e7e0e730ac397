"""What all the Functions share."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from moe_gemm.autograd.transforms import refuse_tangents, refuse_wrapped_gradients
from moe_gemm.operators import recording
from moe_gemm.operators.replay import is_intercepted

# In multiply-adds: about 50 and 700 µs of a large GPU, and what it can do while it moves a weight.
_WORK_PER_QUESTION, _WORK_PER_EXCEPTION = 2**34, 2**38
_WORK_PER_WEIGHT = 256


def needs_graph(*tensors: Tensor | None) -> bool:
    """Whether a call on these tensors has to go through a Function."""
    if forward_ad._current_level >= 0:
        refuse_tangents(tensors)
    if torch.is_grad_enabled():
        if torch._C._are_functorch_transforms_active():
            refuse_wrapped_gradients(tensors)
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def apply(function: Any, *args: Any) -> Any:
    """`function.apply(*args)`, for a call that `needs_graph`.

    In eager mode the forward runs first, and its result then joins the graph, so the forward can be
    recorded, and autograd is paid for while the GPU is already at work.
    """
    if torch.compiler.is_compiling():
        # Given one tensor twice, Dynamo breaks the graph, or in torch 2.11 drops one gradient.
        args = tuple([arg.view_as(arg) if isinstance(arg, Tensor) else arg for arg in args])
    if is_intercepted():
        return function.apply(*args)
    ctx, recorder = _Context(), recording.current()
    set_grad_enabled = recorder.set_grad_enabled if recorder else torch._C._set_grad_enabled
    set_grad_enabled(False)
    try:
        out = function.forward(ctx, *args)
    finally:
        set_grad_enabled(True)
    inputs = [arg if isinstance(arg, Tensor) and arg.requires_grad else None for arg in args]
    join, outcome = _joiner(function), (out, ctx.saved, ctx.constants)
    return recorder.step(join, *inputs, outcome) if recorder else join(*inputs, outcome)


class _Context:
    """What a forward that goes through `apply` may use of its `ctx`."""

    __slots__ = ("constants", "saved")
    constants: Any

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved = tensors


@functools.cache
def _joiner(function: Any) -> Callable[..., Any]:
    """Applies a twin of the Function, whose last argument is the outcome of the forward."""

    def forward(ctx: Any, *args: Any) -> Any:
        out, saved, ctx.constants = args[-1]
        ctx.save_for_backward(*saved)
        return out

    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return *function.backward(ctx, *gradients), None

    # If a compiled function calls backward(), Dynamo would trace this half of an eager call. This
    # is `torch.compiler.disable` without its slow import and its time on each call.
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(backward.__code__, skip)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    twin = type(function.__name__, (torch.autograd.Function,), methods)
    # Function.apply only adds handling for functorch, which never gets here.
    return super(torch.autograd.Function, twin).apply  # type: ignore[arg-type, misc]


def needed_gradients(
    ctx: Any, rows: Tensor | None = None, weight: Tensor | None = None, exact: bool = False
) -> tuple[bool, ...]:
    """`ctx.needs_input_grad`, less what `autograd.grad` or `backward(inputs=)` did not ask for.

    Asking the engine costs 30 µs, and for a leaf that `autograd.grad` returns a C++ exception, up
    to 150 µs. So on a GPU, only as much is asked as the product of `rows` and `weight` repays. With
    a `main_grad`, a needless gradient would be a wrong one: that takes `exact`.
    """
    needs = ctx.needs_input_grad
    # The second test is the engine's own for a pass that runs the whole graph.
    if torch.compiler.is_compiling() or torch.autograd._is_checkpoint_valid():
        return needs
    exceptions = 0
    if rows is not None and weight is not None:
        work = max(rows.numel() * weight.shape[-1], _WORK_PER_WEIGHT * weight.numel())
        if exact or not rows.is_cuda:
            exceptions = len(needs)
        elif work < _WORK_PER_QUESTION:
            return needs
        else:
            exceptions = work // _WORK_PER_EXCEPTION
    nodes = [node for node, _ in ctx.next_functions if node is not None]
    if len(nodes) != needs.count(True):  # a view made under no_grad needs one, but has no node
        return needs
    needed = list(needs)
    for index in reversed([i for i, need in enumerate(needs) if need]):  # weights come last
        node = nodes.pop()
        if exceptions > 0 or type(node) is not torch._C._functions.AccumulateGrad:  # type: ignore[attr-defined]
            try:
                needed[index] = torch._C._will_engine_execute_node(node)
            except RuntimeError:
                exceptions -= 1
    return tuple(needed)


def creates_graph() -> bool:
    """In a backward, whether it runs under `create_graph=True`."""
    return torch.is_grad_enabled() and not torch.compiler.is_compiling()


def taken_over(ctx: Any, saved: Tensor) -> Tensor:
    """An alias of a saved tensor, and the last owner of its memory unless the graph is kept."""
    if is_intercepted():
        return saved
    ctx.maybe_clear_saved_tensors()
    return saved.data  # with a version counter of its own


def in_memory(gradient: Tensor) -> Tensor:
    """Writes out a gradient that autograd left implicit, since kernels read its address.

    The second derivative of `abs` is zeros with no storage, a conjugate's sign is only a flag, and
    an embedding's gradient may be sparse. A tangent is refused: it too is not in that memory.
    """
    if torch.compiler.is_compiling():
        return gradient
    if forward_ad._current_level >= 0:
        refuse_tangents([gradient])
    if gradient.is_sparse:
        return gradient.to_dense()
    return gradient.clone() if gradient._is_zerotensor() or gradient.is_neg() else gradient


def packed_rows(gradient: Tensor) -> Tensor:
    """Copies a broadcast or column-major gradient, which only the slow kernels could read."""
    if torch.compiler.is_compiling():  # a backward is traced before its strides are known
        return gradient.contiguous()
    row_stride, column_stride = gradient.stride()
    if column_stride == 1 and row_stride >= gradient.shape[1]:
        return gradient
    return gradient.clone(memory_format=torch.contiguous_format)
