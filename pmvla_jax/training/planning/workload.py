"""The model and the batch that a plan is for: the real ones where they are on disk, and else typical ones."""

import dataclasses
import math
import re

import numpy as np
from etils import epath

from pmvla_jax.checkpoints.sources import open_checkpoint
from pmvla_jax.formats.architecture import SIZES, Architecture
from pmvla_jax.formats.embodiment import Embodiment
from pmvla_jax.formats.model_spec import ImageFormat
from pmvla_jax.formats.robots import find_robot
from pmvla_jax.inputs.batch import Batch, Budgets, Collator
from pmvla_jax.training import objectives
from pmvla_jax.training.preparation import run_architecture
from pmvla_jax.training.recipe import Recipe
from pmvla_jax.training.startup import open_run

# LIBERO's prompts average 40 text tokens. The rest are our guesses at a corpus like the paper's.
_TEXT, _LONGEST_TEXT, _ANSWER, _ROBOT_VIEWS, _QUESTION_VIEWS = 40, 52, 40, 3, 1.8
_MEASURED_ROWS = 16


@dataclasses.dataclass(frozen=True)
class Workload:
    architecture: Architecture
    canvas: tuple[int, int]
    row: Batch  # One, for its shapes.
    counts: dict[str, float]  # The fields of `objectives.Counts`, for a whole batch.
    assumptions: tuple[str, ...]

    @property
    def has_token_loss(self) -> bool:
        return bool(self.counts["answer_tokens"] + self.counts["action_tokens"])


def workload(recipe: Recipe) -> Workload:
    has_weights = _is_local(recipe.init_from) or (recipe.init_from is None and recipe.model.architecture)
    return _measured(recipe) if has_weights and _is_local(recipe.data.root) else _typical(recipe)


def _is_local(source: str | None) -> bool:
    return source is not None and epath.Path(source).exists()


def _measured(recipe: Recipe) -> Workload:
    rows = open_run(recipe, None).rows
    sample = [rows.row(step, 0) for step in range(_MEASURED_ROWS)]
    counts = recipe.rows * np.mean([objectives.count(row) for row in sample], axis=0)
    spec = rows.processor.spec
    return Workload(
        spec.architecture,
        spec.images.canvas,
        sample[0],
        dict(zip(objectives.Counts._fields, counts.tolist(), strict=True)),
        (),
    )


def _architecture(recipe: Recipe) -> tuple[Architecture, list[str]]:
    source = recipe.init_from
    if source is None and recipe.model.architecture:
        return recipe.model.architecture, []
    known = re.fullmatch(r"Qwen/Qwen3\.5-(0\.8B|2B|4B)(-Base)?|DAVIAN-Robotics/PointmapVLA-\w+", source or "")
    if source and (_is_local(source) or not known):
        return open_checkpoint(source).spec.architecture, []
    size = (known and known[1]) or "4B"
    return SIZES[size], [f"Qwen3.5-{size}'s sizes, without reading init_from"]


def _typical(recipe: Recipe) -> Workload:
    model, (architecture, assumptions) = recipe.model, _architecture(recipe)
    names = [source.robot or recipe.data.robot for source in recipe.data.sources.values()]
    described = [find_robot(name) for name in names if name]
    robots = {robot.name: robot if isinstance(robot, Embodiment) else robot.embodiment for robot in described}
    if model.expert and not robots:
        widths = {"action_dim": model.expert.action_dim or 10, "state_dim": model.expert.state_dim or 17}
        model = dataclasses.replace(model, expert=dataclasses.replace(model.expert, **widths))  # type: ignore[arg-type]
    architecture = run_architecture(model, robots, architecture)
    expert = architecture.expert
    canvas, side = (model.images or ImageFormat()).canvas, architecture.vision.token_side
    collator = Collator.of(architecture, model.images or ImageFormat())

    questions = 0 if robots else recipe.data.question_share
    views = max((len(robot.cameras) for robot in robots.values()), default=_ROBOT_VIEWS)
    images, span = (1 - questions) * views + questions * _QUESTION_VIEWS, math.prod(canvas) // side**2 + 2
    answers, action_tokens = questions * _ANSWER, (1 - questions) * _ANSWER * bool(model.action_tokens)
    tokens, chunks = images * span + _TEXT + answers + action_tokens, (1 - questions) * bool(expert)
    if (packed := recipe.data.examples_per_row) > 1:
        slots = math.ceil(1.15 * packed * chunks) if questions else packed * bool(expert)
        budgets = Budgets(math.ceil(packed * tokens / 0.985 / 8) * 8, math.ceil(packed * images), slots)
    else:
        longest = views * span + _LONGEST_TEXT + 2 * _ANSWER * bool(answers + action_tokens)
        budgets = Budgets(math.ceil(longest / 8) * 8, views, int(bool(expert)), 0 if questions else views)
    budgets = dataclasses.replace(budgets, tokens=recipe.data.row_tokens or budgets.tokens)
    each = (
        1,
        tokens,
        images,
        images * collator.sees_geometry,
        chunks,
        answers,
        action_tokens,
        chunks * math.prod(collator.action_shape),
    )
    counts = {
        name: recipe.batch_size * value for name, value in zip(objectives.Counts._fields, each, strict=True)
    }
    assumptions.append(
        f"typical examples of {tokens:.0f} tokens and {images:.2g} images, in rows of {budgets.tokens} tokens"
    )
    return Workload(
        architecture,
        canvas,
        collator.empty(1, budgets),
        counts,
        tuple(assumptions),
    )
