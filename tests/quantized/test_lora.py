"""Adapters, against PEFT and against the weights that they stand for."""

import copy
import json

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from moe_gemm import add_lora, load_lora, merge_lora, quantize_experts, save_lora
from tests.quantized import models

KINDS = models.OURS + models.THEIRS
HALF = torch.bfloat16


def adapted(model, rank=8, alpha=16, **options):
    return models.randomize_adapters(add_lora(model, rank, alpha, **options))


def int4(model):
    return quantize_experts(model, "int4", group_size=32, progress=False)


def trainable(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def with_summed_weights(base, model, x, scaling):
    """The base's output with W + scaling * B @ A, which is differentiable in model's A and B."""
    weights = {}
    for key, weight in models.stacked_weights(base).items():
        adapter = model.get_submodule(key.replace(".", ".lora."))
        total = weight.detach() + scaling * adapter.b.float() @ adapter.a.float()
        weights[key] = total.mT if getattr(base.experts, "is_transposed", False) else total
    return torch.func.functional_call(base, weights, (x,))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("rank", "dtype", "format"), [(3, torch.float32, None), (8, HALF, "int4")])
def test_outputs_and_gradients_are_those_of_the_summed_weights(kind, rank, dtype, format):
    model, x = models.layer(kind, dtype), models.tokens(dtype).requires_grad_()
    base = (models.dequantized(model, format) if format else copy.deepcopy(model)).float()
    adapted(int4(model) if format else model, rank, 5)
    leaves = [x, *trainable(model).values()]
    assert len(leaves) == (3 if kind == "linear" else 5)
    y, exact = model(x), with_summed_weights(base, model, x.float(), 5 / rank)
    dy = torch.randn_like(y)
    actual = [y, *torch.autograd.grad(y, leaves, dy)]
    expected = [exact, *torch.autograd.grad(exact, leaves, dy.float())]
    for got, wanted in zip(actual, expected, strict=True):
        assert models.relative_error(got, wanted) < (0.03 if format else 1e-5)


@pytest.mark.parametrize(("dtype", "adapters"), [(HALF, HALF), (torch.float16, torch.float32)])
def test_new_adapters_change_nothing_and_alone_are_trained(dtype, adapters):
    model, x = models.layer("linear", dtype), models.tokens(dtype)
    before = model(x)
    assert torch.equal(add_lora(model, 8, 8)(x), before)
    assert {name: p.dtype for name, p in trainable(model).items()} == {
        "experts.lora.weight.a": adapters,
        "experts.lora.weight.b": adapters,
    }


def test_autocast_keeps_fp32_adapters_and_gives_16_bit_results(device):
    model, x = adapted(int4(models.layer("experts"))), models.tokens()
    with torch.autocast(device.type, HALF):
        y = model(x)
    y.sum().backward()
    assert y.dtype == HALF and models.relative_error(y, model(x)) < 0.02
    assert all(p.grad.dtype == torch.float32 and p.grad.any() for p in trainable(model).values())


@pytest.mark.parametrize("kind", ["experts", "qwen3_moe"])
def test_no_tensor_of_a_weights_size_is_made(kind):
    model, x = adapted(models.layer(kind, HALF)), models.tokens(HALF).requires_grad_()
    weights = {w.untyped_storage().data_ptr(): w for w in models.stacked_weights(model).values()}
    sizes = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            tensors = filter(torch.is_tensor, tree_leaves(result))
            sizes.extend(
                t.numel() for t in tensors if t.untyped_storage().data_ptr() not in weights
            )
            return result

    with Record():
        model(x).sum().backward()
    assert max(sizes) < min(weight.numel() for weight in weights.values())


@pytest.mark.parametrize("kind", ["experts", "gpt_oss"])
def test_quantized_experts_with_adapters_compile_to_one_graph(kind):
    model, x = adapted(int4(models.layer(kind, HALF))), models.tokens(HALF)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    results = (models.output_and_input_gradient(m, x) for m in (compiled, model))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("kind", KINDS)
def test_merging_keeps_the_output_and_restores_the_keys(kind):
    model, x = models.layer(kind), models.tokens()
    keys, plain = list(model.state_dict()), model(x)
    expected = adapted(model)(x)
    assert models.relative_error(plain, expected) > 0.1
    assert models.relative_error(merge_lora(model)(x), expected) < 1e-5
    assert list(model.state_dict()) == keys


@pytest.mark.parametrize("kind", KINDS)
def test_peft_loads_our_adapters(kind, tmp_path):
    peft = pytest.importorskip("peft")
    base, x = models.layer(kind), models.tokens()
    model = adapted(copy.deepcopy(base), rank=3)
    save_lora(model, tmp_path)
    theirs = peft.PeftModel.from_pretrained(base, tmp_path)
    assert models.relative_error(theirs(x), model(x)) < 1e-5


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_peft_loads_adapters_tuned_on_a_quantized_model(kind, tmp_path, device):
    peft = pytest.importorskip("peft")
    model, text = models.causal_lm(kind), torch.arange(12, device=device)[None]
    base = models.dequantized(model, "int4")
    add_lora(int4(model), 8, 16).gradient_checkpointing_enable()
    model.train()(text, labels=text).loss.backward()
    torch.optim.AdamW(trainable(model).values(), lr=0.03).step()
    assert all(p.any() for p in trainable(model).values())
    save_lora(model, tmp_path)
    expected = model.eval()(text).logits
    assert models.relative_error(base(text).logits, expected) > 0.02
    theirs = peft.PeftModel.from_pretrained(base, tmp_path)
    assert models.relative_error(theirs(text).logits, expected) < 1e-4


@pytest.mark.parametrize(
    ("targets", "rslora"), [(["gate_up_proj", "experts.down_proj"], False), (["down_proj"], True)]
)
def test_we_load_pefts_adapters(targets, rslora, tmp_path):
    peft = pytest.importorskip("peft")
    model, x = models.layer("qwen3_moe"), models.tokens()
    config = peft.LoraConfig(r=4, target_modules=[], target_parameters=targets, use_rslora=rslora)
    theirs = models.randomize_adapters(peft.get_peft_model(copy.deepcopy(model), config))
    theirs.save_pretrained(tmp_path)
    assert models.relative_error(load_lora(model, tmp_path)(x), theirs(x)) < 1e-5


@pytest.mark.parametrize("rslora", [False, True])
def test_ranks_that_differ_by_weight_come_from_peft_and_go_back(rslora, tmp_path, device):
    """PEFT doubles the rank and alpha of the weight that stands for gate_proj and up_proj."""
    peft = pytest.importorskip("peft")
    base, text = models.causal_lm("qwen3_moe"), torch.arange(12, device=device)[None]
    config = peft.LoraConfig(
        r=4,
        target_modules=["gate_proj", "up_proj", "down_proj"],
        alpha_pattern={r"layers\.1\..*\.down_proj": 3},
        use_rslora=rslora,
    )
    theirs = models.randomize_adapters(peft.get_peft_model(copy.deepcopy(base), config))
    theirs.save_pretrained(tmp_path / "theirs")
    ours = load_lora(copy.deepcopy(base), tmp_path / "theirs")
    adapters = ours.model.layers[0].mlp.experts.lora
    assert (adapters.gate_up_proj.rank, adapters.down_proj.rank) == (8, 4)
    save_lora(ours, tmp_path / "ours")
    expected = theirs(text).logits
    assert models.relative_error(base(text).logits, expected) > 0.02
    for model in ours, peft.PeftModel.from_pretrained(base, tmp_path / "ours"):
        assert models.relative_error(model(text).logits, expected) < 1e-4


def test_loading_keeps_the_parameters_of_existing_adapters(tmp_path):
    base, x = models.layer("experts"), models.tokens()
    source, target = adapted(copy.deepcopy(base)), adapted(base, alpha=1)
    parameters = list(map(id, target.parameters()))
    save_lora(source, tmp_path)
    assert torch.equal(load_lora(target, tmp_path)(x), source(x))
    assert list(map(id, target.parameters())) == parameters
    with pytest.raises(ValueError, match="must match the saved ones"):
        load_lora(adapted(models.layer("experts"), rank=4), tmp_path)


def test_diverged_adapters_do_not_replace_saved_ones(tmp_path):
    model, x = adapted(models.layer("experts")), models.tokens()
    expected = model(x)
    save_lora(model, tmp_path)
    model.experts.lora.down_proj.b.data[0, 0, 0] = torch.nan
    with pytest.raises(ValueError, match="adapter of experts.down_proj must be finite"):
        save_lora(model, tmp_path)
    assert torch.equal(load_lora(model, tmp_path)(x), expected)


def test_adapters_are_not_loaded_or_saved_on_the_meta_device(tmp_path):
    save_lora(adapted(models.layer("experts")), tmp_path)
    model = models.layer("experts").to("meta")
    with pytest.raises(ValueError, match="must be loaded before its adapter"):
        load_lora(model, tmp_path)
    with pytest.raises(ValueError, match="must have values"):
        save_lora(add_lora(model, 8, 8), tmp_path)


@pytest.mark.parametrize("kind", models.OURS)
def test_reset_parameters_reaches_the_adapters(kind):
    """`to_empty` leaves them holding anything."""
    model = add_lora(models.layer(kind), 8, 8)
    for parameter in trainable(model).values():
        parameter.data.fill_(torch.nan)
    model.experts.reset_parameters()
    for name, parameter in trainable(model).items():
        assert parameter.isfinite().all() and parameter.any() == name.endswith(".a")


@pytest.fixture
def one_rank(device):
    if device.type != "cpu":
        pytest.skip("nothing here depends on the device, and NCCL is slow to start")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("wrap", [DistributedDataParallel, fully_shard, checkpoint_wrapper])
def test_a_wrapped_model_trains_and_saves_under_its_own_names(wrap, one_rank, tmp_path):
    base, x = int4(models.layer("experts", HALF)), models.tokens(HALF)
    model = wrap(adapted(copy.deepcopy(base)))
    save_lora(model, tmp_path)
    if wrap is fully_shard:
        with pytest.raises(ValueError, match="experts must not be sharded"):
            load_lora(model, tmp_path)
    y = model(x)
    y.sum().backward()
    assert all(p.grad is not None for p in trainable(model).values())
    assert torch.equal(load_lora(base, tmp_path)(x), y)


def test_the_copies_that_fsdp_keeps_after_a_forward_are_not_merged_into_or_saved(
    one_rank, tmp_path
):
    base, x = models.layer("experts"), models.tokens()
    model = adapted(copy.deepcopy(base))
    expected = model(x)
    fully_shard(model, mp_policy=MixedPrecisionPolicy(HALF), reshard_after_forward=False)
    with torch.no_grad():
        model(x)
    for convert in merge_lora, int4:
        with pytest.raises(ValueError, match="experts must not be sharded"):
            convert(model)
    save_lora(model, tmp_path)
    assert torch.equal(load_lora(base, tmp_path)(x), expected)


B = "base_model.model.experts.lora_B.weight"


@pytest.mark.parametrize(
    ("message", "damage"),
    [
        (f"{B} must have shape", lambda tensors, _: tensors.update({B: tensors[B][1:]})),
        (f"{B} must be finite", lambda tensors, _: tensors[B].fill_(torch.nan)),
        (f"must hold {B}", lambda tensors, _: tensors.pop(B)),
        ("nothing else.*q_proj", lambda tensors, _: tensors.update(q_proj=torch.ones(1))),
        ("must have shape", lambda _, config: config.update(rank_pattern={"down_proj": 2})),
        ("alpha must be", lambda _, config: config.update(alpha_pattern={"down_proj": "1"})),
        ("peft_type", lambda _, config: config.update(peft_type="IA3")),
    ],
)
def test_bad_adapter_files_are_refused_and_change_nothing(message, damage, tmp_path):
    save_lora(adapted(models.layer("experts")), tmp_path)
    weights, settings = tmp_path / "adapter_model.safetensors", tmp_path / "adapter_config.json"
    tensors = {key: tensor.clone() for key, tensor in load_file(weights).items()}
    config = json.loads(settings.read_text())
    damage(tensors, config)
    save_file(tensors, weights)
    settings.write_text(json.dumps(config))
    model = models.layer("experts")
    before = list(trainable(model))
    with pytest.raises(ValueError, match=message):
        load_lora(model, tmp_path)
    assert list(trainable(model)) == before


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("rank must be from 1", lambda model: add_lora(model, 0, 1)),
        ("alpha must be a finite", lambda model: add_lora(model, 8, torch.nan)),
        ("dtype must be", lambda model: add_lora(model, 8, 8, dtype=torch.int8)),
        ("no adapters yet", lambda model: adapted(adapted(model))),
        ("but has none", merge_lora),
        ("full precision to take a merge", lambda model: merge_lora(int4(adapted(model)))),
    ],
)
def test_misuse_is_named(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call(models.layer("experts"))
