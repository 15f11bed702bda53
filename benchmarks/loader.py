"""The loader alone, on one core.

    python benchmarks/loader.py [--samples 1500]

Frames are two 256-pixel views of a textured table with sensor noise, prepared as each recipe does. It then
opens a corpus of the paper's size, whose shards are links to one, and times a first batch.
"""

import argparse
import dataclasses
import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from etils import epath

from pmvla_jax import View
from pmvla_jax.allocator import reuse_freed_memory
from pmvla_jax.bench.workload import make_texture
from pmvla_jax.data import shards
from pmvla_jax.data.discovery import discover
from pmvla_jax.data.loader import load_batches
from pmvla_jax.data.rows import WINDOW
from pmvla_jax.data.shard_records import StoredView
from pmvla_jax.data.shard_writing import encode_clip, finish_corpus, write_shard
from pmvla_jax.formats.documents import json_bytes
from pmvla_jax.geometry.boxes import Box
from pmvla_jax.questions.scene import annotate
from pmvla_jax.training.recipe import load_recipe
from pmvla_jax.training.startup import open_run

DATA = Path(__file__).parents[1] / "tests" / "data"
TARGET_SECONDS = 30
FRAMES, SCENES = 76_300_000, 10_700_000


def textured(view: View, rng: np.random.Generator) -> StoredView:
    image = make_texture(rng, view.image)
    return StoredView(
        dataclasses.replace(view, image=image, depth=view.depth * rng.normal(1, 1e-3, (256, 256)))
    )


def write_corpora(folder: epath.Path) -> None:
    (source,), rng = discover(str(DATA / "libero_pair")), np.random.default_rng(0)
    short, rows = source.episode(0), np.arange(240) % 12
    frames = [[textured(view, rng) for view in source.views(0, frame)] for frame in range(12)]
    episode = dataclasses.replace(
        short, state=short.state[rows], actions=short.actions[rows], steps=np.arange(240), tasks=0 * rows
    )
    resized = [[stored.resized((224, 224)) for stored in views] for views in frames]
    for name, own in (("episodes", frames), ("resized", resized)):
        write_shard(folder / name, 0, [encode_clip("episode", episode, (own[row] for row in rows))] * 20)
        finish_corpus(folder / name, 1, source.embodiment)
    boxes = [
        (f"thing {index}", Box.from_vector([*rng.uniform(0, 0.5, 2), 0, 0.2, 0.2, 0.05, 0, 0, 0]))
        for index in range(8)
    ]
    scene = annotate([frames[0][0].view], boxes, rng)
    write_shard(folder / "scenes", 0, [encode_clip("scene", scene, [frames[0][:1]])] * 2000)
    finish_corpus(folder / "scenes", 1, None)


def enlarge(corpus: epath.Path, target: epath.Path, frames: int) -> None:
    manifest = shards.read_manifest(corpus)
    count = -(-frames // manifest.shards[0].frames)
    target.mkdir(parents=True)
    for number in range(count):
        os.symlink(shards.shard_path(corpus, 0), shards.shard_path(target, number))
    (target / shards.MANIFEST).write_bytes(
        json_bytes(dataclasses.replace(manifest, shards=manifest.shards * count))
    )


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def time_rate(name: str, recipe: str, samples: int, overrides: dict[str, object]) -> None:
    run = open_run(load_recipe(recipe, {"init_from": str(DATA / "tiny_libero"), **overrides}), None)
    # Whole windows of the packer, so that its work counts.
    steps, marks, examples = WINDOW * -(-samples // (8 * WINDOW * run.recipe.data.examples_per_row)), [], 0
    for step, batch in enumerate(load_batches(run.rows, range(8), range(steps + 1), workers=0)):
        examples += batch.segments.max(axis=1).sum() * (step > 0)
        if step in (0, steps // 4, steps):
            marks.append((time.perf_counter(), peak_megabytes()))
    rate, growth = examples / (marks[-1][0] - marks[0][0]), marks[-1][1] - marks[1][1]
    print(f"{name}, {recipe}: {rate:.0f} samples/s; {growth:.0f} MB more after the first quarter")


def time_first_batch(root: epath.Path, step: int) -> None:
    """What one host of 8 reads of the `stage1` recipe's batch."""
    start, overrides = (
        time.perf_counter(),
        {"init_from": str(DATA / "tiny_libero"), "model.action_tokens": "fit"},
    )
    rows = open_run(load_recipe("stage1", {"data.root": str(root), **overrides}), None).rows
    batch = next(iter(load_batches(rows, range(8), range(step, step + 1), workers=0)))
    print(
        f"{sum(source.store.frames for source in rows.mixture.sources):,} examples: step {step} after "
        f"{time.perf_counter() - start:.1f} s (target {TARGET_SECONDS}), in {peak_megabytes():.0f} MB; "
        f"{np.mean(batch.segments > 0):.1%} of tokens and {batch.has_pointmap.mean():.1%} of images are real"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1500)
    samples = parser.parse_args().samples
    reuse_freed_memory()  # As a loader's worker does.
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    with tempfile.TemporaryDirectory() as scratch:
        folder = epath.Path(scratch)
        write_corpora(folder)
        own = {"data.root": scratch, "data.sources": {"own": {"path": "episodes"}}}
        time_rate("Shards", "stage1", samples, own | {"model.action_tokens": "fit"})
        time_rate("Shards", "libero", samples, own)
        resized = own | {"data.sources": {"own": {"path": "resized"}}}
        time_rate("Shards of 224-pixel images", "libero", samples, resized)
        time_rate("LeRobot video", "libero", samples, {"data.root": str(DATA / "libero_pair")})
        for name, frames in (("episodes", FRAMES), ("scenes", SCENES)):
            enlarge(folder / name, folder / "large" / name, frames)
        for step in (0, 100_000):
            time_first_batch(folder / "large", step)


if __name__ == "__main__":
    main()
