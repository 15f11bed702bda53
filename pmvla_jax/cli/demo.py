"""`pmvla demo`"""

import argparse
from pathlib import Path
from typing import Any


def add_to(commands: Any) -> None:
    parser = commands.add_parser("demo", help="record, train both stages, evaluate and export, in miniature")
    parser.add_argument("--workdir", required=True, type=Path)
    parser.add_argument(
        "--quick", action="store_true", help="run every step, without training long enough to learn"
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from pmvla_jax import allocator, runtime
    from pmvla_jax.demo.steps import run_demo

    allocator.reuse_freed_memory()
    runtime.use_compilation_cache()
    run_demo(options.workdir, options.quick)
