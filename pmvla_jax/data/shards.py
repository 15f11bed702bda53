"""A corpus: episodes or scenes in ArrayRecord shards, read at random without being scanned."""

import dataclasses
import hashlib
import os
import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import cachetools
from array_record.python.array_record_module import ArrayRecordReader
from etils import epath

from pmvla_jax.data import shard_records
from pmvla_jax.data.stores import Episode, find, starts_of
from pmvla_jax.errors import InputError, blaming
from pmvla_jax.formats.documents import parse, read_json
from pmvla_jax.formats.embodiment import Embodiment
from pmvla_jax.formats.packed_arrays import unpack
from pmvla_jax.formats.statistics import Statistics
from pmvla_jax.inputs.observation import View
from pmvla_jax.questions.scene import Scene

FORMAT_VERSION = 1
MANIFEST, CONVERSION = "corpus.json", "conversion.json"
_OPEN_SHARDS = 512  # Half of the usual limit on open files.


@dataclasses.dataclass(frozen=True)
class ShardSummary:
    clips: int
    frames: int
    digest: str  # Of its records.


@dataclasses.dataclass(frozen=True)
class Manifest:
    format_version: int
    kind: Literal["episodes", "scenes"]
    shards: tuple[ShardSummary, ...]
    counts: dict[str, int]  # What the conversion kept, skipped, and stored without geometry.
    embodiment: Embodiment | None = None
    statistics: Statistics | None = None
    long_instructions: tuple[str, ...] = ()


def shard_path(folder: epath.Path, number: int) -> epath.Path:
    return folder / f"shard-{number:06d}.array_record"


def receipt_path(folder: epath.Path, number: int) -> epath.Path:
    return shard_path(folder, number).with_suffix(".json")


def is_corpus(folder: epath.Path) -> bool:
    return (folder / MANIFEST).exists()


def read_manifest(folder: epath.Path) -> Manifest:
    document = read_json(folder / MANIFEST)
    with blaming(folder / MANIFEST, KeyError, TypeError):
        if document["format_version"] != FORMAT_VERSION:
            raise InputError(f"format version {document['format_version']} needs a newer pmvla_jax.")
        return parse(Manifest, document)


class _Shard:
    """Each clip is its frames and then its header. The last record lists the clips' lengths."""

    def __init__(self, path: epath.Path, summary: ShardSummary):
        self.reader = ArrayRecordReader(os.fspath(path), "readahead_buffer_size:0,max_parallelism:0")
        if not self.reader.ok():
            raise InputError("it is missing, short or damaged.")
        index = unpack(self.read(self.reader.num_records() - 1))
        if index["digest"] != summary.digest:
            raise InputError(f"it is not the shard that {MANIFEST} lists.")
        self.starts = starts_of(index["lengths"])

    def read(self, record: int) -> bytes:
        return self.reader.read([record])[0]


_open_shards: cachetools.LRUCache = cachetools.LRUCache(_OPEN_SHARDS)
_lock = threading.RLock()


class Corpus:
    """A clip is an episode, or a scene with its one frame."""

    def __init__(self, folder: epath.Path, manifest: Manifest | None = None):
        self.folder, self.name = folder, folder.name
        self.manifest = manifest or read_manifest(folder)
        self._opening = uuid.uuid4()  # A corpus rewritten in place and opened again must miss the cache.
        shards = self.manifest.shards
        self._clip_starts = starts_of([shard.clips for shard in shards])
        self._frame_starts = starts_of([shard.frames for shard in shards])
        self.clips, self.frames = int(self._clip_starts[-1]), int(self._frame_starts[-1])
        self.fingerprint = hashlib.sha256("".join(shard.digest for shard in shards).encode()).hexdigest()[:16]

    @property
    def embodiment(self) -> Embodiment:
        if self.manifest.embodiment is None:
            raise InputError(f"{self.folder} holds scenes, not episodes.")
        return self.manifest.embodiment

    @property
    def statistics(self) -> Statistics | None:
        return self.manifest.statistics

    def clip_name(self, clip: int) -> str:
        number, offset = find(self._clip_starts, clip)
        receipt = receipt_path(self.folder, number)
        return read_json(receipt)["names"][offset] if receipt.exists() else f"clip {clip}"

    def long_instructions(self) -> Sequence[str]:
        return self.manifest.long_instructions

    def find_frame(self, index: int) -> tuple[int, int]:
        number, offset = find(self._frame_starts, index)
        with self._shard(number) as shard:
            clip, frame = find(shard.starts, offset)
        return int(self._clip_starts[number]) + clip, frame

    def episode(self, clip: int) -> Episode:
        return shard_records.decode_episode(self._record(clip, None))

    def scene(self, clip: int) -> Scene:
        return shard_records.decode_scene(self._record(clip, None))

    def views(self, clip: int, frame: int = 0) -> list[View]:
        return shard_records.decode_frame(self._record(clip, frame))

    def _record(self, clip: int, frame: int | None) -> bytes:
        number, clip = find(self._clip_starts, clip)
        with self._shard(number) as shard:
            return shard.read(
                int(shard.starts[clip + 1] if frame is None else shard.starts[clip] + frame) + clip
            )

    @contextmanager
    def _shard(self, number: int) -> Iterator[_Shard]:
        with _lock, blaming(f"{self.name}, shard {number}", RuntimeError, KeyError):
            key = self._opening, number
            if key not in _open_shards:
                _open_shards[key] = _Shard(shard_path(self.folder, number), self.manifest.shards[number])
            yield _open_shards[key]
