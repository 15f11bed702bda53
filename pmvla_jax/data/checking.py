"""Finding a dataset's faults before a run does."""

import collections
import contextlib
import functools
import warnings
from collections.abc import Iterator

import numpy as np

from pmvla_jax.data.discovery import Store
from pmvla_jax.data.geometry_checks import geometry_faults
from pmvla_jax.data.lerobot import LeRobotEpisodes
from pmvla_jax.data.shards import Corpus
from pmvla_jax.data.statistics import is_constant
from pmvla_jax.errors import InputError
from pmvla_jax.formats.embodiment import dimension_names
from pmvla_jax.inputs.observation import View
from pmvla_jax.workers import process_pool

_GEOMETRY_FRAMES = 3  # Of each episode: the first, the middle and the last.
_SAMPLED_EPISODES = 500
_OUTLIER_SPREADS = 20


def faults_of(store: Store, every: int = 1, workers: int = 1) -> Iterator[str]:
    check = functools.partial(clip_faults, store, every=every)
    with process_pool(workers) as pool:
        clips = range(store.clips)
        for faults in (
            pool.map(check, clips, chunksize=-(-len(clips) // (8 * workers)))
            if workers > 1
            else map(check, clips)
        ):
            yield from faults
    if isinstance(store, LeRobotEpisodes) or store.manifest.kind == "episodes":
        yield from action_faults(store)


def clip_faults(store: Store, clip: int, every: int = 1) -> list[str]:
    """Decodes every n-th frame and the last. A camera's first fault stands for the rest."""
    try:
        if isinstance(store, Corpus) and store.manifest.kind == "scenes":
            scene = store.scene(clip)
            length, cameras, on_robot = (
                1,
                [f"view {index}" for index in range(scene.view_count)],
                scene.frame == "robot",
            )
        else:
            length, cameras, on_robot = (
                len(store.episode(clip).steps),
                [c.name for c in store.embodiment.cameras],
                True,
            )
    except InputError as error:
        return [str(error)]

    examined = set(np.linspace(0, length - 1, _GEOMETRY_FRAMES).astype(int).tolist())
    broken: dict[str, str] = {}
    suspicions = collections.defaultdict(list)
    for frame in sorted({*range(0, length, every), *examined}):
        views = _read_views(store, clip, frame, cameras, broken)
        if frame in examined and views:
            world_to_base = (
                store.world_to_base(clip, frame) if isinstance(store, LeRobotEpisodes) else np.eye(4)
            )
            for camera, fault in geometry_faults(views, on_robot, world_to_base):
                suspicions[camera].append(fault)
    # One frame may fool the geometry checks, with a hand over the lens, say.
    lasting = {camera: faults[0] for camera, faults in suspicions.items() if 2 * len(faults) > len(examined)}
    return [
        *broken.values(),
        *(f"{store.name}, {store.clip_name(clip)}, camera {c}: {f}" for c, f in lasting.items()),
    ]


def _read_views(
    store: Store, clip: int, frame: int, cameras: list[str], broken: dict[str, str]
) -> dict[str, View]:
    """Notes in `broken` what cannot be read."""
    if not isinstance(store, LeRobotEpisodes):
        try:
            return dict(zip(cameras, store.views(clip, frame), strict=True))
        except InputError as error:
            broken.setdefault("", f"{store.clip_name(clip)}, frame {frame}: {error}")
            return {}
    views = {}
    for camera in (camera for camera in cameras if camera not in broken):
        try:
            with warnings.catch_warnings(action="ignore"):
                views[camera] = store.view(clip, frame, camera)
        except InputError as error:
            broken[camera] = str(error)
            continue
        if store.robot.cameras[camera].depth and views[camera].depth is None:
            where = f"{store.name}, {store.clip_name(clip)}, camera {camera}, frame {frame}"
            broken[camera] = f"{where}: it has depth, but its pose or intrinsics are missing"
    return views


def action_faults(store: Store) -> Iterator[str]:
    """Dimensions that hardly move, and episodes whose actions lie far outside the others'."""
    lows, highs, sample = {}, {}, []
    for clip in range(store.clips):
        with contextlib.suppress(InputError):  # `clip_faults` names those.
            actions = store.episode(clip).actions
            lows[clip], highs[clip] = actions.min(axis=0), actions.max(axis=0)
            if clip % -(-store.clips // _SAMPLED_EPISODES) == 0:
                sample.append(actions)
    if not sample:
        return
    rows = np.concatenate(sample)
    tail = min(max(0.01, 3 / len(rows)), 0.25)  # In a small set, one outlier would be its own percentile.
    usual_low, usual_high = np.quantile(rows, [tail, 1 - tail], axis=0)
    clips, low, high = list(lows), np.array(list(lows.values())), np.array(list(highs.values()))
    for dim, name in enumerate(dimension_names(store.embodiment.action)):
        if is_constant(low[:, dim].min(), high[:, dim].max()):
            yield f"{store.name}: action {name} is nearly constant, at {low[0, dim]:.6g}"
        elif not is_constant(usual_low[dim], usual_high[dim]):
            excess = np.maximum(usual_low[dim] - low[:, dim], high[:, dim] - usual_high[dim])
            for index in np.flatnonzero(excess > _OUTLIER_SPREADS * (usual_high[dim] - usual_low[dim])):
                yield (
                    f"{store.name}, {store.clip_name(clips[index])}: action {name} is out of range, from "
                    f"{low[index, dim]:.4g} to {high[index, dim]:.4g}; "
                    f"it is usually from {usual_low[dim]:.4g} to {usual_high[dim]:.4g}"
                )
