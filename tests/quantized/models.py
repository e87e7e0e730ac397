"""Small modules and models with experts, for the conversion tests."""

import copy

import pytest
import torch
from torch import nn

from moe_gemm import GroupedLinear, MoEExperts, quantize
from tests.support import inputs
from tests.support.machine import DEVICE

G, H, INNER = 4, 64, 32
OURS = ["linear", "experts"]
# gpt-oss is transposed, interleaved and biased; Nemotron-H is ungated.
THEIRS = ["qwen3_moe", "gpt_oss", "nemotron_h"]
WEIGHTS = ("weight", "gate_up_proj", "up_proj", "down_proj")


class Layer(nn.Module):
    """Experts under a name, with their routing fixed: an empty expert, and dropped slots."""

    def __init__(self, experts, dropped):
        super().__init__()
        self.experts = experts
        self.routed = not isinstance(experts, GroupedLinear)
        self.index = torch.tensor([[0, 1], [3, 0], [1, G if dropped else 3]] * 4, device=DEVICE)
        self.sizes = inputs.counts([5, 0, 4, 2])
        self.mix = torch.linspace(0.2, 1, 24, device=DEVICE).view(12, 2)

    def forward(self, x):
        if not self.routed:
            return self.experts(x, self.sizes)
        return self.experts(x, self.index, self.mix.to(x.dtype))


def config(kind, **overrides):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "hidden_size": H,
        "intermediate_size": INNER,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "vocab_size": 32,
        "num_experts_per_tok": 2,
    }
    sizes |= {
        "qwen3_moe": {"num_experts": G, "moe_intermediate_size": INNER, "num_hidden_layers": 2},
        "gpt_oss": {"num_local_experts": G, "num_hidden_layers": 2},
        "nemotron_h": {"n_routed_experts": G, "moe_intermediate_size": INNER},
    }[kind]
    return transformers.AutoConfig.for_model(
        kind, experts_implementation="eager", **sizes | overrides
    )


def layer(kind, dtype=torch.float32):
    if kind == "linear":
        experts = GroupedLinear(G, H, INNER)
    elif kind == "experts":
        experts = MoEExperts(G, H, INNER, bias=True)
    else:
        module = pytest.importorskip(f"transformers.models.{kind}.modeling_{kind}")
        name = kind.title().replace("_", "") + "Experts"
        experts = getattr(module, name)(config(kind))
    for parameter in experts.parameters():
        nn.init.normal_(parameter, std=0.2)
    return Layer(experts.to(DEVICE, dtype), dropped=kind in OURS)


def causal_lm(kind):
    transformers = pytest.importorskip("transformers")
    settings = config(kind, initializer_range=0.1)
    return transformers.AutoModelForCausalLM.from_config(settings).to(DEVICE)


def tokens(dtype=torch.float32):
    return inputs.normal(12, H, dtype=dtype)


def stacked_weights(model):
    """Each full-precision expert weight as a `[G,N,K]` view, by its path."""
    return {
        f"{path}.{name}": weight.mT if getattr(module, "is_transposed", False) else weight
        for path, module in model.named_modules()
        for name, weight in module.named_parameters(recurse=False)
        if name in WEIGHTS and weight.ndim == 3
    }


@torch.no_grad()
def dequantized(model, format):
    """A full-precision copy whose weights have the values that quantization gives."""
    model = copy.deepcopy(model)
    for weight in stacked_weights(model).values():
        weight.copy_(quantize(weight, format, group_size=32).dequantize())
    return model


@torch.no_grad()
def randomize_adapters(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.normal_(std=0.1)
    return model


def relative_error(actual, expected):
    return ((actual.double() - expected).norm() / expected.double().norm()).item()


def output_and_input_gradient(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    y.backward(torch.arange(y.numel(), device=y.device).sin().view_as(y).to(y.dtype))
    return y.detach(), x.grad
