"""Stage 1: spatial questions and action tokens, under one next-token loss.

The authors published the stages, not their settings. Every number here is our choice.

    pmvla train --config stage1 --workdir runs/stage1 --config.data.root=FOLDER_OF_CORPORA
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.init_from = "Qwen/Qwen3.5-4B"
    config.steps = 100_000
    config.batch_size = 512

    config.model = dict(
        horizon=16,
        action_tokens="physical-intelligence/fast",
        images=dict(canvas=(256, 320), fit="pad"),
    )
    config.data = dict(question_share=0.25, size_exponent=0.43, examples_per_row=8, held_out_every=1000)
    config.optimizer = dict(rates=dict(rgb_tower=2e-5, pointmap_tower=2e-5, backbone=2e-5))
    return config
