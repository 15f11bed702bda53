"""The one path from observations to examples, for training, serving and evaluation."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from jaxtyping import Bool, Float

from pmvla_jax.errors import InputError, blaming
from pmvla_jax.formats.embodiment import Embodiment
from pmvla_jax.formats.model_spec import ModelSpec
from pmvla_jax.inputs.action_tokens import ActionTokenizer, MalformedActionTokens
from pmvla_jax.inputs.batch import Collator, Control, Example, Target
from pmvla_jax.inputs.images import Canvas, to_canvas
from pmvla_jax.inputs.normalisation import Scaler
from pmvla_jax.inputs.observation import MAX_VIEWS, Observation, View, finite_array
from pmvla_jax.inputs.prompts import Prompter

_MOST_THREADS = 4


@dataclasses.dataclass(frozen=True)
class Demonstration:
    """A moment of an episode, in the robot's units."""

    embodiment: str
    instruction: str
    state: Float[np.ndarray, "state_dim"]
    actions: Float[np.ndarray, "horizon action_dim"]
    counted: Bool[np.ndarray, "horizon"]  # The steps that the flow loss sees.


@dataclasses.dataclass(frozen=True)
class QuestionAnswer:
    question: str
    answer: str
    kind: str = "given"


@dataclasses.dataclass(frozen=True)
class Sample:
    """A training example whose pixels are not decoded yet, so that packing can measure it cheaply."""

    content: Demonstration | QuestionAnswer
    view_count: int
    load_views: Callable[[], Sequence[View]]


class Processor:
    def __init__(self, spec: ModelSpec):
        self.spec = spec
        self.prompter = Prompter(spec)
        self.collator = Collator.of(
            spec.architecture, spec.images, self.prompter.image, self.prompter.padding
        )
        self.scalers = functools.cache(self._scalers)

    def __reduce__(self) -> tuple[type, tuple[ModelSpec]]:
        return Processor, (self.spec,)

    @functools.cached_property
    def action_tokenizer(self) -> ActionTokenizer:
        if not self.spec.fast_files:
            raise InputError("This model was not trained on action tokens.")
        tokenizer, available = ActionTokenizer(self.spec.fast_files), len(self.prompter.action_ids)
        if tokenizer.size > available:
            raise InputError(
                f"The action vocabulary has {tokenizer.size} tokens; the model has room for {available}."
            )
        return tokenizer

    def task(self, observation: Observation, robot: Embodiment) -> Example:
        """An observation in the robot's units, ready for acting."""
        views = _in_camera_order(observation.views, robot)
        if observation.state is None:
            raise InputError(f"Acting needs the robot's state: {robot.state_dim} numbers.")
        state = finite_array("state", observation.state, (robot.state_dim,))
        state = self._used_state(state, robot.name)
        example = self.normalised_task(
            self.canvases(views, robot.depth_range), observation.instruction, state, robot.action_dim
        )
        if observation.plan is not None and (control := example.control):
            plan = finite_array("plan", observation.plan, (None, robot.action_dim))
            if not isinstance(
                observation.committed, int | np.integer
            ) or not 0 <= observation.committed <= len(plan):
                raise InputError(
                    f"committed has to be a whole number from 0 to the plan's {len(plan)} steps."
                )
            plan = plan[: len(control.kept)]
            control.actions[: len(plan), : robot.action_dim] = self.scalers(robot.name)[1].unclipped(plan)
            control.kept[: len(plan)] = _soft_mask(len(plan), min(observation.committed, len(plan)))
        return example

    def normalised_task(
        self,
        canvases: Sequence[Canvas],
        instruction: str,
        state: Float[np.ndarray, "state_dim"],
        action_dim: int,
    ) -> Example:
        prompt = self.prompter.task(instruction, len(canvases), _any_pointmap(canvases))
        no_actions = np.zeros((self.collator.action_shape[0], action_dim))
        return Example(
            prompt, canvases, control=self._control(state, no_actions, np.ones(len(no_actions), bool))
        )

    def question(self, observation: Observation, question: str) -> Example:
        canvases = self.canvases(observation.ordered_views)
        return Example(self.prompter.question(question, len(canvases), _any_pointmap(canvases)), canvases)

    def canvases(self, views: Sequence[View], depth_range: tuple[float, float] | None = None) -> list[Canvas]:
        if not 0 < len(views) <= MAX_VIEWS:
            raise InputError(f"There have to be 1 to {MAX_VIEWS} views, not {len(views)}.")

        def place(index: int, view: View) -> Canvas:
            with blaming(f"View {index}"):
                view.validate()
                return to_canvas(view.within(depth_range), self.spec.images)

        # A robot waits for this, and Pillow and NumPy release the interpreter. This thread takes a view too,
        # which is faster than starting another and waiting.
        with ThreadPoolExecutor(_MOST_THREADS) as threads:
            others = threads.map(place, range(1, len(views)), views[1:])
            return [place(0, views[0]), *others]

    def length(self, sample: Sample) -> int:
        """Exact, unless the sample turns out to have no valid point and loses its origin tag."""
        prompt, answer = self._tokens(sample, has_pointmap=self.collator.sees_geometry)
        return self.collator.length(prompt, answer)

    def example(self, sample: Sample) -> Example:
        canvases = [to_canvas(view, self.spec.images) for view in sample.load_views()]
        prompt, answer = self._tokens(sample, _any_pointmap(canvases))
        content = sample.content
        if isinstance(content, QuestionAnswer):
            return Example(prompt, canvases, answer, Target.ANSWER)
        actions = self.scalers(content.embodiment)[1].normalise(content.actions)
        control = self._control(self._used_state(content.state, content.embodiment), actions, content.counted)
        return Example(prompt, canvases, answer, Target.ACTION, control)

    def restore_actions(
        self, actions: Float[np.ndarray, "*b slots"], robot: Embodiment
    ) -> Float[np.ndarray, "*b dims"]:
        return self.scalers(robot.name)[1].restore(actions[..., : robot.action_dim])

    def decode_actions(self, ids: Sequence[int], robot: Embodiment) -> Float[np.ndarray, "horizon dims"]:
        """Generated action tokens, up to but without the end of the turn, in the robot's units."""
        tokens = [token - self.prompter.action_ids.start for token in ids]
        chunk = self.action_tokenizer.decode(tokens, self.spec.token_horizon or 0, robot.action_dim)
        if np.abs(chunk).max() > 2:
            raise MalformedActionTokens("The action tokens give values far outside the robot's range.")
        return self.restore_actions(chunk, robot)

    def _tokens(self, sample: Sample, has_pointmap: bool) -> tuple[Sequence[int], Sequence[int]]:
        content = sample.content
        if isinstance(content, QuestionAnswer):
            prompt = self.prompter.question(content.question, sample.view_count, has_pointmap)
            return prompt, self.prompter.answer(content.answer)
        prompt = self.prompter.task(content.instruction, sample.view_count, has_pointmap)
        if not self.spec.token_horizon:
            return prompt, ()
        tokens = self.action_tokenizer.encode(self.scalers(content.embodiment)[1].normalise(content.actions))
        return prompt, [*(self.prompter.action_ids[token] for token in tokens), self.prompter.turn_end]

    def _used_state(self, state: np.ndarray, embodiment: str) -> np.ndarray:
        scaler = self.scalers(embodiment)[0]
        return scaler.normalise(state)[scaler.used]

    def _control(self, state: np.ndarray, actions: np.ndarray, counted: np.ndarray) -> Control | None:
        if self.spec.architecture.expert is None:
            return None
        shape = self.collator.action_shape
        control = Control(
            np.zeros(self.collator.state_dim), np.zeros(shape), np.zeros(shape, bool), np.zeros(shape[0])
        )
        control.state[: len(state)] = state
        control.actions[:, : actions.shape[1]], control.mask[:, : actions.shape[1]] = (
            actions,
            counted[:, None],
        )
        return control

    def _scalers(self, embodiment: str) -> tuple[Scaler, Scaler]:
        """For the state and for actions."""
        robot, expert = self.spec.embodiments[embodiment], self.spec.architecture.expert
        with blaming(f"Embodiment {embodiment!r}", KeyError):
            if expert and (robot.used_state_dim > expert.state_dim or robot.action_dim > expert.action_dim):
                raise InputError(
                    f"it has {robot.used_state_dim} state and {robot.action_dim} action entries, "
                    f"but the model takes {expert.state_dim} and {expert.action_dim}."
                )
            statistics = self.spec.statistics[embodiment]
            return Scaler.of(robot.state, statistics.state), Scaler.of(robot.action, statistics.action)


def _soft_mask(steps: int, committed: int) -> Float[np.ndarray, "steps"]:
    """Real-time chunking's weights (Black et al., 2025): 1 for what is committed, then falling fast."""
    share = np.minimum((steps - np.arange(steps)) / (steps - committed + 1), 1)
    return share * np.expm1(share) / np.expm1(1)


def _any_pointmap(canvases: Sequence[Canvas]) -> bool:
    return any(canvas.points is not None for canvas in canvases)


def _in_camera_order(views: Sequence[View] | Mapping[str, View], robot: Embodiment) -> Sequence[View]:
    names = [camera.name for camera in robot.cameras]
    if isinstance(views, Mapping):
        if set(views) != set(names):
            raise InputError(
                f"This robot's cameras are {', '.join(names)}; got {', '.join(map(str, views))}."
            )
        return [views[name] for name in names]
    if len(views) != len(names):
        raise InputError(f"This robot has {len(names)} cameras ({', '.join(names)}); got {len(views)} views.")
    return views
