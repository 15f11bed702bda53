"""LeRobot episodes to shards."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from pmvla_jax.data.lerobot import LeRobotEpisodes
from pmvla_jax.data.shard_records import FINEST_DEPTH_SCALE, StoredView
from pmvla_jax.data.shard_writing import Encoded, Skipped, encode_clip
from pmvla_jax.errors import InputError
from pmvla_jax.formats.embodiment import Embodiment
from pmvla_jax.inputs.observation import MAX_SIDE

Entry = tuple[int, int]  # A dataset, and an episode of it.


@dataclasses.dataclass(frozen=True)
class LeRobotConverter:
    stores: Sequence[LeRobotEpisodes]  # Of one robot.
    image_size: tuple[int, int] | None = dataclasses.field(default=None, kw_only=True)  # Of stored pictures.

    def __post_init__(self) -> None:
        if self.image_size and max(self.image_size) > MAX_SIDE:
            raise InputError(f"Each side of the image size has to be at most {MAX_SIDE}.")

    @property
    def embodiment(self) -> Embodiment | None:
        return self.stores[0].embodiment

    def identity(self) -> dict[str, Any]:
        fingerprints = [store.fingerprint for store in self.stores]
        return {"format": "lerobot", "data and robot": fingerprints, "image_size": self.image_size}

    def items(self) -> list[Entry]:
        return [(number, clip) for number, store in enumerate(self.stores) for clip in range(store.clips)]

    def entries(self, item: Entry) -> list[Entry]:
        return [item]

    def clips(self, entry: Entry) -> Iterator[Encoded | Skipped]:
        store, clip = self.stores[entry[0]], entry[1]
        episode = store.episode(clip)
        frames = (stored_views(store, clip, frame) for frame in range(len(episode.steps)))
        if size := self.image_size:
            frames = ([stored.resized(size) for stored in views] for views in frames)
        yield encode_clip(f"{store.name} {store.clip_name(clip)}", episode, frames)


def stored_views(store: LeRobotEpisodes, clip: int, frame: int) -> list[StoredView]:
    # Any multiple of the source's own scale keeps its integers exact.
    scales = (store.depth_scale(streams) or 1 for streams in store.robot.cameras.values())
    return [
        StoredView(view, scale * max(FINEST_DEPTH_SCALE // scale, 1))
        for view, scale in zip(store.views(clip, frame), scales, strict=True)
    ]
