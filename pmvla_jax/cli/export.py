"""`pmvla export`"""

import argparse
import functools
from typing import Any


def add_to(commands: Any) -> None:
    parser = commands.add_parser("export", help="write a checkpoint in the authors' layout")
    parser.add_argument("source", help="a run folder, a checkpoint, or a hub id")
    parser.add_argument("folder")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), help="by default, the source's")
    parser.add_argument("--ema", action="store_true", help="take the averaged weights")
    parser.add_argument(
        "--stock", action="store_true", help="only the backbone and RGB tower, for transformers"
    )
    parser.add_argument("--no-check", action="store_true", help="skip the comparison with PyTorch")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from pmvla_jax.checkpoints.export import export
    from pmvla_jax.checkpoints.sources import open_checkpoint
    from pmvla_jax.cli.export_check import can_compare, compare
    from pmvla_jax.formats.release import incompatibilities

    checkpoint, check = open_checkpoint(options.source), None
    if can_compare(checkpoint.spec) and not (options.no_check or options.stock):
        rounded = options.dtype == "bfloat16" and any(
            dtype.itemsize > 2 for dtype in checkpoint.dtypes().values()
        )
        check = functools.partial(
            compare, options.source, spec=checkpoint.spec, ema=options.ema, rounded=rounded
        )
    export(checkpoint, options.folder, dtype=options.dtype, ema=options.ema, stock=options.stock, check=check)
    print(f"Wrote {options.folder}")
    if not options.stock and (reasons := incompatibilities(checkpoint.spec)):
        print(f"`load_policy` runs it, but the authors' code would not run it rightly: {'; '.join(reasons)}.")
