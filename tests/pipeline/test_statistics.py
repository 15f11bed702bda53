import dataclasses
import json
import types

import numpy as np
import pytest

from pmvla_jax.data import statistics
from pmvla_jax.formats.statistics import Statistics, Summary
from pmvla_jax.simulation.tabletop import TABLETOP
from tests.support import PAIR, cli, close, copy_of


def store(tables):
    def episode(clip):
        return types.SimpleNamespace(actions=tables[clip][:, :4], state=tables[clip][:, 4:])

    return types.SimpleNamespace(embodiment=TABLETOP, clips=len(tables), episode=episode)


@pytest.mark.parametrize(("seed", "longest"), [(0, 2), (1, 50), (2, 5000)])
def test_pooled_statistics_are_exact(seed, longest, monkeypatch):
    monkeypatch.setattr(statistics, "_BLOCK_ROWS", 3000)
    rng, tables = np.random.default_rng(seed), []
    for length in rng.integers(1, longest, 7):
        table = rng.standard_t(2, (length, 8)) * 10.0 ** np.arange(-4, 4) + rng.normal()
        table[:, 3], table[:, 5] = 0.7, rng.random(length) < 0.3
        tables.append(np.float32(table))
    pooled, rows = (
        statistics.pooled_statistics([store(tables[:2]), store(tables[2:])]),
        np.float64(np.concatenate(tables)),
    )
    ours = np.concatenate([dataclasses.astuple(pooled.action), dataclasses.astuple(pooled.state)], axis=1)
    wanted = [rows.mean(0), rows.std(0), rows.max(0), rows.min(0), *np.quantile(rows, [0.01, 0.99], axis=0)]
    np.testing.assert_allclose(ours, wanted, rtol=1e-9, atol=1e-12)
    assert (pooled.action.std[3], pooled.num_transitions, pooled.num_trajectories) == (0, len(rows), 7)
    assert "action suction[0] is nearly constant" in " ".join(statistics.suspect_dimensions(TABLETOP, pooled))


def test_merging_matches_the_authors(golden):
    order = [0, 1, 3, 2, 4, 5]
    parts = [Statistics(*[Summary(*map(tuple, rows[order]))] * 2) for rows in golden["mix_stats_in"]]
    merged = statistics.merge_by_weight(parts, [1] * 4)
    close(dataclasses.astuple(merged.action), golden["mix_stats_out"][order], 1e-9)


def test_statistics_need_no_video(tmp_path):
    root = copy_of(PAIR, tmp_path)
    for video in [*root.rglob("*.mp4"), *root.rglob("*.mkv")]:
        video.unlink()
    cli("data", "stats", root, "--output", tmp_path / "ours.json")
    ours, theirs = (
        json.loads(path.read_text())["franka"]
        for path in (tmp_path / "ours.json", root / "dataset_statistics.json")
    )
    close(ours["action"]["q99"], theirs["action"]["q99"], 1e-6)
