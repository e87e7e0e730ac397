"""Dispatch and composition, on stand-in back ends built on the reference."""

import warnings
from collections import OrderedDict
from functools import partial

import pytest
import torch

import moe_gemm
from moe_gemm.kernels import dispatch, reference, shortcuts
from moe_gemm.kernels.activation import ACTIVATIONS
from moe_gemm.kernels.contract import ActivateBackward, BuildError, Gemm, Launch, Wgrad
from tests.support.memory import dirty_memory
from tests.support.problems import PRODUCTS, Maker, assert_matches_reference

ALIGNABLE = [name for name in PRODUCTS if not name.startswith(("int4", "fp8_wgrad"))]


class Plain:
    """Serves only packed products with no fusion, and records what it runs."""

    def __init__(self):
        self.planned, self.ran = 0, []

    def unavailable(self, device):
        return None

    def plan(self, problem):
        self.planned += 1
        for field in ("gather", "dy_gather", "x_gather", "epilogue", "xs", "weights"):
            if getattr(problem, field, None) is not None:
                return f"no {field}"
        if problem.x.stride(1) != 1:
            return "no strides"
        return Launch(self.run, "plain")

    def run(self, problem):
        self.ran.append(problem)
        reference.plan(problem).run(problem)


@pytest.fixture
def plain(monkeypatch):
    """Takes the place of the back end named "ck"."""
    stand_in = Plain()
    monkeypatch.setattr(dispatch, "cache", OrderedDict())
    monkeypatch.setattr(dispatch, "_warned", set())
    monkeypatch.setattr(dispatch, "_load", lambda name: stand_in if name == "ck" else reference)
    return stand_in


def integers(*shape):
    return torch.randint(-3, 4, shape, dtype=torch.float32)


def with_gradients(function, *tensors):
    leaves = [t.detach().requires_grad_() for t in tensors]
    y = function(*leaves)
    return y, *torch.autograd.grad(y.square().sum(), leaves)


@pytest.mark.parametrize("precision", [None, "fp8"])
def test_a_layer_is_composed_from_plain_products(plain, precision):
    ids = torch.randint(-1, 4, (9, 2))
    tensors = [torch.randn(s) for s in ((9, 8), (3, 12, 8), (3, 8, 6), (9, 2), (3, 12), (3, 8))]

    def layer(backend):
        def call(x, gate_up, down, weights, gate_up_bias, down_bias):
            options = {"gate_up_bias": gate_up_bias, "down_bias": down_bias, "backend": backend}
            return moe_gemm.moe_experts(
                x, gate_up, down, ids, weights, precision=precision, **options
            )

        return with_gradients(call, *tensors)

    torch.testing.assert_close(layer("ck"), layer("reference"))
    assert len(plain.ran) == 6


def test_a_composed_epilogue_zeroes_the_tail(plain):
    h, out = torch.randn(6, 8), torch.full((6, 8), torch.nan)
    h[3:] = torch.nan
    epilogue = ActivateBackward(ACTIVATIONS["swiglu"], h, None, None, None)
    problem = Gemm(integers(6, 5), integers(2, 4, 5), torch.tensor([1, 2]), out, epilogue=epilogue)
    dispatch.run(problem, "ck")
    assert out[:3].isfinite().all()
    assert not out[3:].any()


def test_a_list_becomes_a_loop(plain):
    xs, weights = [integers(m, 8) for m in (3, 0, 5)], [integers(4, 8) for _ in range(3)]
    y = moe_gemm.grouped_linear_list(xs, weights, cat=True, backend="ck")
    assert torch.equal(y, torch.cat([x @ w.T for x, w in zip(xs, weights, strict=True)]))
    assert len(plain.ran) == 2


def test_strided_rows_are_packed(plain):
    x, weight = integers(5, 16)[:, ::2], integers(1, 4, 8)
    assert torch.equal(moe_gemm.ops.fprop(x, weight, [5], backend="ck"), x @ weight[0].T)
    assert moe_gemm.explain(x, weight, [5], backend="ck").description == "plain, packed copy"


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("sizes", [[15001, 0, 14998], None])
def test_a_long_reduction_is_split(plain, monkeypatch, sizes, accumulate):
    monkeypatch.setattr(dispatch, "_multiprocessors", lambda device: 132)
    dy, x, start = integers(30000, 3), integers(30000, 5), integers(3 if sizes else 1, 3, 5)
    sizes = sizes and torch.tensor(sizes)
    got, expected = start.clone(), start.clone()
    dispatch.run(Wgrad(dy, x, sizes, got, accumulate), "ck")
    dispatch.run(Wgrad(dy, x, sizes, expected, accumulate), "reference")
    assert torch.equal(got, expected)
    assert len(plain.ran[0].out) > 8 * len(got)


def test_a_reduction_that_fills_the_gpu_is_not_split():
    rows, out = torch.empty(65536, 1024, device="meta"), torch.empty(8, 1024, 1024, device="meta")
    assert shortcuts.reduction_parts(Wgrad(rows, rows, None, out), 132) == 1


@pytest.mark.parametrize(("n", "k"), [(46, 77), (48, 77), (40, 64), (46, 64)])
@pytest.mark.parametrize("family", ALIGNABLE)
def test_unaligned_products_run_on_aligned_copies(plain, monkeypatch, family, n, k):
    monkeypatch.setattr(shortcuts, "_MIN_ALIGNED_TERMS", 0)
    monkeypatch.setattr(shortcuts, "_MIN_ALIGNED_REUSE", 0)
    # A separate epilogue may leave anything in the rows of `h` and `a` that are in no group.
    tail = 0 if family.startswith(("up", "down")) else 5
    problem = PRODUCTS[family](Maker((70, 0, 3), tail, n, k, "cpu"))
    with dirty_memory():
        assert_matches_reference(partial(dispatch.run, backend="ck"), problem)
    (ran,) = plain.ran
    assert ran.x.stride(0) * ran.x.itemsize % 16 == 0
    assert ran.out.stride(-2) * ran.out.itemsize % 16 == 0


@pytest.mark.parametrize(
    ("rows", "k", "copied"), [(2048, 1023, True), (2048, 1024, False), (16, 8191, False)]
)
def test_only_large_unaligned_products_with_many_rows_are_copied(rows, k, copied):
    problem = Maker((rows,) * 8, 0, 4096, k, "meta").gemm()
    assert bool(shortcuts.find(problem, 132, cuts_groups=False)) == copied


def test_plans_are_cached_by_signature(plain):
    weight = integers(2, 4, 8)
    for x in (integers(5, 8), integers(5, 8), integers(41)[1:].view(5, 8)):
        moe_gemm.ops.fprop(x, weight, [2, 3], backend="ck")
    assert (plain.planned, len(plain.ran)) == (2, 3)


def test_a_full_cache_drops_only_its_oldest_plan(plain, monkeypatch):
    monkeypatch.setattr(dispatch, "_MAX_PLANS", 3)
    for rows in (1, 2, 3, 4, 2, 3, 4, 1):
        dispatch.run(Gemm(integers(rows, 8), integers(1, 4, 8), None, torch.empty(rows, 4)), "ck")
    assert (plain.planned, len(dispatch.cache)) == (5, 3)


def test_a_failed_build_warns_once_and_falls_back_unless_named(plain, monkeypatch):
    def fail(problem):
        raise BuildError("no compiler")

    plain.plan = fail
    x, weight = integers(5, 8), integers(1, 4, 8)
    with pytest.raises(BuildError, match="no compiler"):
        moe_gemm.ops.fprop(x, weight, [5], backend="ck")
    monkeypatch.setattr(dispatch, "_candidates", lambda problem, backend: ("ck", "reference"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (5, 4):
            assert torch.equal(moe_gemm.ops.fprop(x[:rows], weight, [rows]), x[:rows] @ weight[0].T)
    assert ["no compiler" in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_the_written_out_derivative_is_autograds(activation):
    h = (8 * torch.randn(5, 12, dtype=torch.float64)).requires_grad_()
    da = torch.randn_like(activation(h))
    (expected,) = torch.autograd.grad(activation(h), h, da)
    dh = torch.empty_like(expected)
    torch.testing.assert_close(activation.backward(h.detach(), da, dh), activation(h))
    torch.testing.assert_close(dh, expected)
