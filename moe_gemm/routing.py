"""`route`: from each token's experts to the row order that grouped products need."""

from numbers import Integral
from typing import NamedTuple

from torch import Tensor

from moe_gemm import arguments
from moe_gemm.autograd import routing
from moe_gemm.kernels.contract import MAX_GROUPS
from moe_gemm.operators.replay import replayed
from moe_gemm.operators.routing import route as sort_slots


class Routing(NamedTuple):
    """The `T * k` slots in a stable order by expert, with the dropped ones last."""

    group_sizes: Tensor  # [G] int32
    token: Tensor  # [T*k] int32: the token of each sorted row
    row: Tensor  # [T,k] int32: the sorted row of each slot, or -1 if it is dropped
    backend: str | None = None

    def dispatch(self, x: Tensor) -> Tensor:
        """`[T,H]` to `[T*k,H]`, sorted by expert. The rows of dropped slots are zero."""
        x = self._as_rows("x", x)
        arguments.check_shape("x", x, (self.row.shape[0], x.shape[1]))
        return routing.dispatch(x, self.token, self.row, self.backend)

    def combine(self, y: Tensor, top_k_weights: Tensor | None = None) -> Tensor:
        """`[T*k,H]` to `[T,H]`: each token's weighted sum of its rows, added in fp32.

        The rows of dropped slots are never read, and may be left off.
        """
        y, token, slots = self._as_rows("y", y), self.token, self.token.shape[0]
        if y.shape[0] > slots:
            raise ValueError(f"y must have at most {slots} rows, one a slot, got {y.shape[0]}")
        if y.shape[0] < slots:
            arguments.check_room(y.shape[0], self.group_sizes)
            token = token[: y.shape[0]]
        if top_k_weights is not None:
            top_k_weights = arguments.as_router_weights(
                "top_k_weights", top_k_weights, self.row, y.dtype
            )
        return routing.combine(y, top_k_weights, token, self.row, self.backend)

    def _as_rows(self, name: str, rows: Tensor) -> Tensor:
        rows = arguments.as_float(name, rows, autocast=False)
        arguments.check_rows(name, rows)
        arguments.check_device(name, rows, self.row.device)
        return rows


@replayed
def route(top_k_index: Tensor, num_experts: int, *, backend: str | None = None) -> Routing:
    """Sorts the slots of `top_k_index` `[T,k]` by expert, on its device.

    An id of -1 or `num_experts` drops its slot.
    """
    arguments.check_ids("top_k_index", top_k_index)
    arguments.check_backend(backend)
    if not isinstance(num_experts, Integral) or not 1 <= num_experts <= MAX_GROUPS:
        raise ValueError(f"num_experts must be from 1 to {MAX_GROUPS}, got {num_experts!r}")
    slots = top_k_index.numel()
    sizes, token, row, _ = sort_slots(top_k_index, None, int(num_experts), slots, backend)
    return Routing(sizes, token, row, backend)
