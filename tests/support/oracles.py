"""What each function means, in loops of plain PyTorch that share nothing with the package.

In float64 they give the right answer; in the dtype under test, torch's own error.
"""

import torch
import torch.nn.functional as F


def _gated(function, limit=torch.inf, up_offset=0):
    def activation(h):
        gate, up = h.chunk(2, dim=-1)
        return function(gate.clamp(max=limit)) * (up.clamp(-limit, limit) + up_offset)

    return activation


def _gelu_tanh(v):
    return F.gelu(v, approximate="tanh")


GATED = {
    "swiglu": _gated(F.silu),
    "geglu": _gated(F.gelu),
    "geglu_tanh": _gated(_gelu_tanh),
    "reglu": _gated(F.relu),
    "swiglu_gpt_oss": _gated(lambda v: v * torch.sigmoid(1.702 * v), limit=7, up_offset=1),
    "swiglu_deepseek_v4": _gated(F.silu, limit=10),
}
ACTIVATIONS = GATED | {
    "gelu": F.gelu,
    "gelu_tanh": _gelu_tanh,
    "relu": F.relu,
    "relu2": lambda v: F.relu(v) ** 2,
    "silu": F.silu,
}


def grouped_linear(x, weight, sizes, bias=None):
    """`sizes` is a list. Rows past the last group give zero."""
    used = sum(sizes)
    biases = [None] * len(sizes) if bias is None else bias.unbind()
    parts = map(F.linear, x[:used].split(sizes), weight.unbind(), biases)
    return F.pad(torch.cat(list(parts)), (0, 0, 0, len(x) - used))


def wgrad(dy, x, sizes):
    used = sum(sizes)
    pairs = zip(dy[:used].split(sizes), x[:used].split(sizes), strict=True)
    return torch.stack([a.T @ b for a, b in pairs])


def grouped_mlp(
    x, gate_up_proj, down_proj, sizes, gate_up_bias=None, down_bias=None, activation="swiglu"
):
    h = grouped_linear(x, gate_up_proj, sizes, gate_up_bias)
    return grouped_linear(ACTIVATIONS.get(activation, activation)(h), down_proj, sizes, down_bias)


def moe_experts(x, gate_up_proj, down_proj, top_k_index, top_k_weights, **options):
    ids = top_k_index.cpu()
    slots = [(ids == expert).nonzero() for expert in range(len(down_proj))]
    token, slot = torch.cat(slots).to(x.device).unbind(1)
    y = grouped_mlp(x[token], gate_up_proj, down_proj, [len(s) for s in slots], **options)
    weighted = (y * top_k_weights[token, slot, None]).to(x.dtype)
    return x.new_zeros(len(x), y.shape[1]).index_add(0, token, weighted)
