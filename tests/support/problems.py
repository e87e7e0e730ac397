"""One problem of each kernel family, at any size, and their comparison with the reference."""

from typing import NamedTuple

import torch

from moe_gemm.kernels import contract as c
from moe_gemm.kernels import int4, reference
from moe_gemm.kernels.activation import Activation

SWIGLU = Activation("silu")
GPT_OSS = Activation("silu", interleaved=True, alpha=1.702, limit=1.5, up_offset=1.0)
GELU = Activation("gelu", gated=False)


class Maker(NamedTuple):
    sizes: tuple[int, ...]
    tail: int
    n: int
    k: int
    device: str | torch.device
    dtype: torch.dtype = torch.bfloat16
    fp8: torch.dtype = torch.float8_e4m3fn

    @property
    def groups(self):
        return len(self.sizes)

    @property
    def rows(self):
        return sum(self.sizes) + self.tail

    def random(self, *shape, dtype=None, scale=1.0):
        if self.device == "meta":
            return self.blank(*shape, dtype=dtype)
        values = torch.randn(shape, device=self.device, dtype=torch.float32)
        return values.mul_(scale).to(dtype or self.dtype)

    def blank(self, *shape, dtype=None):
        return torch.full(shape, 7, device=self.device, dtype=dtype or self.dtype)

    def floats(self, *shape):
        return self.random(*shape, dtype=torch.float32).abs() + 0.5

    def indices(self, low, high, *shape, dtype=torch.int32):
        return torch.randint(low, high, shape, device=self.device, dtype=dtype)

    def counts(self):
        return torch.tensor(self.sizes, dtype=torch.int32, device=self.device)

    def gemm(self, transposed=False, dtype=None, **options):
        shape = (self.k, self.n) if transposed else (self.n, self.k)
        weight = self.random(self.groups, *shape, dtype=dtype, scale=self.k**-0.5)
        x, out = self.random(self.rows, self.k, dtype=dtype), self.blank(self.rows, self.n)
        return c.Gemm(x, weight.mT if transposed else weight, self.counts(), out, **options)

    def gather(self):
        return self.indices(0, max(self.rows // 8, 1), self.rows)

    def up(self, activation, **options):
        epilogue = c.Activate(activation, self.blank(self.rows, self.n))
        p = self.gemm(gather=self.gather(), epilogue=epilogue, **options)
        return p._replace(out=self.blank(self.rows, self.n // (1 + activation.gated)))

    def down_dgrad(self, activation):
        h = self.random(self.rows, self.n * (1 + activation.gated))
        dots = self.blank(self.rows, -(-self.n // c.DOT_SPAN), dtype=torch.float32)
        a = self.blank(self.rows, self.n)
        epilogue = c.ActivateBackward(activation, h, self.floats(self.rows), a, dots)
        p = self.gemm(transposed=True, gather=self.gather(), epilogue=epilogue)
        return p._replace(out=self.blank(*h.shape))

    def fp8_gemm(self, **options):
        scales = {
            "x_scale": self.floats(self.rows),
            "weight_scale": self.floats(self.groups, self.n),
        }
        return self.gemm(dtype=self.fp8, **scales, **options)

    def int4_gemm(self, shuffled, transposed, group_size=128):
        data = self.indices(0, 256, self.groups, self.n, -(-self.k // 2), dtype=torch.uint8)
        shuffled = shuffled and int4.can_shuffle(self.n, self.k)
        shape = (self.groups, -(-self.k // group_size), self.n)
        scale, zero = self.random(*shape, scale=0.01), self.random(*shape, scale=0.01)
        inner, outer = (self.n, self.k) if transposed else (self.k, self.n)
        x, out = self.random(self.rows, inner), self.blank(self.rows, outer)
        marks = c.Int4(scale, zero, group_size, shuffled, transposed)
        return c.Gemm(x, data, self.counts(), out, int4=marks)

    def wgrad(self, out_dtype=None, **options):
        dy, x = self.random(self.rows, self.n), self.random(self.rows, self.k)
        out = self.blank(self.groups, self.n, self.k, dtype=out_dtype)
        return c.Wgrad(dy, x, self.counts(), out, **options)

    def padded(self):
        return self._replace(
            sizes=tuple(s + -s % c.FP8_ROW_ALIGNMENT for s in self.sizes), tail=128
        )

    def fp8_wgrad(self, **options):
        m = self.padded()
        dy, x = (m.random(width, m.rows, dtype=m.fp8).T for width in (m.n, m.k))
        scales = {"dy_scale": m.floats(m.groups, m.n), "x_scale": m.floats(m.groups, m.k)}
        return c.Wgrad(dy, x, m.counts(), m.blank(m.groups, m.n, m.k), **scales, **options)

    def group_sum(self, **options):
        x, out = self.random(self.rows, self.n), self.blank(self.groups, self.n)
        return c.GroupSum(x, self.counts(), out, **options)

    def route(self, top_k=2, step=1):
        tokens = self.rows // top_k
        ids = self.indices(-1, self.groups + 1, tokens, step * top_k, dtype=torch.int64)
        weights = self.random(tokens, step * top_k)[:, :top_k]
        shapes = [(self.groups,), (tokens * top_k,), (tokens, top_k)]
        results = [self.blank(*shape, dtype=torch.int32) for shape in shapes]
        return c.Route(ids[:, ::step], *results, weights, self.floats(tokens * top_k))

    def combine(self, top_k=5):
        tokens = self.rows // top_k
        row = self.indices(-1, self.rows, tokens, top_k)
        y, out = self.random(self.rows, self.k), self.blank(tokens, self.k)
        return c.Combine(y, row, out, self.random(tokens, top_k))

    def sorted_slots(self, top_k=3):
        routed = self.route(top_k)
        if self.device != "meta":
            reference.plan(routed).run(routed)
        return routed

    def spread(self):
        routed = self.sorted_slots()
        x, y = self.random(len(routed.row), self.k), self.random(len(routed.token), self.k)
        dots = self.blank(*routed.row.shape)
        return c.Spread(x, routed.token, routed.row, self.blank(*y.shape), routed.weights, y, dots)

    def address(self, ranks=11, share=3, spare=2):
        ids = self.indices(-1 - spare, ranks * share + 1 + spare, 10 * self.rows, 9)
        shapes = (len(ids), ranks), (2 * ranks + 1,)
        return c.Address(ids, *(self.blank(*shape, dtype=torch.int32) for shape in shapes), share)

    def label(self):
        p = self.address(spare=0)
        row, token = self.blank(*p.destinations.shape, dtype=torch.int32), p.ids[:, 0].contiguous()
        if self.device != "meta":
            reference.plan(p).run(p)
            token = token.new_empty(int((p.destinations >= 0).sum()))
            routed = c.Route(p.destinations, token.new_empty(row.shape[1]), token, row)
            reference.plan(routed).run(routed)
        outs = (self.blank(len(token), 9, dtype=dtype) for dtype in (torch.int32, torch.float32))
        return c.Label(p.ids, self.random(*p.ids.shape), token, row, *outs, p.share)

    def router_grad(self, top_k=2):
        row = self.indices(-1, self.rows, self.rows // top_k, top_k)
        return c.RouterGrad(self.floats(self.rows, 17), row, self.blank(*row.shape))

    def quantize_rows(self, **options):
        x, out = self.random(self.rows, self.k), self.blank(self.rows, self.k, dtype=self.fp8)
        return c.QuantizeRows(x, out, self.blank(self.rows, dtype=torch.float32), **options)

    def quantize_columns(self, **options):
        out = self.blank(self.k, self.padded().rows, dtype=self.fp8).T
        scale = self.blank(self.groups, self.k, dtype=torch.float32)
        padded = self.blank(self.groups, dtype=torch.int32)
        x = self.random(self.rows, self.k)
        return c.QuantizeColumns(x, self.counts(), out, scale, padded, **options)

    def pointwise(self, backward):
        p = self._replace(k=8).down_dgrad(SWIGLU)
        if backward:
            return c.Pointwise(self.random(self.rows, self.n), p.out, p.epilogue)
        return c.Pointwise(p.epilogue.h, p.epilogue.a, c.Activate(SWIGLU, None))

    def transpose(self):
        x = self.indices(0, 256, self.groups, self.n, self.k, dtype=torch.uint8)
        return c.Transpose(x, self.blank(self.groups, self.k, self.n, dtype=torch.uint8).mT)

    def transpose_to_fp8(self):
        """Some values are too large for their scale."""
        x, scale = self.random(self.groups, self.k, self.n).mT, self.floats(self.groups, self.k)
        return c.Transpose(x, self.blank(*x.shape, dtype=self.fp8), scale / 256)


PRODUCTS = {
    "fprop": lambda m: m.gemm(),
    "dgrad": lambda m: m.gemm(transposed=True),
    "wgrad": lambda m: m.wgrad(),
    "wgrad_gathered": lambda m: m.wgrad(x_gather=m.gather()),
    "wgrad_accumulate": lambda m: m.wgrad(torch.float32, accumulate=True, dy_gather=m.gather()),
    "up_swiglu": lambda m: m.up(SWIGLU),
    "up_gpt_oss": lambda m: m.up(GPT_OSS, transposed=True, bias=m.random(m.groups, m.n)),
    "up_gelu": lambda m: m.up(GELU),
    "down_dgrad_swiglu": lambda m: m.down_dgrad(SWIGLU),
    "down_dgrad_gpt_oss": lambda m: m.down_dgrad(GPT_OSS),
    "fp32": lambda m: m._replace(dtype=torch.float32).gemm(),
    "fp8": lambda m: m.fp8_gemm(bias=m.random(m.groups, m.n)),
    "fp8_transposed": lambda m: m.fp8_gemm(transposed=True),
    "fp8_wgrad": lambda m: m.fp8_wgrad(),
    "int4": lambda m: m.int4_gemm(shuffled=False, transposed=False),
    "int4_shuffled": lambda m: m.int4_gemm(shuffled=True, transposed=False, group_size=32),
    "int4_dgrad": lambda m: m.int4_gemm(shuffled=True, transposed=True),
}
OTHERS = {
    "group_sum": lambda m: m.group_sum(gather=m.gather(), row_weights=m.floats(m.rows)),
    "route": lambda m: m.route(),
    "route_strided": lambda m: m.route(step=2),
    "combine": lambda m: m.combine(),
    "spread": lambda m: m.spread(),
    "address": lambda m: m.address(),
    "label": lambda m: m.label(),
    "router_grad": lambda m: m.router_grad(),
    "quantize_rows": lambda m: m.quantize_rows(),
    "quantize_rows_folded": lambda m: m.quantize_rows(
        limit=m.floats(1), sizes=m.counts(), gather=m.gather(), fold=m.floats(m.groups, m.k)
    ),
    "quantize_columns": lambda m: m.quantize_columns(),
    "activate": lambda m: m.pointwise(backward=False),
    "activate_backward": lambda m: m.pointwise(backward=True),
    "transpose": lambda m: m.transpose(),
    "transpose_to_fp8": lambda m: m.transpose_to_fp8(),
}
FAMILIES = PRODUCTS | OTHERS


def copied(value):
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, tuple) and not isinstance(value, Activation):
        return type(value)(*map(copied, value))
    return value


def tensors(problem):
    for name, value in problem._asdict().items():
        if isinstance(value, torch.Tensor):
            yield name, value
        elif isinstance(value, tuple):
            yield from tensors(value)


def assert_matches_reference(run, problem, tolerance32=1e-4):
    """Compares every tensor, so that a changed input or a stray write shows too."""
    expected = copied(problem)
    reference.plan(expected).run(expected)
    run(problem)
    for (name, got), (_, wanted) in zip(tensors(problem), tensors(expected), strict=True):
        tolerance = {2: 2 * torch.finfo(torch.bfloat16).eps, 4: tolerance32}.get(got.itemsize, 0)
        if name == "dots":  # the reference rounds the product first
            tolerance = 0.02
        if not got.is_floating_point():
            tolerance = 0
        is_fp8 = got.is_floating_point() and got.itemsize == 1
        got, wanted = got.float(), wanted.float()
        if is_fp8 and (got != wanted).sum() < got.numel() / 100:
            tolerance = 1 / 8  # on a GPU, the reference's scale may differ in its last bit
        typical = 2**-6 if is_fp8 else wanted.square().mean().sqrt()
        slack = tolerance * (wanted.abs() + typical)
        wrong = ~((got - wanted).abs() <= slack)
        assert not wrong.any(), (
            f"{name}: {wrong.sum()} wrong, first at {wrong.nonzero()[0].tolist()}"
        )
