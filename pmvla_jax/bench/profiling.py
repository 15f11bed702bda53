"""The device time of one call, by model component and kernel type."""

import collections
import dataclasses
import json
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax

from pmvla_jax.training.planning.programs import KernelCount, count_kernels

# Patterns of a kernel's name stack and of its target. The first match wins.
_COMPONENTS = {
    "optimizer": "optimizer",
    "towers": "tower",
    "expert": "expert",
    "backbone": "backbone",
}
_KERNEL_TYPES = {"matmul": "cublas|gemm|dot", "attention": "fmha", "delta rule": "mosaic|tpu_custom_call"}


def profile_call(
    function: Callable[[], object], hlo_text: str, output_path: str | None = None
) -> dict[str, dict[str, float]]:
    """Traces `function`, which runs `hlo_text`. `output_path` receives each kernel's time and counts.

    XLA launches kernels one by one while it traces, so the sum omits the gaps between them.
    """
    kernels = count_kernels(hlo_text)
    durations = _trace_kernels(function)
    profile: dict[str, dict[str, float]] = collections.defaultdict(lambda: collections.defaultdict(float))
    rows = []
    for name, seconds in durations.most_common():
        kernel = kernels.get(name, KernelCount())
        component = _classify(kernel.name_stack, _COMPONENTS, "other")
        profile[component][_classify(kernel.target, _KERNEL_TYPES, "elementwise")] += seconds
        rows.append({"name": name, "seconds": seconds} | dataclasses.asdict(kernel))
    if output_path:
        Path(output_path).write_text(json.dumps(rows))
    return {component: dict(row) for component, row in sorted(profile.items())}


def _trace_kernels(function: Callable[[], object]) -> collections.Counter[str]:
    """Returns the seconds of each HLO instruction."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as trace_directory:
        with jax.profiler.trace(trace_directory, profiler_options=options):
            function()
        trace = jax.profiler.ProfileData.from_file(str(next(Path(trace_directory).rglob("*.xplane.pb"))))
    planes = [plane for plane in trace.planes if re.match("/device:[GT]PU:0", plane.name)] or trace.planes
    durations = collections.Counter[str]()
    for event in (event for plane in planes for line in plane.lines for event in line.events):
        name = dict(event.stats).get("hlo_op")
        if name and not name.startswith(("while", "call")):  # On a CPU, these contain the other events.
            durations[name] += event.duration_ns / 1e9
    return durations


def _classify(text: str, patterns: dict[str, str], default: str) -> str:
    return next((label for label, pattern in patterns.items() if re.search(pattern, text)), default)
