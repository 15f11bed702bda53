"""`pmvla data convert`"""

import argparse
import os
from typing import Any

from pmvla_jax.cli.arguments import add_datasets, positive
from pmvla_jax.errors import InputError


def add_to(commands: Any) -> None:
    formats = commands.add_parser("convert", help="write shards").add_subparsers(
        required=True, metavar="FORMAT"
    )

    lerobot = formats.add_parser(
        "lerobot", help="LeRobot episodes, InternData-M1's and the authors' among them"
    )
    add_datasets(lerobot)
    lerobot.add_argument(
        "--image-size",
        type=positive,
        nargs=2,
        metavar=("HEIGHT", "WIDTH"),
        help="resize pictures now, so that training need not; 224 224 for the libero recipe",
    )
    _finish(lerobot, _lerobot, "episodes", 500)

    scenes = formats.add_parser("interndata-scenes", help="InternData-M1's 3D boxes")
    add_datasets(scenes)
    scenes.add_argument("--every", type=positive, default=15, help="steps between scenes")
    scenes.add_argument("--names", help="a JSON map from asset ids to names")
    _finish(scenes, _interndata_scenes, "episodes", 2000)

    droid = formats.add_parser("droid", help="DROID's RLDS release")
    droid.add_argument("path", help="the folder of TFRecord files")
    droid.add_argument("--calibration", help="the folder of published calibration files")
    droid.add_argument("--depth", help="a folder of <id>_depth.h5")
    droid.add_argument("--optimised", help="a folder of <id>_cameras.json, preferred for exterior cameras")
    droid.add_argument("--metadata", help="a folder of metadata_<id>.json, for the wrist camera")
    for flag in ("--keep-failures", "--keep-unlabelled", "--keep-idle", "--calibrated-only"):
        droid.add_argument(flag, action="store_true")
    _finish(droid, _droid, "TFRecord files", 16)

    omni3d = formats.add_parser("omni3d", help="scenes with 3D boxes, in the schema of Omni3D and WildDet3D")
    omni3d.add_argument("path", help="the annotation file")
    omni3d.add_argument("--root", help="what image paths start from; by default the file's folder")
    omni3d.add_argument("--depth", metavar="TEMPLATE", help="such as 'depth/{stem}.png', under the root")
    omni3d.add_argument("--depth-scale", type=float, help="stored units a metre")
    _finish(omni3d, _omni3d, "images", 20_000)

    questions = formats.add_parser("questions", help="ready-made questions, and scenes with boxes, as JSONL")
    questions.add_argument("path")
    _finish(questions, _questions, "lines", 20_000)


def _finish(parser: argparse.ArgumentParser, build: Any, unit: str, per_shard: int) -> None:
    parser.add_argument("output", help="the corpus to write, or to resume")
    parser.add_argument(
        "--per-shard", type=positive, default=per_shard, help=f"{unit} (default: {per_shard})"
    )
    parser.add_argument("--workers", type=positive, default=1, help="local processes")
    parser.add_argument(
        "--job", metavar="I/N", help="do part I of N, from 0; a Slurm job array sets this itself"
    )
    parser.add_argument(
        "--skip-damaged", action="store_true", help="count what cannot be read, instead of stopping"
    )
    parser.set_defaults(run=run, build=build)


def run(options: argparse.Namespace) -> None:
    from etils import epath

    from pmvla_jax.data.conversion.jobs import convert

    job, folder = _job(options.job), epath.Path(options.output)
    manifest = convert(
        options.build(options),
        folder,
        per_shard=options.per_shard,
        job=job,
        workers=options.workers,
        skip_damaged=options.skip_damaged,
    )
    if manifest is None:
        print("This job's shards are written. The last job to end finishes the corpus.")
        return
    clips, frames = (sum(getattr(shard, name) for shard in manifest.shards) for name in ("clips", "frames"))
    print(f"{folder}: {clips:,} {manifest.kind}, {frames:,} frames, {len(manifest.shards):,} shards")
    for name, count in manifest.counts.items():
        print(f"  {count:,} {name}")


def _job(text: str | None) -> tuple[int, int]:
    if text is None and "SLURM_ARRAY_TASK_ID" in os.environ:
        task, first, last, count = (
            int(os.environ[f"SLURM_ARRAY_TASK_{name}"]) for name in ("ID", "MIN", "MAX", "COUNT")
        )
        if last - first + 1 != count:
            raise InputError("The job array has gaps. Pass --job I/N.")
        return task - first, count
    index, _, total = (text or "0/1").partition("/")
    if not (index.isdecimal() and total.isdecimal() and int(index) < int(total)):
        raise InputError(f"--job {text} has to be I/N, with I from 0 to N - 1.")
    return int(index), int(total)


def _lerobot_stores(options: argparse.Namespace) -> list[Any]:
    from pmvla_jax.data.discovery import discover
    from pmvla_jax.data.lerobot import LeRobotEpisodes

    stores = [
        store
        for store in discover(options.path, options.robot, options.depth)
        if isinstance(store, LeRobotEpisodes)
    ]
    if len({store.embodiment for store in stores}) != 1:
        raise InputError(f"{options.path} has to hold LeRobot datasets of one robot.")
    return stores


def _lerobot(options: argparse.Namespace) -> Any:
    from pmvla_jax.data.conversion.lerobot import LeRobotConverter

    size = options.image_size and tuple(options.image_size)
    return LeRobotConverter(_lerobot_stores(options), image_size=size)


def _interndata_scenes(options: argparse.Namespace) -> Any:
    from etils import epath

    from pmvla_jax.data.conversion.interndata import InternDataScenes
    from pmvla_jax.formats.documents import parse, read_json

    names = parse(dict[str, str], read_json(epath.Path(options.names))) if options.names else {}
    return InternDataScenes(_lerobot_stores(options), options.every, names)


def _droid(options: argparse.Namespace) -> Any:
    from etils import epath

    from pmvla_jax.data.conversion.droid import DroidConverter
    from pmvla_jax.data.conversion.droid_geometry import DroidGeometry

    folders = (options.calibration, options.depth, options.optimised, options.metadata)
    geometry = DroidGeometry(*(epath.Path(folder) if folder else None for folder in folders))
    filters = (options.keep_failures, options.keep_unlabelled, options.keep_idle, options.calibrated_only)
    return DroidConverter(epath.Path(options.path), geometry, *filters)


def _omni3d(options: argparse.Namespace) -> Any:
    from etils import epath

    from pmvla_jax.data.conversion.omni3d import Omni3dConverter

    path = epath.Path(options.path)
    return Omni3dConverter(path, epath.Path(options.root or path.parent), options.depth, options.depth_scale)


def _questions(options: argparse.Namespace) -> Any:
    from etils import epath

    from pmvla_jax.data.conversion.question_sets import QuestionSetConverter

    return QuestionSetConverter(epath.Path(options.path))
