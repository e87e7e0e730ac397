"""Recognises the activations of transformers' experts, so that they can be fused.

A config's `hidden_act` does not tell what a model computes, so the code itself is identified.
Nothing is remembered about a module: its methods and attributes are read again on each call.
"""

import functools
import math
from collections.abc import Callable
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from moe_gemm.kernels.activation import Activation


class _Gate(NamedTuple):
    """What an `_apply_gate` method computes, and from which of the module's attributes."""

    uses_act_fn: bool = False  # else SiLU
    limit: str | None = None
    alpha: str | None = None
    up_offset: float = 0.0
    interleaved: bool = False
    unset: str | None = None  # an attribute that has to be None
    in_fp32: bool = False  # whatever its input's dtype


def _method(model: str, experts: str) -> str:
    return f"transformers.models.{model}.modeling_{model}.{experts}Experts._apply_gate"


_GATES = {
    "transformers.integrations.moe._default_apply_gate": _Gate(uses_act_fn=True),
    _method("beam", "Beam"): _Gate(uses_act_fn=True, in_fp32=True),
    # These two clamp after the activation, where the kernels clamp before it.
    _method("bailing_hybrid", "BailingHybrid"): _Gate(uses_act_fn=True, unset="limit"),
    _method("step3p7", "Step3p7"): _Gate(uses_act_fn=True, unset="limit"),
    _method("deepseek_v4", "DeepseekV4"): _Gate(uses_act_fn=True, limit="limit"),
    _method("glm5_next", "Glm5NextText"): _Gate(limit="swiglu_limit"),
    _method("hy_v4", "HYV4"): _Gate(limit="swiglu_limit"),
    _method("hy_v4_vl", "HYV4VL"): _Gate(limit="swiglu_limit"),
    _method("gpt_oss", "GptOss"): _Gate(
        limit="limit", alpha="alpha", up_offset=1.0, interleaved=True
    ),
    _method("minimax_m3_vl", "MiniMaxM3VL"): _Gate(
        limit="swiglu_limit", alpha="swiglu_alpha", up_offset=1.0
    ),
    _method("openai_privacy_filter", "OpenAIPrivacyFilter"): _Gate(
        limit="limit", alpha="alpha", up_offset=1.0
    ),
}

# Either a fusable function, or the attribute that decides it.
_ACTIVATION_CLASSES = {
    "torch.nn.modules.activation.GELU": ".approximate",
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.SiLU": "silu",
    "transformers.activations.FastGELUActivation": "gelu_tanh",
    "transformers.activations.GELUActivation": ".act",
    "transformers.activations.GELUTanh": ".act",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
    "transformers.activations.ReLUSquaredActivation": "relu2",
    "transformers.activations.SiLUActivation": "silu",
}
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


def activation_of(module: Any) -> Activation | Callable[[Tensor], Tensor]:
    """The experts' activation as an Activation, or their own callable if it is not recognised."""
    if not module.has_gate:
        function = _function_of(module.act_fn)
        return Activation(function, False) if function else module.act_fn
    method = module._apply_gate
    name = _gate_name(method.__func__) if _is_method_of(method, module) else ""
    known = _fuse(_GATES[name], module) if name else None
    return method if known is None else known


def _is_method_of(method: Any, owner: Any) -> bool:
    return isinstance(method, MethodType) and method.__self__ is owner


def _fuse(gate: _Gate, module: Any) -> Activation | None:
    function: Any = _function_of(module.act_fn) if gate.uses_act_fn else "silu"
    limit = getattr(module, gate.limit) if gate.limit else math.inf
    alpha = getattr(module, gate.alpha) if gate.alpha else 1.0
    # A tensor here may be learned, and needs its gradient.
    if not (function and isinstance(limit, (int, float)) and isinstance(alpha, (int, float))):
        return None
    if not (limit > 0 and alpha > 0) or (gate.unset and getattr(module, gate.unset) is not None):
        return None
    return Activation(function, True, gate.interleaved, float(alpha), float(limit), gate.up_offset)


def _function_of(act_fn: Any) -> Any:
    """The name that Activation has for this elementwise function, or None."""
    if isinstance(act_fn, nn.Module):
        forward: Any = act_fn.forward
        if (
            not _is_method_of(forward, act_fn)
            or act_fn._forward_hooks
            or act_fn._forward_pre_hooks
            or act_fn._backward_hooks
            or act_fn._backward_pre_hooks
        ):
            return None
        function = _class_function(type(act_fn), forward.__func__)
        if function == ".approximate":
            return _GELUS.get(str(act_fn.approximate))
        return _function_of(act_fn.act) if function == ".act" else function or None
    if isinstance(act_fn, functools.partial):
        plain = act_fn.func is F.gelu and not act_fn.args and len(act_fn.keywords) == 1
        return _GELUS.get(act_fn.keywords.get("approximate", "")) if plain else None
    if act_fn is F.silu:
        return "silu"
    return "gelu" if act_fn is F.gelu else "relu" if act_fn is F.relu else None


def _origin(function: Any) -> str:
    """Where a function was written. `functools.wraps` copies its other names, but not these."""
    if not isinstance(function, FunctionType):
        return ""
    return f"{function.__globals__.get('__name__')}.{function.__code__.co_qualname}"


def _constant(function: Callable[..., str]) -> Callable[..., str]:
    """Keeps torch.compile from tracing through a cache.

    This is `torch.compiler.assume_constant_result`, without its slow import of the compiler.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_constant
def _class_function(cls: type, forward: Any) -> str:
    return _look_up_class(cls, forward)


@_constant
def _gate_name(method: Any) -> str:
    return _look_up_gate(method) if isinstance(method, FunctionType) else ""


@functools.lru_cache(maxsize=256)
def _look_up_class(cls: type, forward: Any) -> str:
    name = _origin(forward).removesuffix(".forward")
    exact = name in _ACTIVATION_CLASSES and forward.__globals__[name.rpartition(".")[2]] is cls
    return _ACTIVATION_CLASSES[name] if exact else ""


@functools.lru_cache(maxsize=256)
def _look_up_gate(method: FunctionType) -> str:
    name = _origin(method)
    return name if name in _GATES and _behaves_as(method, _GATES[name]) else ""


def _behaves_as(method: FunctionType, gate: _Gate) -> bool:
    """Tries the method once, in case a later release of transformers has changed it.

    The stand-in for the module has only the attributes that `gate` names, so a method that reads
    any other is refused too.
    """
    stand_in = SimpleNamespace()
    for name, value in ((gate.limit, 2.5), (gate.alpha, 1.3), (gate.unset, None)):
        if name:
            setattr(stand_in, name, value)
    if gate.uses_act_fn:
        stand_in.act_fn = F.gelu
    expected = _fuse(gate, stand_in)
    assert expected is not None
    dtype, rtol = (torch.float32, 1e-5) if gate.in_fp32 else (torch.float64, 1e-9)
    # Fake tensors and selective checkpointing must not see operators that run only once.
    with _disable_current_modes():
        sizes = torch.logspace(-2, 5, 15, dtype=dtype, device="cpu")
        values = torch.cat([sizes, -sizes])
        h = torch.cartesian_prod(values, values).repeat(1, 3)
        h[:, 2:4] *= 1.5  # no two columns alike, so that the layout shows
        h[:, 4:] *= -0.75
        try:
            actual = method(stand_in, h.clone())
        except AttributeError:
            return False
        return actual.shape == (len(h), 3) and torch.allclose(actual, expected(h), rtol=rtol)
