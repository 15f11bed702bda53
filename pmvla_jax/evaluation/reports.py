"""Success rates with their uncertainty, beside the paper's."""

import collections
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from scipy import stats

from pmvla_jax.evaluation.protocols import BENCHMARKS
from pmvla_jax.simulation.worlds import Trial

_MOST_TASK_ROWS = 100  # LIBERO-Plus has ten thousand, which only `summary.json` lists.


def interval(successes: int, count: int) -> tuple[float, float]:
    """Wilson's, at 95%."""
    bounds = stats.binomtest(successes, count).proportion_ci(method="wilson")
    return float(bounds.low), float(bounds.high)


def summarise(
    settings: dict[str, Any], trials: Sequence[Trial], results: Mapping[str, dict[str, Any]]
) -> dict[str, Any]:
    """Rates are fractions, pooled over episodes."""
    benchmark = BENCHMARKS[settings["benchmark"]]
    played = [trial for trial in trials if trial.key in results]
    protocol = {trial.key for trial in benchmark.trials()}

    def rows(field: str) -> dict[str, dict[str, Any]]:
        outcomes = collections.defaultdict(list)
        for trial in played:
            if (label := getattr(trial, field, "all")) is not None:
                outcomes[str(label)].append(results[trial.key]["succeeded"])
        return {
            label: {
                "episodes": len(own),
                "success_rate": sum(own) / len(own),
                "interval": interval(sum(own), len(own)),
                "paper": benchmark.paper[label] / 100 if label in benchmark.paper else None,
            }
            for label, own in outcomes.items()
        }

    by_seed = rows("seed")
    rates = [row["success_rate"] for row in by_seed.values()]
    standard = not settings["block"] and settings["rotary"] == benchmark.rotary
    return {
        **settings,
        **rows("everything").get("all", {"episodes": 0, "success_rate": None}),
        "planned_episodes": len(trials),
        "protocol_episodes": len(protocol),
        "partial": {trial.key for trial in played} != protocol,
        "standard_settings": standard,
        "deviation_between_seeds": statistics.stdev(rates) if len(rates) > 1 else None,
        "by_seed": by_seed,
        **{f"by_{field}": rows(field) for field in ("suite", "perturbation", "task")},
        "videos": [video for trial in played if (video := results[trial.key]["video"])],
    }


def markdown(summary: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in summary["versions"].items())
    lines = [
        f"# {summary['benchmark']}",
        "",
        f"Checkpoint {summary['checkpoint']} in {summary['dtype']}; {versions}.",
        "",
    ]
    if summary["partial"]:
        counts = (
            "{episodes} episodes of {planned_episodes} planned, and {protocol_episodes} in the protocol"
        ).format_map(summary)
        lines += [f"**Partial:** {counts}. It does not compare with the paper.", ""]
    if not summary["standard_settings"]:
        lines += [
            f"**Not the protocol:** cameras {summary['block']} blocked, {summary['rotary']} rotary tables.",
            "",
        ]
    rows = {"all": summary} if summary["episodes"] else {}
    rows |= (
        {f"seed {seed}": row for seed, row in summary["by_seed"].items()}
        | summary["by_suite"]
        | summary["by_perturbation"]
    )
    rows |= summary["by_task"] if len(summary["by_task"]) <= _MOST_TASK_ROWS else {}
    lines += ["| | Episodes | Success | 95% interval | Paper |", "|---|---|---|---|---|"]
    for label, row in rows.items():
        (low, high), paper = row["interval"], "" if row["paper"] is None else f"{row['paper']:.1%}"
        lines.append(
            f"| {label} | {row['episodes']} | {row['success_rate']:.1%} | {low:.1%} to {high:.1%} | {paper} |"
        )
    return "\n".join([*lines, "", *(f"![{video}]({video})" for video in summary["videos"])]) + "\n"
