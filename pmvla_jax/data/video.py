"""Frames of video files, by time."""

import itertools
import os
import threading
from collections.abc import Iterator
from typing import Any

import av
import cachetools
import numpy as np
from etils import epath

from pmvla_jax.errors import InputError, blaming
from pmvla_jax.formats.locations import is_remote

_OPEN_FILES = 48
_threads = threading.local()


class _Cursor:
    """An open file that seeks only when the wanted frame is not the next one."""

    def __init__(self, path: epath.Path):
        name = os.fspath(path)
        # FFmpeg must not follow a file that is really a playlist of other files or addresses.
        formats = {"format_whitelist": "mov,mp4,matroska,webm,avi"}
        self.container: Any = av.open(
            path.open("rb") if is_remote(path) else os.path.abspath(name), options=formats
        )
        if not self.container.streams.video:
            raise InputError("it holds no video")
        self.stream = self.container.streams.video[0]
        decoder = self.stream.codec_context
        decoder.thread_count = 1  # The loader's processes already fill the cores.
        decoder.options = {"err_detect": "crccheck+explode"}  # Rather than conceal damage.
        self.frames: Iterator[tuple[float, av.VideoFrame]] = iter(())  # With their times.
        self.time = -np.inf

    def frame_at(self, time: float, period: float) -> av.VideoFrame:
        if not 0.5 * period < time - self.time < 2.5 * period:
            self._seek(time, period)
        self.time = -np.inf
        for shown, frame in itertools.dropwhile(lambda timed: timed[0] < time - period / 2, self.frames):
            if shown > time + period / 2 or frame.is_corrupt:
                break
            self.time = shown
            return frame
        raise InputError(f"it has no sound frame at {time:.3f} s; the video is short or damaged")

    def _seek(self, time: float, period: float) -> None:
        """With reordered frames, as in LeRobot's depth, the keyframe found may come after the one wanted."""
        target, back = time + period / 2, 2 * period
        while True:
            self.container.seek(max(int(target / self.stream.time_base) - 1, 0), stream=self.stream)
            decoded = self.container.decode(self.stream)
            self.frames = ((frame.time, frame) for frame in decoded if frame.time is not None)
            first = next(self.frames, None)
            if first and (first[0] <= time + period / 2 or target <= 0):
                self.frames = itertools.chain([first], self.frames)
                return
            if target <= 0:
                return
            target, back = target - back, 2 * back


def read_frame(path: epath.Path, time: float, fps: float) -> av.VideoFrame:
    """The frame within half a period of `time`. A farther one is never put in its place."""
    cursors = vars(_threads).setdefault("cursors", cachetools.LRUCache(_OPEN_FILES))
    key = os.fspath(path)
    with blaming(path, av.FFmpegError, OSError):
        cursor = cursors.pop(key, None) or _Cursor(path)
        frame = cursor.frame_at(time, 1 / fps)
    cursors[key] = cursor
    return frame


def read_rgb(path: epath.Path, time: float, fps: float) -> np.ndarray:
    frame = read_frame(path, time, fps)
    # One converter for all frames: making it costs more than a small frame's conversion.
    converter = vars(_threads).setdefault("converter", av.video.reformatter.VideoReformatter())
    return converter.reformat(frame, format="rgb24").to_ndarray()


def read_grey(path: epath.Path, time: float, fps: float) -> np.ndarray:
    """The stored integers of a one-channel video, without any conversion."""
    frame = read_frame(path, time, fps)
    if frame.format.name not in ("gray16le", "gray12le"):
        raise InputError(f"{path}: depth has to be 12-bit or 16-bit grey, not {frame.format.name}.")
    return frame.to_ndarray()
