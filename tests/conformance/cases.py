"""One way to call every entry point, so that each promise is tested once on all of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F

import moe_gemm
from moe_gemm import ops
from tests.support import checks, inputs, oracles
from tests.support.machine import DEVICE

PRODUCTS = ("stacked", "padded", "list", "cat", "linear")
LAYERS = ("grouped_mlp", "moe_experts", "route")
FUNCTIONS = PRODUCTS + LAYERS
ENTRIES = (*FUNCTIONS, "ops")
SIZES = [37, 0, 70, 5]


@dataclass
class Case:
    """`call` and `oracle` take `routing`, a tensor of sizes or ids, and then `tensors` by name."""

    call: Callable
    oracle: Callable
    routing: torch.Tensor
    tensors: dict
    dy: torch.Tensor
    exact: bool = False

    @property
    def weights(self):
        return [name for name in self.tensors if name.startswith("weight") or name.endswith("proj")]

    def forward(self, **tensors):
        return self.call(self.routing, **(self.tensors | tensors))

    def leaves(self):
        return {name: tensor.detach().requires_grad_() for name, tensor in self.tensors.items()}

    def run(self, frozen=()):
        return checks.evaluate(self.forward, self.tensors, self.dy, frozen=frozen)

    def expected(self):
        oracle = partial(self.oracle, self.routing)
        return checks.evaluate(oracle, self.tensors, self.dy, dtype=torch.float64)

    def check(self, frozen=()):
        """Compares the output and every gradient with float64, on dirty memory."""
        check = checks.check_exact if self.exact else checks.check_accurate
        oracle = partial(self.oracle, self.routing)
        return check(self.forward, oracle, self.tensors, self.dy, frozen=frozen)

    def with_quantized(self, quantize):
        """The same case with frozen weights; the oracle reads them dequantized."""
        weights = {name: quantize(self.tensors[name]) for name in self.weights}

        def call(routing, **tensors):
            return self.call(routing, **weights, **tensors)

        def oracle(routing, **tensors):
            dtype = next(iter(tensors.values())).dtype
            wide = {name: weight.dequantize(dtype) for name, weight in weights.items()}
            return self.oracle(routing, **wide, **tensors)

        rest = {name: tensor for name, tensor in self.tensors.items() if name not in weights}
        return replace(self, call=call, oracle=oracle, tensors=rest, exact=False)


def build(entry, dtype, sizes=SIZES, n=64, k=96, *, tail=3, bias=True, make=None, **options):
    """A case with `sizes` rows in its groups and `tail` in none, which hold NaN where they can.

    In a layer, k is the hidden size and n the intermediate size. A product's values come from
    `make`, by default small integers. `options` go to the entry point.
    """
    if entry in LAYERS:
        return _layer(entry, dtype, sizes, n, k, tail, bias, **options)
    tail = tail if entry in ("stacked", "padded", "ops") else 0
    bias = bias and entry != "ops"
    tensors, dy = inputs.linear_inputs(
        sizes, n, k, dtype, tail=tail, bias=bias, make=make or inputs.integers
    )
    case = Case(_stacked, _stacked_oracle, inputs.counts(sizes), tensors, dy, exact=make is None)
    if entry == "padded":
        case = _as_padded(case, sizes, max(sizes) + tail)
    elif entry in ("list", "cat", "linear"):
        case = _as_list(case, sizes, entry)
    elif entry == "ops":
        case = replace(case, call=_through_ops)
    return replace(case, call=partial(case.call, **options))


def _stacked(sizes, x, weight, bias=None, **options):
    return moe_gemm.grouped_linear(x, weight, sizes, bias, **options)


def _stacked_oracle(sizes, **tensors):
    return oracles.grouped_linear(sizes=sizes.tolist(), **tensors)


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, sizes, options):
        ctx.save_for_backward(x, weight, sizes)
        ctx.options = options
        return ops.fprop(x, weight, sizes, **options)

    @staticmethod
    def backward(ctx, dy):
        x, weight, sizes = ctx.saved_tensors
        dx = ops.dgrad(dy, weight, sizes, **ctx.options)
        return dx, ops.wgrad(dy, x, sizes, **ctx.options), None, None


def _through_ops(sizes, x, weight, **options):
    return _Products.apply(x, weight, sizes, options)


def _as_padded(case, sizes, slab):
    def padded(rows):
        parts = rows[: sum(sizes)].split(sizes)
        return torch.cat([F.pad(p, (0, 0, 0, slab - len(p)), value=torch.nan) for p in parts])

    def call(valid_rows, x, weight, bias=None, **options):
        y = moe_gemm.grouped_linear_padded(x, weight, valid_rows, bias, **options)
        assert y.shape[:2] == x.shape[:2]
        return y.flatten(0, 1)

    def oracle(valid_rows, x, weight, bias=None):
        slabs = []
        for g, rows in enumerate(valid_rows.tolist()):
            one = None if bias is None else bias[g, None]
            slabs.append(oracles.grouped_linear(x[g], weight[g, None], [rows], one))
        return torch.cat(slabs)

    x = padded(case.tensors["x"]).unflatten(0, (len(sizes), slab))
    tensors = case.tensors | {"x": x}
    return replace(case, call=call, oracle=oracle, tensors=tensors, dy=padded(case.dy))


def _as_list(case, sizes, entry):
    """Gives each group tensors of its own, named x0, weight0, bias0 and so on."""
    groups = range(len(sizes))
    parts = case.tensors | {"x": case.tensors["x"].split(sizes)}
    # In reverse, so that a later group does not always have a higher address.
    tensors = {f"{name}{g}": parts[name][g].clone() for name in parts for g in reversed(groups)}

    def lists(named):
        return [[named.get(f"{name}{g}") for g in groups] for name in ("x", "weight", "bias")]

    def call(_, **named):
        options = {name: value for name, value in named.items() if name not in tensors}
        xs, weights, biases = lists(named)
        if entry == "linear":
            ys = [moe_gemm.linear(xs[g], weights[g], biases[g], **options) for g in groups]
            return torch.cat(ys)
        biases = None if biases[0] is None else biases
        y = moe_gemm.grouped_linear_list(xs, weights, biases=biases, cat=entry == "cat", **options)
        return y if entry == "cat" else torch.cat(y)

    def oracle(_, **named):
        return torch.cat(list(map(F.linear, *lists(named))))

    return replace(case, call=call, oracle=oracle, tensors=tensors)


def index_with(sizes, dropped, k=2):
    """Random `[T,k]` ids with these counts, and at least `dropped` dropped slots."""
    dropped += -(sum(sizes) + dropped) % k
    ids = torch.tensor([*range(len(sizes)), len(sizes), -1])
    ids = ids.repeat_interleave(torch.tensor([*sizes, dropped - dropped // 2, dropped // 2]))
    return ids[torch.randperm(len(ids))].view(-1, k).to(DEVICE)


def _grouped_mlp(sizes, x, gate_up_proj, down_proj, **options):
    return moe_gemm.grouped_mlp(x, gate_up_proj, down_proj, sizes, **options)


def moe_experts(index, x, gate_up_proj, down_proj, top_k_weights, **options):
    return moe_gemm.moe_experts(x, gate_up_proj, down_proj, index, top_k_weights, **options)


def _routed(index, x, gate_up_proj, down_proj, top_k_weights, **options):
    routing = moe_gemm.route(index, down_proj.shape[0], backend=options.get("backend"))
    y = _grouped_mlp(routing.group_sizes, routing.dispatch(x), gate_up_proj, down_proj, **options)
    return routing.combine(y, top_k_weights)


def _layer(entry, dtype, sizes, inner, hidden, tail, bias, activation="swiglu", std=1, **options):
    values = {"gated": activation in oracles.GATED, "bias": bias, "std": std}
    if entry == "grouped_mlp":
        used, call, routing = sum(sizes), _grouped_mlp, inputs.counts(sizes)
        tensors, dy = inputs.mlp_inputs(used + tail, len(sizes), hidden, inner, dtype, **values)
        tensors["x"][used:] = dy[used:] = torch.nan

        def oracle(sizes, **tensors):
            return oracles.grouped_mlp(sizes=sizes.tolist(), **tensors)
    else:
        call, routing = _routed if entry == "route" else moe_experts, index_with(sizes, tail)
        tensors, dy = inputs.expert_inputs(routing, len(sizes), hidden, inner, dtype, **values)

        def oracle(index, **tensors):
            return oracles.moe_experts(top_k_index=index, **tensors)

    call = partial(call, activation=activation, **options)
    return Case(call, partial(oracle, activation=activation), routing, tensors, dy)
