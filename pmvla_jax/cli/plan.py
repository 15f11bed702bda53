"""`pmvla plan`"""

import argparse
from typing import Any

from pmvla_jax.cli.arguments import add_recipe, positive


def add_to(commands: Any) -> None:
    parser = commands.add_parser("plan", help="compile the train step for hardware that is absent")
    add_recipe(parser)
    parser.add_argument(
        "--hardware",
        required=True,
        metavar="KIND:COUNT",
        help="h100, h200, b200, rtx4090, v5e, v5p or v6e, such as h100:8",
    )
    parser.add_argument(
        "--slices", type=positive, default=1, help="TPU slices that the chips are spread over"
    )
    parser.add_argument("--memory-gib", type=float, help="of a device, for a card that is not listed")
    parser.add_argument("--estimate", action="store_true", help="skip the compiler")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--dump", metavar="FILE", help="write the compiled program here")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    import dataclasses
    import os
    from pathlib import Path

    # Planning needs no accelerator: it must not claim one, nor ask a cloud's metadata service for one.
    os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")

    from pmvla_jax.formats.documents import json_bytes
    from pmvla_jax.training.planning import plan
    from pmvla_jax.training.planning.report import describe
    from pmvla_jax.training.planning.targets import parse_target
    from pmvla_jax.training.recipe import load_recipe

    target = parse_target(options.hardware, options.slices, options.memory_gib)
    result, program = plan(
        load_recipe(options.config, options.overrides), target, use_compiler=not options.estimate
    )
    if options.dump:
        Path(options.dump).write_text(program)
    print(json_bytes(dataclasses.asdict(result)).decode() if options.json else describe(result), end="")
