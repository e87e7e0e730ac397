"""Prints the error of each low-precision product on normally distributed bf16 inputs.

The error is the norm of the difference from the fp32 product of the unquantized inputs, over that
product's norm. The default size is large enough for wgrad to run in FP8.
"""

import argparse

import torch
import training

from moe_gemm import ops, quantize

GROUPS = 2


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--rows", type=training.positive, default=512, help="a group; default: %(default)s")
    add("--features", type=training.positive, default=4352, help="N and K; default: %(default)s")
    args = parser.parse_args(argv)
    device = "cuda" if torch.cuda.is_available() else "cpu"

    torch.manual_seed(0)
    x, dy = torch.randn(2, GROUPS * args.rows, args.features).to(device, torch.bfloat16)
    weight = torch.randn(GROUPS, args.features, args.features).to(device, torch.bfloat16)
    sizes = [args.rows] * GROUPS
    products = {"fprop": (x, weight), "dgrad": (dy, weight), "wgrad": (dy, x)}
    exact = {
        name: getattr(ops, name)(left.float(), right.float(), sizes, backend="reference")
        for name, (left, right) in products.items()
    }
    errors = {}

    def measure(label: str, name: str, right: object = None, **options: object) -> None:
        left, unquantized = products[name]
        result = getattr(ops, name)(left, right or unquantized, sizes, **options)
        errors[label] = ((result - exact[name]).norm() / exact[name].norm()).item()
        print(f"{label:32}{errors[label]:7.2%}")

    measure("bf16 fprop", "fprop")
    for name in products:
        measure(f"FP8 {name}", name, precision="fp8")
    if device == "cuda":  # the reference has one accumulator
        measure("FP8 fprop, fast accumulation", "fprop", precision="fp8", fast_accum=True)
    for name in ("fprop", "dgrad"):
        measure(f"FP8 {name}, frozen weight", name, quantize(weight, "fp8"))
    for size in (32, 128):
        measure(f"INT4 fprop, groups of {size}", "fprop", quantize(weight, "int4", group_size=size))
    if device == "cuda":  # the accumulator truncates, which shows when nothing cancels
        exact["fprop"] = ops.fprop(x.abs_().float(), weight.abs_().float(), sizes)
        measure("FP8 fprop, positive", "fprop", precision="fp8")
        measure("FP8 fprop, positive, fast", "fprop", precision="fp8", fast_accum=True)
    return errors


if __name__ == "__main__":
    main()
