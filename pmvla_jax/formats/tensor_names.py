"""The table between our parameters and the tensors of the authors' checkpoints.

A parameter is one or more stored tensors joined along their first axis, with layers stacked in front.
Nothing is transposed or reshaped, so the same `Piece`s serve loading, exporting and reading one shard.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from pmvla_jax.formats.architecture import (
    CODER_WIDTH,
    TIME_FEATURES,
    Architecture,
    EncoderArchitecture,
    ExpertArchitecture,
    LayerType,
    TextArchitecture,
    VisionArchitecture,
)

Shape = tuple[int, ...]

QWEN = "qwen_vl_interface.model."  # Stock Qwen3.5 has the same names without this prefix.
RGB_TOWER = f"{QWEN}model.visual."
POINTMAP_TOWER = "pointmap_encoder."
LANGUAGE = f"{QWEN}model.language_model."
EMBEDDING = f"{LANGUAGE}embed_tokens.weight"
TIED_HEAD = f"{QWEN}lm_head.weight"
EXPERT = "action_model."
UNUSED = "unused"  # Our subtree for the tensors that the authors' loader wants and nothing reads.


@dataclasses.dataclass(frozen=True)
class Piece:
    """Consecutive rows of the stored tensor `name`."""

    name: str
    start: int
    stop: int


@dataclasses.dataclass(frozen=True)
class Parameter:
    """One leaf of the parameter tree: for each layer, the pieces that make up its rows, in order."""

    path: str
    layer_shape: Shape
    layers: tuple[tuple[Piece, ...], ...]
    stacked: bool = False

    @property
    def shape(self) -> Shape:
        return (len(self.layers), *self.layer_shape) if self.stacked else self.layer_shape

    def tensors(self) -> dict[str, Shape]:
        rows: dict[str, int] = {}
        for piece in itertools.chain(*self.layers):
            rows[piece.name] = max(rows.get(piece.name, 0), piece.stop)
        return {name: (count, *self.layer_shape[1:]) for name, count in rows.items()}


def parameter_table(architecture: Architecture) -> list[Parameter]:
    text, vision, expert = architecture.text, architecture.vision, architecture.expert
    second, encoder = _Scope("pointmap_tower", POINTMAP_TOWER), architecture.encoder
    return [
        *_tower(_Scope("rgb_tower", RGB_TOWER), vision, text.width),
        *(_encoder(second, encoder, vision, text.width) if encoder else _tower(second, vision, text.width)),
        *_backbone(text),
        *(_expert(expert, text) if expert else ()),
    ]


def tensor_shapes(architecture: Architecture) -> dict[str, Shape]:
    """Every stored tensor but the tied head."""
    return {name: shape for entry in parameter_table(architecture) for name, shape in entry.tensors().items()}


@dataclasses.dataclass(frozen=True)
class _Scope:
    """A module of ours and its prefix in the checkpoint, where `{}` stands for each of `layers`."""

    path: str
    prefix: str
    layers: range | None = None

    def inside(self, path: str, prefix: str, layers: range | None = None) -> "_Scope":
        return _Scope(f"{self.path}/{path}", self.prefix + prefix, layers or self.layers)

    def tensor(self, ours: str, theirs: str, *shape: int) -> Parameter:
        return self.joined(ours, [(theirs, shape[0])], shape[1:])

    def joined(self, ours: str, blocks: Sequence[tuple[str, int]], rest: Shape, heads: int = 1) -> Parameter:
        """Joins blocks of rows, each a (tensor, rows a head), head by head, so shards hold whole heads."""
        starts, filled = [], dict.fromkeys((name for name, _ in blocks), 0)
        for name, rows in blocks:
            starts.append(filled[name])
            filled[name] += rows * heads
        layers = tuple(
            tuple(
                Piece(self.prefix.format(layer) + name, start + head * rows, start + (head + 1) * rows)
                for head in range(heads)
                for (name, rows), start in zip(blocks, starts, strict=True)
            )
            for layer in self.layers or [0]
        )
        return Parameter(
            f"{self.path}/{ours}", (sum(filled.values()), *rest), layers, self.layers is not None
        )

    def fused(
        self, ours: str, blocks: Sequence[tuple[str, int]], inputs: int, heads: int = 1, bias: bool = True
    ) -> Iterator[Parameter]:
        yield self.joined(
            f"{ours}/kernel", [(f"{name}.weight", rows) for name, rows in blocks], (inputs,), heads
        )
        if bias:
            yield self.joined(f"{ours}/bias", [(f"{name}.bias", rows) for name, rows in blocks], (), heads)

    def linear(
        self, ours: str, theirs: str, outputs: int, inputs: int, bias: bool = True
    ) -> Iterator[Parameter]:
        return self.fused(ours, [(theirs, outputs)], inputs, bias=bias)

    def layer_norm(self, ours: str, theirs: str, width: int) -> Iterator[Parameter]:
        yield self.tensor(f"{ours}/scale", f"{theirs}.weight", width)
        yield self.tensor(f"{ours}/bias", f"{theirs}.bias", width)


def _tower(tower: _Scope, vision: VisionArchitecture, outputs: int) -> Iterator[Parameter]:
    width, merged = vision.width, vision.width * vision.merge**2
    patch = (3, vision.temporal_patch, vision.patch, vision.patch)
    yield tower.tensor("patch_weights", "patch_embed.proj.weight", width, *patch)
    yield tower.tensor("patch_bias", "patch_embed.proj.bias", width)
    yield tower.tensor("positions", "pos_embed.weight", vision.positions, width)
    block = tower.inside("blocks/stack", "blocks.{}.", range(vision.depth))
    yield from block.layer_norm("attention_norm", "norm1", width)
    yield from block.fused("qkv", [("attn.qkv", width // vision.heads)] * 3, width, vision.heads)
    yield from block.linear("output", "attn.proj", width, width)
    yield from block.layer_norm("mlp_norm", "norm2", width)
    yield from block.linear("mlp/up", "mlp.linear_fc1", vision.mlp_width, width)
    yield from block.linear("mlp/down", "mlp.linear_fc2", width, vision.mlp_width)
    yield from tower.layer_norm("merger_norm", "merger.norm", width)
    yield from _merger(tower, merged, outputs)


def _encoder(
    scope: _Scope, sizes: EncoderArchitecture, vision: VisionArchitecture, outputs: int
) -> Iterator[Parameter]:
    """An ablation's second encoder, under transformers' names."""
    if sizes.kind == "linear":
        yield from scope.linear("projection", "projection", outputs, 3 * vision.token_side**2)
        return
    width, dino = sizes.width, sizes.kind == "dinov3"
    patch = "embeddings.patch_embeddings" if dino else "embeddings.patch_embedding"
    yield scope.tensor("patch_weights", f"{patch}.weight", width, 3, sizes.patch, sizes.patch)
    yield scope.tensor("patch_bias", f"{patch}.bias", width)
    block = scope.inside("blocks/stack", "layer.{}." if dino else "encoder.layers.{}.", range(sizes.depth))
    if dino:
        yield scope.tensor("class_token", "embeddings.cls_token", 1, 1, width)
        yield scope.tensor("registers", "embeddings.register_tokens", 1, sizes.registers, width)
        yield block.tensor("attention_scale", "layer_scale1.lambda1", width)
        yield block.tensor("mlp_scale", "layer_scale2.lambda1", width)
        mixer, output, norm, up, down, final = "attention", "o_proj", "norm", "up_proj", "down_proj", "norm"
    else:
        yield scope.tensor("positions", "embeddings.position_embedding.weight", sizes.positions, width)
        mixer, output, norm, up, down, final = (
            "self_attn",
            "out_proj",
            "layer_norm",
            "fc1",
            "fc2",
            "post_layernorm",
        )
    for name in ("query", "key", "value"):
        yield from block.linear(
            name, f"{mixer}.{name[0]}_proj", width, width, bias=not (dino and name == "key")
        )
    yield from block.linear("output", f"{mixer}.{output}", width, width)
    yield from block.layer_norm("attention_norm", f"{norm}1", width)
    yield from block.layer_norm("mlp_norm", f"{norm}2", width)
    yield from block.linear("mlp/up", f"mlp.{up}", sizes.mlp_width, width)
    yield from block.linear("mlp/down", f"mlp.{down}", width, sizes.mlp_width)
    yield from scope.layer_norm("final_norm", final, width)
    yield from _merger(scope, width * (vision.token_side // sizes.patch) ** 2, outputs)


def _merger(tower: _Scope, inputs: int, outputs: int) -> Iterator[Parameter]:
    yield from tower.linear("merger/up", "merger.linear_fc1", inputs, inputs)
    yield from tower.linear("merger/down", "merger.linear_fc2", outputs, inputs)


def _backbone(text: TextArchitecture) -> Iterator[Parameter]:
    backbone = _Scope("backbone", LANGUAGE)
    yield backbone.tensor("embedding", "embed_tokens.weight", text.vocabulary, text.width)
    for index, kind in enumerate(text.group):
        layers = range(index, text.depth, len(text.group))
        yield from _language_layer(
            backbone.inside(f"groups/stack/layer_{index}", "layers.{}.", layers), kind, text
        )
    yield backbone.tensor("final_norm/scale", "norm.weight", text.width)


def _language_layer(layer: _Scope, kind: LayerType, text: TextArchitecture) -> Iterator[Parameter]:
    yield layer.tensor("mixer_norm/scale", "input_layernorm.weight", text.width)
    if kind == "full_attention":
        yield from _gated_attention(layer.inside("mixer", "self_attn."), text)
    else:
        yield from _delta_rule(layer.inside("mixer", "linear_attn."), text)
    yield layer.tensor("mlp_norm/scale", "post_attention_layernorm.weight", text.width)
    yield from layer.linear("gate", "mlp.gate_proj", text.mlp_width, text.width, bias=False)
    yield from layer.linear("up", "mlp.up_proj", text.mlp_width, text.width, bias=False)
    yield from layer.linear("down", "mlp.down_proj", text.width, text.mlp_width, bias=False)


def _gated_attention(mixer: _Scope, text: TextArchitecture) -> Iterator[Parameter]:
    size, shared = text.head_size, text.heads // text.key_value_heads
    blocks = [("q_proj", 2 * shared * size), ("k_proj", size), ("v_proj", size)]
    yield from mixer.fused("qkv", blocks, text.width, text.key_value_heads, bias=False)
    yield mixer.tensor("query_norm/scale", "q_norm.weight", size)
    yield mixer.tensor("key_norm/scale", "k_norm.weight", size)
    yield from mixer.linear("output", "o_proj", text.width, text.heads * size, bias=False)


def _delta_rule(mixer: _Scope, text: TextArchitecture) -> Iterator[Parameter]:
    heads, shared = text.delta_key_heads, text.delta_value_heads // text.delta_key_heads
    sections = text.delta_sections
    blocks = [*(("in_proj_qkv", rows) for rows in sections), ("in_proj_z", sections[2])]
    yield from mixer.fused("qkvz", blocks, text.width, heads, bias=False)
    yield from mixer.fused(
        "gates", [("in_proj_b", shared), ("in_proj_a", shared)], text.width, heads, bias=False
    )
    channels = [("conv1d.weight", rows) for rows in sections]
    yield mixer.joined("convolution", channels, (1, text.convolution_width), heads)
    yield mixer.tensor("log_rate", "A_log", text.delta_value_heads)
    yield mixer.tensor("step_bias", "dt_bias", text.delta_value_heads)
    yield mixer.tensor("output_norm/scale", "norm.weight", text.delta_value_size)
    yield from mixer.linear("output", "out_proj", text.width, heads * sections[2], bias=False)


def _expert(expert: ExpertArchitecture, text: TextArchitecture) -> Iterator[Parameter]:
    scope, width = _Scope("expert", EXPERT), expert.width
    yield from scope.linear("state_encoder/up", "state_encoder.layer1", CODER_WIDTH, expert.state_dim)
    yield from scope.linear("state_encoder/down", "state_encoder.layer2", width, CODER_WIDTH)
    yield from scope.linear("action_input", "action_encoder.layer1", width, expert.action_dim)
    yield from scope.linear("action_encoder/up", "action_encoder.layer2", width, 2 * width)
    yield from scope.linear("action_encoder/down", "action_encoder.layer3", width, width)
    yield from scope.linear("decoder/up", "action_decoder.layer1", CODER_WIDTH, width)
    yield from scope.linear("decoder/down", "action_decoder.layer2", expert.action_dim, CODER_WIDTH)
    if expert.add_positions:
        yield scope.tensor("positions", "position_embedding.weight", expert.positions, width)
    time = scope.inside("time_encoder", "model.timestep_encoder.timestep_embedder.")
    yield from time.linear("up", "linear_1", width, TIME_FEATURES)
    yield from time.linear("down", "linear_2", width, width)
    unused = _Scope(UNUSED, EXPERT)
    yield from unused.linear("modulation", "model.proj_out_1", 2 * width, width)
    yield from unused.linear("output", "model.proj_out_2", expert.unused_outputs, width)
    for index in range(len(text.group)):
        yield from _expert_block(index, expert, text)


def _expert_block(index: int, expert: ExpertArchitecture, text: TextArchitecture) -> Iterator[Parameter]:
    width, layers, crosses = expert.width, range(index, text.depth, len(text.group)), index % 2 == 0
    prefix = EXPERT + "model.transformer_blocks.{}."
    block = _Scope(f"expert/groups/stack/block_{index}", prefix, layers)
    context = _Scope(f"expert/context/stack/block_{index}", prefix, layers)
    home = context.path if crosses else f"{UNUSED}/block_{index}"
    projection = _Scope(home, "project_layers.{}.", layers)
    yield from projection.layer_norm("norm", "0", text.width)
    yield from projection.linear("projection", "1", width, text.width)
    yield from context.linear("modulation", "norm1.linear", 2 * width, width)

    query, key, value = ((f"attn1.to_{letter}", expert.head_size) for letter in "qkv")
    if crosses:
        yield from block.linear("query", "attn1.to_q", width, width)
        yield from context.fused("key_value", [key, value], width, expert.heads)
    else:
        yield from block.fused("qkv", [query, key, value], width, expert.heads)
    yield from block.linear("output", "attn1.to_out.0", width, width)
    yield from block.linear("mlp/up", "ff.net.0.proj", 4 * width, width)
    yield from block.linear("mlp/down", "ff.net.2", width, 4 * width)
