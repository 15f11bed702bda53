"""Acting and predicting, for any framework that can run the network on a batch."""

import abc
import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, UInt8

from pmvla_jax.errors import InputError
from pmvla_jax.formats.architecture import ExpertArchitecture
from pmvla_jax.formats.model_spec import ModelSpec
from pmvla_jax.inputs.batch import Batch, Budgets, Example
from pmvla_jax.inputs.observation import Observation, View, finite_array
from pmvla_jax.inputs.processor import Processor

Chunks = Float[np.ndarray, "B horizon action_dim"]
NOT_FINITE = "The model gave NaN or infinity. Check its weights, and the units of the inputs."


class Actor(abc.ABC):
    token_multiple = 1  # Rows are padded to a multiple of this.

    def __init__(self, spec: ModelSpec):
        self.spec = spec
        self.processor = Processor(spec)

    @abc.abstractmethod
    def sample(self, batch: Batch, noise: Chunks) -> Chunks:
        """Normalised actions, for rows that hold one example each."""

    def act(
        self, observation: Observation, seed: int = 0, embodiment: str | None = None
    ) -> Float[np.ndarray, "horizon dims"]:
        """The next actions, in the robot's units. The same observation and seed give the same actions."""
        return self.act_batch([observation], [seed], embodiment)[0]

    def act_batch(
        self, observations: Sequence[Observation], seeds: Sequence[int], embodiment: str | None = None
    ) -> Float[np.ndarray, "B horizon dims"]:
        """Each observation has its own seed, so its actions do not depend on the others."""
        noise = np.stack([self.noise(seed) for seed, _ in zip(seeds, observations, strict=True)])
        robot = self.spec.embodiment(embodiment)
        examples = [self.processor.task(observation, robot) for observation in observations]
        return self.processor.restore_actions(self.run(examples, noise), robot)

    def predict(
        self,
        *,
        images: UInt8[np.ndarray, "B V H W 3"],
        instructions: Sequence[str],
        state: Float[np.ndarray, "B 1 state_dim"],
        pointmaps: Float[np.ndarray, "B V h w 3"] | None = None,
        valid: Bool[np.ndarray, "B V h w"] | None = None,
        noise: Chunks | None = None,
    ) -> Chunks:
        """Normalised actions from a normalised state. Without `noise`, row b uses that of seed b."""
        rows, expert = len(images), self.expert
        for name, value in (
            ("instructions", instructions),
            ("state", state),
            ("pointmaps", pointmaps),
            ("valid", valid),
        ):
            if value is not None and (isinstance(value, str) or len(value) != rows or not rows):
                raise InputError(f"{name} needs one entry for each of the {rows} rows of images.")
        if noise is None:
            noise = np.stack([self.noise(seed) for seed in range(rows)])
        noise = finite_array("noise", noise, (rows, expert.horizon, expert.action_dim))

        examples, robots = [], self.spec.embodiments.values()
        slots = min(max((robot.action_dim for robot in robots), default=expert.action_dim), expert.action_dim)
        for row in range(rows):
            absent = [None] * len(images[row])
            parts = [images[row], *(absent if part is None else part[row] for part in (pointmaps, valid))]
            if len({len(part) for part in parts}) > 1:
                raise InputError("images, pointmaps and valid need the same number of views.")
            views = [
                View(image, points=points, valid=mask) for image, points, mask in zip(*parts, strict=True)
            ]
            used = self.used_state(np.ravel(state[row]))
            examples.append(
                self.processor.normalised_task(self.processor.canvases(views), instructions[row], used, slots)
            )
        return self.run(examples, noise)

    def run(self, examples: Sequence[Example], noise: Chunks) -> Chunks:
        actions = self.sample(self.collate(examples), np.asarray(noise, np.float32))
        if not np.isfinite(actions).all():
            raise InputError(NOT_FINITE)
        return actions

    @property
    def expert(self) -> ExpertArchitecture:
        if self.spec.architecture.expert is None:
            raise InputError("This model has no action expert. Stage 2 adds one.")
        return self.spec.architecture.expert

    def noise(self, seed: int) -> Float[np.ndarray, "horizon action_dim"]:
        return np.random.default_rng(seed).standard_normal(
            (self.expert.horizon, self.expert.action_dim), np.float32
        )

    def used_state(self, state: Float[np.ndarray, "sent"]) -> Float[np.ndarray, "state_dim"]:
        """Takes the network's entries, or all of the robot's, of which RoboCasa's has more."""
        for robot in self.spec.embodiments.values():
            if len(state) == robot.state_dim != self.expert.state_dim:
                return finite_array("state", state, (robot.state_dim,))[
                    self.processor.scalers(robot.name)[0].used
                ]
        return finite_array("state", state, (self.expert.state_dim,))

    def collate(self, examples: Sequence[Example]) -> Batch:
        collator, views = self.processor.collator, [len(example.canvases) for example in examples]
        longest = max(collator.length(example.prompt) for example in examples)
        tokens = math.ceil(longest / self.token_multiple) * self.token_multiple
        budgets = Budgets(tokens, max(views), int(examples[0].control is not None), certain_images=min(views))
        return collator.collate([[example] for example in examples], budgets)
