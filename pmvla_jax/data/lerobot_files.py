"""One LeRobot dataset on disk, v3.0 or v2.x: its episode table, columns and videos."""

import hashlib
import io
import threading
import uuid
from typing import Any

import cachetools
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from etils import epath
from PIL import Image

from pmvla_jax.errors import InputError, blaming, unknown
from pmvla_jax.formats.documents import read_json, read_json_lines

_CACHE_BYTES = 1 << 30
_tables: cachetools.LRUCache = cachetools.LRUCache(_CACHE_BYTES, getsizeof=lambda entry: entry[0].nbytes + 1)


def is_lerobot(folder: epath.Path) -> bool:
    return (folder / "meta" / "info.json").exists()


class LeRobotFiles:
    """Episodes count from 0 in the order of the table; `ids` holds their `episode_index`."""

    def __init__(self, folder: epath.Path):
        self.folder = folder
        self._opening = uuid.uuid4()  # A dataset rewritten in place and opened again must miss the cache.
        self.info = read_json(folder / "meta" / "info.json")
        modality = folder / "meta" / "modality.json"
        self.modality = read_json(modality) if modality.exists() else {}
        with blaming(folder / "meta", KeyError, OSError, pa.ArrowException):
            version, self.fps, self.features = (
                self.info[key] for key in ("codebase_version", "fps", "features")
            )
            if version not in ("v2.0", "v2.1", "v3.0"):
                raise InputError(f"LeRobot {version} is not supported; v2.0, v2.1 and v3.0 are.")
            self._table, self.tasks = self._read_v3() if version == "v3.0" else self._read_v2()
            self.ids, self.lengths = self._table["episode_index"], self._table["length"]
        if not self.lengths.all():
            raise InputError(f"{folder}: episode {self.ids[np.argmin(self.lengths)]} has no frames.")

    def fingerprint(self) -> str:
        """Of the tables in `meta/`, and of up to 256 data files' footers, with their sizes and ranges."""
        digest = hashlib.sha256(
            repr((self.ids.tolist(), self.lengths.tolist(), self.tasks, self.modality)).encode()
        )
        files = list(dict.fromkeys(self._path("data_path", episode) for episode in range(len(self.ids))))
        for path in files[:: -(-len(files) // 256)]:
            with blaming(path, OSError), path.open("rb") as file:
                file.seek(max(path.stat().length - 65_536, 0))
                digest.update(file.read())
        return digest.hexdigest()[:16]

    def column(self, episode: int, name: str) -> np.ndarray:
        """An episode's values, as (frames, width)."""
        values = self._rows(episode, name).combine_chunks()
        frames = len(values)
        while hasattr(values.type, "value_type"):
            values = values.flatten()
        if len(values) % frames or values.null_count:
            raise InputError(f"{self.folder}: column {name!r} has gaps in episode {self.ids[episode]}.")
        return values.to_numpy(zero_copy_only=False).reshape(frames, -1)

    def blobs(self, episode: int, name: str) -> list[bytes]:
        return self._rows(episode, name).to_pylist()

    def picture(self, episode: int, frame: int, key: str, *, depth: bool = False) -> np.ndarray:
        """A frame of a video or image feature: RGB, or the stored depth values."""
        with blaming(key):
            if key not in self.features and "depth_path" not in self.info:
                raise unknown("feature", key, self.features)
            feature = self.features.get(key, {"dtype": "video"})
            if feature["dtype"] not in ("image", "video"):
                grid = self.column(episode, key)[frame].reshape(feature["shape"])
                return grid.squeeze() if depth else grid
            if feature["dtype"] == "image":
                with blaming("its picture", OSError, TypeError):
                    image = Image.open(io.BytesIO(self._rows(episode, key)[frame]["bytes"].as_py()))
                    return np.asarray(image if depth else image.convert("RGB"))
            template = "depth_path" if depth and "depth_path" in self.info else "video_path"
            time = float(self.column(episode, "timestamp")[frame, 0])
            if (starts := self._table.get(f"videos/{key}/from_timestamp")) is not None:
                # Episodes share the file, so a time past this one's end would show the next one.
                if time * self.fps > self.lengths[episode] + 0.5:
                    raise InputError(
                        f"frame {frame} has the timestamp {time:.3f} s, after its episode's end."
                    )
                time += starts[episode]
            from pmvla_jax.data import video  # Training from shards needs no PyAV.

            read = video.read_grey if depth else video.read_rgb
            return read(self._path(template, episode, key), time, self.fps)

    def _rows(self, episode: int, name: str) -> pa.ChunkedArray:
        path = self._path("data_path", episode)
        table, owners, order = _read_data(path, self._opening)
        if name not in table.column_names:
            raise InputError(f"{path}: {unknown('column', name, table.column_names)}")
        start, stop = np.searchsorted(owners, [self.ids[episode], self.ids[episode] + 1])
        if stop - start != self.lengths[episode]:
            raise InputError(
                f"{path}: episode {self.ids[episode]} has {stop - start} rows, not {self.lengths[episode]}."
            )
        return table[name][start:stop] if order is None else table[name].take(order[start:stop])

    def _path(self, template: str, episode: int, key: str = "") -> epath.Path:
        index = int(self.ids[episode])
        fields: dict[str, Any] = {"video_key": key, "episode_index": index}
        fields["episode_chunk"] = index // self.info.get("chunks_size", 1000)
        for name in ("chunk_index", "file_index"):
            if (
                column := self._table.get(f"videos/{key}/{name}", self._table.get(f"data/{name}"))
            ) is not None:
                fields[name] = int(column[episode])
        try:
            relative = self.info[template].format(**fields)
        except (KeyError, ValueError, AttributeError, IndexError) as error:
            raise InputError(f"{self.folder}: meta/info.json has no usable {template}.") from error
        if relative.startswith("/") or ".." in relative.split("/") or "://" in relative:
            raise InputError(f"{self.folder}: {template} leads outside the dataset.")
        return self.folder / relative

    def _read_v3(self) -> tuple[dict[str, np.ndarray], dict[int, str]]:
        parts = []
        for path in sorted((self.folder / "meta" / "episodes").glob("*/*.parquet"), key=str):
            with path.open("rb") as file:
                parquet = pq.ParquetFile(file)
                wanted = [
                    n
                    for n in parquet.schema_arrow.names
                    if n.split("/")[0] in ("episode_index", "length", "data", "videos")
                ]
                parts.append(parquet.read(wanted))
        if not parts:
            raise InputError("it lists no episodes.")
        table = pa.concat_tables(parts, promote_options="permissive")
        with (self.folder / "meta" / "tasks.parquet").open("rb") as file:
            tasks = pq.read_table(file).to_pydict()
        texts = tasks["task"] if "task" in tasks else tasks["__index_level_0__"]
        columns = {name: table[name].to_numpy() for name in table.column_names}
        return columns, {index: text or "" for index, text in zip(tasks["task_index"], texts, strict=True)}

    def _read_v2(self) -> tuple[dict[str, np.ndarray], dict[int, str]]:
        rows = [
            (row["episode_index"], row["length"])
            for _, row in read_json_lines(self.folder / "meta" / "episodes.jsonl")
        ]
        if not rows:
            raise InputError("it lists no episodes.")
        ids, lengths = np.array(rows).T
        tasks = {
            row["task_index"]: row["task"] or ""
            for _, row in read_json_lines(self.folder / "meta" / "tasks.jsonl")
        }
        return {"episode_index": ids, "length": lengths}, tasks


@cachetools.cached(_tables, lock=threading.Lock())
def _read_data(path: epath.Path, opening: uuid.UUID) -> tuple[pa.Table, np.ndarray, np.ndarray | None]:
    """A data file, its rows' episodes in sorted order, and that order if the file is not in it."""
    with blaming(path, OSError, KeyError, pa.ArrowException), path.open("rb") as file:
        table = pq.read_table(file, use_threads=False)
        owners = table["episode_index"].to_numpy()
    if (np.diff(owners) >= 0).all():
        return table, owners, None
    order = np.argsort(owners, kind="stable")
    return table, owners[order], order
