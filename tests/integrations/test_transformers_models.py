"""Whole transformers models: checkpoints, training, generation and PEFT."""

import copy

import pytest
import torch

from moe_gemm.integrations import transformers as integration

transformers = pytest.importorskip("transformers")


@pytest.fixture
def calls(monkeypatch):
    """The module of each call that came our way."""
    seen = []
    activation_of = integration.activation_of
    monkeypatch.setattr(integration, "activation_of", lambda m: seen.append(m) or activation_of(m))
    return seen


@pytest.fixture
def models(device, tmp_path):
    """One checkpoint, loaded with our experts and with the eager ones."""
    integration.register()
    config = transformers.Qwen3MoeConfig(
        vocab_size=64,
        hidden_size=64,
        moe_intermediate_size=128,
        num_experts=4,
        num_experts_per_tok=2,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        initializer_range=0.2,  # so that the experts decide the result
    )
    transformers.Qwen3MoeForCausalLM(config).save_pretrained(tmp_path)
    load = transformers.AutoModelForCausalLM.from_pretrained
    return [load(tmp_path, experts_implementation=n).to(device) for n in ("moe_gemm", "eager")]


@pytest.fixture
def tokens(device):
    return torch.randint(64, (2, 16), device=device)


def step(model, tokens):
    loss = model.train()(input_ids=tokens, labels=tokens).loss
    loss.backward()
    return {"loss": loss} | {n: p.grad for n, p in model.named_parameters() if p.requires_grad}


def assert_same_step(ours, eager, tokens):
    actual = step(ours, tokens)
    torch.testing.assert_close(actual, step(eager, tokens), rtol=1e-3, atol=2e-5)
    return actual


@pytest.mark.parametrize("checkpointing", [False, True])
def test_training_step(models, tokens, calls, checkpointing):
    if checkpointing:
        models[0].gradient_checkpointing_enable()
    assert_same_step(*models, tokens)
    assert len(calls) == (4 if checkpointing else 2)


def test_switching_a_loaded_model(models, tokens, calls):
    model = models[1]
    expected = model(tokens).logits
    assert not calls
    model.set_experts_implementation("moe_gemm")
    torch.testing.assert_close(model(tokens).logits, expected, rtol=1e-4, atol=1e-4)
    assert len(calls) == 2


def test_generate(models, tokens, calls):
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    ours, eager = (model.generate(tokens[:1], do_sample=False, **options) for model in models)
    assert torch.equal(ours.sequences, eager.sequences)
    torch.testing.assert_close(ours.logits, eager.logits, rtol=1e-4, atol=1e-4)
    assert len(calls) == 2 * 6


def test_peft_lora_step(models, tokens, calls):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        r=4,
        target_modules=[],
        target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
        init_lora_weights=False,  # a zero B would hide A's gradient
    )
    ours, eager = (peft.get_peft_model(model, copy.deepcopy(config)) for model in models)
    eager.load_state_dict(ours.state_dict())
    results = assert_same_step(ours, eager, tokens)
    assert len(calls) == 2
    assert len(results) == 1 + 8 and all(result.any() for result in results.values())
    torch.optim.SGD(ours.parameters(), lr=0.01).step()
    assert ours(input_ids=tokens, labels=tokens).loss < results["loss"]
