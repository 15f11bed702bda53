"""Ready-made questions, and scenes with boxes, from JSONL to shards. `docs/pretraining.md` has the format."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath
from jaxtyping import Int

from pmvla_jax.data.shard_writing import Encoded, Skipped, encode_clip
from pmvla_jax.data.view_files import ViewFiles
from pmvla_jax.errors import InputError, blaming, unknown
from pmvla_jax.formats.documents import file_digest, parse_strictly
from pmvla_jax.geometry.boxes import Box
from pmvla_jax.inputs.observation import MAX_VIEWS
from pmvla_jax.inputs.processor import QuestionAnswer
from pmvla_jax.inputs.prompts import checked_text
from pmvla_jax.questions.generation import KINDS
from pmvla_jax.questions.scene import Point, annotate

Entry = tuple[int, bytes]  # A line and its number.


@dataclasses.dataclass(frozen=True)
class NamedBox:
    name: str
    box: tuple[float, float, float, float, float, float, float, float, float]


@dataclasses.dataclass(frozen=True)
class Line:
    views: tuple[ViewFiles, ...]
    questions: tuple[QuestionAnswer, ...] = ()
    boxes: tuple[NamedBox, ...] = ()
    complete: bool = False
    gripper: Point | None = None
    path: tuple[Point, ...] = ()
    instruction: str = ""

    def __post_init__(self) -> None:
        if not 0 < len(self.views) <= MAX_VIEWS:
            raise InputError(f"there have to be 1 to {MAX_VIEWS} views.")
        if len(self.views) > 1 and any(view.intrinsics and not view.camera_to_base for view in self.views):
            raise InputError(
                "several views need a camera_to_base each, or their points would not share a frame."
            )
        for asked in self.questions:
            if asked.kind not in KINDS:
                raise unknown("kind of question", asked.kind, KINDS)
            if not (checked_text(asked.question).strip() and checked_text(asked.answer).strip()):
                raise InputError("a question or its answer is empty.")


@dataclasses.dataclass(frozen=True)
class QuestionSetConverter:
    path: epath.Path
    embodiment = None

    def identity(self) -> dict[str, Any]:
        return {"format": "questions", "lines": file_digest(self.path)}

    def items(self) -> Int[np.ndarray, "lines 2"]:
        """Each line's number and offset. The lines themselves would not fit in memory."""
        with blaming(self.path, OSError), self.path.open("rb") as file:
            sizes = np.fromiter(((len(line), bool(line.strip())) for line in file), np.dtype((np.int64, 2)))
        lengths, filled = sizes.T
        return np.c_[np.arange(len(lengths)) + 1, np.cumsum(lengths) - lengths][filled > 0]

    def entries(self, item: Int[np.ndarray, "2"]) -> list[Entry]:
        with self.path.open("rb") as file:
            file.seek(item[1])
            return [(int(item[0]), file.readline())]

    def clips(self, entry: Entry) -> Iterator[Encoded | Skipped]:
        number, text = entry
        with blaming(f"{self.path}, line {number}", ValueError, RecursionError):
            line = parse_strictly(Line, json.loads(text))
            views = [files.load(self.path.parent) for files in line.views]
        scene = annotate(
            [stored.view for stored in views],
            [(thing.name, Box.from_vector(thing.box)) for thing in line.boxes],
            np.random.default_rng(number),
            frame="robot" if any(files.camera_to_base for files in line.views) else "level",
            complete=line.complete,
            gripper=np.array(line.gripper) if line.gripper else None,
            path=np.array(line.path) if line.path else None,
            instruction=line.instruction,
        )
        # A line of ready-made questions alone should not spend half of its draws on pixels.
        scene = dataclasses.replace(
            scene, given=line.questions, probes=() if line.questions and not line.boxes else scene.probes
        )
        yield encode_clip(f"line {number}", scene, [views]) if scene.is_askable else Skipped("nothing to ask")
