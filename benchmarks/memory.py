"""Host memory at full size, on random weights. Each part runs in a process of its own.

python benchmarks/memory.py act [--samples FOLDER]   # A 4B checkpoint in the authors' layout; 11 GB of disk.
python benchmarks/memory.py save                     # A 0.8B training state; 16 GB of disk.
"""

import argparse
import dataclasses
import json
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
from etils import epath
from PIL import Image

from pmvla_jax import Observation, View, load_policy
from pmvla_jax.checkpoints.run_folder import Saver
from pmvla_jax.formats import release
from pmvla_jax.formats.architecture import SIZES, ExpertArchitecture
from pmvla_jax.formats.tensor_files import write_tensors
from pmvla_jax.formats.tensor_names import TIED_HEAD
from pmvla_jax.training.mesh import make_mesh
from pmvla_jax.training.recipe import load_recipe
from pmvla_jax.training.startup import as_parts
from pmvla_jax.training.train_step import Trainer

DATA = Path(__file__).parents[1] / "tests" / "data"
EXPERT = ExpertArchitecture(action_dim=10, state_dim=11, horizon=8)


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def write_release(folder: Path, _: Path | None) -> None:
    """The released tensors' names and shapes, with the small test tokenizer."""
    tiny, noise = (
        release.read_spec(epath.Path(DATA / "tiny_libero")),
        np.random.default_rng(0).normal(0, 0.02, 1_000_003),
    )
    files = {**tiny.qwen_files, "config.json": (DATA / "release_base_vlm_config.json").read_bytes()}
    architecture = dataclasses.replace(SIZES["4B"], expert=EXPERT)
    release.write_spec(
        dataclasses.replace(tiny, architecture=architecture, qwen_files=files), epath.Path(folder)
    )
    (folder / release.EXTRAS).unlink()
    shapes, noise = json.loads((DATA / "release_tensors.json").read_text()), noise.astype(ml_dtypes.bfloat16)
    tensors = ((name, np.resize(noise, shape)) for name, shape in shapes.items() if name != TIED_HEAD)
    write_tensors(tensors, epath.Path(folder / release.WEIGHTS), {})


def observations(samples: Path | None) -> Iterator[tuple[str, list[View]]]:
    if samples is None:
        yield "a blank frame", [View(np.zeros((256, 256, 3), np.uint8), points=np.ones((256, 256, 3)))] * 2
        return
    frames = np.load(samples / "libero_frames.npz")
    for index, suite in enumerate(frames["suite"]):
        yield suite, list(map(View, *(frames[key][index] for key in ("rgb", "depth", "K", "T_base_cam"))))
    for folder in sorted((samples / "rgbd").iterdir()):
        meta, image = (
            json.loads((folder / "meta.json").read_text()),
            np.asarray(Image.open(folder / "rgb.png").convert("RGB")),
        )
        depth = np.load(folder / "depth.npz")["depth_m"]
        yield (
            folder.name,
            [View(image, depth, meta["intrinsics"], meta["camera_to_base"] or np.eye(4)), View(image)],
        )


def act(folder: Path, samples: Path | None) -> None:
    start = time.perf_counter()
    policy = load_policy(folder)
    print(f"Loaded in {time.perf_counter() - start:.0f} s; peak {peak_gigabytes():.1f} GB")
    for name, views in observations(samples):
        start = time.perf_counter()
        actions = policy.act(Observation(views, np.zeros(11), "pick up the bowl"))
        print(
            f"{name}: actions {actions.shape}, std {actions.std():.3f}, {time.perf_counter() - start:.1f} s"
        )
    print(f"Peak {peak_gigabytes():.1f} GB (target 16)")


def abstract_state() -> dict[str, object]:
    recipe, architecture = load_recipe("libero"), dataclasses.replace(SIZES["0.8B"], expert=EXPERT)
    return as_parts(Trainer(recipe, architecture, make_mesh(recipe), has_token_loss=False).abstract_state)


def report(action: str, state: object, start: float) -> None:
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(state)) / 1e9
    print(f"{action} {size:.1f} GB in {time.perf_counter() - start:.0f} s; peak {peak_gigabytes():.1f} GB")


def save(folder: Path, _: Path | None) -> None:
    noise = jax.random.normal(jax.random.key(0), (1 << 20,))
    state = jax.tree.map(
        lambda like: jax.jit(
            lambda x: jax.numpy.resize(x, like.shape).astype(like.dtype), out_shardings=like.sharding
        )(noise),
        abstract_state(),
    )
    jax.block_until_ready(state)
    print(f"Before saving: peak {peak_gigabytes():.1f} GB")
    start, saver = time.perf_counter(), Saver(epath.Path(folder), 1, state)
    saver.save(1, state)
    saver.close()
    report("Saved", state, start)


def load(folder: Path, _: Path | None) -> None:
    start = time.perf_counter()
    report("Loaded", Saver(epath.Path(folder), 1, abstract_state()).restore(1), start)


def main() -> None:
    parts: dict[str, tuple[Callable[[Path, Path | None], None], ...]] = {
        "act": (write_release, act),
        "save": (save, load),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=parts)
    parser.add_argument("--samples", type=Path, help="real frames; see tests/data/README.md")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for part in parts[options.what]:
            process = multiprocessing.get_context("spawn").Process(
                target=part, args=(Path(folder), options.samples)
            )
            process.start()
            process.join()
            if process.exitcode:
                raise SystemExit(f"{part.__name__} ended with {process.exitcode}.")


if __name__ == "__main__":
    main()
