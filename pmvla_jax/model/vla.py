"""The complete model: two towers, the backbone and the action expert."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from pmvla_jax.formats.architecture import Architecture
from pmvla_jax.inputs.batch import Batch
from pmvla_jax.model.action_expert import (
    ActionExpert,
    Chunks,
    Context,
    CrossAttentionSource,
    DropoutKeys,
    Sources,
)
from pmvla_jax.model.backbone import Backbone, Features, Hidden
from pmvla_jax.model.encoders import LinearEmbedding, Vit
from pmvla_jax.model.execution import ExecutionConfig
from pmvla_jax.model.sharding import constrain
from pmvla_jax.model.vision import VisionTower

VisualTokens = Float[Array, "B I n d"]

# Names of the parameters that `prepare_inference_params` derives.
STACKED_TOWERS = "towers"
EULER_MODULATIONS = "euler_modulations"


def get_used_dimensions(batch: Batch) -> Bool[Array, "B A 1 1 action_dim"]:
    """Returns each robot's action dimensions. The others never train, so the expert sees zeros there."""
    return batch.action_mask.any(axis=2)[:, :, None, None]


def _create_geometry_encoder(architecture: Architecture, config: ExecutionConfig) -> nn.Module:
    vision = architecture.vision
    hidden_size = architecture.text.width
    if architecture.encoder is None:
        return VisionTower(vision, hidden_size, config)
    if architecture.encoder.kind == "linear":
        return LinearEmbedding(vision.token_side, hidden_size, config)
    return Vit(architecture.encoder, vision.token_side, hidden_size, config)


class PointmapVLA(nn.Module):
    architecture: Architecture
    execution_config: ExecutionConfig

    @nn.nowrap
    def apply(self, *args: Any, **kwargs: Any) -> Any:
        """Runs float32 matmuls at full precision, whose inputs an accelerator would otherwise round."""
        with jax.default_matmul_precision("highest" if self.execution_config.dtype == "float32" else None):
            return super().apply(*args, **kwargs)

    def setup(self) -> None:
        architecture = self.architecture
        self.rgb_tower = VisionTower(architecture.vision, architecture.text.width, self.execution_config)
        self.pointmap_tower = _create_geometry_encoder(architecture, self.execution_config)
        self.backbone = Backbone(architecture.text, self.execution_config)
        if architecture.expert:
            self.expert = ActionExpert(architecture.expert, architecture.text, self.execution_config)

    def encode_images(self, batch: Batch) -> tuple[VisualTokens, VisualTokens]:
        """Returns each tower's tokens. An image without a pointmap gets zeros, which no pointmap gives."""
        images = batch.images.reshape(-1, *batch.images.shape[2:]).astype(jnp.float32) / 127.5 - 1
        pointmaps = batch.pointmaps.reshape(-1, *batch.pointmaps.shape[2:])
        if self.has_variable("params", STACKED_TOWERS):
            tower_params = {"params": self.variables["params"][STACKED_TOWERS]}
            apply_towers: Any = jax.vmap(self.rgb_tower.clone(parent=None, name=None).apply)
            with jax.named_scope(STACKED_TOWERS):
                rgb, geometry = apply_towers(tower_params, jnp.stack([images, pointmaps]))
        else:
            rgb = self.rgb_tower(images)
            geometry = self.pointmap_tower(pointmaps) if pointmaps.size else jnp.zeros_like(rgb)
        rgb, geometry = (x.reshape(*batch.images.shape[:2], *x.shape[1:]) for x in (rgb, geometry))
        return rgb, jnp.where(batch.has_pointmap[..., None, None], geometry, 0)

    def embed_inputs(self, batch: Batch) -> Hidden:
        """Returns the token embeddings, with the sum of both towers in place of each image token."""
        rgb, geometry = self.encode_images(batch)
        indices = batch.image_starts[..., None] + np.arange(rgb.shape[2])
        scatter = jax.vmap(lambda sequence, indices, visual: sequence.at[indices].set(visual, mode="drop"))
        embedded = scatter(self.backbone.embed(batch.tokens), indices, rgb.astype(jnp.float32) + geometry)
        return constrain(embedded, "batch")

    def __call__(self, batch: Batch) -> Features:
        return self.backbone(self.embed_inputs(batch), batch.positions, batch.segments)

    def predict_velocity(
        self,
        batch: Batch,
        features: Features,
        actions: Chunks,
        times: Float[Array, "B A R"],
        dropout_keys: DropoutKeys = None,
    ) -> Chunks:
        """Returns the velocity of the noisy `actions` at `times`, given the backbone's `features`."""
        timestep_indices = (times * self.expert.config.time_buckets).astype(jnp.int32)
        sources = self._find_sources(batch)
        contexts = self.expert.compute_contexts(self._get_layer_outputs(features), sources, timestep_indices)
        actions *= get_used_dimensions(batch)
        return self.expert.predict_velocity(
            actions, timestep_indices, batch.state, contexts, sources, dropout_keys
        )

    def sample_actions(
        self, batch: Batch, noise: Float[Array, "B A horizon action_dim"]
    ) -> Float[Array, "B A horizon action_dim"]:
        """Takes Euler steps from `noise` to normalized actions. The towers and the backbone run once.

        With the weight `batch.kept`, a step moves straight toward `batch.actions` (real-time chunking).
        """
        num_steps = self.expert.config.euler_steps
        timestep_indices = self._get_euler_timestep_indices()
        sources = self._find_sources(batch)
        used_dimensions = get_used_dimensions(batch)
        layers = self._get_layer_outputs(self(batch))
        contexts = self.expert.compute_contexts(layers, sources, timestep_indices[None, None])
        contexts, structure = jax.tree.flatten(contexts, is_leaf=lambda node: isinstance(node, Context))
        modulations = [context.modulation for context in contexts]
        if self.has_variable("params", EULER_MODULATIONS):  # The computed ones are then dead code.
            modulations = list(self.variables["params"][EULER_MODULATIONS])

        def advance(expert: ActionExpert, actions: Chunks, step: Int[Array, ""]) -> tuple[Chunks, None]:
            step_contexts = [
                context._replace(modulation=modulation[..., step, None, :])
                for context, modulation in zip(contexts, modulations, strict=True)
            ]
            step_contexts = jax.tree.unflatten(structure, step_contexts)
            velocity = expert.predict_velocity(
                actions, timestep_indices[step].reshape(1, 1, 1), batch.state, step_contexts, sources
            )
            straight_velocity = (batch.actions[:, :, None] - actions) / (1 - step / num_steps)
            velocity += batch.kept[:, :, None, :, None] * (straight_velocity - velocity)
            return actions + velocity * used_dimensions / num_steps, None

        # Unrolled, a GPU replays the prediction as one CUDA graph, and a CPU copies no weights into a loop.
        unroll = self.execution_config.unroll and self.execution_config.dtype == "bfloat16"
        loop = nn.scan(
            advance,
            variable_broadcast="params",
            unroll=num_steps if unroll else 1,
            check_constancy_invariants=False,
        )
        actions, _ = loop(self.expert, noise[:, :, None] * used_dimensions, jnp.arange(num_steps))
        return actions[:, :, 0]

    def compute_euler_modulations(self) -> Float[Array, "blocks 1 1 steps 2D"]:
        """Returns every block's time modulation at the Euler steps, which depends only on the weights."""
        contexts = self.expert.compute_contexts(None, None, self._get_euler_timestep_indices()[None, None])
        return jnp.stack(jax.tree.leaves(contexts))

    def _get_euler_timestep_indices(self) -> Int[Array, "steps"]:
        config = self.expert.config
        return jnp.arange(config.euler_steps) * config.time_buckets // config.euler_steps

    def _get_layer_outputs(self, features: Features) -> Any:
        """In the authors' hidden states the last entry is normed. Only an odd number of layers reads it."""
        if self.architecture.text.depth % 2 == 0:
            return features.layers
        if self.execution_config.unroll:
            return [(*features.layers[0][:-1], features.final)]
        return (*features.layers[:-1], features.final[None])

    def _find_sources(self, batch: Batch) -> Sources:
        """Each chunk attends to its prompt's images, with their two markers, and text. Never to an answer."""
        token_side = self.architecture.vision.token_side
        tokens_per_image = batch.images.shape[2] * batch.images.shape[3] // token_side**2 + 2
        length = batch.tokens.shape[1]
        starts = batch.image_starts[..., None]
        image_indices = jnp.where(starts < length, starts - 1 + np.arange(tokens_per_image), length)

        def make_source(token_indices: Int[Array, "B K"]) -> CrossAttentionSource:
            segment_ids = jnp.take_along_axis(
                batch.segments, token_indices, axis=1, mode="fill", fill_value=-1
            )
            return CrossAttentionSource(
                token_indices, segment_ids[:, None] == batch.action_segments[..., None]
            )

        return make_source(image_indices.reshape(len(starts), -1)), make_source(batch.prompt_text)
