"""Starting the real commands from a benchmark, and following a run's metrics."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pmvla_jax.bench.workload import Settings

_POLL_SECONDS = 0.02


def get_cache_directory(settings: Settings) -> str:
    """Returns the compilation cache that a suite's commands share."""
    return os.path.join(settings.scratch_directory, "compilation_cache")


@contextlib.contextmanager
def start_command(settings: Settings, *arguments: object, preallocate: bool) -> Iterator[subprocess.Popen]:
    """Runs `pmvla` with `arguments` until the block ends. Without `preallocate` it can share the device."""
    environment = os.environ | {
        "JAX_ENABLE_COMPILATION_CACHE": "true",
        "JAX_COMPILATION_CACHE_DIR": get_cache_directory(settings),
        "XLA_PYTHON_CLIENT_PREALLOCATE": str(preallocate).lower(),
    }
    with subprocess.Popen(
        [sys.executable, "-m", "pmvla_jax", *map(str, arguments)], env=environment
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def format_overrides(overrides: Mapping[str, Any]) -> list[str]:
    """Returns `overrides` as `--config.KEY=VALUE` arguments."""
    arguments = []
    for key, value in overrides.items():
        if isinstance(value, dict):
            arguments += format_overrides({f"{key}.{name}": entry for name, entry in value.items()})
        else:
            arguments.append(f"--config.{key}={value}")
    return arguments


def wait_until(process: subprocess.Popen, is_done: Callable[[], object]) -> None:
    """Polls `is_done`. Raises `ChildProcessError` if `process` exits first."""
    while not is_done():
        if (status := process.poll()) is not None:
            raise ChildProcessError(f"the command exited with status {status}")
        time.sleep(_POLL_SECONDS)


def read_metrics(run_directory: Path) -> dict[int, dict[str, float]]:
    """Returns the complete lines of the metrics in `run_directory`, by step."""
    path = run_directory / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return {row["step"]: row for row in (json.loads(line) for line in lines if line.endswith("}\n"))}
