"""Running a conversion: in local processes or as a job array, and again after a kill."""

import functools
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import as_completed
from typing import Any, Protocol

import numpy as np
from etils import epath

from pmvla_jax.data import shards
from pmvla_jax.data.shard_writing import Encoded, Skipped, finish_corpus, is_written, write_shard
from pmvla_jax.errors import InputError
from pmvla_jax.formats.documents import json_bytes, read_json, write_atomically
from pmvla_jax.formats.embodiment import Embodiment
from pmvla_jax.workers import process_pool

log = logging.getLogger(__name__)


class Converter(Protocol):
    @property
    def embodiment(self) -> Embodiment | None:
        """None for scenes."""

    def identity(self) -> dict[str, Any]:
        """What decides the output. A folder is resumed only while this stays the same."""

    def items(self) -> Sequence[Any] | np.ndarray:
        """The source's parts, in a fixed order. A shard takes a run of them."""

    def entries(self, item: Any) -> Iterable[Any]:
        """The episodes or scenes in a part."""

    def clips(self, entry: Any) -> Iterable[Encoded | Skipped]: ...


def convert(
    converter: Converter,
    folder: epath.Path,
    *,
    per_shard: int,
    job: tuple[int, int] = (0, 1),
    workers: int = 1,
    skip_damaged: bool = False,
) -> shards.Manifest | None:
    """Writes job i of n's shards. The job that finds all written finishes the corpus, and returns it."""
    items = converter.items()
    plan = [items[start : start + per_shard] for start in range(0, len(items), per_shard)]
    _claim(folder, converter.identity() | {"items": len(items), "per_shard": per_shard})
    own = [number for number in range(job[0], len(plan), job[1]) if not is_written(folder, number)]
    write = functools.partial(_write, converter, folder, skip_damaged)
    if workers > 1 and len(own) > 1:
        with process_pool(min(workers, len(own))) as pool:
            try:
                futures = [pool.submit(write, number, plan[number]) for number in own]
                _report((future.result() for future in as_completed(futures)), len(own))
            finally:
                pool.shutdown(cancel_futures=True)
    else:
        _report((write(number, plan[number]) for number in own), len(own))
    if not all(is_written(folder, number) for number in range(len(plan))):
        return None
    return (
        shards.read_manifest(folder)
        if shards.is_corpus(folder)
        else finish_corpus(folder, len(plan), converter.embodiment)
    )


def _claim(folder: epath.Path, identity: dict[str, Any]) -> None:
    path, content = folder / shards.CONVERSION, json_bytes(identity)
    if path.exists():
        before, now = read_json(path), json.loads(content)
        if changed := [key for key in sorted(before | now) if before.get(key) != now.get(key)]:
            raise InputError(
                f"{folder} holds another conversion: its {', '.join(changed)} differ. Use a new folder."
            )
        return
    # Another job of this array may have begun since the look above.
    if (
        folder.exists()
        and any(not child.name.startswith(".") for child in folder.iterdir())
        and not path.exists()
    ):
        raise InputError(f"{folder} is not empty.")
    write_atomically(path, content)


def _report(finished: Iterable[int], total: int) -> None:
    for done, number in enumerate(finished, 1):
        log.info("Wrote shard %d (%d of %d)", number, done, total)


def _write(
    converter: Converter, folder: epath.Path, skip_damaged: bool, number: int, items: Iterable[Any]
) -> int:
    def clips() -> Iterator[Encoded | Skipped]:
        for entry in (entry for item in items for entry in converter.entries(item)):
            try:
                yield from list(converter.clips(entry))
            except InputError as error:
                if not skip_damaged:
                    raise InputError(
                        f"{error}\nMend it, or pass --skip-damaged. Finished shards are kept."
                    ) from error
                log.warning("Skipped: %s", error)
                yield Skipped("damaged")

    write_shard(folder, number, clips())
    return number
