"""Opening whatever datasets a path holds."""

import os
from collections.abc import Iterator

import numpy as np
from etils import epath

from pmvla_jax.data.lerobot import LeRobotEpisodes
from pmvla_jax.data.lerobot_files import LeRobotFiles, is_lerobot
from pmvla_jax.data.shards import CONVERSION, Corpus, is_corpus
from pmvla_jax.errors import InputError
from pmvla_jax.formats.embodiment import Embodiment
from pmvla_jax.formats.locations import locate
from pmvla_jax.formats.robots import BUILT_IN, CameraStreams, Field, Robot, find_robot

Store = Corpus | LeRobotEpisodes
_LEVELS = 2  # The authors' data root holds datasets two folders down.


def discover(
    path: str | os.PathLike,
    robot: str | None = None,
    depth: str | os.PathLike | None = None,
    *,
    guess: bool = False,
) -> list[Store]:
    """Pairs the authors' RGB and depth datasets, and recognises the built-in robots.

    With `guess`, any other robot is read as its `observation.state`, its `action` and its RGB cameras.
    """
    folders = _datasets(path)
    candidates = _datasets(depth) if depth else folders
    lerobot = {folder: LeRobotFiles(folder) for folder in {*folders, *candidates} if is_lerobot(folder)}
    halves = [files for files in map(lerobot.get, candidates) if files and (depth or _is_depth_half(files))]
    stores: list[Store] = []
    for folder in folders:
        if is_corpus(folder):
            stores.append(Corpus(folder))
        elif (files := lerobot.get(folder)) is None:
            raise InputError(f"The conversion into {folder} is not finished. Run it again to resume.")
        elif not _is_depth_half(files):
            if (partner := _partner(files, halves)) is None and depth:
                raise InputError(f"{depth} has no depth for {folder}.")
            stores.append(
                LeRobotEpisodes(folder, find_robot(robot) if robot else _recognise(files, guess), partner)
            )
    if not stores:
        raise InputError(f"{path} holds only depth. Name the RGB dataset, with this one as its depth.")
    return stores


def _datasets(path: str | os.PathLike) -> list[epath.Path]:
    def search(folder: epath.Path, levels: int) -> Iterator[epath.Path]:
        if is_corpus(folder) or is_lerobot(folder) or (folder / CONVERSION).exists():
            yield folder
        elif levels and folder.is_dir():
            for child in sorted(folder.iterdir(), key=str):
                yield from search(child, levels - 1)

    if not (found := list(search(locate(path, "dataset"), _LEVELS))):
        raise InputError(
            f"{path} holds no dataset: no corpus.json or meta/info.json is in it or its folders."
        )
    return found


def _is_depth_half(files: LeRobotFiles) -> bool:
    return bool(files.modality.get("depth")) and not files.modality.get("action")


def _partner(files: LeRobotFiles, halves: list[LeRobotFiles]) -> epath.Path | None:
    """By name, or the only one with the same episodes, or the one beside it in the authors' layout."""
    folder = files.folder
    named = [half for half in halves if half.folder.name in (folder.name, f"{folder.name}-pointmap")]
    alike = [half for half in halves if np.array_equal(half.lengths, files.lengths)]
    if len(found := named or alike) == 1:
        return found[0].folder
    beside = folder.parent.parent / f"{folder.parent.name}_pointmap" / folder.name
    return beside if beside.exists() else None


def _recognise(files: LeRobotFiles, guess: bool) -> Robot | Embodiment:
    for robot in BUILT_IN.values():
        if isinstance(robot, Embodiment):
            if {camera.name for camera in robot.cameras} <= set(files.modality.get("video", {})):
                return robot
        elif {field.column for field in robot.action.values()} <= set(files.features):
            return robot
    if not guess or not {"observation.state", "action"} <= set(files.features):
        raise InputError(
            f"{files.folder} is no built-in robot. Describe it in a robot file; see docs/data.md."
        )
    cameras = {
        key: CameraStreams(key)
        for key, feature in files.features.items()
        if feature["dtype"] in ("video", "image") and 3 in (feature["shape"][0], feature["shape"][-1])
    }
    state, action = (
        {key: Field(key, (0, files.features[key]["shape"][0]))} for key in ("observation.state", "action")
    )
    return Robot(files.info.get("robot_type") or "robot", cameras, state, action)
