"""The `README.md` of an export."""

import math

from pmvla_jax.formats.embodiment import Group
from pmvla_jax.formats.model_spec import ModelSpec
from pmvla_jax.formats.release import incompatibilities
from pmvla_jax.formats.tensor_names import tensor_shapes


def model_card(spec: ModelSpec) -> str:
    count, expert = sum(map(math.prod, tensor_shapes(spec.architecture).values())), spec.architecture.expert
    lines = [
        *("---", "pipeline_tag: robotics", "library_name: pmvla_jax", "---", "", "# PointmapVLA", ""),
        f"A robot policy of {count:,} parameters that sees RGB and pointmaps of {spec.images.canvas}.",
        f"It predicts {expert.horizon} steps at a time." if expert else "It has no action expert.",
        "",
        "Load it with `pmvla_jax.load_policy(FOLDER)`"
        + " or `pmvla_jax.pytorch.load_policy(FOLDER)`" * bool(expert)
        + ".",
    ]
    if reasons := incompatibilities(spec):
        lines.append(f"The authors' code would not run it rightly: {'; '.join(reasons)}.")
    for robot in spec.embodiments.values():
        cameras = ", ".join(_code(camera.name) for camera in robot.cameras)
        lines += ["", f"## {_code(robot.name)}", "", f"Cameras, in order: {cameras}.", ""]
        lines += ["| | Group | Size | Scaling | Meaning |", "|---|---|---|---|---|"]
        lines += [_row(kind, group) for kind in ("state", "action") for group in getattr(robot, kind)]
    return "\n".join(lines) + "\n"


def _row(kind: str, group: Group) -> str:
    return f"| {kind} | {_code(group.name)} | {group.size} | {group.scaling} | {_code(group.meaning)} |"


def _code(text: str) -> str:
    """Names come from users' files, and must not turn into markup."""
    return f"`{' '.join(text.replace('`', ' ').replace('|', ' ').split())}`" if text.strip() else ""
