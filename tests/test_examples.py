"""The training and timing examples, at tiny sizes."""

import importlib
import math
from pathlib import Path

import pytest
import torch

TINY = (
    "--layers 1 --hidden 64 --heads 2 --intermediate 128 --num-experts 4 --context 16 --batch 8 "
    "--lr 0.01"
).split()


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    return importlib.import_module


@pytest.fixture
def train(example, tmp_path):
    """Trains on bytes that are not UTF-8: 64 values in a cycle, so each tells the next."""
    text = tmp_path / "text.bin"
    text.write_bytes(bytes((torch.randperm(64) + 192).tolist()) * 20)
    main = example("train_moe").main
    return lambda *options: main([*TINY, "--text", str(text), "--no-plot", *options])


def test_all_experts_converge_as_the_loop_does(train):
    options = ("--steps", "30", "--dtype", "float32")
    loop = train("--experts", "loop", *options)
    assert loop.losses[0] > math.log(256) - 0.5 and loop.held_out_loss < 0.3
    for experts in ("moe", "grouped"):
        run = train("--experts", experts, *options)
        assert torch.equal(run.counts[0], loop.counts[0])
        torch.testing.assert_close(run.losses[:5], loop.losses[:5], rtol=1e-4, atol=0)
        torch.testing.assert_close(run.losses, loop.losses, rtol=0.02, atol=0)
        assert run.held_out_loss == pytest.approx(loop.held_out_loss, rel=0.02)


@pytest.mark.parametrize("experts", ["moe", "grouped"])
def test_fp8_follows_bf16(train, experts):
    options = ("--steps", "12", "--dtype", "bfloat16", "--experts", experts)
    plain, low = train(*options), train(*options, "--precision", "fp8")
    assert low.losses[-1] < low.losses[0] / 2
    assert not torch.equal(low.losses, plain.losses)
    torch.testing.assert_close(low.losses, plain.losses, rtol=0.05, atol=0)


def test_reports_and_plots(train, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    plot = tmp_path / "new folder" / "run.png"
    run = train("--steps", "2", "--plot", str(plot))
    assert f"held-out loss: {run.held_out_loss:.4f}" in capsys.readouterr().out
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_default_text_is_the_standard_library(example):
    text = example("byte_data").read_text()
    assert b"class ArgumentParser(" in text.numpy().tobytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--context", "1000"], "at least 2002 bytes for a context of 1000, got 1280"),
        (["--text", "no such file"], "no such file"),
        (["--heads", "5"], "heads must divide hidden (64), got 5"),
        (["--top-k", "5"], "top_k must be from 1 to 4, got 5"),
        (["--steps", "0"], "must be at least 1, got 0"),
        (["--experts", "loop", "--precision", "fp8"], "--precision needs"),
    ],
)
def test_bad_options_get_a_message(train, options, message, capsys):
    with pytest.raises(SystemExit):
        train(*options)
    assert message in capsys.readouterr().err


def test_transformers_timing_compares_the_same_step(example, capsys):
    known = pytest.importorskip("transformers.integrations.moe").ALL_EXPERTS_FUNCTIONS
    results = example("time_transformers").main(["--tiny", "--layers", "2", "--steps", "1"])
    assert list(results) == ["auto" if "auto" in known else "grouped_mm", "moe_gemm"]
    theirs, ours = results.values()
    assert ours.loss == pytest.approx(theirs.loss, rel=1e-3)
    assert ours.gradient_norm == pytest.approx(theirs.gradient_norm, rel=0.02)
    assert "speed-up" in capsys.readouterr().out
