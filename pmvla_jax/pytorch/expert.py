"""The flow-matching expert. Attribute names are those of the checkpoint's tensors."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn import functional

from pmvla_jax.formats.architecture import CODER_WIDTH, TIME_FEATURES, ExpertArchitecture

# A cross-attention block's keys and values, and which of them count.
Context = tuple[Float[Tensor, "B K D"], Float[Tensor, "B K D"], Bool[Tensor, "B K"]]


def _layers(*widths: int, name: str = "layer{}") -> nn.ModuleDict:
    pairs = zip(widths[::2], widths[1::2], strict=True)
    return nn.ModuleDict({name.format(index): nn.Linear(*pair) for index, pair in enumerate(pairs, 1)})


def _angles(buckets: Int[Tensor, "B"], count: int, period: int) -> Float[Tensor, "B count"]:
    rates = 10_000 ** (-torch.arange(count, dtype=torch.float64) / period)
    return buckets[:, None] * rates.float().to(buckets.device)


class Block(nn.Module):
    def __init__(self, sizes: ExpertArchitecture):
        super().__init__()
        width, final = sizes.width, sizes.dropout * sizes.final_dropout
        self.heads, self.drop = sizes.heads, nn.Dropout(final)
        self.norm1 = nn.ModuleDict({"linear": nn.Linear(width, 2 * width)})
        self.attn1 = nn.ModuleDict({f"to_{letter}": nn.Linear(width, width) for letter in "qkv"})
        self.attn1["to_out"] = nn.Sequential(nn.Linear(width, width), nn.Dropout(sizes.dropout))
        up = nn.Sequential()
        up.proj, up.gelu = nn.Linear(width, 4 * width), nn.GELU("tanh")
        self.ff = nn.ModuleDict(
            {"net": nn.Sequential(up, nn.Dropout(sizes.dropout), nn.Linear(4 * width, width))}
        )

    def forward(
        self, x: Float[Tensor, "B S D"], time: Float[Tensor, "B D"], context: Context | None
    ) -> Float[Tensor, "B S D"]:
        scale, shift = self.norm1["linear"](time)[:, None].chunk(2, dim=-1)
        normed = functional.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift
        key, value, visible = context or (self.attn1["to_k"](normed), self.attn1["to_v"](normed), None)
        # Consecutive rows may share a context, as one example's noise levels do.
        query, key, value = (
            part.reshape(len(key), -1, self.heads, x.shape[-1] // self.heads).transpose(1, 2)
            for part in (self.attn1["to_q"](normed), key, value)
        )
        mixed = functional.scaled_dot_product_attention(
            query, key, value, attn_mask=None if visible is None else visible[:, None, None]
        )
        x = x + self.drop(self.attn1["to_out"](mixed.transpose(1, 2).reshape(x.shape)))
        return x + self.drop(self.ff["net"](functional.layer_norm(x, x.shape[-1:])))


class Expert(nn.Module):
    def __init__(self, sizes: ExpertArchitecture, depth: int):
        super().__init__()
        self.sizes, width = sizes, sizes.width
        self.state_encoder = _layers(sizes.state_dim, CODER_WIDTH, CODER_WIDTH, width)
        self.action_encoder = _layers(sizes.action_dim, width, 2 * width, width, width, width)
        self.action_decoder = _layers(width, CODER_WIDTH, CODER_WIDTH, sizes.action_dim)
        self.position_embedding = nn.Embedding(sizes.positions, width) if sizes.add_positions else None
        self.model = _layers(width, 2 * width, width, sizes.unused_outputs, name="proj_out_{}")  # Never read.
        embedder = _layers(TIME_FEATURES, width, width, width, name="linear_{}")
        self.model["timestep_encoder"] = nn.ModuleDict({"timestep_embedder": embedder})
        self.model["transformer_blocks"] = nn.ModuleList(Block(sizes) for _ in range(depth))

    @property
    def blocks(self) -> list[Block]:
        return list(self.model["transformer_blocks"].children())  # type: ignore[arg-type]

    def forward(
        self,
        actions: Float[Tensor, "B horizon action_dim"],
        buckets: Int[Tensor, "B"],
        state: Float[Tensor, "B state_dim"],
        contexts: list[Context | None],
    ) -> Float[Tensor, "B horizon action_dim"]:
        """The velocity of noisy `actions`."""
        first, second = self.model.get_submodule("timestep_encoder.timestep_embedder").children()
        angles = _angles(buckets, TIME_FEATURES // 2, TIME_FEATURES // 2 - 1)
        time = functional.silu(
            second(functional.silu(first(torch.cat([angles.cos(), angles.sin()], dim=-1))))
        )

        embed, up, down = self.action_encoder.values()
        x, angles = embed(actions), _angles(buckets, self.sizes.width // 2, self.sizes.width // 2)[:, None]
        x = down(
            functional.silu(
                up(torch.cat([x, torch.cat([angles.sin(), angles.cos()], dim=-1).expand_as(x)], dim=-1))
            )
        )
        if self.position_embedding is not None:
            x = x + self.position_embedding.weight[: x.shape[1]]
        x = torch.cat([_two_layers(self.state_encoder, state)[:, None], x], dim=1)
        for block, context in zip(self.blocks, contexts, strict=True):
            x = block(x, time, context)
        return _two_layers(self.action_decoder, x[:, 1:])


def _two_layers(layers: nn.ModuleDict, x: Tensor) -> Tensor:
    return layers["layer2"](functional.relu(layers["layer1"](x)))
