"""Drawing samples from one dataset."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from pmvla_jax.data.augmentation import augmented
from pmvla_jax.data.config import DataConfig
from pmvla_jax.data.shards import Corpus
from pmvla_jax.data.stores import EpisodeStore
from pmvla_jax.errors import InputError
from pmvla_jax.geometry.cameras import Pose
from pmvla_jax.inputs.observation import View
from pmvla_jax.inputs.processor import Demonstration, Sample
from pmvla_jax.questions.generation import KINDS, generate

_TRIES = 1000


@dataclasses.dataclass(frozen=True)
class EpisodeSource:
    store: EpisodeStore
    config: DataConfig
    horizon: int

    def draw(self, rng: np.random.Generator, held_out: bool = False) -> Sample:
        sample = self._draw(rng, held_out)
        if held_out or self.config.augment is None:
            return sample
        load = functools.partial(augmented, sample.load_views, self.config.augment, int(rng.integers(2**63)))
        return dataclasses.replace(sample, load_views=load)

    def _draw(self, rng: np.random.Generator, held_out: bool) -> Sample:
        if held_out or self.config.sampling == "episodes":
            return self.sample(
                _draw_clip(self.store.clips, self.config.held_out_every, held_out, rng), None, rng
            )
        while True:
            clip, frame = self.store.find_frame(int(rng.integers(self.store.frames)))
            if not _is_held_out(clip, self.config.held_out_every):
                return self.sample(clip, frame, rng)

    def sample(self, clip: int, frame: int | None, rng: np.random.Generator) -> Sample:
        episode, robot = self.store.episode(clip), self.store.embodiment
        frame = int(rng.integers(len(episode.steps))) if frame is None else frame
        step, wordings = episode.steps[frame], episode.instructions[episode.tasks[frame]]
        actions, recorded = episode.chunk(step, self.horizon)
        counted = recorded | self.config.count_filled_steps
        instruction = wordings[int(rng.integers(len(wordings)))]
        content = Demonstration(robot.name, instruction, episode.state[step].copy(), actions, counted)
        return Sample(content, len(robot.cameras), functools.partial(self.store.views, clip, frame))


@dataclasses.dataclass(frozen=True)
class SceneSource:
    store: Corpus
    config: DataConfig
    kinds: Sequence[str] = KINDS

    def draw(self, rng: np.random.Generator, held_out: bool = False) -> Sample:
        for _ in range(_TRIES):
            clip = _draw_clip(self.store.clips, self.config.held_out_every, held_out, rng)
            scene = self.store.scene(clip)
            if asked := generate(scene, rng, self.kinds):
                return Sample(asked[0], scene.view_count, functools.partial(self._views, clip, asked[1]))
        raise InputError(
            f"{self.store.name}: {_TRIES} scenes gave no question of the kinds {', '.join(self.kinds)}."
        )

    def _views(self, clip: int, to_base: Pose) -> list[View]:
        return [
            view
            if view.camera_to_base is None
            else dataclasses.replace(view, camera_to_base=to_base @ view.camera_to_base)
            for view in self.store.views(clip)
        ]


Source = EpisodeSource | SceneSource


def _is_held_out(clip: int, every: int) -> bool:
    return every > 0 and clip % every == every - 1


def _draw_clip(clips: int, every: int, held_out: bool, rng: np.random.Generator) -> int:
    if held_out:
        return int(rng.integers(clips // every)) * every + every - 1
    while _is_held_out(clip := int(rng.integers(clips)), every):
        pass
    return clip
