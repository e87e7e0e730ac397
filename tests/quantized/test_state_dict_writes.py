"""A state dict's tensors act as aliases of the module's, though INT4 data is in another order."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp

from moe_gemm import quantize_experts
from tests.quantized import models

HALF = torch.bfloat16
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def build(kind="experts"):
    return quantize_experts(models.layer(kind, HALF), "int4", group_size=32, progress=False)


def write(state, source):
    for key, tensor in source.state_dict().items():
        state[key].copy_(tensor)


def assert_alike(model, source):
    x = models.tokens(HALF)
    with torch.no_grad():
        assert torch.equal(model(x), source(x))


@pytest.mark.parametrize("kind", models.OURS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_distributed_checkpoint_loads_in_place(kind, mode, tmp_path):
    with mode():
        model, source = build(kind), build(kind)
        buffers = dict(model.named_buffers())
        dcp.save(source.state_dict(), checkpoint_id=tmp_path)
        dcp.load(model.state_dict(), checkpoint_id=tmp_path)
    # A CUDA graph would read these, with no call to the module.
    for name, buffer in source.named_buffers():
        assert torch.equal(buffers[name], buffer)
    assert_alike(model, source)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_every_write_to_a_kept_dict_is_used(mode):
    model = build()
    with mode():
        older = {key: tensor.detach() for key, tensor in model.state_dict().items()}
        newer = model.state_dict()
    for state in (older, newer, older, newer):  # the last calls are replayed
        source = build()
        with mode():
            write(state, source)
        assert_alike(model, source)


def reloaded(model):
    other = build()
    other.load_state_dict(model.state_dict())
    return other


@pytest.mark.parametrize("counted", [True, False])
@pytest.mark.parametrize(
    "use",
    [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), reloaded, lambda m: m.to(HALF)],
    ids=["deepcopy", "pickle", "state_dict", "to"],
)
def test_a_write_reaches_copies(use, counted):
    model, source = build(), build()
    state = model.state_dict()
    write(state if counted else {key: tensor.data for key, tensor in state.items()}, source)
    assert_alike(use(model), source)


def test_a_write_that_torch_does_not_count_lands_when_the_dict_is_dropped():
    model, source = build(), build()
    write({key: tensor.data for key, tensor in model.state_dict().items()}, source)
    assert_alike(model, source)


def test_a_kept_dict_follows_load_state_dict():
    model, source, other = build(), build(), build()
    state = model.state_dict()
    write(state, other)
    model.load_state_dict(source.state_dict())
    assert_alike(model, source)
    other.load_state_dict(state)
    assert_alike(other, source)
    source = build()
    write(state, source)
    assert_alike(model, source)


def test_an_assigned_weight_shares_nothing_with_the_dict():
    model, source = build("linear"), build("linear")
    state = source.state_dict()
    model.load_state_dict(state, assign=True)
    expected = model.experts.weight.quantized().dequantize()
    write(state, build("linear"))
    assert torch.equal(model.experts.weight.quantized().dequantize(), expected)


def test_neither_the_dict_nor_the_module_keeps_the_others_data():
    model = build("linear")
    packed, state = model.experts.weight, model.state_dict()
    plain = weakref.ref(packed._mirror._loan.plain)
    del state
    assert plain() is None

    state, buffer = model.state_dict(), weakref.ref(packed.data)
    del model, packed
    gc.collect()
    assert buffer() is None and type(state["experts.weight.data"]) is torch.Tensor


def test_a_write_reaches_a_traced_module():
    model = build()
    traced = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_alike(traced, model)
    state = model.state_dict()
    for source in (build(), build()):
        write(state, source)
        assert_alike(traced, source)


@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_a_state_dict_cannot_stand_in_for_the_buffers(format):
    """Its nibbles are in another order, and its FP8 values are not bytes."""
    model = quantize_experts(models.layer("experts"), format, group_size=32, progress=False)
    x, state = models.tokens(), model.state_dict()
    expected = model(x)
    with pytest.raises(RuntimeError, match="must be loaded by load_state_dict"):
        torch.func.functional_call(model, state, (x,))
    buffers = dict(model.named_buffers())
    assert torch.equal(torch.func.functional_call(model, buffers, (x,)), expected)


@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_accelerates_loader_is_stopped(format, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = quantize_experts(models.layer("experts"), format, group_size=32, progress=False)
    torch.save(model.state_dict(), tmp_path / "state.pt")
    with pytest.raises(ValueError, match='"format"'):
        accelerate.load_checkpoint_in_model(model, str(tmp_path / "state.pt"), {"": "cpu"})


def test_a_module_that_the_first_release_pickled_opens():
    model = quantize_experts(models.layer("experts"), "int4", group_size=32, progress=False)
    x, weight = models.tokens(), model.experts.down_proj
    expected = model(x)
    state = weight.__getstate__()
    state["_buffers"] = state["_buffers"] | {"format": weight.format.new_zeros(4)}
    opened = object.__new__(type(weight))
    opened.__setstate__(state)
    model.experts.down_proj = opened
    assert models.relative_error(model(x), expected) < 1e-5
