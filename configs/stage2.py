"""Stage 2: the flow expert joins, and Stage 1's losses stay.

The authors published the stages and the head's widths. The other numbers are our choice.

    pmvla train --config stage2 --workdir runs/stage2 --config.init_from=runs/stage1 \\
        --config.data.root=FOLDER_OF_CORPORA
"""

from ml_collections import ConfigDict

from pmvla_jax.configs import stage1


def get_config() -> ConfigDict:
    config = stage1.get_config()
    config.init_from = None
    config.steps = 50_000
    config.model.expert = dict(action_dim=32, state_dim=17)
    config.model.fresh = ("expert",)
    config.model.action_tokens = "inherit"
    config.data.statistics = "inherit"
    config.loss = dict(token_weight=1.0, flow_weight=10.0, noise_levels=4, expert_gradient=1.0)
    config.optimizer.rates = dict(rgb_tower=1e-5, pointmap_tower=1e-5, backbone=1e-5, expert=1e-4)
    return config
