"""`pmvla bench`"""

import argparse
from typing import Any

from pmvla_jax.cli.arguments import positive

_BENCHMARKS = (
    "predict",
    "request",
    "decode",
    "gradient",
    "robocasa",
    "stage1",
    "stage2",
    "finetune",
    "loader",
    "checkpoint",
)


def add_to(commands: Any) -> None:
    parser = commands.add_parser("bench", help="time this machine on random weights, and against PyTorch")
    parser.add_argument("--size", choices=("tiny", "0.8B", "2B", "4B"), default="0.8B")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    parser.add_argument("--views", type=positive, default=2)
    parser.add_argument("--tokens", type=positive, help="of a prompt; by default 40, and 66 a view")
    parser.add_argument("--rows", type=positive, help="of the gradient; by default 1 on a CPU, and else 32")
    parser.add_argument("--only", nargs="+", choices=_BENCHMARKS, default=_BENCHMARKS)
    parser.add_argument(
        "--peers", nargs="*", choices=("eager", "compiled"), default=("eager", "compiled"), help="of PyTorch"
    )
    parser.add_argument("--minutes", type=positive, default=30, help="what does not fit them is left out")
    parser.add_argument("--json", action="store_true")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from pmvla_jax.bench.report import format_result
    from pmvla_jax.bench.suite import Suite, run_suite
    from pmvla_jax.bench.workload import Settings
    from pmvla_jax.formats.documents import json_bytes

    tokens = options.tokens or 40 + 66 * options.views
    settings = Settings(options.size, options.dtype, options.views, tokens, options.rows or 0)
    result = run_suite(Suite(settings, options.only, options.peers), 60 * options.minutes)
    print(json_bytes(result).decode() if options.json else format_result(result), end="")
    if set(result["not_run"]) & set(options.only):
        raise SystemExit(1)
