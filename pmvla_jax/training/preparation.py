"""From a recipe, its data and its starting checkpoint to the model that the run trains."""

import dataclasses
import logging
from collections.abc import Mapping

import numpy as np
from etils import epath

from pmvla_jax.data.mixture import Mixture
from pmvla_jax.data.statistics import suspect_dimensions
from pmvla_jax.errors import InputError, blaming
from pmvla_jax.formats import qwen, release
from pmvla_jax.formats.architecture import Architecture, ExpertArchitecture
from pmvla_jax.formats.embodiment import Embodiment, dimension_names
from pmvla_jax.formats.encoders import read_encoder
from pmvla_jax.formats.model_spec import ImageFormat, ModelSpec, PromptFormat
from pmvla_jax.formats.statistics import Statistics
from pmvla_jax.inputs import action_tokens
from pmvla_jax.inputs.normalisation import Scaler
from pmvla_jax.inputs.processor import Demonstration, QuestionAnswer
from pmvla_jax.inputs.prompts import normalise_instruction
from pmvla_jax.training.recipe import ModelConfig, Recipe

_FITTING_SAMPLES = 4096
_RANGE_SAMPLES = 512

log = logging.getLogger(__name__)


def prepare_spec(recipe: Recipe, mixture: Mixture, start: ModelSpec | None) -> ModelSpec:
    model, robots = recipe.model, mixture.embodiments()
    if robots and model.expert is None and model.action_tokens is None:
        raise InputError("Nothing would learn from the episodes. Set model.expert or model.action_tokens.")
    start = start or _from_scratch(model, mixture)
    spec = dataclasses.replace(
        start,
        architecture=run_architecture(model, robots, start.architecture),
        images=model.images or start.images,
        prompt=model.prompt or start.prompt,
        embodiments=robots,
        statistics=_statistics(recipe, mixture, start),
        fast_files={},
        token_horizon=None,
    )
    _report_dimensions(spec, mixture, measured=recipe.data.statistics in ("pooled", "mixture"))
    return _with_action_tokens(spec, model, mixture, start) if model.action_tokens and robots else spec


def run_architecture(
    model: ModelConfig, robots: Mapping[str, Embodiment], start: Architecture
) -> Architecture:
    encoder = (
        start.encoder if model.second_encoder in (None, "random") else read_encoder(str(model.second_encoder))
    )
    if encoder and encoder.patch and start.vision.token_side % encoder.patch:
        raise InputError(
            f"Patches of {encoder.patch} pixels do not fill tokens of {start.vision.token_side}."
        )
    return dataclasses.replace(start, expert=_expert_sizes(model, robots, start.expert), encoder=encoder)


def _expert_sizes(
    model: ModelConfig, robots: Mapping[str, Embodiment], stored: ExpertArchitecture | None
) -> ExpertArchitecture | None:
    if (config := model.expert) is None:
        return None
    if not robots and not (config.action_dim and config.state_dim):
        raise InputError("The recipe has an expert, but the data has no episodes.")
    head = {
        "action_dim": config.action_dim or max(robot.action_dim for robot in robots.values()),
        "state_dim": config.state_dim or max(robot.used_state_dim for robot in robots.values()),
        "horizon": model.horizon,
    }
    fresh = ExpertArchitecture(
        0, 0, 0, width=config.width, head_size=config.head_size, dropout=config.dropout
    )
    return dataclasses.replace(stored or fresh, **head)  # type: ignore[arg-type]


def _contents(mixture: Mixture, count: int) -> list[Demonstration | QuestionAnswer]:
    rng = np.random.default_rng(0)
    return [mixture.draw(rng).content for _ in range(count)]


def _from_scratch(model: ModelConfig, mixture: Mixture) -> ModelSpec:
    if model.architecture is None:
        raise InputError("Say where the weights come from, with --config.init_from=CHECKPOINT.")
    images, prompt = model.images or ImageFormat(), model.prompt or PromptFormat()
    texts = []
    for content in _contents(mixture, _FITTING_SAMPLES):
        if isinstance(content, Demonstration):
            task = prompt.template.replace("{instruction}", normalise_instruction(content.instruction))
            texts.append(task + prompt.origin_tag)
        else:
            texts += [content.question + prompt.origin_tag, content.answer]
    files = qwen.new_files(model.architecture, texts, least_pixels=images.canvas[0] * images.canvas[1])
    return ModelSpec(qwen.read_architecture(files), images, prompt, files)


def _statistics(recipe: Recipe, mixture: Mixture, start: ModelSpec) -> dict[str, Statistics]:
    mode, robots = recipe.data.statistics, mixture.embodiments()
    known: dict[str, Statistics] = {}
    if mode == "inherit":
        known = {
            name: start.statistics[name] for name in robots if start.embodiments.get(name) == robots[name]
        }
    elif mode not in ("pooled", "mixture"):
        known = release.read_statistics(epath.Path(mode))
        if missing := set(robots) - set(known):
            raise InputError(
                f"{mode} has no statistics for {', '.join(sorted(missing))}, only {', '.join(known)}."
            )
    return mixture.statistics(by_weight=mode == "mixture", known=known)


def _scalers(spec: ModelSpec, name: str) -> dict[str, Scaler]:
    robot, statistics = spec.embodiments[name], spec.statistics[name]
    with blaming(f"Embodiment {name!r}"):
        return {
            "state": Scaler.of(robot.state, statistics.state),
            "actions": Scaler.of(robot.action, statistics.action),
        }


def _report_dimensions(spec: ModelSpec, mixture: Mixture, measured: bool) -> None:
    """Names odd dimensions and, if the statistics come from elsewhere, how much of the data they miss."""
    contents = [] if measured else _contents(mixture, _RANGE_SAMPLES)
    for name, robot in spec.embodiments.items():
        _scalers(spec, name)
        statistics = spec.statistics[name]
        for message in suspect_dimensions(robot, statistics):
            log.warning("%s: %s.", name, message)
        own = [
            content
            for content in contents
            if isinstance(content, Demonstration) and content.embodiment == name
        ]
        for groups, summary, values in (
            (robot.state, statistics.state, [content.state for content in own]),
            (robot.action, statistics.action, [content.actions[0] for content in own]),
        ):
            if values:
                outside = np.less(values, np.array(summary.min) - 1e-5) | np.greater(
                    values, np.array(summary.max) + 1e-5
                )
                for dimension, share in zip(dimension_names(groups), outside.mean(axis=0), strict=True):
                    if share > 0.01:
                        log.warning(
                            "%s: %.0f%% of %s is outside the statistics' range.", name, 100 * share, dimension
                        )


def _with_action_tokens(spec: ModelSpec, model: ModelConfig, mixture: Mixture, start: ModelSpec) -> ModelSpec:
    available = len(qwen.action_token_ids(spec.qwen_files))
    if model.action_tokens == "inherit":
        if not start.fast_files:
            raise InputError(
                'init_from has no action vocabulary. Set model.action_tokens to one, or to "fit".'
            )
        files = start.fast_files
    elif model.action_tokens == "fit":
        scalers = {name: _scalers(spec, name)["actions"] for name in spec.embodiments}
        contents = _contents(mixture, _FITTING_SAMPLES)
        chunks = (
            scalers[c.embodiment].normalise(c.actions) for c in contents if isinstance(c, Demonstration)
        )
        files = action_tokens.fit_files(chunks, available or model.fitted_action_tokens)
    else:
        files = action_tokens.read_files(str(model.action_tokens))
    spec = dataclasses.replace(spec, fast_files=files, token_horizon=model.horizon)
    if available:
        return spec
    qwen_files = qwen.with_action_tokens(spec.qwen_files, action_tokens.ActionTokenizer(files).size)
    architecture = dataclasses.replace(spec.architecture, text=qwen.read_architecture(qwen_files).text)
    return dataclasses.replace(spec, qwen_files=qwen_files, architecture=architecture)
