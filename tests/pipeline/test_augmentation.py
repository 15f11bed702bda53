import dataclasses

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from pmvla_jax import View
from pmvla_jax.data.augmentation import augmented
from pmvla_jax.data.config import Augmentation, DataConfig
from pmvla_jax.data.mixture import open_mixture
from tests import synthetic

DEPTH, BALL = synthetic.render(synthetic.FRONT)
DEPTH[:5] = 0
VIEW = View(
    np.uint8(np.where(BALL[..., None], (200, 40, 40), 90)), DEPTH, synthetic.INTRINSICS, synthetic.FRONT
)


def draws(**settings):
    return [augmented(lambda: [VIEW, VIEW], Augmentation(**settings), seed) for seed in range(200)]


@pytest.mark.parametrize(
    ("setting", "field"),
    [
        ("colour", "image"),
        ("depth_noise", "depth"),
        ("pose_metres", "camera_to_base"),
        ("pose_degrees", "camera_to_base"),
    ],
)
def test_each_setting_changes_its_own_field(setting, field):
    first, second = augmented(lambda: [VIEW, VIEW], Augmentation(**{setting: 0.2}), 0)
    fields = ("image", "depth", "intrinsics", "camera_to_base")
    assert [name for name in fields if not np.array_equal(getattr(first, name), getattr(VIEW, name))] == [
        field
    ]
    assert not np.array_equal(getattr(first, field), getattr(second, field))


def test_errors_have_the_stated_sizes_and_holes_stay():
    views = [first for first, _ in draws(depth_noise=0.01, pose_metres=0.02, pose_degrees=2)]
    errors = np.linalg.inv(synthetic.FRONT) @ np.array([view.camera_to_base for view in views])
    assert errors[:, :3, 3].std() == pytest.approx(0.02, rel=0.1)
    assert Rotation.from_matrix(errors[:, :3, :3]).as_rotvec(degrees=True).std() == pytest.approx(2, rel=0.1)
    assert (views[0].depth[DEPTH > 0] / DEPTH[DEPTH > 0]).std() == pytest.approx(0.01, rel=0.1)
    assert not views[0].depth[:5].any()


def test_one_camera_always_stays():
    lost = np.array([[not view.image.any() for view in views] for views in draws(lost_camera=0.2)])
    assert lost.mean() == pytest.approx(0.18, abs=0.05)
    assert all(sum(view.depth is not None for view in views) == 1 for views in draws(lost_camera=1))


def test_it_repeats_by_seed_and_spares_questions_and_held_out_episodes(tabletop):
    plain = DataConfig(root=str(tabletop), held_out_every=4)
    mixtures = [
        open_mixture(config, 3) for config in (plain, dataclasses.replace(plain, augment=Augmentation(0.5)))
    ]

    def image(mixture, source, held_out):
        return mixture.sources[source].draw(np.random.default_rng(0), held_out).load_views()[0].image

    for source, held_out, differs in ((0, False, True), (0, True, False), (1, False, False)):
        assert np.array_equal(*(image(mixture, source, held_out) for mixture in mixtures)) != differs
    np.testing.assert_array_equal(image(mixtures[1], 0, False), image(mixtures[1], 0, False))
