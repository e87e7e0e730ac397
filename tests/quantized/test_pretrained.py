"""Saving and loading transformers models whose experts are quantized or have adapters."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from moe_gemm import add_lora, load_lora, merge_lora, quantize_experts
from moe_gemm.integrations.transformers import register
from tests.quantized import models
from tests.support import machine

transformers = pytest.importorskip("transformers")

KINDS = ["qwen3_moe", "gpt_oss"]  # save_pretrained splits the first one's experts
DOCS = Path(__file__).parents[2] / "docs"


def int4(model):
    return quantize_experts(model, "int4", progress=False)


def lora(model):
    return add_lora(model, 8, 16)


def logits(model):
    return model.eval()(torch.arange(12, device=model.device)[None]).logits


def run_recipe(page, word, **names):
    """Runs the page's code block that holds the word, and returns its variables."""
    blocks = [part.split("```")[0] for part in (DOCS / page).read_text().split("```py\n")[1:]]
    (block,) = [block for block in blocks if word in block]
    exec(block, names)
    return names


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("convert", "advice"), [(int4, "state_dict"), (lora, "merge_lora")])
@pytest.mark.parametrize("part", ["", "model.layers.1"])
def test_save_pretrained_refuses_before_it_writes(kind, convert, advice, part, tmp_path):
    model = models.causal_lm(kind)
    convert(model.get_submodule(part))
    with pytest.raises(ValueError, match=f"save_pretrained cannot store.*{advice}"):
        model.save_pretrained(tmp_path / "saved")
    assert not any(tmp_path.iterdir())


def test_peft_does_not_save_a_model_without_the_expert_adapters_that_it_trains(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"])
    model = peft.get_peft_model(lora(int4(models.causal_lm("qwen3_moe"))), config)
    adapters = model.get_base_model().model.layers[0].mlp.experts.lora.requires_grad_()
    with pytest.raises(ValueError, match="cannot store adapters from add_lora"):
        model.save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())
    adapters.requires_grad_(False)
    model.save_pretrained(tmp_path)
    assert (tmp_path / "adapter_model.safetensors").exists()


UNPICKLE = """
import sys, torch
model, expected = torch.load(sys.argv[1], weights_only=False)
torch.testing.assert_close(model(torch.arange(12)[None]).logits, expected)
model.save_pretrained(sys.argv[1] + ".saved")
"""


def test_a_new_process_that_unpickles_the_model_has_its_options_and_its_guard(tmp_path):
    model, path = lora(models.causal_lm("qwen3_moe")).cpu(), tmp_path / "model.pt"
    register("moe_gemm_fp8", precision="fp8")
    model.set_experts_implementation("moe_gemm_fp8")
    torch.save((model, logits(model).detach()), path)
    run = subprocess.run(
        [sys.executable, "-c", UNPICKLE, path], cwd=DOCS.parent, capture_output=True
    )
    assert b"save_pretrained cannot store adapters" in run.stderr


def test_a_converted_model_follows_the_options_of_its_implementation():
    model = lora(models.causal_lm("qwen3_moe"))
    expected = logits(model)
    register("moe_gemm_fp8", precision="fp8")
    model.set_experts_implementation("moe_gemm_fp8")
    assert 0 < models.relative_error(logits(model), expected) < 0.2
    model.set_experts_implementation("eager")
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_merged_model_is_saved_and_loaded(kind, tmp_path, device):
    model = models.randomize_adapters(lora(models.causal_lm(kind)))
    expected = logits(model)
    merge_lora(model).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    assert models.relative_error(logits(loaded), expected) < 1e-4


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tied", [False, True])
def test_the_documented_way_to_store_a_quantized_model(kind, tied, tmp_path, monkeypatch, device):
    monkeypatch.chdir(tmp_path)
    config = models.config(kind, initializer_range=0.1, tie_word_embeddings=tied)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    loaded = run_recipe("transformers.md", "init_empty_weights", model=int4(model))["loaded"]
    assert torch.equal(logits(loaded.to(device)), logits(model.to(device)))
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == tied


@pytest.mark.skipif(machine.ON_GPU, reason="attention's backward does not repeat exactly there")
def test_the_documented_trainer_saves_and_resumes(tmp_path):
    trainer = run_recipe("lora.md", "Trainer")["AdapterTrainer"]
    base = int4(models.causal_lm("qwen3_moe"))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (8, 12))]
    arguments = transformers.TrainingArguments(
        str(tmp_path),
        max_steps=4,
        save_steps=2,
        learning_rate=0.03,
        per_device_train_batch_size=2,
        use_cpu=True,
    )
    unbroken, resumed = (lora(copy.deepcopy(base)) for _ in range(2))
    trainer(unbroken, arguments, train_dataset=data).train()
    trainer(resumed, arguments, train_dataset=data).train(str(tmp_path / "checkpoint-2"))
    expected = logits(unbroken)
    assert models.relative_error(logits(base), expected) > 0.02
    for model in (resumed, load_lora(base, tmp_path / "checkpoint-4")):
        assert models.relative_error(logits(model), expected) < 1e-4
