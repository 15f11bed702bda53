"""The authors' LIBERO fine-tune.

pmvla train --config libero --workdir runs/libero
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.init_from = "DAVIAN-Robotics/PointmapVLA-Pretrained"
    config.steps = 30_000
    config.batch_size = 128
    config.seed = 42

    config.model = dict(
        horizon=8,
        expert={},
        fresh=("head",),
        images=dict(canvas=(256, 256), via=(224, 224)),
        prompt=dict(thinking=None),
    )
    config.data = dict(
        root="DAVIAN-Robotics/libero-r6",
        sources=dict(libero=dict(path="libero_r6", depth_path="libero_r6_pointmap", robot="libero")),
        repositories=dict(
            libero_r6="DAVIAN-Robotics/libero-r6",
            libero_r6_pointmap="DAVIAN-Robotics/libero-r6-pointmap",
        ),
        size_exponent=0.0,
        sampling="episodes",
        count_filled_steps=True,
        statistics="mixture",
    )
    config.loss = dict(noise_levels=8)
    config.optimizer = dict(
        rates=dict(rgb_tower=1e-5, pointmap_tower=1e-5, backbone=1e-5, expert=1e-4),
        warmup_share=0.05,
    )
    return config
