"""The low-precision examples, at tiny sizes."""

import importlib
from pathlib import Path

import pytest
import torch

from tests.support import machine
from tests.test_examples import TINY


@pytest.fixture
def main(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return lambda name, *options: importlib.import_module(name).main(list(options))


def test_finetuning_improves_the_quantized_model_and_reloads_exactly(main, tmp_path, capsys):
    text = tmp_path / "text.bin"
    text.write_bytes(bytes(torch.randperm(64).tolist()) * 20)
    paths = "--text", str(text), "--out", str(tmp_path / "out")
    steps = "--steps 6 --tune-steps 10 --tune-lr 0.01".split()
    trained, quantized, tuned, reloaded = main("finetune_int4", *TINY, *paths, *steps)
    assert quantized.expert_bytes < 0.15 * trained.expert_bytes  # of fp32
    assert quantized.held_out_loss == pytest.approx(trained.held_out_loss, rel=0.05)
    assert tuned.held_out_loss < 0.95 * quantized.held_out_loss
    assert reloaded[1:4] == tuned[1:4]
    assert f"{reloaded.held_out_loss:.4f}" in capsys.readouterr().out


def test_the_memory_measurement_takes_real_steps(main):
    pytest.importorskip("transformers")
    first, *_, last = main("lora_memory", "--tiny", "--tokens", "16", "--steps", "4")
    assert last < first


def test_fp8_errors_are_those_of_three_bits(main):
    errors = main("low_precision_error", "--rows", "32", "--features", "128")
    assert errors.pop("FP8 wgrad") < 0.004  # too small to pay, so it stays in bf16
    if machine.ON_GPU:
        assert errors.pop("FP8 fprop, positive") < 0.01
        assert errors.pop("FP8 fprop, positive, fast") < 0.1
    assert all(0.01 < error < 0.1 for name, error in errors.items() if name.startswith("FP8"))
    assert errors["bf16 fprop"] < 0.004 < errors["INT4 fprop, groups of 32"]
