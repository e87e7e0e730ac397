"""The training step, evaluation and options that the examples share."""

import argparse
import dataclasses
import math
import time
from pathlib import Path

import torch
from byte_data import batch
from byte_model import ByteModel, ModelConfig
from torch import Tensor, nn

from moe_gemm.distributed import clip_grad_norm_

BALANCE_WEIGHT = 0.01
HELD_OUT_BATCHES = 16
DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def add_options(parser: argparse.ArgumentParser) -> None:
    """The data, the model's size, and how and where to train."""
    gpu = torch.cuda.is_available()
    add = parser.add_argument
    add("--text", type=Path, help="any file; by default the Python standard library's sources")
    for field in dataclasses.fields(ModelConfig):
        flag = "--" + field.name.replace("_", "-")
        add(flag, type=positive, default=field.default, help="default: %(default)s")
    add("--batch", type=positive, default=16, help="sequences a step; default: %(default)s")
    add("--steps", type=positive, default=400, help="default: %(default)s")
    add("--lr", type=float, default=3e-3, help="peak learning rate; default: %(default)s")
    add("--seed", type=int, default=0)
    add("--device", choices=["cpu", "cuda"], default="cuda" if gpu else "cpu")
    add(
        "--dtype",
        choices=DTYPES,
        default="bfloat16" if gpu else "float32",
        help="of the products, by autocast; default: %(default)s",
    )


def model_config(args: argparse.Namespace) -> ModelConfig:
    return ModelConfig(**{f.name: getattr(args, f.name) for f in dataclasses.fields(ModelConfig)})


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trained, betas=(0.9, 0.95), weight_decay=0.1, fused=True)


def learning_rate(step: int, steps: int, peak: float) -> float:
    """Rises over the first tenth of the run, and falls along a cosine to a tenth of the peak."""
    warm_up = min(1.0, 10 * (step + 1) / steps)
    return peak * warm_up * (0.55 + 0.45 * math.cos(math.pi * step / steps))


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)


def train_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, text: Tensor, lr: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Returns the loss and the experts' counts, still on the device."""
    with autocast(text.device, dtype):
        loss, balance_loss, counts = model(text)
    (loss + BALANCE_WEIGHT * balance_loss).backward()
    clip_grad_norm_(model.parameters(), 1.0)
    for group in optimizer.param_groups:
        group["lr"] = lr
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach(), counts


@torch.no_grad()
def held_out_loss(model: ByteModel, text: Tensor, size: int, dtype: torch.dtype) -> float:
    """Nats a byte, on the same batches whatever the run's seed."""
    batches = (batch(text, size, model.config.context, step) for step in range(HELD_OUT_BATCHES))
    with autocast(text.device, dtype):
        return torch.stack([model(sample)[0] for sample in batches]).mean().item()


def clock(device: torch.device) -> float:
    """The time in seconds, once the device has caught up."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
