"""The demo: record, train both stages, evaluate, answer and export. Each step resumes."""

import dataclasses
import logging
import time
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath

from pmvla_jax.checkpoints.export import export
from pmvla_jax.checkpoints.sources import open_checkpoint
from pmvla_jax.demo.recording import record
from pmvla_jax.errors import InputError
from pmvla_jax.evaluation import pictures
from pmvla_jax.evaluation.protocols import BENCHMARKS
from pmvla_jax.evaluation.rollouts import Act, Rollout, play
from pmvla_jax.formats.documents import json_bytes, write_atomically
from pmvla_jax.geometry.cameras import pose_matrix
from pmvla_jax.inputs.observation import Observation
from pmvla_jax.model.params import abstract_parameters, fresh_parameters
from pmvla_jax.policies.jax_policy import Policy, load_policy
from pmvla_jax.questions.generation import numbers
from pmvla_jax.questions.scoring import score
from pmvla_jax.simulation.tabletop import Tabletop
from pmvla_jax.simulation.worlds import Trial
from pmvla_jax.training.loop import train
from pmvla_jax.training.recipe import load_recipe

_SHOWN_ROLLOUTS, _SHOWN_ANSWERS = 4, 3
_SHIFT = pose_matrix(np.eye(3), np.array([0, 0.15, 0]))
_PICTURE_BOUNDS = np.array([[0.1, -0.5, 0.0], [0.9, 0.5, 0.15]])

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Scale:
    recordings: int
    episodes: int
    overrides: dict[str, Any]


_FULL, _QUICK = _Scale(6000, 50, {}), _Scale(20, 4, {"steps": 3})


def run_demo(workdir: Path, quick: bool) -> dict[str, Any]:
    start, scale = time.monotonic(), _QUICK if quick else _FULL
    folder = workdir / "quick" if quick else workdir  # So that neither takes the other's runs for its own.

    log.info("Recording %d episodes of the scripted expert", scale.recordings)
    record(epath.Path(folder / "data"), scale.recordings)
    for stage, init_from in (("stage1", None), ("stage2", str(folder / "stage1"))):
        log.info("Training %s", stage)
        recipe = load_recipe(
            f"demo:{stage}", {"data.root": str(folder / "data"), "init_from": init_from, **scale.overrides}
        )
        if train(recipe, folder / stage) < recipe.steps:
            raise InputError("The demo was stopped. The same command resumes it.")

    log.info("Evaluating on %d unseen scenes", scale.episodes)
    policy = load_policy(folder / "stage2", "float32")
    architecture = policy.spec.architecture
    untrained = Policy(
        policy.spec, fresh_parameters(architecture, abstract_parameters(architecture), 0), "float32"
    )
    world, trials = Tabletop(), BENCHMARKS["tabletop"].trials(episodes=scale.episodes)[: scale.episodes]
    result: dict[str, Any] = {"episodes": scale.episodes}
    for prefix, act in _contestants(policy, untrained, world).items():
        result[f"{prefix}success_rate"] = float(
            np.mean([play(world, trial, act, 1).succeeded for trial in trials])
        )
    _draw(
        [play(world, trial, policy.act, 1, keep=True) for trial in trials[:_SHOWN_ROLLOUTS]],
        workdir / "rollouts.png",
    )
    result |= _ask_positions(policy, trials)

    if not (folder / "export").exists():
        export(open_checkpoint(folder / "stage2"), folder / "export")
    result["seconds"] = round(time.monotonic() - start, 1)
    write_atomically(epath.Path(workdir / "result.json"), json_bytes(result))
    for name, value in result.items():
        log.info("  %s: %.3g", name, value)
    log.info("The picture is %s, and the exported model is %s", workdir / "rollouts.png", folder / "export")
    return result


def _contestants(policy: Policy, untrained: Policy, world: Tabletop) -> dict[str, Act]:
    """The policy, and three controls: untrained, told another block, and with points 15 cm to the left."""

    def misinformed(observation: Observation, seed: int) -> np.ndarray:
        return policy.act(
            dataclasses.replace(observation, instruction=world.instruction(world.target + 1)), seed
        )

    def miscalibrated(observation: Observation, seed: int) -> np.ndarray:
        pairs = zip(observation.ordered_views, world.cameras, strict=True)
        views = [dataclasses.replace(view, camera_to_base=_SHIFT @ pose) for view, pose in pairs]
        return policy.act(dataclasses.replace(observation, views=views), seed)

    return {
        "": policy.act,
        "untrained_": untrained.act,
        "swapped_instruction_": misinformed,
        "shifted_pointmap_": miscalibrated,
    }


def _ask_positions(policy: Policy, trials: list[Trial]) -> dict[str, float]:
    """Mean errors in metres, ours and the mean answer's. An unreadable answer counts as the origin."""
    world, examples, questions, truths = Tabletop(), [], [], []
    for trial in trials:
        world.begin(trial)
        name, box = world.boxes()[0]
        questions.append(f"Where is the {name}?")
        examples.append(policy.processor.question(world.observe(), questions[-1]))
        truths.append(box.centre)
    errors: list[float] = []
    for question, truth, answer in zip(questions, truths, policy.answer(examples, limit=32), strict=True):
        if len(errors) < _SHOWN_ANSWERS:
            log.info("  %s %r (truth: [%s])", question, answer, numbers(truth))
        error = score("position", numbers(truth, 6), answer).error
        errors.append(float(np.linalg.norm(truth)) if error is None else error)
    baseline = np.linalg.norm(truths - np.mean(truths, axis=0), axis=-1).mean()
    return {"position_error": float(np.mean(errors)), "mean_answer_position_error": float(baseline)}


def _draw(rollouts: list[Rollout], path: Path) -> None:
    rows = []
    for rollout in rollouts:
        views = [observation.ordered_views[0] for observation in rollout.observations]
        clouds = [view.pointmap() for view in views]
        cells = [view.image for view in views] + [
            pictures.colour_points(*cloud, _PICTURE_BOUNDS) for cloud in clouds
        ]
        outcome = "success" if rollout.succeeded else "failure"
        rows.append(
            (f"{rollout.observations[0].instruction}: {outcome} (left camera, then its pointmaps)", cells)
        )
    pictures.contact_sheet(rows, 128).save(path)
