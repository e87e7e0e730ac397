"""`quantize_experts`, and the checkpoints of the modules that it converts."""

import copy
import io
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, load_file, save
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

from moe_gemm import GroupedLinear, quantize_experts
from moe_gemm.kernels import int4
from tests.quantized import models

FORMATS = ["fp8", "int4"]
HALF = torch.bfloat16
FIXTURE = Path(__file__).with_name("format_v1.safetensors")


def converted(model, format, **options):
    return quantize_experts(model, format, **{"group_size": 32, "progress": False} | options)


def two_layers():
    return nn.Sequential(models.layer("experts", HALF), models.layer("experts", HALF))


def snapshot(model):
    return {
        key: (tensor.dtype, tensor.cpu().contiguous().view(torch.uint8).tolist())
        for key, tensor in model.state_dict().items()
    }


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", models.OURS + models.THEIRS)
def test_converted_experts_compute_with_the_dequantized_weights(kind, format):
    model, x = models.layer(kind, HALF), models.tokens(HALF)
    expected = models.output_and_input_gradient(
        models.dequantized(model, format).float(), x.float()
    )
    assert converted(model, format) is model
    assert not models.stacked_weights(model)
    # FP8 rounds the activations and gradients too.
    tolerance = {"int4": 0.02, "fp8": 0.12}[format]
    for actual, exact in zip(models.output_and_input_gradient(model, x), expected, strict=True):
        assert models.relative_error(actual, exact) < tolerance
    assert all(bias.grad.any() for bias in model.parameters())


def test_a_converted_transformers_model_generates(device):
    model = models.causal_lm("qwen3_moe")
    prompt = torch.tensor([[1, 2, 3]], device=device)
    options = {"max_new_tokens": 4, "do_sample": False}
    expected = models.dequantized(model, "int4").generate(prompt, **options)
    assert torch.equal(converted(model, "int4").generate(prompt, **options), expected)


def test_each_weight_is_freed_and_progress_is_shown(capsys):
    model = two_layers()
    weight = weakref.ref(model[0].experts.down_proj)
    converted(model, "int4", progress=True)
    assert weight() is None
    assert "2/2" in capsys.readouterr().err


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_non_finite_weight_is_named_before_any_layer_changes(value):
    model = two_layers()
    model[1].experts.down_proj.data[2, 3, 4] = value
    before = snapshot(model)
    with pytest.raises(ValueError, match="1.experts.down_proj must be finite"):
        converted(model, "int4")
    assert snapshot(model) == before


def test_models_that_cannot_be_converted():
    with pytest.raises(ValueError, match="Linear has none"):
        converted(nn.Linear(4, 4), "int4")
    with pytest.raises(ValueError, match="already quantized"):
        converted(converted(two_layers(), "int4"), "fp8")
    with pytest.raises(TypeError, match="gate_up_proj must be a plain"):
        converted(two_layers().to(torch.float8_e4m3fn), "int4")
    with pytest.raises(ValueError, match="parameters of its own"):
        converted(nn.utils.parametrizations.weight_norm(GroupedLinear(2, 4, 4)), "int4")


def test_a_layer_without_values_is_named_before_any_layer_changes(device):
    model = two_layers()
    model[1].to("meta")
    with pytest.raises(ValueError, match="1.experts.gate_up_proj is on the meta device"):
        converted(model, "int4", device=device)
    assert len(models.stacked_weights(model)) == 4


def test_offloaded_experts_are_refused(device):
    model = pytest.importorskip("accelerate").cpu_offload(models.layer("gpt_oss"), device)
    with pytest.raises(ValueError, match="experts.gate_up_proj must be in memory"):
        converted(model, "int4")


def test_experts_that_peft_wraps_are_refused():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
    with pytest.raises(ValueError, match="PEFT's target_parameters"):
        converted(peft.get_peft_model(models.layer("qwen3_moe"), config), "int4")


@pytest.mark.parametrize("kind", models.OURS)
def test_quantized_weights_cannot_be_initialised(kind):
    with pytest.raises(ValueError, match="must be in full precision to be initialised"):
        converted(models.layer(kind), "int4").experts.reset_parameters()


@pytest.mark.parametrize("format", FORMATS)
def test_casts_and_copies_leave_the_packed_weights_intact(format):
    model, x = converted(two_layers(), format), models.tokens(HALF)
    packed, expected = model[0].experts.down_proj, model(x)
    before = snapshot(packed)
    for cast in (model.float, model.double, model.half, lambda: model.type(torch.float32)):
        cast()
        assert snapshot(packed) == before
        assert packed.dtype == model[0].experts.down_bias.dtype
    model.to(HALF)
    for clone in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(clone(x), expected)
    assert model.to("meta", torch.float16)[0].experts.down_proj.scale.is_meta


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_a_model_on_the_cpu_is_converted_on_the_gpu_and_moves_intact(format):
    model = two_layers()
    expected = snapshot(converted(copy.deepcopy(model), format))
    converted(model.cpu(), format, device="cuda")
    assert model[0].experts.down_proj.device.type == "cuda"
    assert snapshot(model) == snapshot(model.cpu()) == snapshot(model.cuda()) == expected


def through_torch(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("store", [through_torch, lambda state: load(save(state))])
@pytest.mark.parametrize("kind", ["experts", "gpt_oss"])
@pytest.mark.parametrize("meta", [False, True])
def test_checkpoints_round_trip_exactly(format, store, kind, meta, device):
    source, x = converted(models.layer(kind, HALF), format), models.tokens(HALF)
    target = converted(models.layer(kind, HALF).to("meta" if meta else device), format)
    target.load_state_dict(store(source.state_dict()), assign=meta)
    assert snapshot(target) == snapshot(source)
    assert torch.equal(target.to(device)(x), source(x))


def test_checkpoints_hold_the_plain_order_and_load_in_place():
    model = converted(two_layers(), "int4")
    packed, state = model[0].experts.down_proj, model.state_dict()
    assert packed.shuffled
    assert torch.equal(state["0.experts.down_proj.data"], int4.unshuffle(packed.data).cpu())
    assert state["0.experts.down_proj.format"].tolist() == [1, 4, 32, models.INNER]
    address = packed.data.data_ptr()
    model.load_state_dict(state)
    assert packed.shuffled and packed.data.data_ptr() == address


@pytest.mark.parametrize("zipped", [True, False])
def test_a_saved_module_holds_the_plain_order(zipped):
    model, file = converted(models.layer("linear", HALF), "int4"), io.BytesIO()
    torch.save(model, file, _use_new_zipfile_serialization=zipped)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(loaded.experts.weight.data, int4.unshuffle(model.experts.weight.data))
    assert copy.deepcopy(model).experts.weight.shuffled
    state = loaded.state_dict()
    for assign in (False, True):
        loaded.load_state_dict(state, assign=assign)
        assert loaded.experts.weight.shuffled == assign
        assert snapshot(loaded) == snapshot(model)


def test_scales_keep_the_checkpoints_dtype():
    source = converted(models.layer("linear", torch.float16), "int4")
    target = converted(models.layer("linear", HALF), "int4")
    target.load_state_dict(source.state_dict())
    assert snapshot(target.experts.weight) == snapshot(source.experts.weight)


def with_first(value):
    def damage(tensor):
        tensor = tensor.clone()
        tensor.view(-1)[:1] = torch.tensor([value]).to(tensor.dtype)
        return tensor

    return damage


@pytest.mark.parametrize(
    ("format", "key", "damage", "message"),
    [
        ("int4", "format", with_first(2), r"format must begin with format version 1, got \[2"),
        ("int4", "format", lambda t: t * t.new_tensor([1, 1, 2, 1]), "format must have group_size"),
        ("int4", "format", lambda t: t * t.new_tensor([1, 2, 0, 1]), "format must have bits=4"),
        ("int4", "data", lambda t: t[:, :-16], "data must have shape"),
        ("int4", "data", lambda t: t.float(), "data must be torch.uint8"),
        ("int4", "zero", lambda t: None, "zero must be a tensor"),
        ("int4", "zero", with_first(torch.inf), "must be finite"),
        ("fp8", "scale", lambda t: t.mT, "scale must have shape"),
        ("fp8", "scale", with_first(torch.nan), "must be finite"),
        ("fp8", "data", with_first(torch.nan), "must be finite"),
    ],
)
def test_a_bad_checkpoint_is_refused_by_name_and_changes_nothing(format, key, damage, message):
    model, state = converted(two_layers(), format), converted(two_layers(), format).state_dict()
    key = f"1.experts.down_proj.{key}"
    state[key] = damage(state[key])
    before = snapshot(model)
    with pytest.raises(RuntimeError, match=f"1.experts.down_proj.{message}"):
        model.load_state_dict(state, strict=False)
    assert snapshot(model) == before


def test_copies_of_the_shuffled_buffers_are_not_a_checkpoint():
    model = converted(two_layers(), "int4")
    with pytest.raises(RuntimeError, match="must begin with format version"):
        model.load_state_dict(copy.deepcopy(dict(model.named_buffers())), strict=False)


@pytest.mark.parametrize("format", FORMATS)
def test_torchs_distributed_loader_takes_whole_and_partial_checkpoints(format):
    source, target = (converted(two_layers(), format) for _ in range(2))
    state = source.state_dict()
    # A rank that receives a broadcast keeps only the keys of its parameters and buffers.
    assert state.keys() == dict([*target.named_parameters(), *target.named_buffers()]).keys()
    options = StateDictOptions(full_state_dict=True, strict=False)
    for part in (state, dict(source.named_parameters())):
        set_model_state_dict(target, part, options=options)
        assert snapshot(target) == snapshot(source)


def test_a_bias_of_the_wrong_shape_changes_nothing():
    model, state = converted(two_layers(), "int4"), converted(two_layers(), "int4").state_dict()
    state["1.experts.down_bias"] = state["1.experts.down_bias"][1:]
    before = snapshot(model)
    with pytest.raises(RuntimeError, match="1.experts.down_bias must have shape"):
        model.load_state_dict(state)
    assert snapshot(model) == before


def test_a_full_precision_checkpoint_is_refused_and_missing_keys_are_reported():
    model = converted(two_layers(), "int4")
    with pytest.raises(RuntimeError, match="0.experts.gate_up_proj must be quantized"):
        model.load_state_dict(two_layers().state_dict(), strict=False)
    assert model.load_state_dict({}, strict=False).missing_keys == list(model.state_dict())


def test_a_version_1_checkpoint_still_opens(device):
    """The file must never be regenerated. It also holds its weights' values."""
    state = load_file(FIXTURE)
    shapes = {"int4": (2, 48, 16), "int4_odd": (2, 37, 3), "fp8": (2, 13, 7)}
    model = nn.ModuleDict(
        {
            name: converted(GroupedLinear(*shape, bias=False, device=device), name.split("_")[0])
            for name, shape in shapes.items()
        }
    )
    expected = {name: state.pop(f"expected.{name}") for name in shapes}
    model.load_state_dict(state)
    for name, layer in model.items():
        assert torch.equal(layer.weight.quantized().dequantize().cpu(), expected[name])
