"""Paths and helpers that several test files use."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
TINY, PAIR = DATA / "tiny_libero", DATA / "libero_pair"
SUITE = "libero_spatial_no_noops_1.0.0_lerobot"
SAMPLES = Path(os.environ.get("PMVLA_SAMPLES", ROOT.parent / "shared" / "samples"))
needs_samples = pytest.mark.skipif(
    not SAMPLES.exists(), reason="other people's data; set PMVLA_SAMPLES to a copy"
)
PMVLA = [sys.executable, "-m", "pmvla_jax"]


def close(actual, expected, tolerance):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


def within_a_float16_step(actual, expected):
    assert actual.shape == expected.shape
    gap = np.abs(actual.astype(np.float16).astype(np.float64) - expected)
    assert (gap <= np.spacing(np.abs(expected)).astype(np.float64)).all(), gap.max()


def copy_of(folder, tmp_path):
    return Path(shutil.copytree(folder, tmp_path / folder.name))


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def pmvla(*arguments, env=None, status=0, **options):
    result = subprocess.run(
        [*PMVLA, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        **options,
    )
    assert result.returncode == status, result.stderr[-3000:]
    return result


def metrics(folder, name="loss"):
    lines = [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]
    return [line[name] for line in lines if name in line]


def stored_tensors(folder):
    import ml_dtypes  # noqa: F401  Registers bfloat16.
    from safetensors.numpy import load_file

    return {
        name: value for file in Path(folder).rglob("*.safetensors") for name, value in load_file(file).items()
    }


def case_observation(rng, views=2, size=(48, 64), state_dim=11, instruction="pick up the bowl"):
    from pmvla_jax import Observation, View
    from pmvla_jax.geometry.cameras import intrinsics_from_fov, look_at

    cameras = [look_at(np.array([1.0, 0.3 * index, 0.8]), np.zeros(3)) for index in range(views)]
    seen = [
        View(
            rng.integers(0, 256, (*size, 3), np.uint8),
            rng.uniform(0.5, 1.5, size),
            intrinsics_from_fov(45, *size),
            pose,
        )
        for pose in cameras
    ]
    return Observation(seen, rng.normal(0, 0.1, state_dim), instruction)


def micro(tabletop, **overrides):
    """Overrides that shrink the `demo` recipes to what compiles fastest while keeping every kind of layer."""
    return {
        "data.root": str(tabletop),
        "data.workers": 0,
        "model.architecture.text.layer_types": "[linear_attention,full_attention]",
        "model.action_tokens": "fit",
        "optimizer.kind": "adamw",
        "batch_size": 8,
        "steps": 4,
        "log_every": 1,
        **overrides,
    }


def flags(overrides):
    return [f"--config.{key}={value}" for key, value in overrides.items()]


def cli(*arguments):
    """A command, in this process."""
    from pmvla_jax.cli.main import main

    main([str(argument) for argument in arguments])


def refusal(capsys, *arguments):
    """What a command that has to fail prints."""
    with pytest.raises(SystemExit) as stop:
        cli(*arguments)
    assert stop.value.code == 1
    printed = capsys.readouterr()
    return printed.out + printed.err
