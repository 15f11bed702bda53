"""`pmvla eval --benchmark open-loop`"""

import argparse
from typing import Any

from pmvla_jax.errors import InputError

_EPISODES = 5


def choose_episodes(options: argparse.Namespace) -> list[tuple[Any, int]]:
    """Datasets and their clips, spread over those that `--held-out-every` names."""
    from pmvla_jax.data.config import DataConfig
    from pmvla_jax.data.discovery import discover
    from pmvla_jax.data.mixture import as_source
    from pmvla_jax.data.sources import EpisodeSource

    if options.data is None:
        raise InputError("Say which episodes to replay, with --data.")
    every, count = options.held_out_every, options.episodes or _EPISODES
    sources = [as_source(store, DataConfig(), 1) for store in discover(options.data, options.robot)]
    stores = [source.store for source in sources if isinstance(source, EpisodeSource)]
    episodes = [(store, clip) for store in stores for clip in range(every - 1, store.clips, every)]
    if not episodes:
        raise InputError(f"{options.data} has fewer than {every} episodes.")
    return episodes[:: max(len(episodes) // count, 1)][:count]


def run(options: argparse.Namespace, episodes: list[tuple[Any, int]], url: str, key: str | None) -> None:
    from etils import epath

    from pmvla_jax.evaluation import open_loop
    from pmvla_jax.evaluation.rollouts import blocked
    from pmvla_jax.formats.documents import json_bytes, write_atomically
    from pmvla_jax.formats.embodiment import dimension_names
    from pmvla_jax.serving.client import RemotePolicy

    with RemotePolicy(url, key) as policy:
        for store, _ in episodes:
            policy.require_robot(store.embodiment)
        replays = [
            open_loop.replay(
                store,
                clip,
                lambda seen, seed: policy.act(blocked(seen, options.block), seed),
                f"{store.name}, {store.clip_name(clip)}",
            )
            for store, clip in episodes
        ]
    names, folder = dimension_names(episodes[0][0].embodiment.action), options.workdir
    summary = {
        "benchmark": "open-loop",
        **{name: policy.handshake.get(name) for name in ("checkpoint", "dtype", "jax")},
        "block": options.block,
        "episodes": len(replays),
        "dimensions": open_loop.errors(replays, names),
        "plots": [f"episode-{index}.png" for index in range(len(replays))],
    }
    write_atomically(epath.Path(folder / "summary.json"), json_bytes(summary))
    write_atomically(epath.Path(folder / "report.md"), open_loop.markdown(summary).encode())
    for replay, plot in zip(replays, summary["plots"], strict=True):
        open_loop.draw(replay, names, folder / plot)
