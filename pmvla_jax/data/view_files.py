"""A view stored as loose files: a picture, a depth map and camera parameters."""

import dataclasses
import io
import zipfile

import numpy as np
from etils import epath
from PIL import Image
from pydantic import PositiveFloat

from pmvla_jax.data.shard_records import FINEST_DEPTH_SCALE, StoredView
from pmvla_jax.errors import InputError, blaming
from pmvla_jax.geometry.cameras import level_pose, scale_intrinsics
from pmvla_jax.inputs.observation import View


@dataclasses.dataclass(frozen=True)
class ViewFiles:
    image: str
    depth: str | None = None  # A 16-bit PNG or TIFF, a .npy, or a .npz with one array or one called `depth`.
    depth_scale: PositiveFloat | None = None  # Stored units a metre. Floating-point depth defaults to 1.
    intrinsics: tuple[tuple[float, ...], ...] | None = None  # 3 x 3, in pixels of the picture.
    camera_to_base: tuple[tuple[float, ...], ...] | None = (
        None  # 4 x 4. Without it the camera counts as level.
    )

    def load(self, folder: epath.Path) -> StoredView:
        image, jpeg = _read_image(folder / self.image)
        if self.intrinsics is None:
            return StoredView(View(image), encoded=jpeg)
        with blaming("intrinsics or camera_to_base", ValueError):
            intrinsics = np.array(self.intrinsics).reshape(3, 3)
            pose = np.array(self.camera_to_base).reshape(4, 4) if self.camera_to_base else level_pose()
        if self.depth is None:
            return StoredView(View(image, None, intrinsics, pose), encoded=jpeg)
        stored = _read_depth(folder / self.depth)
        if stored.dtype.kind != "f" and self.depth_scale is None:
            raise InputError(f"{self.depth} holds whole numbers. Give its depth scale: 1000 for millimetres.")
        scale = self.depth_scale or 1
        view = View(
            image,
            stored.astype(np.float64) / scale,
            scale_intrinsics(intrinsics, image.shape, stored.shape),
            pose,
        )
        view.validate()
        return StoredView(view, FINEST_DEPTH_SCALE if stored.dtype.kind == "f" else scale, jpeg)


def _read_image(path: epath.Path) -> tuple[np.ndarray, bytes | None]:
    with blaming(path, OSError, Image.DecompressionBombError):
        content = path.read_bytes()
        picture = Image.open(io.BytesIO(content), formats=["JPEG", "PNG", "WEBP", "BMP", "TIFF"])
        return np.asarray(picture.convert("RGB")), content if picture.format == "JPEG" else None


def _read_depth(path: epath.Path) -> np.ndarray:
    with blaming(
        path, OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, Image.DecompressionBombError
    ):
        content, suffix = io.BytesIO(path.read_bytes()), path.suffix.lower()
        loaded = (
            np.load(content) if suffix in (".npy", ".npz") else Image.open(content, formats=["PNG", "TIFF"])
        )
        if isinstance(loaded, np.lib.npyio.NpzFile):
            loaded = loaded[loaded.files[0] if len(loaded.files) == 1 else "depth"]
        depth = np.asarray(loaded).squeeze()
        if depth.ndim != 2 or depth.dtype.itemsize < 2 or depth.dtype.kind not in "iuf":
            raise InputError(
                f"depth has to be one channel of 16 bits or more, not {depth.dtype} {depth.shape}."
            )
    return depth
