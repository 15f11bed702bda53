"""A loaded model that acts and answers."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from pmvla_jax.checkpoints.sources import Checkpoint, open_checkpoint
from pmvla_jax.errors import unknown
from pmvla_jax.formats.architecture import Architecture
from pmvla_jax.formats.model_spec import ModelSpec
from pmvla_jax.formats.tensor_names import UNUSED
from pmvla_jax.inputs.action_tokens import MalformedActionTokens
from pmvla_jax.inputs.actor import Actor, Chunks
from pmvla_jax.inputs.batch import Batch, Example
from pmvla_jax.inputs.observation import Observation
from pmvla_jax.model.compiler_options import get_compiler_options
from pmvla_jax.model.decoding import generate
from pmvla_jax.model.execution import ExecutionConfig
from pmvla_jax.model.inference_params import prepare_inference_params
from pmvla_jax.model.params import FlatParams, Params, abstract_parameters, may_be_rounded
from pmvla_jax.model.vla import PointmapVLA
from pmvla_jax.policies.fingerprint import compute_fingerprint
from pmvla_jax.policies.packed_inputs import PackedInputs

DTYPES = ("bfloat16", "float32")
ANSWER_TOKENS = 512


class Policy(Actor):
    """It compiles once for each batch size, number of views, and prompt length in steps of 16 tokens."""

    token_multiple = 16
    malformed_chunks = 0  # How often `act_from_tokens` has failed.

    def __init__(self, spec: ModelSpec, flat_params: FlatParams, dtype: str = "bfloat16", **execution: Any):
        """Consumes `flat_params`, which is left empty. `execution` has other fields of `ExecutionConfig`."""
        super().__init__(spec)
        self.model = PointmapVLA(spec.architecture, ExecutionConfig(dtype, unroll=True, **execution))
        for path in [path for path in flat_params if path.startswith(UNUSED)]:
            del flat_params[path]
        self._fingerprint = compute_fingerprint(spec, flat_params)
        self.params = prepare_inference_params(self.model, flat_params, spec.images)

    @classmethod
    def load(cls, checkpoint: Checkpoint, dtype: str, *, ema: bool = False, **execution: Any) -> "Policy":
        """Loads `checkpoint` for the compute `dtype`; with `ema`, its averaged weights."""
        if dtype not in DTYPES:
            raise unknown("dtype", str(dtype), DTYPES)
        abstract_params = get_abstract_policy_params(checkpoint.spec.architecture, dtype)
        return cls(checkpoint.spec, checkpoint.load(abstract_params, ema=ema), dtype, **execution)

    def fingerprint(self) -> str:
        """Returns a hash of the settings and of every weight, wherever they were loaded from."""
        return self._fingerprint

    def sample(self, batch: Batch, noise: Chunks) -> Chunks:
        return np.asarray(get_sampler(self.model)(self.params, PackedInputs.from_tree((batch, noise))))

    def ask(self, observation: Observation, question: str, *, temperature: float = 0.0, seed: int = 0) -> str:
        """Answers a question about what the cameras see."""
        return self.answer(
            [self.processor.question(observation, question)], temperature=temperature, seed=seed
        )[0]

    def answer(
        self,
        examples: Sequence[Example],
        *,
        temperature: float = 0.0,
        seed: int = 0,
        limit: int = ANSWER_TOKENS,
    ) -> list[str]:
        return [
            self.processor.prompter.decode(ids) for ids in self.generate(examples, temperature, seed, limit)
        ]

    def act_from_tokens(
        self, observation: Observation, embodiment: str | None = None
    ) -> Float[np.ndarray, "horizon dims"]:
        """Acts through the discrete action tokens, as a Stage 1 model can. Raises `MalformedActionTokens`."""
        robot = self.spec.embodiment(embodiment)
        # A token holds at least one byte, and a coefficient takes at most two.
        limit = 2 * (self.spec.token_horizon or 0) * robot.action_dim + 1
        (ids,) = self.generate([self.processor.task(observation, robot)], limit=limit)
        try:
            return self.processor.decode_actions(ids, robot)
        except MalformedActionTokens:
            self.malformed_chunks += 1
            raise

    def generate(
        self, examples: Sequence[Example], temperature: float = 0.0, seed: int = 0, limit: int = ANSWER_TOKENS
    ) -> list[list[int]]:
        """The ids that follow each prompt, up to the end of the turn."""
        stop = self.processor.prompter.turn_end
        batch, key = self.collate(examples), jax.random.key(seed)
        rows = get_generator(self.model)(
            self.params, batch, key, float(temperature), limit=limit, stop=stop
        ).tolist()
        return [row[: row.index(stop)] if stop in row else row for row in rows]


def get_abstract_policy_params(architecture: Architecture, dtype: str) -> FlatParams:
    """Returns the shapes and dtypes that a policy loads. Biases are cast to `dtype` once, here."""
    abstract_params = abstract_parameters(architecture)
    return {
        path: abstract.update(dtype=jnp.dtype(dtype))
        if may_be_rounded(path) or path.removesuffix("bias") + "kernel" in abstract_params
        else abstract
        for path, abstract in abstract_params.items()
        if not path.startswith(UNUSED)
    }


def load_policy(source: str | os.PathLike, dtype: str = "bfloat16", *, ema: bool = False) -> Policy:
    """Loads a run folder, a checkpoint in the authors' layout, or a hub id."""
    return Policy.load(open_checkpoint(source), dtype, ema=ema)


@functools.cache
def get_sampler(model: PointmapVLA) -> jax.stages.Wrapped:
    """Returns the jitted function from parameters and a packed (batch, noise) pair to actions."""

    def sample_actions(params: Params, inputs: PackedInputs) -> jax.Array:
        batch, noise = inputs.unpack()
        actions = model.apply({"params": params}, batch, noise[:, None], method=PointmapVLA.sample_actions)
        return actions[:, 0]

    return jax.jit(sample_actions, compiler_options=get_compiler_options(model.execution_config))


@functools.cache
def get_generator(model: PointmapVLA) -> jax.stages.Wrapped:
    """Returns `generate` for `model`, jitted."""
    options = get_compiler_options(model.execution_config)
    return jax.jit(functools.partial(generate, model), static_argnames="limit", compiler_options=options)
