"""Gradient clipping for a model whose parameters lie on several meshes."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0
) -> Tensor:
    """As torch's function of this name, which takes the parameters of one mesh only.

    Every rank must call it, and gets the norm over the whole model as a plain tensor. Gradients
    that are not DTensors are taken to be equal on all ranks, as DDP leaves them.
    """
    by_mesh: defaultdict[object, list[Tensor]] = defaultdict(list)
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        if parameter.grad is not None:
            by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
    norms = []
    for group in by_mesh.values():
        norm = get_total_norm([p.grad for p in group if p.grad is not None], norm_type)
        norms.append(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)
    total = get_total_norm(norms, norm_type)
    for group in by_mesh.values():
        clip_grads_with_norm_(group, max_norm, total)
    return total
