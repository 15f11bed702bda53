import dataclasses

import numpy as np
import pytest

from pmvla_jax import InputError
from pmvla_jax.formats.embodiment import LIBERO, Group
from pmvla_jax.formats.statistics import Summary
from pmvla_jax.inputs.normalisation import Scaler
from tests.support import close


@pytest.mark.parametrize("mode", ["min_max", "mean_std"])
def test_both_directions_match_the_authors(mode, golden):
    mean, std, high, low = (tuple(golden[f"norm_{name}"]) for name in ("mean", "std", "max", "min"))
    scaler = Scaler.of((Group("all", len(mean), mode),), Summary(mean, std, high, low, low, high))
    close(scaler.normalise(golden["norm_x"]), golden[f"norm_{mode}_forward"], 1e-9)
    close(scaler.restore(golden["norm_x"]), golden[f"norm_{mode}_inverse"], 1e-5)


def test_quantiles_keep_outliers_and_rare_moves_in_bounds():
    # An outlier, a gripper that seldom closes, and a constant.
    summary = Summary((0, 0, 3), (1, 0.1, 0), max=(900, 1, 3), min=(-2, 0, 3), q01=(-1, 0, 3), q99=(1, 0, 3))
    scaler = Scaler.of((Group("all", 3, "quantile"),), summary)
    scaled = scaler.normalise(np.array([[900, 1, 3], [0.5, 0, 3]]))
    assert scaled.tolist() == [[1, 1, 0], [0.5, -1, 0]]
    assert scaler.restore(scaled).tolist() == [[1, 1, 3], [0.5, 0, 3]]


def test_statistics_of_another_robot_are_refused(tiny):
    statistics = tiny.spec.statistics["franka"]
    with pytest.raises(InputError, match="11 dimensions"):
        Scaler.of(LIBERO.action, statistics.state)
    with pytest.raises(InputError, match="NaN"):
        Scaler.of(LIBERO.state, dataclasses.replace(statistics.state, std=(np.nan,) * 11))
