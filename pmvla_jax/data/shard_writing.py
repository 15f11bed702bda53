"""Writing a corpus. Shards are independent, so any number of jobs can share the work, and resume it."""

import collections
import dataclasses
import hashlib
import os
import tempfile
import uuid
from collections.abc import Iterable, Sequence

import numpy as np
from array_record.python.array_record_module import ArrayRecordWriter
from etils import epath

from pmvla_jax.data import shards
from pmvla_jax.data.shard_records import StoredView, encode_frame, encode_header
from pmvla_jax.data.statistics import pooled_statistics
from pmvla_jax.data.stores import Episode
from pmvla_jax.errors import InputError, blaming
from pmvla_jax.formats.documents import json_bytes, parse, read_json, write_atomically
from pmvla_jax.formats.embodiment import Embodiment
from pmvla_jax.formats.locations import is_remote
from pmvla_jax.formats.packed_arrays import pack
from pmvla_jax.questions.scene import Scene

_LONG_INSTRUCTIONS = 64


@dataclasses.dataclass(frozen=True)
class Encoded:
    name: str  # What its source calls the clip.
    records: list[bytes]
    counts: collections.Counter[str]
    instructions: list[str]


@dataclasses.dataclass(frozen=True)
class Skipped:
    reason: str


@dataclasses.dataclass(frozen=True)
class _Receipt:
    """Written after its shard, so it says that the shard is whole."""

    summary: shards.ShardSummary
    counts: dict[str, int]
    long_instructions: tuple[str, ...]
    names: tuple[str, ...]


def encode_clip(name: str, header: Episode | Scene, frames: Iterable[Sequence[StoredView]]) -> Encoded:
    records, counts = [], collections.Counter[str]()
    with blaming(name):
        for views in frames:
            records.append(encode_frame(views))
            if without := sum(stored.view.depth is None for stored in views):
                counts[
                    "frames with RGB only" if without == len(views) else "frames with some RGB-only views"
                ] += 1
        if len(records) != (expected := len(header.steps) if isinstance(header, Episode) else 1):
            raise InputError(f"it has {len(records)} frames, not {expected}.")
    instructions = (
        [text for wordings in header.instructions for text in wordings] if isinstance(header, Episode) else []
    )
    return Encoded(name, [*records, encode_header(header)], counts, instructions)


def is_written(folder: epath.Path, number: int) -> bool:
    return shards.receipt_path(folder, number).exists()


def write_shard(folder: epath.Path, number: int, clips: Iterable[Encoded | Skipped]) -> None:
    """The shard appears whole or not at all, and the same clips always give the same bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    path = shards.shard_path(folder, number)
    remote = is_remote(folder)
    scratch = epath.Path(tempfile.gettempdir()) if remote else folder
    partial = scratch / f".{path.name}.{uuid.uuid4().hex}.partial"
    try:
        receipt = _write_records(partial, clips)
        if remote:
            partial.copy(path, overwrite=True)
        else:
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    write_atomically(shards.receipt_path(folder, number), json_bytes(receipt))


def finish_corpus(folder: epath.Path, count: int, embodiment: Embodiment | None) -> shards.Manifest:
    """Lists `count` written shards in the manifest. Without an embodiment they hold scenes."""
    summaries, counts, instructions = [], collections.Counter[str](), list[str]()
    for number in range(count):
        receipt = _read_receipt(folder, number)
        summaries.append(receipt.summary)
        counts.update(receipt.counts)
        instructions = _longest([*instructions, *receipt.long_instructions])
    if not any(summary.frames for summary in summaries):
        raise InputError(f"Nothing is left to store in {folder}: {dict(counts) or 'the source is empty'}.")
    manifest = shards.Manifest(
        format_version=shards.FORMAT_VERSION,
        kind="episodes" if embodiment else "scenes",
        shards=tuple(summaries),
        counts=dict(sorted(counts.items())),
        embodiment=embodiment,
        long_instructions=tuple(instructions),
    )
    if embodiment:
        manifest = dataclasses.replace(
            manifest, statistics=pooled_statistics([shards.Corpus(folder, manifest)])
        )
    write_atomically(folder / shards.MANIFEST, json_bytes(manifest))
    for leftover in folder.glob(".shard-*.partial"):
        leftover.unlink(missing_ok=True)
    return manifest


def _write_records(path: epath.Path, clips: Iterable[Encoded | Skipped]) -> _Receipt:
    writer = ArrayRecordWriter(os.fspath(path), "group_size:1,uncompressed,max_parallelism:1")
    digest, counts = hashlib.sha256(), collections.Counter[str]()
    lengths, names, instructions = [], [], set[str]()
    for clip in clips:
        if isinstance(clip, Skipped):
            counts[f"skipped: {clip.reason}"] += 1
            continue
        for record in clip.records:
            digest.update(record)
            writer.write(record)
        lengths.append(len(clip.records) - 1)
        names.append(clip.name)
        counts.update(clip.counts)
        instructions.update(clip.instructions)
    summary = shards.ShardSummary(len(lengths), sum(lengths), digest.hexdigest()[:16])
    writer.write(pack({"lengths": np.array(lengths, np.int32), "digest": summary.digest}))
    writer.close()
    return _Receipt(summary, dict(counts), tuple(_longest(instructions)), tuple(names))


def _longest(instructions: Iterable[str]) -> list[str]:
    return sorted(set(instructions), key=lambda text: (len(text.encode()), text))[-_LONG_INSTRUCTIONS:]


def _read_receipt(folder: epath.Path, number: int) -> _Receipt:
    return parse(_Receipt, read_json(shards.receipt_path(folder, number)))
