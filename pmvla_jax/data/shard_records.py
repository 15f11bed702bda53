"""The records inside a shard. `docs/data.md` describes the format."""

import dataclasses
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import simplejpeg
from jaxtyping import Float
from PIL import Image

from pmvla_jax.data.stores import Episode
from pmvla_jax.formats.documents import parse
from pmvla_jax.formats.packed_arrays import pack, unpack
from pmvla_jax.inputs.images import resize
from pmvla_jax.inputs.observation import View
from pmvla_jax.questions.scene import Scene

FINEST_DEPTH_SCALE = 10_000  # Depth that is not whole numbers is stored to a tenth of a millimetre.
_JPEG_QUALITY = 95
_ZSTD = pa.Codec("zstd", compression_level=3)


@dataclasses.dataclass(frozen=True)
class StoredView:
    view: View
    depth_scale: float = (
        FINEST_DEPTH_SCALE  # Units a metre in the source, so that its integers come back exactly.
    )
    encoded: bytes | None = None  # The source's own JPEG, which saves a second lossy encoding.

    def resized(self, image_size: tuple[int, int]) -> "StoredView":
        """Depth keeps its own size."""
        view = dataclasses.replace(self.view, image=resize(self.view.image, image_size))
        return StoredView(view, self.depth_scale)


def encode_frame(views: Sequence[StoredView]) -> bytes:
    records = []
    for stored in views:
        view = stored.view
        view.validate()
        record: dict[str, Any] = {"image": stored.encoded or _jpeg(view.image)}
        if view.depth is not None:
            record |= _encode_depth(view.depth, stored.depth_scale)
            record |= {"intrinsics": np.asarray(view.intrinsics), "pose": np.asarray(view.camera_to_base)}
            if view.distortion is not None:
                record |= {"distortion": np.asarray(view.distortion), "fisheye": view.fisheye}
        records.append(record)
    return pack(records)


def decode_frame(data: bytes) -> list[View]:
    views = []
    for record in unpack(data):
        image = simplejpeg.decode_jpeg(record["image"], strict=False)
        if "depth" in record:
            lens = {key: record[key] for key in ("distortion", "fisheye") if key in record}
            views.append(View(image, _decode_depth(record), record["intrinsics"], record["pose"], **lens))
        else:
            views.append(View(image))
    return views


def encode_header(header: Episode | Scene) -> bytes:
    return pack(vars(header) if isinstance(header, Episode) else dataclasses.asdict(header))


def decode_episode(data: bytes) -> Episode:
    return Episode(**unpack(data))


def decode_scene(data: bytes) -> Scene:
    return parse(Scene, unpack(data))


def _jpeg(image: np.ndarray) -> bytes:
    # Videos have halved colour already. In a small picture that would smear the objects.
    buffer, subsampling = io.BytesIO(), "4:2:0" if min(image.shape[:2]) >= 224 else "4:4:4"
    Image.fromarray(image).save(buffer, "JPEG", quality=_JPEG_QUALITY, subsampling=subsampling)
    return buffer.getvalue()


def _encode_depth(metres: np.ndarray, scale: float) -> dict[str, Any]:
    """Differences between rows, a byte plane at a time, under Zstandard. Far depth gets wider integers."""
    units = np.rint(metres.astype(np.float64) * scale)
    units = np.where((units > 0) & (units < 2**32), units, 0)
    integers = units.astype("<u2" if units.max() < 2**16 else "<u4")
    steps = np.diff(integers, axis=0, prepend=integers.dtype.type(0))
    planes = np.moveaxis(np.ascontiguousarray(steps)[..., None].view(np.uint8), -1, 0)
    return {"depth": _ZSTD.compress(planes.tobytes(), asbytes=True), "planes": planes.shape, "scale": scale}


def _decode_depth(record: dict[str, Any]) -> Float[np.ndarray, "H W"]:
    count, height, width = record["planes"]
    planes = np.frombuffer(_ZSTD.decompress(record["depth"], count * height * width), np.uint8)
    planes = planes.reshape(count, height, width)
    steps = planes[-1].astype(f"<u{count}")
    for plane in planes[-2::-1]:
        steps <<= 8
        steps |= plane
    return np.cumsum(steps, axis=0, dtype=steps.dtype) / record["scale"]
