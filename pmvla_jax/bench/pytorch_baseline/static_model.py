"""PointmapVLA's forward pass with static shapes, no host synchronization and no host-to-device copy."""

from collections.abc import Callable
from typing import Any

import einops
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional
from transformers import vision_utils

from pmvla_jax.bench.pytorch_baseline import layers
from pmvla_jax.bench.pytorch_baseline.kernels import Kernels
from pmvla_jax.formats.architecture import TIME_FEATURES
from pmvla_jax.inputs.batch import Batch
from pmvla_jax.pytorch.expert import Block
from pmvla_jax.pytorch.model import Chunks, PointmapVLA

# A cross-attention block's keys, values and optional key mask; None for a self-attention block.
Context = tuple[Tensor, Tensor, Tensor | None] | None


class StaticModel:
    """Shares the weights of `model`, which must all have one dtype.

    Each sequence of a batch must contain one example that fills every image slot.
    `compile_region` is applied to each layer function; None runs them eagerly.
    """

    def __init__(
        self,
        model: PointmapVLA,
        image_size: tuple[int, int],
        kernels: Kernels,
        compile_region: Callable[[Callable], Callable] | None = None,
    ):
        self.model = model
        self.kernels = kernels
        self.backbone: Any = model.qwen_vl_interface.get_submodule("model.model")
        self.expert: Any = model.action_model
        self.dtype = next(model.parameters()).dtype
        self.device = next(model.parameters()).device
        self.geometry_stream = torch.cuda.Stream() if self.device.type == "cuda" else None

        # Inductor fuses the L2 normalization into the head split. In eager mode fla's kernel is faster.
        self.normalize_in_kernel = compile_region is None
        wrap = compile_region or (lambda function: function)
        self.apply_vision_block = wrap(layers.apply_vision_block)
        self.apply_attention_layer = wrap(layers.apply_attention_layer)
        self.project_delta_inputs = wrap(layers.project_delta_inputs)
        self.split_delta_heads = wrap(layers.split_delta_heads)
        self.finish_delta_layer = wrap(layers.finish_delta_layer)
        self.apply_expert_block = wrap(Block.forward)

        tower: Any = self.backbone.visual
        grid = torch.tensor([[1, *(side // tower.patch_size for side in image_size)]], device=self.device)
        indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
            grid, tower.num_grid_per_side, align_corners=True, spatial_merge_size=tower.spatial_merge_size
        )
        # The position table is trainable, so the constant is the matrix that interpolates it.
        matrix = weights.new_zeros(len(indices), tower.pos_embed.num_embeddings)
        self.interpolation_matrix = matrix.scatter_add(1, indices.long(), weights).to(self.dtype)
        patch_positions = vision_utils.get_vision_position_ids(grid, tower.spatial_merge_size)
        # The attribute is rotary_pos_emb in transformers 5.17 and rotary_emb in 5.27.
        rotary_embedding = tower.rotary_emb if hasattr(tower, "rotary_emb") else tower.rotary_pos_emb
        self.vision_rope = rotary_embedding(weights, patch_positions)

        cos, sin = self._make_sinusoids(TIME_FEATURES // 2, TIME_FEATURES // 2 - 1)
        self.modulation_features = torch.cat([cos, sin], dim=1)
        cos, sin = self._make_sinusoids(self.expert.sizes.width // 2, self.expert.sizes.width // 2)
        self.action_time_features = torch.cat([sin, cos], dim=1)

    def sample_actions(self, batch: Batch, noise: Chunks) -> Chunks:
        """Equivalent to `PointmapVLA.forward`."""
        num_steps = self.expert.sizes.euler_steps
        contexts = self._compute_contexts(batch)
        state = self._apply_mlp(self.expert.state_encoder, batch.state)
        dimension_mask = batch.action_mask.any(dim=2)
        actions = noise * dimension_mask
        for step in range(num_steps):
            timestep_index = step * self.expert.sizes.time_buckets // num_steps
            timestep_indices = torch.full((len(noise),), timestep_index, device=self.device)
            velocity = self._predict_velocity(actions, timestep_indices, state, contexts)
            prefix_velocity = (batch.actions[:, 0] - actions) / (1 - step / num_steps)
            velocity = velocity.lerp(prefix_velocity, batch.kept[:, 0, :, None])
            actions = actions + velocity * dimension_mask / num_steps
        return actions

    def compute_loss(
        self, batch: Batch, noise: Float[Tensor, "R B horizon action_dim"], times: Float[Tensor, "R B"]
    ) -> Float[Tensor, ""]:
        """Equivalent to `PointmapVLA.loss`."""
        num_samples = len(noise)
        noise = noise.transpose(0, 1)
        mask = batch.action_mask
        noisy_actions = noise.lerp(batch.actions, times.T[..., None, None]) * mask.any(dim=2, keepdim=True)
        state = self._apply_mlp(self.expert.state_encoder, batch.state)
        velocity = self._predict_velocity(
            noisy_actions.flatten(0, 1),
            (times.T * self.expert.sizes.time_buckets).long().flatten(),
            state.expand(-1, num_samples, -1).flatten(0, 1)[:, None],
            self._compute_contexts(batch),
        )
        error = velocity.view_as(noisy_actions) - (batch.actions - noise)
        return (error.square() * mask).sum() / (mask.sum() * num_samples)

    def _compute_contexts(self, batch: Batch) -> list[Context]:
        text_model = self.backbone.language_model
        length = batch.tokens.shape[1]
        # Rotating the left padding to the right removes the padding mask, which FlashAttention rejects.
        padding = (batch.segments == 0).sum(dim=1, keepdim=True)
        order = (torch.arange(length, device=self.device) + padding) % length
        visual = self._encode_views(batch)
        offsets = torch.arange(-1, visual.shape[2] + 1, device=self.device)  # With both delimiter tokens.
        image_indices = (batch.image_starts - padding)[..., None] + offsets
        text_indices = (batch.prompt_text - padding).clamp(max=length - 1)
        text_mask = batch.prompt_text < length

        visual = visual.flatten(1, 2)
        visual_indices = image_indices[..., 1:-1].flatten(1)[..., None].expand_as(visual)
        hidden = text_model.embed_tokens(batch.tokens.gather(1, order)).scatter(1, visual_indices, visual)
        positions = layers.gather_tokens(batch.positions, order).permute(2, 0, 1)
        rope = text_model.rotary_emb(hidden, positions)

        blocks = self.expert.blocks
        contexts: list[Context] = [None] * len(blocks)
        # Only even blocks read the backbone, so the last layer of an even number is unused.
        for index in range((len(blocks) - 1) // 2 * 2 + 1):
            hidden = self._apply_decoder_layer(text_model.layers[index], hidden, rope)
            if index % 2:
                continue
            reads_text = index % 4 == 2
            source = text_model.norm(hidden) if index == len(blocks) - 1 else hidden
            source = layers.gather_tokens(source, text_indices if reads_text else image_indices.flatten(1))
            source = self.model.project_layers[index](source)
            attention = blocks[index].attn1
            contexts[index] = (
                attention.to_k(source),
                attention.to_v(source),
                text_mask if reads_text else None,
            )
        return contexts

    def _apply_decoder_layer(
        self, layer: Any, hidden: layers.Hidden, rope: tuple[Tensor, Tensor]
    ) -> layers.Hidden:
        if hasattr(layer, "self_attn"):
            return self.apply_attention_layer(layer, hidden, *rope)
        qkv, gate, log_decay, beta = self.project_delta_inputs(layer, hidden)
        qkv = self.kernels.convolve(qkv, layer.linear_attn.conv1d.weight.squeeze(1))
        heads = self.split_delta_heads(layer.linear_attn, qkv, not self.normalize_in_kernel)
        output = self.kernels.apply_delta_rule(*heads, log_decay, beta, normalize=self.normalize_in_kernel)
        return self.finish_delta_layer(layer, hidden, output, gate)

    def _encode_views(self, batch: Batch) -> Float[Tensor, "B V tokens D"]:
        if not batch.pointmaps.numel():
            return self._apply_tower(self.backbone.visual, batch.images / 127.5 - 1)
        # At batch size 1 one tower does not fill the GPU, so inference runs the towers concurrently.
        stream = None if torch.is_grad_enabled() else self.geometry_stream
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            geometry = self._apply_tower(self.model.pointmap_encoder, batch.pointmaps)
        visual = self._apply_tower(self.backbone.visual, batch.images / 127.5 - 1)
        if stream is not None:
            torch.cuda.current_stream().wait_stream(stream)
        return visual + geometry * batch.has_pointmap[..., None, None]

    def _apply_tower(self, tower: Any, images: Float[Tensor, "B V H W 3"]) -> Float[Tensor, "B V tokens D"]:
        config = self.model.vision
        patches = einops.repeat(
            images.to(self.dtype),
            "b v (h mh y) (w mw x) c -> (b v) (h w mh mw) (c t y x)",
            mh=config.merge,
            mw=config.merge,
            y=config.patch,
            x=config.patch,
            t=config.temporal_patch,
        )
        # The Conv3d's stride equals its kernel size, so it is a matmul, which is faster than cuDNN's kernel.
        projection = tower.patch_embed.proj
        hidden = functional.linear(patches, projection.weight.flatten(1), projection.bias)
        hidden = hidden + self.interpolation_matrix @ tower.pos_embed.weight
        for block in tower.blocks:
            hidden = self.apply_vision_block(block, hidden, *self.vision_rope)
        return tower.merger(hidden).unflatten(0, (*images.shape[:2], -1))

    def _predict_velocity(
        self,
        actions: Chunks,
        timestep_indices: Int[Tensor, "B"],
        state: Float[Tensor, "B 1 D"],
        contexts: list[Context],
    ) -> Chunks:
        expert = self.expert
        embedder = expert.model.timestep_encoder.timestep_embedder
        time = functional.silu(embedder.linear_1(self.modulation_features[timestep_indices]))
        time = functional.silu(embedder.linear_2(time))
        encoder = expert.action_encoder
        hidden = encoder.layer1(actions.to(self.dtype))
        time_features = self.action_time_features[timestep_indices][:, None].expand_as(hidden)
        hidden = encoder.layer3(functional.silu(encoder.layer2(torch.cat([hidden, time_features], dim=2))))
        if expert.position_embedding is not None:
            hidden = hidden + expert.position_embedding.weight[: hidden.shape[1]]
        hidden = torch.cat([state, hidden], dim=1)
        for block, context in zip(expert.blocks, contexts, strict=True):
            hidden = self.apply_expert_block(block, hidden, time, context)
        return self._apply_mlp(expert.action_decoder, hidden[:, 1:]).float()

    def _apply_mlp(self, mlp: Any, x: Float[Tensor, "B S input"]) -> Float[Tensor, "B S output"]:
        return mlp.layer2(functional.relu(mlp.layer1(x.to(self.dtype))))

    def _make_sinusoids(
        self, count: int, period: int
    ) -> tuple[Float[Tensor, "timesteps count"], Float[Tensor, "timesteps count"]]:
        """Returns (cos, sin) for every timestep index, including that of time 1."""
        inv_freq = (10_000 ** (-torch.arange(count, dtype=torch.float64) / period)).float()
        angles = (torch.arange(self.expert.sizes.time_buckets + 1)[:, None] * inv_freq).to(self.device)
        return angles.cos().to(self.dtype), angles.sin().to(self.dtype)
