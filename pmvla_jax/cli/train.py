"""`pmvla train`"""

import argparse
import logging
import os
import sys
from typing import Any

from pmvla_jax.cli.arguments import add_recipe
from pmvla_jax.errors import InputError

PREEMPTED = 75  # EX_TEMPFAIL: the launchers start the job again.


def add_to(commands: Any) -> None:
    parser = commands.add_parser("train", help="start or resume a run")
    add_recipe(parser)
    parser.add_argument("--workdir", required=True, help="a folder or a gs:// address")
    hosts = parser.add_argument_group("several hosts")
    hosts.add_argument(
        "--distributed", action="store_true", help="find the other hosts of a TPU pod or Slurm job"
    )
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="or name the first host, with the next two")
    hosts.add_argument("--processes", type=int)
    hosts.add_argument("--process", type=int)
    hosts.add_argument(
        "--peer-timeout", type=int, default=100, metavar="SECONDS", help="until a silent host counts as lost"
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    import jax

    from pmvla_jax import allocator, runtime
    from pmvla_jax.training import hosts
    from pmvla_jax.training.hardware import claim_accelerator_memory
    from pmvla_jax.training.loop import train
    from pmvla_jax.training.recipe import load_recipe

    recipe = load_recipe(options.config, options.overrides)
    runtime.use_compilation_cache()
    claim_accelerator_memory()
    if options.distributed or options.coordinator:
        logging.getLogger("pmvla_jax").info("Waiting for the other hosts")
        hosts.join(options.coordinator, options.processes, options.process, options.peer_timeout)
    if jax.default_backend() == "cpu":
        allocator.reuse_freed_memory()
    try:
        reached = train(recipe, options.workdir)
    except (InputError, OSError) as error:
        if jax.process_count() == 1:
            raise
        print(f"error: {error}", file=sys.stderr, flush=True)
        os._exit(1)  # An orderly exit would wait for the other hosts, which wait for this one.
    if reached < recipe.steps:
        raise SystemExit(PREEMPTED)
