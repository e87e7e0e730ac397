"""Trains a byte-level mixture-of-experts transformer on any file.

The default size suits a laptop's CPU. One that keeps a large GPU busy:

    python examples/train_moe.py --layers 4 --hidden 1024 --heads 16 --intermediate 512 \\
        --num-experts 32 --top-k 4 --context 512 --batch 32 --steps 300 --lr 1e-3
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import torch
import training
from byte_data import batch, read_text, split
from byte_model import EXPERTS, ByteModel, build_model
from torch import Tensor
from tqdm import tqdm

UNTIMED_STEPS = 5  # the first ones build kernels and grow the allocator's pool


class Run(NamedTuple):
    losses: Tensor  # [steps]
    counts: Tensor  # [steps, layers, experts]
    held_out_loss: float
    tokens_per_second: float


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "--experts",
        choices=EXPERTS,
        default="moe",
        help="the fused layer (default), GroupedLinear, or a loop of nn.Linear",
    )
    add("--precision", choices=["fp8"], help="run the experts' products in FP8")
    training.add_options(parser)
    add("--plot", type=Path, default=Path("train_moe.png"), help="default: %(default)s")
    add("--no-plot", dest="plot", action="store_const", const=None)
    return parser


def train(model: ByteModel, text: Tensor, held_out: Tensor, args: argparse.Namespace) -> Run:
    dtype = training.DTYPES[args.dtype]
    optimizer = training.make_optimizer(model)
    losses, counts = [], []
    first_timed = min(UNTIMED_STEPS, args.steps - 1)
    progress = tqdm(range(args.steps), unit="step")
    for step in progress:
        if step == first_timed:
            start = training.clock(text.device)
        sample = batch(text, args.batch, args.context, step, args.seed)
        lr = training.learning_rate(step, args.steps, args.lr)
        loss, step_counts = training.train_step(model, optimizer, sample, lr, dtype)
        losses.append(loss)
        counts.append(step_counts)
        if step % 20 == 0:  # reading the loss waits for the GPU
            progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    seconds = training.clock(text.device) - start
    return Run(
        torch.stack(losses).cpu(),
        torch.stack(counts).cpu(),
        training.held_out_loss(model, held_out, args.batch, dtype),
        (args.steps - first_timed) * args.batch * args.context / seconds,
    )


def plot(run: Run, path: Path) -> None:
    from matplotlib.figure import Figure  # not needed with --no-plot

    figure = Figure(figsize=(10, 4), layout="constrained")
    loss, load = figure.subplots(1, 2)
    loss.plot(run.losses, linewidth=1, label="training")
    loss.axhline(run.held_out_loss, color="black", linestyle="--", label="held out, at the end")
    loss.set(title="Loss", xlabel="step", ylabel="nats a byte")
    loss.legend()
    last = run.counts[:, -1]
    load.stackplot(range(len(last)), (last / last.sum(1, keepdim=True)).T)
    load.set(title="Load of each expert in the last layer", xlabel="step", ylabel="share of slots")
    load.margins(0)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main(argv: list[str] | None = None) -> Run:
    parser = make_parser()
    args = parser.parse_args(argv)
    if args.precision and args.experts == "loop":
        parser.error("--precision needs --experts moe or grouped, got loop")
    try:
        text, held_out = split(read_text(args.text).to(args.device), args.context)
        config = training.model_config(args)
        model = build_model(config, args.experts, args.seed, args.precision, args.device)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    parameters = sum(parameter.numel() for parameter in model.parameters())
    print(
        f"{parameters:,} parameters, {len(text):,} bytes of text; experts: {args.experts}, "
        f"in {args.precision or args.dtype} on {args.device}"
    )
    run = train(model, text, held_out, args)
    print(f"held-out loss: {run.held_out_loss:.4f} nats a byte")
    print(f"speed: {run.tokens_per_second:,.0f} tokens a second")
    if args.plot:
        plot(run, args.plot)
        print(f"plot: {args.plot}")
    return run


if __name__ == "__main__":
    main()
