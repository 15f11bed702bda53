"""The authors' RoboCasa fine-tune. It differs from LIBERO's only in what is set here.

pmvla train --config robocasa --workdir runs/robocasa
"""

from ml_collections import ConfigDict

from pmvla_jax.configs import libero

RGB, DEPTH = "robocasa_kitchen_mg300_r6/robocasa-MG_300", "robocasa-MG_300-pointmap"


def get_config() -> ConfigDict:
    config = libero.get_config()
    config.steps = 20_000
    config.model.horizon = 16
    config.model.prompt.thinking = False
    config.data.root = "DAVIAN-Robotics/robocasa-MG_300-r6"
    config.data.sources = dict(robocasa=dict(path=RGB, depth_path=DEPTH, robot="robocasa"))
    config.data.repositories = {RGB: config.data.root, DEPTH: "DAVIAN-Robotics/robocasa-MG_300-pointmap"}
    return config
