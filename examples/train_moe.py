"""Trains a byte-level mixture-of-experts transformer on any file.

The default size suits a laptop's CPU. One that keeps a large GPU busy:

    python examples/train_moe.py --layers 4 --hidden 1024 --heads 16 --intermediate 512 \\
        --num-experts 32 --top-k 4 --context 512 --batch 32 --steps 300 --lr 1e-3

Under torchrun, the ranks share each batch and shard the model with FSDP2:

    torchrun --nproc-per-node 8 examples/train_moe.py --expert-parallel 4 --checkpoint runs/first
"""

import argparse
import dataclasses
import math
from pathlib import Path
from typing import NamedTuple

import ranks
import torch
import training
from byte_data import batch, read_text, split
from byte_model import EXPERTS, build_model
from checkpoints import Training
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
    positive = training.positive
    add(
        "--expert-parallel", type=positive, metavar="RANKS", help="split the experts this many ways"
    )
    add("--checkpoint", type=Path, metavar="FOLDER", help="save here, and resume from here")
    add("--save-every", type=positive, default=100, metavar="STEPS", help="default: %(default)s")
    add("--stop-at", type=positive, metavar="STEP", help="end early, on the schedule of --steps")
    return parser


def check_options(args: argparse.Namespace) -> None:
    if args.precision and args.experts == "loop":
        raise ValueError("--precision needs --experts moe or grouped, got loop")
    if args.expert_parallel and args.experts != "moe":
        raise ValueError(f"--expert-parallel needs --experts moe, got {args.experts}")
    if ranks.count() % (args.expert_parallel or 1):
        raise ValueError(
            f"--expert-parallel must divide the number of ranks that torchrun started, "
            f"{ranks.count()}, got {args.expert_parallel}"
        )
    if args.batch % ranks.count():
        raise ValueError(f"--batch must be a multiple of {ranks.count()} ranks, got {args.batch}")


def start(args: argparse.Namespace) -> Training:
    """A new model and optimizer, or those of the newest checkpoint."""
    config = training.model_config(args)
    model = build_model(config, args.experts, args.seed, args.precision, args.device)
    ranks.shard(model, args.device, args.expert_parallel)
    kept = (*dataclasses.asdict(config), "experts", "batch", "steps", "lr", "seed")
    state = Training(
        model,
        training.make_optimizer(model),
        settings={name: getattr(args, name) for name in kept},
        losses=torch.zeros(args.steps, device=args.device),
        counts=torch.zeros(
            args.steps, config.layers, config.num_experts, device=args.device
        ).long(),
    )
    if args.checkpoint:
        state.resume(args.checkpoint)
    return state


def train(state: Training, text: Tensor, held_out: Tensor, args: argparse.Namespace) -> Run:
    dtype = training.DTYPES[args.dtype]
    steps = range(state.step, min(args.steps, args.stop_at or args.steps))
    timed = steps[UNTIMED_STEPS:] or steps[-1:]
    began = math.nan  # stays so if the checkpoint leaves no step to take
    progress = tqdm(
        steps, initial=state.step, total=args.steps, unit="step", disable=not ranks.is_first()
    )
    for step in progress:
        if step == timed[0]:
            began = training.clock(text.device)
        sample = ranks.share(batch(text, args.batch, args.context, step, args.seed))
        lr = training.learning_rate(step, args.steps, args.lr)
        loss, counts = training.train_step(state.model, state.optimizer, sample, lr, dtype)
        state.losses[step] = ranks.total(loss) / ranks.count()
        state.counts[step] = ranks.total(counts)
        state.step = step + 1
        if step % 20 == 0:  # reading the loss waits for the GPU
            progress.set_postfix(loss=f"{state.losses[step].item():.3f}", refresh=False)
        if args.checkpoint and (state.step % args.save_every == 0 or step == steps[-1]):
            state.save(args.checkpoint)
    seconds = training.clock(text.device) - began
    return Run(
        state.losses[: state.step].cpu(),
        state.counts[: state.step].cpu(),
        training.held_out_loss(state.model, held_out, args.batch, dtype),
        len(timed) * args.batch * args.context / seconds if timed else 0.0,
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
    with ranks.joined(args.device):
        try:
            check_options(args)
            text, held_out = split(read_text(args.text).to(args.device), args.context)
            state = start(args)
        except (OSError, ValueError) as error:
            parser.error(str(error))
        first = ranks.is_first()
        if first:
            parameters = sum(parameter.numel() for parameter in state.model.parameters())
            print(
                f"{parameters:,} parameters, {len(text):,} bytes of text; experts: {args.experts}, "
                f"in {args.precision or args.dtype} on {args.device}"
            )
            if state.step:
                print(f"resuming after step {state.step}")
        run = train(state, text, held_out, args)
    if first:
        print(f"held-out loss: {run.held_out_loss:.4f} nats a byte")
        print(f"speed: {run.tokens_per_second:,.0f} tokens a second")
        if args.plot:
            plot(run, args.plot)
            print(f"plot: {args.plot}")
    return run


if __name__ == "__main__":
    main()
