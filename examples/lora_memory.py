"""Measures the peak memory of LoRA steps on Qwen3-30B-A3B with INT4 experts.

The model has its real size and random weights, made and quantized one layer at a time, so nothing
is downloaded. The steps use activation checkpointing, bf16 adapters and fused AdamW. Needs
transformers and a GPU, or --tiny on a CPU.
"""

import argparse

import torch
import training
from torch import nn
from tqdm import tqdm
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from moe_gemm import add_lora, quantize_experts

GIB = 2**30
QWEN3_30B_A3B = {
    "vocab_size": 151936,
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
TINY = dict(zip(QWEN3_30B_A3B, (256, 2, 128, 4, 2, 32, 4, 2, 128), strict=True))


@torch.no_grad()
def materialize(module: nn.Module, device: torch.device) -> None:
    module.to_empty(device=device)
    for parameter in module.parameters():
        if parameter.ndim == 1:  # a norm
            parameter.fill_(1)
        else:
            parameter.normal_(std=0.02)


def build(config: Qwen3MoeConfig, device: torch.device) -> nn.Module:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    body = model.model
    body.rotary_emb = type(body.rotary_emb)(config).to(device)
    for module in (body.embed_tokens, body.norm, model.lm_head):
        materialize(module, device)
    for layer in tqdm(body.layers, "Building", unit="layer"):
        materialize(layer, device)
        quantize_experts(layer, "int4", progress=False)
    return model


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, default = parser.add_argument, "default: %(default)s"
    add("--tiny", action="store_true", help="a toy model, which a CPU can run")
    add("--tokens", type=training.positive, default=2048, help=default)
    add("--rank", type=training.positive, default=8, help=default)
    add(
        "--steps",
        type=training.positive,
        default=2,
        help=f"the second holds Adam's state; {default}",
    )
    args = parser.parse_args(argv)
    gpu = torch.cuda.is_available()
    if not (gpu or args.tiny):
        parser.error("the full-size model needs a GPU: pass --tiny to run without one")
    device = torch.device("cuda" if gpu else "cpu")

    torch.manual_seed(0)
    sizes = TINY if args.tiny else QWEN3_30B_A3B
    model = build(Qwen3MoeConfig(**sizes, norm_topk_prob=True, use_cache=False), device)
    add_lora(model, args.rank, 2 * args.rank)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.train()
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(adapters, lr=1e-4, fused=True)
    print(
        f"model: {model.get_memory_footprint() / GIB:.2f} GiB, "
        f"with {sum(adapter.numel() for adapter in adapters):,} adapter parameters"
    )

    tokens = torch.randint(sizes["vocab_size"], (1, args.tokens), device=device)
    losses = []
    for step in range(args.steps):
        start = training.clock(device)
        loss = model(tokens, labels=tokens).loss  # keeping the output would keep the logits
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"step {step + 1}: loss {losses[-1]:.4f}, {training.clock(device) - start:.2f} s")
    if gpu:
        print(
            f"peak memory, building included: {torch.cuda.max_memory_allocated() / GIB:.2f} GiB "
            f"allocated, {torch.cuda.max_memory_reserved() / GIB:.2f} GiB reserved"
        )
    return losses


if __name__ == "__main__":
    main()
