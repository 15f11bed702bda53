"""Stateless forward functions over transformers' Qwen3.5 modules: the regions that torch.compile compiles.

Each takes its module as an argument and reads no layer index, so all layers of a type share one compilation.
fla's operators opt out of torch.compile, so a delta-rule layer is three regions around its two kernels.
"""

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional
from transformers.models.qwen3_5.modeling_qwen3_5 import apply_rotary_pos_emb, apply_rotary_pos_emb_vision

Hidden = Float[Tensor, "B T D"]


def apply_vision_block(
    block: Any, hidden: Hidden, cos: Float[Tensor, "T head_dim"], sin: Float[Tensor, "T head_dim"]
) -> Hidden:
    attention = block.attn
    query, key, value = (
        attention.qkv(block.norm1(hidden)).unflatten(2, (3, attention.num_heads, -1)).unbind(2)
    )
    query, key = apply_rotary_pos_emb_vision(query, key, cos, sin)
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    output = functional.scaled_dot_product_attention(query, key, value)
    hidden = hidden + attention.proj(output.transpose(1, 2).flatten(2))
    return hidden + block.mlp(block.norm2(hidden))


def apply_attention_layer(
    layer: Any, hidden: Hidden, cos: Float[Tensor, "B T rotary_dim"], sin: Float[Tensor, "B T rotary_dim"]
) -> Hidden:
    """Padding must be on the right, where the causal mask excludes it."""
    attention = layer.self_attn
    head_dim = attention.head_dim
    normalized = layer.input_layernorm(hidden)
    query, gate = attention.q_proj(normalized).unflatten(2, (-1, 2, head_dim)).unbind(3)
    key = attention.k_proj(normalized).unflatten(2, (-1, head_dim))
    value = attention.v_proj(normalized).unflatten(2, (-1, head_dim))
    query, key = apply_rotary_pos_emb(attention.q_norm(query), attention.k_norm(key), cos, sin, 2)
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    output = functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    hidden = hidden + attention.o_proj((output.transpose(1, 2) * gate.sigmoid()).flatten(2))
    return hidden + layer.mlp(layer.post_attention_layernorm(hidden))


def project_delta_inputs(
    layer: Any, hidden: Hidden
) -> tuple[
    Float[Tensor, "B T C"], Float[Tensor, "B T HV*V"], Float[Tensor, "B T HV"], Float[Tensor, "B T HV"]
]:
    """Returns the convolution's input, the output gate, the log decay and beta."""
    attention = layer.linear_attn
    normalized = layer.input_layernorm(hidden)
    timestep = functional.softplus(attention.in_proj_a(normalized).float() + attention.dt_bias)
    return (
        attention.in_proj_qkv(normalized),
        attention.in_proj_z(normalized),
        -attention.A_log.float().exp() * timestep,
        attention.in_proj_b(normalized).sigmoid(),
    )


def split_delta_heads(
    attention: Any, qkv: Float[Tensor, "B T C"], normalize: bool
) -> tuple[Float[Tensor, "B T H K"], Float[Tensor, "B T H K"], Float[Tensor, "B T HV V"]]:
    query, key, value = qkv.split([attention.key_dim, attention.key_dim, attention.value_dim], dim=2)
    query, key = (x.unflatten(2, (-1, attention.head_k_dim)) for x in (query, key))
    if normalize:
        query, key = (
            (x * (x.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype) for x in (query, key)
        )
    return query, key, value.unflatten(2, (-1, attention.head_v_dim)).contiguous()


def finish_delta_layer(
    layer: Any, hidden: Hidden, output: Float[Tensor, "B T HV V"], gate: Float[Tensor, "B T HV*V"]
) -> Hidden:
    attention = layer.linear_attn
    hidden = hidden + attention.out_proj(attention.norm(output, gate.view_as(output)).flatten(2))
    return hidden + layer.mlp(layer.post_attention_layernorm(hidden))


def gather_tokens(x: Float[Tensor, "B T D"], indices: Int[Tensor, "B K"]) -> Float[Tensor, "B K D"]:
    return torch.gather(x, 1, indices[..., None].expand(-1, -1, x.shape[2]))
