"""The paper's input and pretraining ablations, in the built-in world. It takes an hour, and resumes.

    python benchmarks/ablations.py WORKDIR [--seeds 3] [--episodes 200]

Every model is the demo's, with fewer steps. The input ablations train from scratch, and differ in input only.
The pretraining ablations fine-tune briefly on a twentieth of the episodes, after no pretraining, after both
stages on the episodes alone, or after both stages with the questions. It writes `results.md` and `.png`.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from etils import epath

from pmvla_jax.configs.ablations import VARIANTS
from pmvla_jax.demo.recording import record
from pmvla_jax.simulation.tabletop import CAMERA_RANGES

# With the paper's RoboCasa figures.
INPUTS = {"no_geometry": 67.9, "depth": 70.0, "depth_and_ray": 70.9, "camera_frame": 71.2, "base_frame": 73.6}
PRETRAINING = {"no_pretraining": 73.6, "robot_only": 76.4, "robot_and_questions": 78.2}
EXPERT_ONLY = {
    "model.action_tokens": None,
    "data.question_share": 0,
    "data.statistics": "pooled",
    "data.row_tokens": None,
}
FINE_TUNE = EXPERT_ONLY | {"data.episode_share": 0.05}
STEPS = {"scratch": 1500, "stage1": 400, "stage2": 1200, "tuned": 400}


def pmvla(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "pmvla_jax", *map(str, arguments)], check=True)


def run_variant(name: str, seed: int, options: argparse.Namespace) -> dict[str, float]:
    folder = options.workdir / f"{name}-{seed}"

    def train(run: str, settings: dict[str, object]) -> Path:
        # Each run of a chain has its own seed, or it would draw the batches of the run before it.
        own_seed, steps = len(STEPS) * seed + list(STEPS).index(run), options.steps or STEPS[run]
        settings = settings | {"data.root": options.workdir / "data", "seed": own_seed, "steps": steps}
        recipe = "demo:stage1" if run == "stage1" else "demo:stage2"
        flags = (f"--config.{key}={value}" for key, value in settings.items())
        pmvla("train", "--config", recipe, "--workdir", folder / run, *flags)
        return folder / run

    if name in INPUTS:
        model = train("scratch", EXPERT_ONLY | VARIANTS[name])
    else:
        start, mixture = None, {"data.question_share": 0} if name == "robot_only" else {}
        if name != "no_pretraining":
            start = train("stage2", mixture | {"init_from": train("stage1", mixture)})
        model = train("tuned", FINE_TUNE | {"init_from": start})
    if not (folder / "eval" / "done").exists():
        pmvla(
            "eval",
            model,
            "--benchmark",
            "tabletop",
            "--dtype",
            "float32",
            "--episodes",
            options.episodes,
            "--workdir",
            folder / "eval",
        )
        (folder / "eval" / "done").touch()
    rows = json.loads((folder / "eval" / "summary.json").read_text())["by_task"]
    return {cameras: 100 * rows[cameras]["success_rate"] for cameras in CAMERA_RANGES}


def report(results: dict[str, list[dict[str, float]]], workdir: Path) -> None:
    lines = [f"| Variant | {' | '.join(CAMERA_RANGES)} | Paper, RoboCasa |", "|---|---|---|---|"]
    for name, runs in results.items():
        cells = [[run[cameras] for run in runs] for cameras in CAMERA_RANGES]
        texts = [f"{np.mean(cell):.1f} ({', '.join(f'{rate:.1f}' for rate in cell)})" for cell in cells]
        lines.append(f"| {name} | {' | '.join(texts)} | {(INPUTS | PRETRAINING)[name]} |")
    (workdir / "results.md").write_text("\n".join(lines) + "\n")

    figure, axes = plt.subplots(figsize=(9, 4), layout="constrained")
    for offset, cameras in zip((-0.2, 0.2), CAMERA_RANGES, strict=True):
        rates = [[run[cameras] for run in runs] for runs in results.values()]
        axes.bar(np.arange(len(rates)) + offset, [np.mean(own) for own in rates], 0.38, label=cameras)
        for place, own in enumerate(rates):
            axes.plot([place + offset] * len(own), own, "k.")
    axes.set(ylabel="Success (%); a dot is a seed", ylim=(0, 102))
    axes.set_xticks(range(len(results)), [name.replace("_", "\n") for name in results])
    axes.legend()
    figure.savefig(workdir / "results.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--only", nargs="+", choices=[*INPUTS, *PRETRAINING], default=[*INPUTS, *PRETRAINING])
    parser.add_argument("--steps", type=int, help="for every run, to try the script")
    options = parser.parse_args()
    record(epath.Path(options.workdir / "data"), 6000)
    results: dict[str, list[dict[str, float]]] = {}
    for seed in range(options.seeds):
        for name in options.only:
            results.setdefault(name, []).append(run_variant(name, seed, options))
            report(results, options.workdir)


if __name__ == "__main__":
    main()
