"""The paper's ablations, each a few keys changed in a benchmark's recipe.

    pmvla train --config ablations:depth --workdir runs/depth
    pmvla train --config ablations:libero,siglip2,second_rgb --workdir runs/siglip2-rgb

Variants join with commas. The base is RoboCasa, without pretraining; `libero` and `pretrained` change that.
"""

import functools

from ml_collections import ConfigDict

from pmvla_jax.configs import libero, robocasa
from pmvla_jax.errors import unknown

VARIANTS: dict[str, dict[str, object]] = {
    # What the second encoder sees. The default is the pointmap in the robot's base frame.
    "base_frame": {},
    "camera_frame": {"model.images.geometry": "camera"},
    "depth_and_ray": {"model.images.geometry": "depth_ray"},
    "depth": {"model.images.geometry": "depth"},
    "no_geometry": {"model.images.geometry": "none", "optimizer.rates.pointmap_tower": 0.0},
    "second_rgb": {"model.images.geometry": "rgb"},
    # What it is. The default is a copy of the RGB tower. The sizes of the last two are our choice.
    "random_tower": {"model.second_encoder": "random"},
    "linear": {"model.second_encoder": "linear"},
    "siglip2": {"model.second_encoder": "google/siglip2-large-patch16-256"},
    "dinov3": {"model.second_encoder": "facebook/dinov3-vitl16-pretrain-lvd1689m"},
    # Where it starts. For pretraining of your own, set `init_from` to its Stage 2.
    "pretrained": {"init_from": "DAVIAN-Robotics/PointmapVLA-Pretrained"},
    # RoboCasa has 300 demonstrations a task.
    "demos_30": {"data.episode_share": 30 / 300},
    "demos_50": {"data.episode_share": 50 / 300},
    "demos_100": {"data.episode_share": 100 / 300},
}


def get_config(variants: str = "base_frame") -> ConfigDict:
    names = variants.split(",")
    config = (libero if "libero" in names else robocasa).get_config()
    config.init_from = "Qwen/Qwen3.5-4B"
    config.model.fresh = ("expert", "head")
    for name in (name for name in names if name != "libero"):
        if name not in VARIANTS:
            raise unknown("ablation", name, VARIANTS)
        for key, value in VARIANTS[name].items():
            *sections, last = key.split(".")
            functools.reduce(getattr, sections, config)[last] = value
    return config
