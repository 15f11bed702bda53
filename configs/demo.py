"""Both stages in miniature, from random weights, on the tabletop world's recordings.

`pmvla demo` runs `demo` (Stage 1) and then `demo:stage2`.
"""

from ml_collections import ConfigDict

from pmvla_jax.errors import unknown


def get_config(stage: str = "stage1") -> ConfigDict:
    if stage not in ("stage1", "stage2"):
        raise unknown("stage", stage, ("stage1", "stage2"))
    config = ConfigDict()
    config.steps = 800
    config.batch_size = 16
    config.dtype = "float32"
    config.remat = "none"
    config.log_every = 100
    config.checkpoint_every = 10_000

    text = dict(
        width=64,
        mlp_width=128,
        layer_types=("full_attention", "linear_attention", "full_attention"),
        heads=4,
        key_value_heads=4,
        head_size=16,
        rotary_base=1000.0,
        rotary_sections=(1, 1, 0),
        delta_key_heads=2,
        delta_value_heads=2,
        delta_key_size=32,
        delta_value_size=32,
        vocabulary=384,
    )
    vision = dict(width=32, mlp_width=64, depth=1, heads=1, patch=8, positions=36)
    config.model = dict(
        architecture=dict(text=text, vision=vision),
        horizon=3,
        action_tokens="fit",
        fitted_action_tokens=320,
        images=dict(canvas=(48, 48)),
        prompt=dict(template="{instruction}", origin_tag=""),
    )
    config.data = dict(
        sources=dict(episodes=dict(path="episodes"), scenes=dict(path="scenes", questions=("position",))),
        question_share=0.5,
        row_tokens=64,
    )
    config.optimizer = dict(
        rates=dict(rgb_tower=3e-3, pointmap_tower=3e-3, backbone=3e-3, expert=3e-3),
        kind="muon",
        betas=(0.9, 0.98),
    )
    if stage == "stage2":
        config.steps = 4500
        config.data.question_share = 0.35
        config.seed = 1
        config.model.expert = dict(width=64, head_size=16, dropout=0.0)
        config.model.fresh = ("expert",)
        config.model.action_tokens = "inherit"
        config.data.statistics = "inherit"
        config.loss = dict(flow_weight=3.0, noise_levels=4)
    return config
