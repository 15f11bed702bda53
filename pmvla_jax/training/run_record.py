"""`run.json`: what a run was started with, so that resuming can tell whether it is still the same run."""

import dataclasses
import json
import logging
from collections.abc import Iterator
from typing import Any

from etils import epath

from pmvla_jax.errors import InputError, blaming
from pmvla_jax.formats.documents import json_bytes, parse, read_json, write_atomically
from pmvla_jax.formats.release import RUN_RECORD
from pmvla_jax.inputs.batch import Budgets
from pmvla_jax.training.recipe import Recipe

FORMAT_VERSION = 1
# These change where and how fast a run goes, and not what it computes. The data has its own fingerprints.
_FREE_KEYS = (
    "steps", "init_from", "mesh.", "accumulation", "device_tokens", "remat", "log_every",
    "checkpoint_every", "keep_checkpoints",
    "held_out_", "profile_at", "wandb_project", "data.root", "data.repositories", "data.workers",
    "data.robot", "kernels", "unroll", "deterministic", "xla_options.", "optimizer.most_skipped",
)  # fmt: skip

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class RunRecord:
    recipe: dict[str, Any]
    datasets: tuple[tuple[str, str], ...]  # Names and fingerprints.
    budgets: Budgets
    format_version: int = FORMAT_VERSION

    def write(self, folder: epath.Path) -> None:
        write_atomically(folder / RUN_RECORD, json_bytes(self))

    def require_same(self, recipe: Recipe, datasets: list[tuple[str, str]]) -> None:
        before, now = dict(_leaves(self.recipe)), dict(_leaves(plain(recipe)))
        changes = [
            f"{key} was {before.get(key)!r} and is now {now.get(key)!r}"
            for key in sorted(before | now)
            if before.get(key) != now.get(key) and not key.startswith(_FREE_KEYS)
        ]
        old, new = ([fingerprint for _, fingerprint in listing] for listing in (self.datasets, datasets))
        if old != new:
            names = {
                name
                for name, fingerprint in (*self.datasets, *datasets)
                if fingerprint not in set(old) & set(new)
            }
            changes.append(f"the data has changed: {', '.join(sorted(names)) or 'its order'}")
        if changes:
            raise InputError(
                f"This folder holds another run: {'; '.join(changes)}. "
                "Undo that, or use a new --workdir with this one as init_from."
            )
        if before["steps"] != recipe.steps:
            log.warning(
                "steps was %s and is now %s; the learning rate follows the new length.",
                before["steps"],
                recipe.steps,
            )


def plain(recipe: Recipe) -> dict[str, Any]:
    return json.loads(json_bytes(recipe))


def read_record(folder: epath.Path) -> RunRecord:
    document = read_json(folder / RUN_RECORD)
    with blaming(folder / RUN_RECORD, KeyError, TypeError):
        if document["format_version"] != FORMAT_VERSION:
            raise InputError(f"format version {document['format_version']} needs a newer pmvla_jax.")
        record = parse(RunRecord, document)
        # Through the recipe's type, so that keys added since then have their defaults.
        return dataclasses.replace(record, recipe=plain(parse(Recipe, record.recipe)))


def _leaves(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        yield from _leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
