"""The whole network as a plain `nn.Module`, whose state dict is the authors' checkpoint."""

from typing import Any

import einops
import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers import Qwen3_5Config, Qwen3_5Model, Qwen3_5VisionModel

from pmvla_jax.errors import InputError
from pmvla_jax.formats import qwen
from pmvla_jax.formats.model_spec import ModelSpec
from pmvla_jax.inputs.batch import Batch
from pmvla_jax.pytorch.expert import Context, Expert

Chunks = Float[Tensor, "B horizon action_dim"]


class PointmapVLA(nn.Module):
    """Batches hold tensors, with one example and the same number of views in each row.

    The towers and the backbone are in `dtype`. The expert is always float32, as the authors run it.
    """

    def __init__(self, spec: ModelSpec, dtype: torch.dtype = torch.float32):
        super().__init__()
        text, self.vision, expert = spec.architecture.text, spec.architecture.vision, spec.architecture.expert
        if expert is None or spec.architecture.encoder:
            raise InputError(
                "The PyTorch model needs an expert, and a second encoder shaped like the RGB tower."
            )
        config: Any = Qwen3_5Config.from_dict(qwen.document(spec.qwen_files, "config.json"))
        config.text_config.vocab_size = text.vocabulary
        self.image_token = config.image_token_id
        backbone = Qwen3_5Model._from_config(config, dtype=dtype)
        self.qwen_vl_interface = nn.ModuleDict({"model": nn.ModuleDict({"model": backbone})})
        self.pointmap_encoder = Qwen3_5VisionModel._from_config(config.vision_config, dtype=dtype)
        self.project_layers = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(text.width), nn.Linear(text.width, expert.width))
            for _ in range(text.depth)
        )
        self.action_model = Expert(expert, text.depth)

    def forward(self, batch: Batch, noise: Chunks) -> Chunks:
        """Normalised actions, by Euler steps from `noise`."""
        sizes, contexts, used = self.action_model.sizes, self.contexts(batch), batch.action_mask.any(dim=2)
        actions = noise * used
        for step in range(sizes.euler_steps):
            buckets = torch.full(
                (len(noise),), step * sizes.time_buckets // sizes.euler_steps, device=noise.device
            )
            velocity = self.action_model(actions, buckets, batch.state[:, 0], contexts)
            straight = (batch.actions[:, 0] - actions) / (1 - step / sizes.euler_steps)
            actions = (
                actions
                + velocity.float().lerp(straight, batch.kept[:, 0, :, None]) * used / sizes.euler_steps
            )
        return actions

    def loss(
        self, batch: Batch, noise: Float[Tensor, "R B horizon action_dim"], times: Float[Tensor, "R B"]
    ) -> Tensor:
        """The flow loss on `batch.actions`, at R noise levels."""
        noise, times, actions, mask = noise.transpose(0, 1), times.T, batch.actions, batch.action_mask
        noisy = torch.lerp(noise, actions, times[..., None, None]) * mask.any(dim=2, keepdim=True)
        buckets, state = (
            (times * self.action_model.sizes.time_buckets).long(),
            batch.state.expand(*times.shape, -1),
        )
        velocity = self.action_model(
            noisy.flatten(0, 1), buckets.flatten(), state.flatten(0, 1), self.contexts(batch)
        )
        return (velocity.view_as(noisy) - (actions - noise))[mask.expand_as(noisy)].square().mean()

    def hidden_states(self, batch: Batch) -> tuple[Float[Tensor, "B T d"], ...]:
        """The fused embeddings, then each layer's output. The last is after the final norm."""
        backbone: Any = self.qwen_vl_interface.get_submodule("model.model")
        visual = self._encode(backbone.visual, batch.images / 127.5 - 1)
        if batch.pointmaps.numel():
            visual = (
                visual
                + self._encode(self.pointmap_encoder, batch.pointmaps) * batch.has_pointmap[..., None, None]
            )
        embedded = backbone.get_input_embeddings()(batch.tokens)
        return backbone.language_model(
            inputs_embeds=embedded.masked_scatter((batch.tokens == self.image_token)[..., None], visual),
            attention_mask=(batch.segments > 0).long(),
            position_ids=batch.positions.permute(2, 0, 1).long(),
            use_cache=False,
            output_hidden_states=True,
        ).hidden_states

    def contexts(self, batch: Batch) -> list[Context | None]:
        """Each cross-attention block's keys and values, once for all steps."""
        length, span = (
            batch.tokens.shape[1],
            batch.images[0, 0, ..., 0].numel() // self.vision.token_side**2 + 2,
        )
        images = (batch.image_starts[..., None] - 1 + torch.arange(span, device=batch.tokens.device)).flatten(
            1
        )
        contexts: list[Context | None] = []
        layers = zip(
            self.hidden_states(batch)[1:], self.project_layers, self.action_model.blocks, strict=True
        )
        for index, (hidden, project, block) in enumerate(layers):
            if index % 2:
                contexts.append(None)
                continue
            places = (batch.prompt_text if index % 4 else images).long()
            read = project(hidden.take_along_dim(places.clamp(max=length - 1)[..., None], dim=1).float())
            contexts.append((block.attn1["to_k"](read), block.attn1["to_v"](read), places < length))
        return contexts

    def _encode(self, tower: Any, images: Float[Tensor, "B V H W 3"]) -> Float[Tensor, "B V tokens d"]:
        (rows, views, height, width, _), sizes = images.shape, self.vision
        pattern = "b v (h mh y) (w mw x) c -> (b v h w mh mw) (c t y x)"
        patches = einops.repeat(
            images,
            pattern,
            mh=sizes.merge,
            mw=sizes.merge,
            y=sizes.patch,
            x=sizes.patch,
            t=sizes.temporal_patch,
        )
        grids = torch.tensor(
            [[1, height // sizes.patch, width // sizes.patch]] * (rows * views), device=images.device
        )
        return tower(patches.to(tower.dtype), grid_thw=grids).pooler_output.unflatten(0, (rows, views, -1))
