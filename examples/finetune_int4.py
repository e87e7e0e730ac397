"""Quantizes a trained mixture-of-experts model to INT4 and tunes adapters on it.

It trains the byte-level model, quantizes its experts, tunes LoRA adapters, saves both, and reloads
them into an empty model. Each stage reports the held-out loss and the memory taken.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import torch
import training
from byte_data import batch, read_text, split
from byte_model import ByteModel, build_model
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from tqdm import trange

from moe_gemm import MoEExperts, add_lora, load_lora, quantize_experts, save_lora

MIB = 2**20


class Stage(NamedTuple):
    name: str
    held_out_loss: float
    expert_bytes: int  # adapters included
    model_bytes: int
    peak_bytes: int | None  # on a GPU


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    training.add_options(parser)
    add = parser.add_argument
    default = "default: %(default)s"
    add("--group-size", type=int, choices=[32, 64, 128, 256], default=128, help=default)
    add("--rank", type=training.positive, default=8, help=default)
    add("--alpha", type=float, default=16, help=default)
    add("--tune-steps", type=training.positive, default=100, help=default)
    add("--tune-lr", type=float, default=1e-3, help=default)
    add("--out", type=Path, default=Path("finetune_int4"), help=f"where to save; {default}")
    return parser


def nbytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def train(
    model: ByteModel, text: Tensor, args: argparse.Namespace, steps: int, peak_lr: float, seed: int
) -> None:
    optimizer = training.make_optimizer(model)
    for step in trange(steps, unit="step"):
        sample = batch(text, args.batch, args.context, step, seed)
        lr = training.learning_rate(step, steps, peak_lr)
        training.train_step(model, optimizer, sample, lr, training.DTYPES[args.dtype])


def measure(name: str, model: ByteModel, held_out: Tensor, args: argparse.Namespace) -> Stage:
    """Ends a stage. Its peak memory counts from the end of the one before."""
    loss = training.held_out_loss(model, held_out, args.batch, training.DTYPES[args.dtype])
    experts = sum(nbytes(module) for module in model.modules() if isinstance(module, MoEExperts))
    peak = None
    if held_out.is_cuda:
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
    return Stage(name, loss, experts, nbytes(model), peak)


def report(stages: list[Stage]) -> None:
    print(
        f"{'':12}{'held-out loss':>15}{'experts, MiB':>15}{'model, MiB':>15}{'GPU peak, MiB':>15}"
    )
    for name, loss, *sizes in stages:
        cells = ("-" if size is None else f"{size / MIB:.2f}" for size in sizes)
        print(f"{name:12}{loss:15.4f}" + "".join(cell.rjust(15) for cell in cells))


def main(argv: list[str] | None = None) -> list[Stage]:
    parser = make_parser()
    args = parser.parse_args(argv)
    try:
        text, held_out = split(read_text(args.text).to(args.device), args.context)
        config = training.model_config(args)
        args.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    model = build_model(config, seed=args.seed, device=args.device)
    train(model, text, args, args.steps, args.lr, args.seed)
    stages = [measure("trained", model, held_out, args)]

    quantize_experts(model, "int4", group_size=args.group_size)
    save_file(model.state_dict(), args.out / "model.safetensors")
    stages.append(measure("quantized", model, held_out, args))

    add_lora(model, args.rank, args.alpha)
    train(model, text, args, args.tune_steps, args.tune_lr, args.seed + 1)
    save_lora(model, args.out)
    stages.append(measure("tuned", model, held_out, args))

    # On the meta device, the full-precision experts never take any memory.
    model = build_model(config, device="meta")
    quantize_experts(model, "int4", group_size=args.group_size, progress=False)
    model.load_state_dict(load_file(args.out / "model.safetensors", args.device), assign=True)
    load_lora(model, args.out)
    stages.append(measure("reloaded", model, held_out, args))

    report(stages)
    print(f"saved in {args.out}")
    return stages


if __name__ == "__main__":
    main()
