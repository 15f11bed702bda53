"""`pmvla data`"""

import argparse
from pathlib import Path
from typing import Any

from pmvla_jax.cli import convert
from pmvla_jax.cli.arguments import add_datasets, natural, positive
from pmvla_jax.errors import InputError

_PRINTED_FAULTS = 200


def add_to(commands: Any) -> None:
    commands = commands.add_parser("data", help="convert, check and look at data").add_subparsers(
        required=True, metavar="COMMAND"
    )
    convert.add_to(commands)

    parser = commands.add_parser("check", help="name a dataset's faults, and exit with 1 if it has any")
    add_datasets(parser)
    parser.add_argument(
        "--every", type=positive, default=1, help="decode only every n-th frame, and the last"
    )
    parser.add_argument("--workers", type=positive, default=1, help="local processes")
    parser.set_defaults(run=check)

    parser = commands.add_parser("stats", help="exact statistics over all frames, for each robot")
    add_datasets(parser)
    parser.add_argument(
        "--output", help="write them here, for --config.data.statistics; otherwise they are printed"
    )
    parser.set_defaults(run=stats)

    parser = commands.add_parser("view", help="show samples as the model sees them")
    add_datasets(parser)
    parser.add_argument(
        "--config", default="stage1", metavar="RECIPE", help="whose canvas to use (default: stage1)"
    )
    parser.add_argument("--samples", type=positive, default=6)
    parser.add_argument("--seed", type=natural, default=0)
    parser.add_argument(
        "--output", type=Path, default=Path("samples.png"), help="a .png, or a .rrd for Rerun"
    )
    parser.add_argument("--rerun", action="store_true", help="open Rerun's viewer instead")
    parser.set_defaults(run=view)


def check(options: argparse.Namespace) -> None:
    from pmvla_jax.data.checking import faults_of
    from pmvla_jax.data.discovery import discover
    from pmvla_jax.data.lerobot import LeRobotEpisodes

    count = 0
    for store in discover(options.path, options.robot, options.depth, guess=True):
        print(f"Checking {store.name}: {store.frames:,} frames", flush=True)
        if isinstance(store, LeRobotEpisodes) and (flat := store.cameras_without_geometry()):
            print(f"  No geometry to check for {', '.join(flat)}.")
        for fault in faults_of(store, options.every, options.workers):
            count += 1
            if count <= _PRINTED_FAULTS:
                print(f"  {fault}", flush=True)
    if count:
        raise InputError(
            f"Faults found: {count}." + f" The first {_PRINTED_FAULTS} are above." * (count > _PRINTED_FAULTS)
        )
    print("No faults.")


def stats(options: argparse.Namespace) -> None:
    import logging

    from etils import epath

    from pmvla_jax.data.statistics import suspect_dimensions
    from pmvla_jax.formats.documents import write_atomically
    from pmvla_jax.formats.release import statistics_bytes

    mixture = _mixture(options, horizon=1)
    if not (statistics := mixture.statistics(by_weight=False, known={})):
        raise InputError(f"{options.path} holds scenes, which have no statistics.")
    for name, robot in mixture.embodiments().items():
        for message in suspect_dimensions(robot, statistics[name]):
            logging.getLogger("pmvla_jax").warning("%s: %s.", name, message)
    if options.output:
        write_atomically(epath.Path(options.output), statistics_bytes(statistics))
    else:
        print(statistics_bytes(statistics).decode(), end="")


def view(options: argparse.Namespace) -> None:
    import numpy as np

    from pmvla_jax.evaluation import sample_views
    from pmvla_jax.formats.model_spec import ImageFormat
    from pmvla_jax.inputs.images import to_canvas
    from pmvla_jax.inputs.processor import Demonstration
    from pmvla_jax.training.recipe import load_recipe

    if options.output.suffix not in (".png", ".rrd"):
        raise InputError(f"--output {options.output} has to end in .png or .rrd.")
    model = load_recipe(options.config, options.overrides).model
    mixture, rng, shown = _mixture(options, model.horizon), np.random.default_rng(options.seed), []
    for index in range(options.samples):
        source = mixture.sources[index % len(mixture.sources)]
        sample = source.draw(rng)
        content = sample.content
        text = (
            content.instruction
            if isinstance(content, Demonstration)
            else f"{content.question} -> {content.answer}"
        )
        canvases = [to_canvas(seen, model.images or ImageFormat()) for seen in sample.load_views()]
        shown.append((f"{source.store.name}: {text}", canvases))
    if options.rerun or options.output.suffix == ".rrd":
        sample_views.show_in_rerun(shown, None if options.rerun else options.output)
    else:
        sample_views.sheet(shown).save(options.output)
    if not options.rerun:
        print(f"Wrote {options.output}")


def _mixture(options: argparse.Namespace, horizon: int) -> Any:
    from pmvla_jax.data.config import DataConfig
    from pmvla_jax.data.discovery import discover
    from pmvla_jax.data.mixture import Mixture, as_source

    stores = discover(options.path, options.robot, options.depth, guess=True)
    return Mixture([as_source(store, DataConfig(), horizon) for store in stores], [1.0] * len(stores))
