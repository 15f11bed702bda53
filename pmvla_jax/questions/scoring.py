"""Reading and scoring answers. One that cannot be read is wrong."""

import collections
import dataclasses
import re
from collections.abc import Iterable

import numpy as np
from scipy import optimize

from pmvla_jax.geometry.boxes import Box, iou

# Right is from this IoU, within these metres plus this share of the truth, or within this angle.
RIGHT_IOU, RIGHT_METRES, RIGHT_SHARE, RIGHT_DEGREES = 0.25, 0.02, 0.05, 15.0
_NUMBER = re.compile(r"(?<![\d.])-?\d{1,6}(?:\.\d+)?(?![\d]|\.\d)")
_BOX_LINE = re.compile(r"(.+): *\[([^\[\]]*)\]")
_POINT_KINDS, _LENGTH_KINDS = ("position", "pixel", "path"), ("distance", "gap", "size")


@dataclasses.dataclass(frozen=True)
class Score:
    readable: bool
    right: bool = False
    iou: float | None = None
    error: float | None = None  # Metres; degrees for a direction.


def read_numbers(text: str) -> np.ndarray:
    return np.array([float(number) for number in _NUMBER.findall(text)])


def read_boxes(text: str) -> list[tuple[str, Box]]:
    """Empty unless every line is a label and a box."""
    found = []
    for line in text.strip().splitlines():
        match = _BOX_LINE.fullmatch(line.strip())
        if not match or len(vector := read_numbers(match[2])) != 9 or (vector[3:6] < 0).any():
            return []
        found.append((match[1].strip(), Box.from_vector(vector)))
    return found


def score(kind: str, truth: str, answer: str) -> Score:
    if kind in ("box", "boxes"):
        return _score_boxes(read_boxes(truth), read_boxes(answer))
    if kind not in (*_POINT_KINDS, *_LENGTH_KINDS, "direction"):
        return Score(readable=bool(answer.strip()), right=_words(answer) == _words(truth))
    wanted, got = read_numbers(truth), read_numbers(answer)
    if got.shape != wanted.shape or (kind == "direction" and not got.any()):
        return Score(readable=False)
    if kind == "direction":
        degrees = float(np.degrees(np.arctan2(np.linalg.norm(np.cross(got, wanted)), got @ wanted)))
        return Score(True, degrees <= RIGHT_DEGREES, error=degrees)
    shape = (-1, 3 if kind in _POINT_KINDS else 1)
    error, scale = (float(np.linalg.norm(x.reshape(shape), axis=-1).mean()) for x in (got - wanted, wanted))
    return Score(True, error <= RIGHT_METRES + RIGHT_SHARE * scale, error=error)


def summarise(scores: Iterable[tuple[str, Score]]) -> dict[str, dict[str, float]]:
    """For each kind. `accuracy` and `iou` count every answer; `error` can only count the readable ones."""
    by_kind = collections.defaultdict(list)
    for kind, result in scores:
        by_kind[kind].append(result)
    summary = {}
    for kind, results in sorted(by_kind.items()):
        columns: dict[str, list[float]] = {
            "accuracy": [result.right for result in results],
            "readable": [result.readable for result in results],
            "iou": [result.iou for result in results if result.iou is not None],
            "error": [result.error for result in results if result.error is not None],
        }
        summary[kind] = {"count": len(results)} | {
            name: float(np.mean(v)) for name, v in columns.items() if v
        }
    return summary


def _score_boxes(wanted: list[tuple[str, Box]], got: list[tuple[str, Box]]) -> Score:
    """Matches boxes of the same label one to one. A missing or extra box has an IoU of 0."""
    if not got or not wanted:
        return Score(readable=False, iou=0.0)
    overlaps = np.array([[iou(a, b) if _words(x) == _words(y) else 0 for y, b in got] for x, a in wanted])
    distances = np.array([[np.linalg.norm(a.centre - b.centre) for _, b in got] for _, a in wanted])
    pairs = optimize.linear_sum_assignment(1e-6 * distances - overlaps)
    right = len(got) == len(wanted) and bool(overlaps[pairs].min() >= RIGHT_IOU)
    return Score(
        True, right, float(overlaps[pairs].sum() / max(overlaps.shape)), float(distances[pairs].mean())
    )


def _words(text: str) -> str:
    return " ".join(text.casefold().split()).strip("().")
