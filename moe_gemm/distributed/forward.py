"""The forward pass of experts that are spread over ranks."""

import zlib
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from moe_gemm import arguments
from moe_gemm.distributed.exchange import Exchange, collectives
from moe_gemm.operators.ranks import address
from moe_gemm.operators.routing import route

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class _Plan(NamedTuple):
    exchange: Exchange
    slots: int  # that name one of this rank's experts, over all ranks' tokens
    x_needs_grad: bool  # on any rank
    weights_need_grad: bool


class ParallelForward:
    """Stands in for an experts module's `forward`, which it calls on the rows that it receives.

    A token goes once to each rank that holds any of its experts, with all its weights and ids. The
    ids of other ranks' experts arrive as dropped slots.
    """

    def __init__(
        self,
        layer: nn.Module,
        num_experts: int,
        mesh: "DeviceMesh",
        average_gradients: bool,
    ) -> None:
        self.layer, self.local_forward = layer, layer.forward
        self.num_experts = num_experts
        self.group = mesh.get_group().group_name
        self.rank, self.size = mesh.get_local_rank(), mesh.size()
        self.gradient_divisor = self.size if average_gradients else 1
        self.device = torch.empty(0, device=mesh.device_type).device

    def __call__(
        self, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor, *, max_slots: int | None = None
    ) -> Tensor:
        """`max_slots` is not needed: the ranks tell each other the exact number."""
        # The sync ends a compiled graph anyway, and leaves nothing here to fuse.
        run = torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run
        return run(x, top_k_index, top_k_weights)

    def _run(self, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        self._check_shards()
        x = arguments.as_float("x", x)  # autocast comes first, so that fewer bytes travel
        arguments.check_rows("x", x)
        if x.device != self.device:
            raise ValueError(f"x must be on the mesh's {self.device}, got {x.device}")
        arguments.check_ids("top_k_index", top_k_index)
        arguments.check_device("top_k_index", top_k_index, x.device)
        k = top_k_index.shape[1]
        arguments.check_shape("top_k_index", top_k_index, (x.shape[0], k))
        weights = arguments.as_router_weights("top_k_weights", top_k_weights, top_k_index, x.dtype)

        plan = self._plan(x, top_k_index, weights)  # the GPU idles from here until the experts run
        rows, weights, ids = plan.exchange.dispatch(
            _joining_backward(x, plan.x_needs_grad),
            _joining_backward(weights, plan.weights_need_grad),
            top_k_index,
        )
        sums = self.local_forward(rows, ids, weights, max_slots=plan.slots)
        return plan.exchange.collect(sums)[0]

    def _check_shards(self) -> None:
        """The ids that arrive count from this rank's first expert, and would suit any weights."""
        share = self.num_experts // self.size
        for name, parameter in self.layer._parameters.items():
            if self.size > 1 and hasattr(parameter, "_st_info"):
                raise ValueError(
                    "replicate must have the parallel experts in its ignored_modules, but has "
                    f"given every rank the first one's {name}"
                )
            local = getattr(parameter, "_local_tensor", parameter)
            if local is not None and local.shape[0] != share:
                raise ValueError(
                    f"{name} must hold this rank's {share} experts, got {local.shape[0]}: load "
                    "whole weights before parallelize_experts, or with set_model_state_dict"
                )

    def _plan(self, x: Tensor, ids: Tensor, weights: Tensor) -> _Plan:
        """Routes the tokens to ranks, and learns in the one host sync what the others will send.

        Whatever could set the ranks at odds travels too, so that all raise and none hangs.
        """
        size, backend = self.size, getattr(self.layer, "backend", None)
        share, grad = self.num_experts // size, torch.is_grad_enabled()
        call = f"{x.dtype} x [T,{x.shape[1]}], top_k_index [T,{ids.shape[1]}], grad mode {grad}"
        flags = grad * (x.requires_grad + 2 * weights.requires_grad)
        note = zlib.crc32(call.encode()) >> 10 << 2 | flags  # with room for the counts
        destinations, header = address(ids, share, size, note, backend)
        headers = collectives.all_gather_into_tensor(header, size, self.group)
        _, token, row, _ = route(destinations, None, size, destinations.numel(), backend)
        table = collectives.wait_tensor(headers).view(size, -1).tolist()

        # From each rank, added to its note: rows for each rank, slots for each, and invalid ids.
        notes = [counts[-1] for counts in table]
        if invalid := [r for r, counts in enumerate(table) if counts[2 * size] != counts[-1]]:
            raise ValueError(
                f"top_k_index must hold ids from 0 to {self.num_experts - 1}, or -1 or "
                f"{self.num_experts} for a dropped slot; got others on ranks {invalid} of the mesh"
            )
        if unlike := [r for r, note in enumerate(notes) if note >> 2 != notes[self.rank] >> 2]:
            raise ValueError(
                f"all ranks must call the experts alike, but ranks {unlike} of the mesh differ "
                f"from rank {self.rank}, which has {call}"
            )
        sent = [count - note for count in table[self.rank][:size]]
        received = [counts[self.rank] - counts[-1] for counts in table]
        token = token[: sum(sent)]
        return _Plan(
            Exchange(self.group, token, row, sent, received, share, self.gradient_divisor, backend),
            slots=sum(counts[size + self.rank] - counts[-1] for counts in table),
            x_needs_grad=any(note & 1 for note in notes),
            weights_need_grad=any(note & 2 for note in notes),
        )


def _joining_backward(tensor: Tensor, needed: bool) -> Tensor:
    """A rank must return the gradients that others need, even if its own tokens need none."""
    return tensor.detach().requires_grad_() if needed and not tensor.requires_grad else tensor
