"""One parallel layer against the float64 oracle."""

import copy
import gc
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from moe_gemm import GroupedLinear, MoEExperts, parallelize_experts
from tests.distributed.common import (
    EXPERTS,
    HIDDEN,
    INNER,
    TOP_K,
    assert_same,
    gradients,
    grid_mesh,
    mine,
    on_four,
    on_two,
    on_two_and_four,
    token_counts,
    whole,
    world_mesh,
)
from tests.support import inputs, oracles

ALL_TO_ALL = torch.ops._c10d_functional.all_to_all_single.default

ROUTINGS = {
    "skewed": lambda tokens: inputs.top_k_index(tokens, EXPERTS, TOP_K),
    "all to the first rank": lambda tokens: torch.randint(2, (tokens, TOP_K)),
    "all to the last expert": lambda tokens: torch.full((tokens, 1), EXPERTS - 1),
    "every expert": lambda tokens: inputs.top_k_index(tokens, EXPERTS, EXPERTS).int(),
    "some dropped": lambda tokens: torch.randint(-1, EXPERTS + 1, (TOP_K, tokens)).T,
    "all dropped": lambda tokens: torch.full((tokens, TOP_K), EXPERTS),
}


class Case:
    """A parallel layer and this rank's inputs, beside the oracle on everyone's."""

    def __init__(self, counts=None, routing="skewed", dtype=torch.float64, **options):
        self.counts = counts or token_counts()
        self.single = MoEExperts(EXPERTS, HIDDEN, INNER, bias=True, dtype=dtype)
        self.layer = parallelize_experts(copy.deepcopy(self.single), world_mesh(), **options)
        ids = ROUTINGS[routing](sum(self.counts))
        x, self.dy = torch.randn(2, len(ids), HIDDEN, dtype=dtype)
        weights = torch.rand(ids.shape, dtype=dtype)
        self.everyone = x.clone().requires_grad_(), ids, weights.clone().requires_grad_()
        self.x, self.ids, self.weights = (mine(t, self.counts) for t in (x, ids, weights))
        self.inputs = self.x.requires_grad_(), self.ids, self.weights.requires_grad_()

    def oracle(self):
        x, ids, weights = self.everyone
        parameters = dict(self.single.named_parameters())
        return oracles.moe_experts(x, top_k_index=ids, top_k_weights=weights, **parameters)

    def check(self, function=None, divisor=None, **tolerance):
        y, expected = (function or self.layer)(*self.inputs), self.oracle()
        y.backward(mine(self.dy, self.counts).to(y.dtype))
        expected.backward(self.dy)
        torch.testing.assert_close(y.to(expected.dtype), mine(expected, self.counts), **tolerance)
        self.check_gradients(divisor or len(self.counts), **tolerance)
        return y

    def check_gradients(self, divisor, **tolerance):
        for ours, all_ranks in zip(self.inputs, self.everyone, strict=True):
            expected = mine(all_ranks.grad, self.counts) if ours.requires_grad else None
            torch.testing.assert_close(ours.grad, expected, **tolerance)
        actual = gradients(self.layer)
        expected = {name: gradients(self.single)[name] / divisor for name in actual}
        assert_same(actual, expected, **tolerance)


class Traffic(TorchDispatchMode):
    """Counts collectives, and lists the shapes that all-to-all sends."""

    def __init__(self):
        super().__init__()
        self.calls, self.sent = Counter(), []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "c10d" in func.namespace and "wait" not in func.__name__:
            self.calls[func.overloadpacket.__name__] += 1
        if func is ALL_TO_ALL:
            self.sent.append(tuple(args[0].shape))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("routing", ROUTINGS)
@on_two_and_four
def test_output_and_gradients_equal_one_process(ranks, routing):
    Case(routing=routing).check()


@pytest.mark.parametrize("routing", ["skewed", "all to the first rank"])
@on_two_and_four
def test_ranks_without_tokens(ranks, routing):
    for counts in (token_counts(empty=0), token_counts(empty=1), [0] * ranks):
        Case(counts, routing).check()


@on_two
def test_a_rank_whose_inputs_need_no_gradient_still_returns_the_others(ranks):
    case = Case(token_counts(empty=1))
    if dist.get_rank() == 1:
        case.x.requires_grad_(False)
        case.weights.requires_grad_(False)
    case.check()


@pytest.mark.parametrize("frozen", ["x", "weights", "layer"])
@on_two
def test_gradients_that_nobody_needs_do_not_travel(ranks, frozen):
    case = Case()
    getattr(case, frozen).requires_grad_(False)
    y = case.layer(*case.inputs)
    with Traffic() as traffic:
        y.backward(mine(case.dy, case.counts))
    widths = {"x": [HIDDEN, TOP_K], "weights": [HIDDEN, HIDDEN]}
    assert [w for _, w in traffic.sent] == widths.get(frozen, [HIDDEN, HIDDEN, TOP_K])
    case.oracle().backward(case.dy)
    case.check_gradients(ranks)


@on_two_and_four
def test_a_token_travels_once_to_each_of_its_ranks(ranks):
    case = Case([40] * ranks)
    with Traffic() as traffic:
        case.layer(*case.inputs)
    rows = sum(len(set(owners)) for owners in (case.ids // (EXPERTS // ranks)).tolist())
    assert rows < case.ids.numel()
    content = (HIDDEN + TOP_K) * case.x.itemsize + 4 * TOP_K
    assert traffic.sent[0] == (rows, content + -content % 128)
    assert traffic.calls == {"all_gather_into_tensor": 1, "all_to_all_single": 2}


@on_four
def test_nothing_is_saved_for_the_slots_of_other_ranks(ranks):
    case = Case()
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: shapes.append(tensor.shape) or tensor, lambda tensor: tensor
    ):
        case.layer(*case.inputs)
    slots = (case.everyone[1] // (EXPERTS // ranks) == dist.get_rank()).sum()
    assert [shape[0] for shape in shapes if shape[1:] == (2 * INNER,) and shape[0] != 2] == [slots]


@on_two
def test_summed_gradients(ranks):
    Case(average_gradients=False).check(divisor=1)


@on_two
def test_second_derivatives(ranks):
    def penalise(y, x):
        (dx,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        dx.square().sum().backward()

    case = Case(average_gradients=False)
    penalise(case.layer(*case.inputs), case.x)
    penalise(case.oracle(), case.everyone[0])
    case.check_gradients(divisor=1)

    case = Case()
    with pytest.raises(RuntimeError, match="average_gradients=False"):
        penalise(case.layer(*case.inputs), case.x)


@on_two
def test_autocast_sends_16_bits(ranks):
    case = Case(dtype=torch.float32)
    sent = []

    class Dtypes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is ALL_TO_ALL:
                sent.append(args[0].shape[1] * args[0].itemsize)
            return func(*args, **(kwargs or {}))

    def forward(*tensors):
        with torch.autocast("cpu", torch.bfloat16), Dtypes():
            return case.layer(*tensors)

    with mock.patch("moe_gemm.operators.ranks._LINE_BYTES", 1):  # padding would hide wider rows
        assert case.check(forward, rtol=0.03, atol=0.03).dtype == torch.bfloat16
    assert sent == [2 * HIDDEN + 8 * TOP_K, 2 * HIDDEN]


@pytest.mark.parametrize("kind", ["plain", "reentrant", "selective"])
@on_two
def test_activation_checkpointing(ranks, kind):
    options = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        options["context_fn"] = lambda: create_selective_checkpoint_contexts([ALL_TO_ALL])
    case = Case(token_counts(empty=1), "all to the first rank")
    case.check(lambda *tensors: checkpoint(case.layer, *tensors, **options))


@on_two
def test_inside_a_compiled_function(ranks):
    case = Case()

    def model(x, ids, weights):
        return case.layer(2 * x / 2, ids, weights).clone()

    case.check(torch.compile(model, backend="aot_eager"))


@on_two
def test_inference_and_copies(ranks):
    case = Case()
    twin = copy.deepcopy(case.layer)
    with torch.no_grad():
        case.layer.down_proj.zero_()
        expected = mine(case.oracle(), case.counts)
    del case.layer
    gc.collect()
    with torch.inference_mode():
        torch.testing.assert_close(twin(*case.inputs), expected)


@on_two
def test_one_experts_nan_reaches_only_its_tokens(ranks):
    case = Case()
    with torch.no_grad():
        if dist.get_rank() == 0:
            case.layer.down_proj.to_local()[1] = torch.nan
        y = case.layer(*case.inputs)
    assert torch.equal(y.isnan().any(1), (case.ids == 1).any(1))


@on_two
def test_shards_come_from_the_first_rank_and_free_the_rest(ranks):
    first = MoEExperts(EXPERTS, HIDDEN, INNER)
    layer = copy.deepcopy(first) if dist.get_rank() == 0 else MoEExperts(EXPERTS, HIDDEN, INNER)
    assert parallelize_experts(layer, world_mesh()) is layer
    assert torch.equal(whole(layer.down_proj), first.down_proj)
    assert layer.down_proj.to_local().untyped_storage().nbytes() == first.down_proj.nbytes / ranks


@pytest.mark.parametrize("bad_id", [-2, EXPERTS + 1, 2**40])
@on_two
def test_one_ranks_bad_id_raises_on_all(ranks, bad_id):
    case = Case()
    ids = case.ids.clone()
    if dist.get_rank() == 1:
        ids[2, 1] = bad_id
    with pytest.raises(ValueError, match=r"top_k_index must hold ids .* ranks \[1\]"):
        case.layer(case.x, ids, case.weights)
    case.check()


@on_two
def test_ranks_that_disagree_raise_on_all(ranks):
    case = Case()
    k = 1 + dist.get_rank()
    with pytest.raises(ValueError, match="all ranks must call the experts alike"):
        case.layer(case.x, case.ids[:, :k], case.weights[:, :k])
    with torch.set_grad_enabled(k == 1), pytest.raises(ValueError, match="grad mode"):
        case.layer(*case.inputs)
    case.check()


@on_two
def test_bad_tokens_are_refused_before_any_collective(ranks):
    case = Case()
    x, ids, weights = case.inputs
    calls = [
        ("top_k_index", (x, ids[1:], weights[1:])),
        ("top_k_index", (x, ids.double(), weights)),
        ("top_k_weights", (x, ids, weights[:, 1:])),
        ("x must be on", tuple(tensor.to("meta") for tensor in case.inputs)),
    ]
    for message, arguments in calls:
        with Traffic() as traffic, pytest.raises((TypeError, ValueError), match=message):
            case.layer(*arguments)
        assert not traffic.calls


@on_four
def test_bad_models_are_refused_before_any_collective_or_change(ranks):
    def experts(count=EXPERTS, **options):
        return MoEExperts(count, HIDDEN, INNER, **options)

    mesh = world_mesh()
    cases = [
        (r"4 ranks for the 6 experts of module\.1", experts(6), mesh),
        ("sharded already", parallelize_experts(experts(), mesh), mesh),
        ("sharded already", fully_shard(experts(), mesh=mesh), mesh),
        ("got activation.weight", experts(activation=nn.PReLU(), gated=False), mesh),
        (r"one dimension, such as mesh\['ep'\], got shape \[2, 2\]", experts(), grid_mesh(2)),
        ("must be a DeviceMesh", experts(), dist.group.WORLD),
    ]
    for message, second, device_mesh in cases:
        model = nn.Sequential(experts(), second)
        with Traffic() as traffic, pytest.raises((TypeError, ValueError), match=message):
            parallelize_experts(model, device_mesh)
        assert not traffic.calls
        assert type(model[0].down_proj) is nn.Parameter
    with pytest.raises(ValueError, match="GroupedLinear has no routing"):
        parallelize_experts(GroupedLinear(EXPERTS, HIDDEN, INNER), mesh)
