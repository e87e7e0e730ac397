"""Bad input gets an error that names the argument, what was expected and what came."""

import re

import pytest
import torch

import moe_gemm
from moe_gemm import Activation, ops
from moe_gemm.kernels.contract import MAX_DIMENSION, MAX_GROUPS
from moe_gemm.operators.replay import PLAIN_CALLS
from tests.conformance import cases
from tests.support import machine


def ones(*shape, dtype=torch.bfloat16, device=machine.DEVICE):
    """Takes no memory, whatever the shape."""
    return torch.ones((), dtype=dtype, device=device).expand(shape)


def valid_call(name):
    """A function and good arguments for it: 12 rows, 3 groups, K = 16 and N = 24."""
    x, dy, weight, sizes = ones(12, 16), ones(12, 24), ones(3, 24, 16), {"group_sizes": [4, 4, 4]}
    layer = {"x": x, "gate_up_proj": ones(3, 48, 16), "down_proj": ones(3, 16, 24)}
    index = ones(12, 2, dtype=torch.int64)
    arguments = {
        "grouped_linear": {"x": x, "weight": weight, **sizes},
        "grouped_linear_padded": {"x": ones(3, 4, 16), "weight": weight, "valid_rows": [4, 0, 1]},
        "grouped_linear_list": {"xs": [x, x], "weights": [weight[0], weight[1]]},
        "linear": {"x": x, "weight": weight[0]},
        "grouped_mlp": layer | sizes,
        "moe_experts": layer | {"top_k_index": index, "top_k_weights": ones(12, 2)},
        "route": {"top_k_index": index, "num_experts": 3},
        "fprop": {"x": x, "weight": weight, **sizes},
        "dgrad": {"dy": dy, "weight": weight, **sizes},
        "wgrad": {"dy": dy, "x": x, **sizes},
    }[name]
    return getattr(ops if name in ops.__all__ else moe_gemm, name), arguments


def assert_refused(name, changes, words, error=ValueError):
    """The message names the first argument changed, then has the words in order."""
    function, arguments = valid_call(name)
    with pytest.raises(error, match=".*".join(map(re.escape, [next(iter(changes)), *words]))):
        function(**arguments | changes)


def table(*rows):
    ids = [f"{name}-{'-'.join(changes)}-{words[-1]}" for name, changes, words in rows]
    return pytest.mark.parametrize(("name", "changes", "words"), rows, ids=ids)


TAKE_SIZES = ["grouped_linear", "grouped_mlp", "fprop", "dgrad", "wgrad"]
TAKE_OPTIONS = [
    *TAKE_SIZES,
    "grouped_linear_padded",
    "grouped_linear_list",
    "linear",
    "moe_experts",
]


@pytest.mark.parametrize("size", [2**70, -(2**70), None, "4"])
def test_sizes_that_make_no_tensor(size):
    assert_refused("grouped_linear", {"group_sizes": [size, 0, 0]}, ["int64", str(size)])


@pytest.mark.parametrize("container", [list, torch.tensor], ids=["list", "host tensor"])
@pytest.mark.parametrize("name", TAKE_SIZES)
def test_bad_sizes_on_the_host(backend, name, container):
    for sizes, words in [
        ([4, 8, 12], ["12 rows", "24", "offsets"]),
        ([4, -1, 4], ["negative", "-1"]),
        ([2**32, 1, 1], ["12 rows", str(2**32 + 2)]),
    ]:
        assert_refused(name, {"group_sizes": container(sizes), "backend": backend}, words)


@pytest.mark.parametrize("name", TAKE_OPTIONS)
def test_bad_options(name):
    assert_refused(name, {"num_sms": 0}, ["positive", "0"])
    assert_refused(name, {"precision": "fp4"}, ["fp8", "fp4"])
    assert_refused(name, {"backend": "cublas"}, ["cutlass", "cublas"])


@table(
    ("grouped_linear", {"x": ones(12, 17)}, ["16", "17"]),
    ("grouped_linear", {"x": ones(3, 4, 16)}, ["2-D", "[3, 4, 16]"]),
    ("grouped_linear", {"weight": ones(24, 16)}, ["3-D", "[24, 16]"]),
    ("grouped_linear", {"weight": ones(3, 24, 16, device="meta")}, ["device", "meta"]),
    ("grouped_linear", {"bias": ones(24)}, ["[3, 24]", "[24]"]),
    ("grouped_linear", {"group_sizes": [6, 6]}, ["[3]", "[2]"]),
    ("grouped_linear", {"group_sizes": None}, ["offsets", "neither"]),
    ("grouped_linear", {"offsets": [4, 8, 12]}, ["both"]),
    ("grouped_linear", {"offsets": [4, 3, 12], "group_sizes": None}, ["decrease", "3"]),
    ("grouped_linear", {"offsets": [4, 8, 13], "group_sizes": None}, ["12", "13"]),
    ("grouped_linear_padded", {"x": ones(2, 4, 16)}, ["3", "[2, 4, 16]"]),
    ("grouped_linear_padded", {"valid_rows": [1, 5, 1]}, ["4", "5"]),
    ("grouped_linear_padded", {"valid_rows": [1, -2, 1]}, ["negative", "-2"]),
    ("grouped_linear_list", {"weights": [ones(24, 16)]}, ["2", "1"]),
    ("grouped_linear_list", {"xs": [ones(2, 16), ones(2, 17)]}, ["[1]", "16", "17"]),
    ("grouped_linear_list", {"weights": [ones(24, 16), ones(8, 16)], "cat": True}, ["24, 8"]),
    ("linear", {"weight": ones(3, 24, 16)}, ["2-D", "[3, 24, 16]"]),
    ("grouped_mlp", {"gate_up_proj": ones(3, 24, 16)}, ["48", "24"]),
    ("grouped_mlp", {"down_proj": ones(2, 16, 24)}, ["3", "2"]),
    ("moe_experts", {"activation": "swish"}, ["swiglu", "swish"]),
    ("moe_experts", {"activation": lambda h: h}, ["24", "48"]),
    ("moe_experts", {"gate_up_bias": ones(3, 24)}, ["[3, 48]", "[3, 24]"]),
    ("moe_experts", {"down_bias": ones(3, 24)}, ["[3, 16]", "[3, 24]"]),
    ("moe_experts", {"top_k_weights": ones(12, 3)}, ["[12, 2]", "[12, 3]"]),
    ("moe_experts", {"top_k_index": ones(11, 2, dtype=torch.int64)}, ["12", "11"]),
    ("route", {"top_k_index": ones(12, dtype=torch.int64)}, ["2-D", "[12]"]),
    ("route", {"num_experts": 0}, ["1", "0"]),
    ("moe_experts", {"activation": Activation("relu", gated=False, limit=6)}, ["no limit"]),
    ("moe_experts", {"activation": Activation("gelu", alpha=2)}, ["no alpha"]),
    ("fprop", {"out": ones(12, 16)}, ["[12, 24]", "[12, 16]"]),
    ("fprop", {"out": ones(12, 24)}, ["overlap"]),
    ("dgrad", {"dy": ones(12, 16)}, ["24", "16"]),
    ("wgrad", {"x": ones(11, 16)}, ["12", "11"]),
    ("wgrad", {"out": None, "accumulate": True}, ["accumulate", "None"]),
)
def test_bad_shapes_and_values(name, changes, words):
    assert_refused(name, changes, words)


@table(
    ("grouped_linear", {"x": ones(12, 16, dtype=torch.int32)}, ["float", "int32"]),
    ("grouped_linear", {"x": [[1.0]]}, ["tensor", "list"]),
    ("grouped_linear", {"x": ones(12, 16).to_sparse()}, ["dense", "sparse"]),
    ("moe_experts", {"activation": Activation("silu", alpha=ones())}, ["numbers", "tensor"]),
    ("grouped_linear", {"weight": ones(3, 24, 16).float()}, ["bfloat16", "float32"]),
    ("grouped_linear", {"bias": ones(3, 24).half()}, ["bfloat16", "float16"]),
    ("grouped_linear", {"group_sizes": ones(3).float()}, ["int32", "float32"]),
    ("grouped_linear", {"group_sizes": [4.0, 4.0, 4.0]}, ["int", "float"]),
    ("grouped_linear_list", {"xs": [ones(2, 16), ones(2, 16).half()]}, ["[1]", "float16"]),
    ("moe_experts", {"top_k_index": ones(12, 2)}, ["int64", "bfloat16"]),
    ("fprop", {"out": ones(12, 24).half()}, ["bfloat16", "float16"]),
    ("wgrad", {"out": ones(3, 24, 16), "accumulate": True}, ["float32", "bfloat16"]),
)
def test_bad_types(name, changes, words):
    assert_refused(name, changes, words, TypeError)


TOO_MANY, TOO_LONG = MAX_GROUPS + 1, MAX_DIMENSION + 1


@table(
    ("grouped_linear", {"weight": ones(TOO_MANY, 24, 16)}, [str(MAX_GROUPS), str(TOO_MANY)]),
    ("grouped_linear", {"x": ones(TOO_LONG, 16)}, [str(MAX_DIMENSION), str(TOO_LONG)]),
    ("grouped_linear", {"weight": ones(3, TOO_LONG, 16)}, [str(MAX_DIMENSION), str(TOO_LONG)]),
    ("wgrad", {"group_sizes": [0] * TOO_MANY}, [str(MAX_GROUPS), str(TOO_MANY)]),
    ("route", {"num_experts": TOO_MANY}, [str(MAX_GROUPS), str(TOO_MANY)]),
    ("route", {"top_k_index": ones(2**28, 8, dtype=torch.int32)}, [str(2**31)]),
)
def test_past_the_limits(name, changes, words):
    assert_refused(name, changes, words)


@pytest.mark.parametrize("backend", machine.sized(["reference"], machine.backends()[:-1]))
@pytest.mark.parametrize("entry", ["ops", "moe_experts"])
def test_the_most_groups_work(backend, entry):
    """Two groups with rows become the first and the last of MAX_GROUPS."""
    case = cases.build(entry, torch.bfloat16, [3, 5], 8, 16, tail=0, bias=False, backend=backend)
    call = case.call

    def spread(tensor):
        return torch.cat(
            (tensor[:1], tensor.new_zeros(MAX_GROUPS - 2, *tensor.shape[1:]), tensor[1:])
        )

    def call_spread(routing, **tensors):
        routing = spread(routing) if entry == "ops" else routing * (MAX_GROUPS - 1)
        return call(routing, **tensors | {name: spread(tensors[name]) for name in case.weights})

    case.call = call_spread
    case.check()


@pytest.mark.parametrize("bad_id", [-2, 4, 2**32])
@pytest.mark.parametrize("entry", cases.LAYERS[1:])
def test_unknown_experts_on_the_host(entry, bad_id):
    case = cases.build(entry, torch.bfloat16, [4, 4, 4])
    tensors = {name: tensor.cpu() for name, tensor in case.tensors.items()}
    index = case.routing.cpu()
    index[2, 1] = bad_id
    with pytest.raises(ValueError, match=f"top_k_index.*3.*{bad_id}"):
        case.call(index, **tensors)


@pytest.mark.parametrize("scale", [ones(3, 16).float(), ones(3, 24)], ids=["shape", "dtype"])
def test_bad_fp8_scales(scale):
    data = ones(3, 24, 16).to(torch.float8_e4m3fn)
    with pytest.raises((ValueError, TypeError), match=r"scale.*(\[3, 24\]|float32).*got"):
        moe_gemm.Fp8Weight(data, scale)


def test_a_refused_call_leaves_out_as_it_was():
    out = ones(3, 24, 16).float()
    assert_refused("wgrad", {"group_sizes": [4, 8, 12], "out": out}, ["24"])
    assert (out == 1).all()


@pytest.mark.parametrize("compiled", [False, True])
def test_out_may_lie_between_an_inputs_rows_but_not_on_them(compiled):
    def fprop(x, out):
        return ops.fprop(x, ones(3, 16, 16).contiguous(), [4, 4, 4], out=out)

    call = torch.compile(fprop, backend="eager", fullgraph=True) if compiled else fprop
    buffer = ones(13, 32).contiguous()
    x = buffer[:12, :16]
    for _ in range(PLAIN_CALLS + 2):
        assert (call(x, buffer[1:, 16:]) == 16).all()
    for out in x, buffer[1:, :16], buffer[:12, 8:24]:
        with pytest.raises(ValueError, match="out must not share memory"):
            call(x, out)
    assert (x == 1).all()


def test_a_named_back_end_that_cannot_serve_says_why():
    with pytest.raises(RuntimeError, match=r"cutlass.*cannot serve.*: \w"):
        cases.build("stacked", torch.float32, backend="cutlass").forward()


def test_the_environment_sets_the_default_back_end(monkeypatch):
    case = cases.build("stacked", torch.float32)
    case.forward()
    monkeypatch.setenv("MOE_GEMM_BACKEND", "cutlass")
    with pytest.raises(RuntimeError, match="cutlass.*cannot serve"):
        case.forward()
    case.forward(backend="reference")
