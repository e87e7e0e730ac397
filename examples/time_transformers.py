"""Times a training step of a transformers Qwen3-MoE, with its default experts and with moe_gemm's.

The model has the width of Qwen3-30B-A3B, a few of its 48 layers, and random weights. Its vocabulary
is cut in the same proportion, so that the output layer keeps its share of the step. A step is the
forward, the backward and fused AdamW, all in bf16. The default size is meant for an 80 GB GPU.
"""

import argparse
import statistics
from typing import NamedTuple

import torch
from torch import Tensor
from training import clock, positive
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from moe_gemm.integrations.transformers import register

FULL_LAYERS, FULL_VOCABULARY = 48, 151936
WIDTH = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
TINY_WIDTH = {
    "hidden_size": 64,
    "moe_intermediate_size": 128,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
}
UNTIMED_STEPS = 2


class Step(NamedTuple):
    seconds: float
    loss: float
    gradient_norm: float
    peak_bytes: int  # 0 on a CPU


def make_model(layers: int, tiny: bool, device: torch.device) -> torch.nn.Module:
    vocabulary = 256 if tiny else FULL_VOCABULARY * layers // FULL_LAYERS // 128 * 128
    config = Qwen3MoeConfig(
        num_hidden_layers=layers,
        vocab_size=vocabulary,
        norm_topk_prob=True,
        use_cache=False,
        **(TINY_WIDTH if tiny else WIDTH),
    )
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def time_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, tokens: Tensor) -> Step:
    optimizer.zero_grad()
    if tokens.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    start = clock(tokens.device)
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    seconds = clock(tokens.device) - start
    peak = torch.cuda.max_memory_allocated() if tokens.is_cuda else 0
    norms = [p.grad.norm(dtype=torch.float32) for p in model.parameters()]
    return Step(seconds, loss.item(), torch.stack(norms).norm().item(), peak)


def main(argv: list[str] | None = None) -> dict[str, Step]:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--layers", type=positive, default=4, help="default: %(default)s")
    add("--batch", type=positive, default=4, help="default: %(default)s")
    add("--length", type=positive, help="default: 4096, or 32 with --tiny")
    add("--steps", type=positive, default=6, help="timed steps of each; default: %(default)s")
    add("--tiny", action="store_true", help="a narrow model, which also runs on a CPU")
    args = parser.parse_args(argv)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cpu" and not args.tiny:
        parser.error("the full width needs a GPU, and none was found; try --tiny")

    register()
    model = make_model(args.layers, args.tiny, device)
    shape = (args.batch, args.length or (32 if args.tiny else 4096))
    tokens = torch.randint(model.config.vocab_size, shape, device=device)
    # A zero rate costs the same, and leaves both contenders the same weights and routing.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    default = model.get_experts_implementation()[""]
    steps = {default: [], "moe_gemm": []}
    for _ in range(UNTIMED_STEPS + args.steps):
        for name, taken in steps.items():  # in turns, so that a drifting clock rate hits both
            model.set_experts_implementation(name)
            taken.append(time_step(model, optimizer, tokens))

    results = {
        name: taken[-1]._replace(
            seconds=statistics.median(s.seconds for s in taken[UNTIMED_STEPS:])
        )
        for name, taken in steps.items()
    }
    where = torch.cuda.get_device_name() if tokens.is_cuda else "CPU"
    print(f"{model.num_parameters():,} parameters, {tokens.numel():,} tokens a step, {where}")
    print(f"{'experts':12}{'ms':>9}{'tokens/s':>11}{'peak GiB':>10}{'loss':>9}{'grad norm':>11}")
    for name, step in results.items():
        peak = f"{step.peak_bytes / 2**30:.1f}" if step.peak_bytes else "-"
        print(
            f"{name:12}{step.seconds * 1e3:9.1f}{tokens.numel() / step.seconds:11,.0f}"
            f"{peak:>10}{step.loss:9.4f}{step.gradient_norm:11.4f}"
        )
    print(f"speed-up: {results[default].seconds / results['moe_gemm'].seconds:.2f}x")
    return results


if __name__ == "__main__":
    main()
