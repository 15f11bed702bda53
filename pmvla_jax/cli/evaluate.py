"""`pmvla eval`"""

import argparse
import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pmvla_jax.cli import evaluate_open_loop, evaluate_questions
from pmvla_jax.cli.arguments import add_model, natural, positive
from pmvla_jax.cli.serve import make_server


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "eval", help="run a benchmark; the source may also be a server's ws:// address"
    )
    add_model(parser)
    parser.add_argument(
        "--benchmark",
        required=True,
        choices=("libero", "libero-plus", "robocasa", "tabletop", "questions", "open-loop"),
    )
    parser.add_argument("--workdir", required=True, type=Path)
    parser.add_argument(
        "--block", nargs="+", type=natural, default=(), metavar="VIEW", help="cameras to cover, from 0"
    )
    rollouts = parser.add_argument_group("simulators")
    rollouts.add_argument(
        "--only", default="", metavar="PATTERN", help="tasks whose suite/task/perturbation matches"
    )
    rollouts.add_argument("--seeds", nargs="+", type=natural, help="by default, the protocol's")
    rollouts.add_argument(
        "--episodes", type=positive, help="a task and seed; by default, the protocol's, and 5 in open loop"
    )
    rollouts.add_argument(
        "--first-episode", type=natural, default=0, help="to leave out initial states that were trained on"
    )
    rollouts.add_argument("--videos", type=natural, default=20, help="how many tasks get one")
    rollouts.add_argument(
        "--workers", type=positive, default=min(max((os.cpu_count() or 1) - 1, 1), 12), help="simulators"
    )
    rollouts.add_argument("--embodiment", help="which robot, if the model drives several")
    recorded = parser.add_argument_group("questions and open-loop")
    recorded.add_argument("--data", help="a corpus of scenes or a dataset of episodes, or a folder of them")
    recorded.add_argument("--robot", help="for LeRobot data: a built-in robot or a robot file")
    recorded.add_argument(
        "--held-out-every",
        type=positive,
        default=1,
        help="only every n-th scene or episode, as in the recipe",
    )
    evaluate_questions.add_options(parser.add_argument_group("questions"))
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    if options.benchmark == "questions":
        evaluate_questions.run(options)
        return

    from pmvla_jax.evaluation.protocols import BENCHMARKS
    from pmvla_jax.evaluation.runner import Evaluation, evaluate

    # Missing data or a missing simulator is named before the model loads.
    if options.benchmark == "open-loop":
        episodes = evaluate_open_loop.choose_episodes(options)
        with _server(options, rotary=None, clients=1) as (url, key):
            evaluate_open_loop.run(options, episodes, url, key)
    else:
        names = ("benchmark", "workdir", "only", "seeds", "episodes", "first_episode", "videos", "workers")
        evaluation = Evaluation(
            block=tuple(options.block), **{name: getattr(options, name) for name in names}
        )
        evaluation.trials()
        with _server(options, BENCHMARKS[options.benchmark].rotary, options.workers) as (url, key):
            evaluate(evaluation, url, key)
    print((options.workdir / "report.md").read_text().partition("![")[0], end="")


@contextlib.contextmanager
def _server(
    options: argparse.Namespace, rotary: str | None, clients: int
) -> Iterator[tuple[str, str | None]]:
    """An address and its key: the source's, or those of a server for it."""
    from pmvla_jax.serving.server import Settings

    if options.source.startswith(("ws://", "wss://")):
        yield options.source, None
        return
    # One shape, so that not even rounding depends on which episodes happen to share a batch.
    settings = Settings(
        key=secrets.token_hex(),
        embodiment=options.embodiment,
        batch_sizes=(clients,),
        instruction_tokens=(96,),
    )
    with make_server(options.source, options.dtype, rotary, settings).in_background() as url:
        yield url, settings.key
