"""Each command with an empty compilation cache, then again, and then on an input ten times the size.

    pmvla demo --workdir runs/demo
    python -m benchmarks.commands runs/demo/stage2

It needs OpenCV, which the `libero` extra has.
"""

import argparse
import dataclasses
import json
import os
import shlex
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from etils import epath
from PIL import Image

from pmvla_jax.bench import workload
from pmvla_jax.bench.workload import Settings
from pmvla_jax.demo.recording import record
from pmvla_jax.formats import qwen, release
from pmvla_jax.formats.tensor_files import write_tensors
from pmvla_jax.formats.tensor_names import tensor_shapes
from tests.robots.test_your_robot import write_raw_files
from tests.support import PMVLA

EPISODES, MLP_WIDTH = 100, 1 << 16
COMMANDS = {
    "--help": "--help",
    "data check": "data check recordings --robot robot.yaml",
    "data convert": "data convert lerobot recordings {out} --robot robot.yaml",
    "data stats": "data stats recordings --robot robot.yaml --output {out}",
    "data view": "data view world --output {out}.png",
    "plan": "plan --config libero --hardware h100:{devices} --estimate",
    "train": "train --config demo --workdir {out} --config.data.root=world --config.steps=3",
    "eval tabletop": "eval {run} --benchmark tabletop --dtype float32 --episodes {ten} --workdir {out}",
    "eval questions": "eval {run} --benchmark questions --dtype float32 --data world --kinds position "
    "--count {ten} --workdir {out}",
    "eval open-loop": "eval {run} --benchmark open-loop --dtype float32 --data world --episodes {scale} "
    "--workdir {out}",
    "ask": "ask {run} 'Where is the red block?' --dtype float32 --image rgb.png --depth depth.png "
    "--depth-scale 1000 --camera camera.json",
    "export": "export model {out}",
    "serve": "serve model --port 0 --dtype float32 --batch-sizes 1",
}


def write_model(folder: epath.Path, scale: int) -> None:
    """Random weights, of 100 MB times `scale`."""
    spec, noise = (
        workload.make_model_spec(Settings("tiny", "float32")),
        np.random.default_rng(0).normal(0, 0.02, 100_003),
    )
    text = dataclasses.replace(spec.architecture.text, mlp_width=scale * MLP_WIDTH)
    architecture = dataclasses.replace(spec.architecture, text=text)
    files = qwen.new_files(architecture, [spec.prompt.template], least_pixels=workload.IMAGE_SIZE**2)
    release.write_spec(dataclasses.replace(spec, architecture=architecture, qwen_files=files), folder)
    shapes = tensor_shapes(architecture)
    write_tensors(
        ((name, np.resize(np.float32(noise), shapes[name])) for name in shapes), folder / release.WEIGHTS, {}
    )


def write_inputs(folder: Path, scale: int) -> None:
    folder.mkdir()
    write_raw_files(folder, scale * EPISODES)
    record(epath.Path(folder / "world"), scale * EPISODES)
    write_model(epath.Path(folder / "model"), scale)
    height, width = (round(side * scale**0.5) for side in (480, 640))
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)).save(
        folder / "rgb.png"
    )
    Image.fromarray(np.full((height, width), 900, np.uint16)).save(folder / "depth.png")
    (folder / "camera.json").write_text(
        json.dumps({"intrinsics": [[width, 0, width / 2], [0, width, height / 2], [0, 0, 1]]})
    )


def measure(command: str, folder: Path, scale: int, run: Path) -> str:
    output = Path(tempfile.mkdtemp(dir=folder), "out")
    words = [
        word.format(run=run, out=output, scale=scale, ten=10 * scale, devices=8 * scale)
        for word in shlex.split(command)
    ]
    start, printed = time.perf_counter(), ""
    with subprocess.Popen(
        [*PMVLA, *words], cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout:
            printed += line
            if words[0] == "serve" and "listening on" in line:
                process.terminate()
                break
        else:
            if process.wait():
                raise SystemExit(printed)
        return f"{time.perf_counter() - start:.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--only", nargs="+", choices=COMMANDS, default=COMMANDS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{scratch}/compiled"
        for scale in (1, 10):
            write_inputs(Path(scratch, str(scale)), scale)
        print("| Command | First run | Small | Ten times |")
        for name in options.only:
            times = [
                measure(COMMANDS[name], Path(scratch, str(s)), s, options.run.resolve()) for s in (1, 1, 10)
            ]
            print(f"| `{name}` | {' | '.join(times)} |", flush=True)


if __name__ == "__main__":
    main()
