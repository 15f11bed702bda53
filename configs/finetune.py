"""Fine-tuning on your own robot. `docs/your-robot.md` walks through it. Every number here is our choice.

    pmvla train --config finetune --workdir runs/mine --config.data.root=FOLDER --config.data.robot=robot.yaml

By default it trains adapters (LoRA), within 24 GB. `finetune:frozen` trains the expert alone, and
`finetune:full` everything. `finetune:augment` or `finetune:full,augment` adds augmentation.
"""

from ml_collections import ConfigDict

from pmvla_jax.errors import InputError, unknown

METHODS = ("lora", "frozen", "full")


def get_config(variants: str = "lora") -> ConfigDict:
    names = variants.split(",")
    for name in set(names) - {*METHODS, "augment"}:
        raise unknown("variant", name, (*METHODS, "augment"))
    method, *others = [name for name in METHODS if name in names] or ["lora"]
    if others:
        raise InputError(f"Choose one of {method} and {others[0]}.")

    config = ConfigDict()
    config.init_from = "DAVIAN-Robotics/PointmapVLA-Pretrained"
    config.steps = 10_000
    config.batch_size = 32
    config.model = dict(horizon=16, expert={}, fresh=("head",))
    config.data = dict(held_out_every=20)

    rate = {"lora": 1e-4, "frozen": 0.0, "full": 1e-5}[method]
    config.optimizer = dict(rates=dict(rgb_tower=rate, pointmap_tower=rate, backbone=rate, expert=1e-4))
    if method == "lora":
        config.lora = dict(rank=32)
    if "augment" in names:
        config.data.augment = dict(
            colour=0.2, depth_noise=0.005, pose_metres=0.005, pose_degrees=0.5, lost_camera=0.05
        )
    return config
