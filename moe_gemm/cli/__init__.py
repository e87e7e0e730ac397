"""`python -m moe_gemm info | check | bench`."""

import argparse
from collections.abc import Sequence

from moe_gemm.cli import bench, check, info


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m moe_gemm")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the back ends, and why any is missing")
    commands.add_parser("check", help="test each back end against the reference on this GPU")
    bench.add_arguments(commands.add_parser("bench", help="time moe_gemm beside its peers"))
    args = parser.parse_args(arguments)
    if args.command == "bench":
        return bench.main(args)
    return info.main() if args.command == "info" else check.main()
