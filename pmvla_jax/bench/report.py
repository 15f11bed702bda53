"""A suite's results, as text."""

from collections.abc import Iterable, Iterator
from typing import Any


def format_result(result: dict[str, Any]) -> str:
    """Returns the checks, measurements, profiles and speedups in `result`, which `run_suite` returned."""
    settings = result["settings"]
    machine = result["machine"]
    lines = [
        "{size} in {dtype}, {views} views and {tokens} tokens".format_map(settings),
        f"{machine.name}: {machine.flops / 1e12:.3g} TFLOP/s and {machine.bandwidth / 1e9:.0f} GB/s measured",
        "",
        f"{'':26}{'Median':>12}{'p99':>12}{'Of ceiling':>12}{'First call':>12}",
        *format_entries(result, result["figures"]),
        "",
        *(line for name, row in result["figures"].items() for line in _format_profile(name, row["profile"])),
        *format_entries(result, [*result["checks"], *result["not_run"]]),
        *(
            f"{task}: {ratio:.2f} times as fast as the best PyTorch"
            for task, ratio in result["speedup"].items()
        ),
    ]
    return "\n".join(lines) + "\n"


def format_entries(result: dict[str, Any], names: Iterable[str]) -> Iterator[str]:
    """Yields a line for each measurement, check or failure of `result` in `names`."""
    for name in names:
        if name in result["figures"]:
            yield _format_measurement(name, result["figures"][name])
        elif check := result["checks"].get(name):
            yield f"{'Passed' if check['passed'] else 'FAILED'}: {name}: {check['description']}"
        else:
            yield f"Not run: {name}: {result['not_run'][name]}"


def _format_measurement(name: str, row: dict[str, Any]) -> str:
    def format_optional(key: str, template: str, scale: float = 1) -> str:
        return template.format(scale * row[key]) if row[key] else ""

    columns = (
        format_optional("seconds", "{:.1f} ms", 1000),
        format_optional("p99_seconds", "{:.1f} ms", 1000),
        format_optional("share_of_ceiling", "{:.0%}"),
        format_optional("first_seconds", "{:.1f} s"),
    )
    throughput = format_optional("samples_per_second", "; {:.3g} samples/s") + format_optional(
        "mfu", "; MFU {:.1%}"
    )
    label = f"{name:26}" if len(name) <= 26 else f"{name}\n{'':26}"
    return f"{label}{''.join(f'{column:>12}' for column in columns)}  {row['what']}{throughput}"


def _format_profile(name: str, profile: dict[str, dict[str, float]] | None) -> list[str]:
    if not profile or ":" in name:  # The profiles of variants are in the JSON result.
        return []
    kernel_types = sorted({kernel_type for row in profile.values() for kernel_type in row})
    lines = [f"{f'{name}, kernel ms':26}{''.join(f'{kernel_type:>12}' for kernel_type in kernel_types)}"]
    for component, row in profile.items():
        times = (f"{1000 * row.get(kernel_type, 0):12.2f}" for kernel_type in kernel_types)
        lines.append(f"  {component:24}{''.join(times)}")
    return [*lines, ""]
