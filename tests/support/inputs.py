"""Test inputs.

They draw on the CPU's generator, which conftest.py seeds, so every machine sees the same values.
"""

import torch

from tests.support.machine import DEVICE

ALIGNED_LAYOUTS = ("contiguous", "padded")
LAYOUTS = (*ALIGNED_LAYOUTS, "transposed", "shifted", "stepped")


def integers(*shape, dtype, device=DEVICE):
    """-1, 0 or 1: sums of their products are exact in fp32 in any order, so results are equal."""
    return torch.randint(-1, 2, shape, dtype=torch.int8).to(device).to(dtype)


def normal(*shape, dtype, std=1.0, device=DEVICE):
    return (torch.randn(shape).to(device) * std).to(dtype)


def counts(sizes, dtype=torch.int32, device=DEVICE):
    return torch.tensor(sizes, dtype=dtype, device=device)


def top_k_index(tokens, experts, k, device=DEVICE):
    """k different experts for each token, some experts busier than others."""
    return (torch.randn(tokens, experts) + torch.randn(experts)).topk(k).indices.to(device)


def laid_out(tensor, layout):
    """The same values with other strides or alignment, and NaN in the gaps."""
    *lead, width = tensor.shape
    if layout == "contiguous":
        return tensor
    if layout == "transposed":
        return tensor.mT.contiguous().mT if lead else tensor
    if layout == "shifted":
        view = tensor.new_full((tensor.numel() + 1,), torch.nan)[1:].view(tensor.shape)
    elif layout == "padded":
        view = tensor.new_full((*lead, width + 32), torch.nan)[..., 16 : 16 + width]
    else:
        view = tensor.new_full((*lead, 2 * width), torch.nan)[..., ::2]
    return view.copy_(tensor)


def linear_inputs(sizes, n, k, dtype, *, tail=0, bias=True, make=integers):
    """Returns `grouped_linear`'s tensors by name, and dy. `tail` rows of NaN follow the groups."""
    used = sum(sizes)
    x, dy = make(used + tail, k, dtype=dtype), make(used + tail, n, dtype=dtype)
    x[used:] = dy[used:] = torch.nan
    tensors = {"x": x, "weight": make(len(sizes), n, k, dtype=dtype)}
    if bias:
        tensors["bias"] = make(len(sizes), n, dtype=dtype)
    return tensors, dy


def mlp_inputs(rows, experts, hidden, inner, dtype, *, gated=True, bias=False, std=1.0):
    """Returns `grouped_mlp`'s tensors by name, and dy. The pre-activation spreads by about `std`.

    It is exact in every dtype, so that no rounding moves it across a clamp or ReLU's kink.
    """
    step = 2.0 ** round(torch.tensor(1.5 * std / hidden**0.5).log2().item())
    width = inner * (2 if gated else 1)
    tensors = {
        "x": integers(rows, hidden, dtype=dtype),
        "gate_up_proj": integers(experts, width, hidden, dtype=dtype) * step,
        "down_proj": normal(experts, hidden, inner, dtype=dtype, std=inner**-0.5),
    }
    if bias:
        tensors["gate_up_bias"] = integers(experts, width, dtype=dtype) * (4 * step)
        tensors["down_bias"] = normal(experts, hidden, dtype=dtype)
    return tensors, normal(rows, hidden, dtype=dtype)


def expert_inputs(index, experts, hidden, inner, dtype, **options):
    """`mlp_inputs` with `top_k_weights`, for `moe_experts`."""
    tensors, dy = mlp_inputs(len(index), experts, hidden, inner, dtype, **options)
    tensors["top_k_weights"] = (torch.rand(index.shape) + 0.25).to(DEVICE, dtype)
    return tensors, dy
