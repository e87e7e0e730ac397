"""Every experts class of transformers against its own eager forward, and the choice to fuse."""

import copy
import functools
import importlib
import inspect
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import moe_gemm
from moe_gemm import Activation
from moe_gemm.integrations.transformers import activation_of, register
from tests.support import checks, machine

transformers = pytest.importorskip("transformers")

TOKENS, HIDDEN, INNER, EXPERTS, LIMIT = 96, 64, 128, 4, 7.0
DTYPE = machine.sized(torch.float32, torch.bfloat16)
SOFT_CAPPED = ("Inkling2Experts", "Inkling2LoopExperts")  # the kernels have no such gate
MODELS = {
    name: path.parent.name
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    for name in re.findall(
        r"\n@use_experts_implementation.*\n(?:@.*\n)*class (\w+)", path.read_text("utf-8")
    )
}


@pytest.fixture(autouse=True)
def _register():
    register()


def experts_class(name):
    model = MODELS[name]
    return getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name)


def build(cls, device="cpu", hidden_act="silu", late_limit=0):
    config = types.SimpleNamespace(
        _experts_implementation="moe_gemm",
        hidden_size=HIDDEN,
        intermediate_size=INNER,
        moe_intermediate_size=INNER,
        expert_ffn_hidden_size=INNER,
        moe_hidden_size=HIDDEN,
        moe_latent_size=None,
        moe_num_experts=EXPERTS,
        num_experts=EXPERTS,
        num_local_experts=EXPERTS,
        n_routed_experts=EXPERTS,
        hidden_act=hidden_act,
        hidden_activation="gelu_pytorch_tanh",
        mlp_hidden_act="relu2",
        swiglu_limit=LIMIT,
        swiglu_alpha=1.702,
        swiglu_limits=[late_limit],
        limit_after_act=True,
        mlp_gate_softcap=LIMIT,
        mlp_up_softcap=LIMIT,
        rms_norm_eps=1e-6,
        post_norm_eps=1e-6,
    )
    cls = experts_class(cls) if isinstance(cls, str) else cls
    layer = {"layer_idx": 0} if "layer_idx" in inspect.signature(cls.__init__).parameters else {}
    module = cls(config, **layer).to(device, DTYPE)
    for name, parameter in module.named_parameters():
        # Halves, times whole inputs: the pre-activation is exact in any dtype, so that rounding
        # moves no value across a clamp.
        exact = torch.randint_like(parameter, -2, 3) / 2
        parameter.data = torch.randn_like(parameter) / 8 if name.startswith("down") else exact
    return module


def make_inputs(device):
    x = torch.randint(-2, 3, (TOKENS, HIDDEN), device=device).to(DTYPE)
    weights, index = torch.rand(TOKENS, EXPERTS - 1, device=device).topk(2)  # the last gets none
    return x, index, weights.to(DTYPE)


def check_against_eager(module, device):
    x, index, weights = make_inputs(device)

    def run(implementation, x, weights, **parameters):
        module.config._experts_implementation = implementation
        return torch.func.functional_call(module, parameters, (x, index, weights))

    tensors = {"x": x, "weights": weights, **dict(module.named_parameters())}
    ours, eager = functools.partial(run, "moe_gemm"), functools.partial(run, "eager")
    checks.check_accurate(ours, eager, tensors, torch.randn_like(x))


def test_all_classes_are_found():
    assert len(MODELS) >= 55


@pytest.mark.parametrize("name", MODELS)
def test_class_is_fused_and_equals_its_eager_forward(name, device):
    module = build(name, device)
    assert isinstance(activation_of(module), Activation) != (name in SOFT_CAPPED)
    check_against_eager(module, device)


def among_models(*names):
    return pytest.mark.parametrize("name", [name for name in names if name in MODELS])


@among_models("BailingHybridExperts", "Step3p7Experts")
def test_a_clamp_after_the_activation_runs_unfused(name, device):
    module = build(name, device, late_limit=2.0)
    assert not isinstance(activation_of(module), Activation)
    check_against_eager(module, device)


@among_models("ErgoExperts", "MuseSparkExperts")
@pytest.mark.parametrize("form", ["plain", "compiled", "lora", "int4"])
def test_a_norm_after_each_expert_is_kept(name, form):
    module = build(name).float()
    twin, (x, index, weights) = copy.deepcopy(module), make_inputs("cpu")
    twin.config._experts_implementation = "eager"
    index[::3, 0], index[1::3, 1] = EXPERTS, EXPERTS - 1
    weights[::3, 0] = 0  # as transformers gives a dropped slot
    if form == "lora":
        moe_gemm.add_lora(module, 8, 16).post_expert_norm.requires_grad_()
    elif form == "int4":
        moe_gemm.quantize_experts(module, "int4", progress=False)
        for key, weight in twin.named_parameters(recurse=False):
            values = getattr(module, key).quantized().dequantize(torch.float32)
            weight.data = values.mT if twin.is_transposed else values
    call = (
        torch.compile(module, fullgraph=True, backend="aot_eager") if form == "compiled" else module
    )
    x, dy, results = x.float().requires_grad_(), torch.randn(x.shape), []
    for experts in call, twin:
        y = experts(x, index, weights.float())
        results.append((y, *torch.autograd.grad(y, (x, experts.post_expert_norm.weight), dy)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def test_an_option_of_a_later_release_is_refused(monkeypatch):
    monkeypatch.setattr("moe_gemm.integrations.transformers._later_options", {})
    monkeypatch.setattr(
        "transformers.integrations.moe.use_experts_implementation", lambda has_twist=False: None
    )
    register()
    module, inputs = build("MixtralExperts"), make_inputs("cpu")
    module.has_twist = False
    assert module(*inputs).any()
    module.has_twist = True
    with pytest.raises(NotImplementedError, match="has_twist"):
        module(*inputs)


def test_inputs_reach_the_clamps():
    h = make_inputs("cpu")[0] @ build("DeepseekV4Experts").gate_up_proj[0].T
    for part in (h > LIMIT, h < -LIMIT, h.abs() < LIMIT):
        assert part.float().mean() > 0.1


def test_every_activation_that_is_fused_is_the_same_function():
    h = torch.linspace(-30, 30, 600, dtype=torch.float64)[torch.randperm(600)].view(-1, 6)
    module, fused = build("MixtralExperts"), set()
    by_name = {
        name: transformers.activations.ACT2FN[name] for name in transformers.activations.ACT2FN
    }
    others = {"F.silu": F.silu, "F.gelu": F.gelu, "F.relu": F.relu, "nn.GELU": nn.GELU("tanh")}
    for name, act_fn in (by_name | others).items():
        del module.act_fn
        module.act_fn = act_fn
        if isinstance(activation := activation_of(module), Activation):
            torch.testing.assert_close(activation(h), module._apply_gate(h), msg=name)
            fused.add(name)
    assert fused >= {"silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu2", *others}


@pytest.mark.parametrize("hidden_act", ["mish", "prelu"])
def test_unknown_activation_runs_unfused(hidden_act, device):
    module = build("MixtralExperts", device, hidden_act)
    assert not isinstance(activation_of(module), Activation)
    check_against_eager(module, device)


def double(function):
    return functools.wraps(function)(lambda *args: 2 * function(*args))


def subclass_gate(module, monkeypatch):
    base = type(module)
    body = {"_apply_gate": double(base._apply_gate), "__module__": base.__module__}
    module.__class__ = type(base.__name__, (base,), body)


def subclass_activation(method):
    def change(module, monkeypatch):
        base = type(module.act_fn)
        body = {method: double(getattr(base, method)), "__module__": base.__module__}
        module.act_fn = type(base.__name__, (base,), body)()

    return change


def patch(target, name):
    return lambda module, monkeypatch: monkeypatch.setattr(
        target(module), name, double(getattr(target(module), name))
    )


def replace_inner_function(module, monkeypatch):
    module.act_fn = transformers.activations.ACT2FN["gelu"]
    module.act_fn.act = torch.tanh


CHANGES = {
    "limit": lambda module, _: setattr(module, "limit", 3),
    "learned limit": lambda module, _: setattr(module, "limit", nn.Parameter(torch.tensor(3.0))),
    "negative limit": lambda module, _: setattr(module, "limit", -1.0),
    "act_fn": lambda module, _: setattr(module, "act_fn", nn.ReLU()),
    "act_fn's inner function": replace_inner_function,
    "gate of a subclass": subclass_gate,
    "gate of the class": patch(type, "_apply_gate"),
    "gate of the instance": patch(lambda module: module, "_apply_gate"),
    "forward of act_fn's subclass": subclass_activation("forward"),
    "call of act_fn's subclass": subclass_activation("__call__"),
    "forward of act_fn's class": patch(lambda module: type(module.act_fn), "forward"),
    "forward of act_fn": patch(lambda module: module.act_fn, "forward"),
    "hook": lambda module, _: module.act_fn.register_forward_hook(lambda _, args, y: 2 * y),
    "pre-hook": lambda module, _: module.act_fn.register_forward_pre_hook(lambda _, a: 2 * a[0]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_change_after_the_first_call_is_seen(change, monkeypatch):
    module = build("DeepseekV4Experts").float()
    x, index, weights = make_inputs("cpu")
    inputs = (x.float(), index, weights.float())
    before = module(*inputs)
    CHANGES[change](module, monkeypatch)
    after = module(*inputs)
    module.config._experts_implementation = "eager"
    assert not torch.allclose(after, before, atol=0.1)
    torch.testing.assert_close(after, module(*inputs), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("result", "fused"),
    [
        ("F.silu(gate) * up", True),
        ("F.silu(gate) * (up + 1)", False),
        ("F.silu(gate) * up * (1 + 1e-6)", False),
        ("F.silu(up) * gate", False),
        ("F.silu(gate.clamp(min=-5)) * up", False),
        ("F.silu(gate) * up * self.scale", False),
    ],
)
def test_gate_rewritten_by_a_later_release_is_not_fused(result, fused, monkeypatch):
    cls = experts_class("HYV4Experts")
    source = f"""
class HYV4Experts:
    def _apply_gate(self, h):
        gate, up = h.chunk(2, dim=-1)
        gate = gate.clamp(max=self.swiglu_limit)
        up = up.clamp(-self.swiglu_limit, self.swiglu_limit)
        return {result}
"""
    release = {"__name__": cls.__module__, "F": F}
    exec(source, release)
    monkeypatch.setattr(cls, "_apply_gate", release["HYV4Experts"]._apply_gate)
    assert isinstance(activation_of(build(cls)), Activation) == fused


@pytest.mark.parametrize("name", ["MixtralExperts", "GptOssExperts", "Gemma4TextExperts"])
def test_compiles_whole_and_still_sees_changes(name, device):
    torch.compiler.reset()
    module, inputs = build(name, device), make_inputs(device)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    before = compiled(*inputs)
    checks.assert_equal(before, module(*inputs))
    if name == "GptOssExperts":
        module.limit = 3.0
    elif name == "MixtralExperts":
        module._apply_gate = lambda h: h[:, :INNER] * h[:, INNER:]
    else:
        module.act_fn = nn.Mish()
    after = compiled(*inputs)
    checks.assert_equal(after, module(*inputs))
    assert not torch.equal(after, before)


def test_rank_with_no_valid_slot_stays_in_the_graph(device):
    module = build("MixtralExperts", device)
    x, index, weights = make_inputs(device)
    y = module(x.requires_grad_(), torch.full_like(index, EXPERTS), weights.requires_grad_())
    for result in (y, *torch.autograd.grad(y.sum(), [x, weights, *module.parameters()])):
        assert not result.any()


@pytest.mark.parametrize("autocast", [False, True])
def test_result_has_the_inputs_dtype(autocast, device):
    module = build("MixtralExperts", device).bfloat16()
    x, index, weights = make_inputs(device)
    expected = module(x.bfloat16(), index, weights.float())
    assert expected.dtype == torch.bfloat16
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        y = (module.float() if autocast else module)(x.float(), index, weights.float())
    assert y.dtype == torch.float32
    checks.assert_equal(y, expected)


def test_registered_options_reach_the_call():
    register("moe_gemm_elsewhere", backend="elsewhere")
    module = build("MixtralExperts")
    module.config._experts_implementation = "moe_gemm_elsewhere"
    with pytest.raises(ValueError, match="elsewhere"):
        module(*make_inputs("cpu"))


def test_plain_import_reaches_register_and_loads_nothing_slow():
    code = (
        "import sys, moe_gemm; moe_gemm.integrations.transformers.register; "
        "assert not {'transformers', 'torch._dynamo'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)
