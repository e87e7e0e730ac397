"""The forward pass of experts that are spread over ranks."""

import zlib
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from moe_gemm import arguments
from moe_gemm.distributed.exchange import Exchange, collectives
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

    A token goes once to each rank that holds any of its experts, with all its ids and weights.
    There, the ids of other ranks' experts become dropped slots.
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

        # Tables save launches. They are not buffers, which `to_empty` would wipe. An id indexes
        # them once clamped to [-2, G + 1], so the last four entries are for G, G + 1, -2 and -1.
        share = num_experts // self.size
        invalid, dropped = self.size, self.size + 1
        owners = [expert // share for expert in range(num_experts)]
        owners += [dropped, invalid, invalid, dropped]
        local_ids = [e % share if owner == self.rank else -1 for e, owner in enumerate(owners)]
        self.owner = torch.tensor(owners, device=mesh.device_type)
        self.local_id = torch.tensor(local_ids, dtype=torch.int32, device=mesh.device_type)
        self.ranks = torch.arange(self.size, dtype=torch.int32, device=mesh.device_type)
        self.nowhere = self.ranks.new_full((), -1)
        self.zero, self.one = self.owner.new_zeros(1), self.owner.new_ones(1)

    def __call__(
        self, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor, *, max_slots: int | None = None
    ) -> Tensor:
        """`max_slots` is not needed: the ranks tell each other the exact number."""
        # The sync ends a compiled graph anyway, and leaves nothing here to fuse.
        run = torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run
        return run(x, top_k_index, top_k_weights)

    def _run(self, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x = arguments.as_float("x", x)  # autocast comes first, so that fewer bytes travel
        arguments.check_rows("x", x)
        if x.device != self.owner.device:
            raise ValueError(f"x must be on the mesh's {self.owner.device}, got {x.device}")
        arguments.check_ids("top_k_index", top_k_index)
        arguments.check_device("top_k_index", top_k_index, x.device)
        k = top_k_index.shape[1]
        arguments.check_shape("top_k_index", top_k_index, (x.shape[0], k))
        weights = arguments.as_router_weights("top_k_weights", top_k_weights, top_k_index, x.dtype)
        # Ids are exact as floats, and so share a collective with the weights.
        wide = weights.to(torch.promote_types(x.dtype, torch.float32))
        choices = torch.cat((top_k_index, wide), dim=1)

        plan = self._plan(x, top_k_index, weights)  # the GPU idles from here until the experts run
        rows, choices = plan.exchange.send(
            _joining_backward(x, plan.x_needs_grad),
            _joining_backward(choices, plan.weights_need_grad),
        )
        ids = self.local_id[choices[:, :k].long()]
        y = self.local_forward(rows, ids, choices[:, k:], max_slots=plan.slots)
        return plan.exchange.collect(y)[0]

    def _plan(self, x: Tensor, ids: Tensor, weights: Tensor) -> _Plan:
        """Routes the tokens to ranks, and learns in the one host sync what the others will send.

        Whatever could set the ranks at odds travels too, so that all raise and none hangs.
        """
        size, backend = self.size, getattr(self.layer, "backend", None)
        owner = self.owner[ids.clamp(-2, self.num_experts + 1)]
        slots = self.zero.expand(len(ids), size + 2).scatter_add(1, owner, self.one.expand_as(ids))
        destinations = torch.where(slots[:, :size] > 0, self.ranks, self.nowhere)
        rows_by_rank, token, row, _ = route(destinations, None, size, backend)

        grad = torch.is_grad_enabled()
        call = f"{x.dtype} x [T,{x.shape[1]}], top_k_index [T,{ids.shape[1]}], grad mode {grad}"
        flags = grad * (x.requires_grad + 2 * weights.requires_grad)
        note = owner.new_full((1,), zlib.crc32(call.encode()) << 2 | flags)
        # Rows for each rank; slots for each rank, then invalid and dropped ones; the note.
        header = torch.cat((rows_by_rank, slots.sum(0), note))
        headers = collectives.all_gather_into_tensor(header, size, self.group)
        table = collectives.wait_tensor(headers).cpu().numpy().reshape(size, -1)

        invalid, notes = table[:, 2 * size], table[:, -1].tolist()
        if invalid.any():
            raise ValueError(
                f"top_k_index must hold ids from 0 to {self.num_experts - 1}, or -1 or "
                f"{self.num_experts} for a dropped slot; got others on ranks "
                f"{invalid.nonzero()[0].tolist()} of the mesh"
            )
        if unlike := [r for r, note in enumerate(notes) if note >> 2 != notes[self.rank] >> 2]:
            raise ValueError(
                f"all ranks must call the experts alike, but ranks {unlike} of the mesh differ "
                f"from rank {self.rank}, which has {call}"
            )
        sent, received = table[self.rank, :size].tolist(), table[:, self.rank].tolist()
        token = token[: sum(sent)]
        return _Plan(
            Exchange(self.group, token, row, sent, received, self.gradient_divisor, backend),
            slots=int(table[:, size + self.rank].sum()),
            x_needs_grad=any(note & 1 for note in notes),
            weights_need_grad=any(note & 2 for note in notes),
        )


def _joining_backward(tensor: Tensor, needed: bool) -> Tensor:
    """A rank must return the gradients that others need, even if its own tokens need none."""
    return tensor.detach().requires_grad_() if needed and not tensor.requires_grad else tensor
