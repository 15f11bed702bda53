"""Scoring a model's answers to spatial questions."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence

from pmvla_jax.evaluation.reports import interval
from pmvla_jax.evaluation.rollouts import blocked
from pmvla_jax.inputs.batch import Example
from pmvla_jax.inputs.observation import Observation
from pmvla_jax.inputs.processor import Processor, QuestionAnswer, Sample
from pmvla_jax.questions.scoring import Score, score

_BATCH = 16


@dataclasses.dataclass(frozen=True)
class Answered:
    asked: QuestionAnswer
    answer: str
    score: Score


def answer_all(
    answer: Callable[[Sequence[Example]], Sequence[str]],
    processor: Processor,
    samples: Sequence[Sample],
    block: Collection[int] = (),
) -> Iterator[Answered]:
    # Like lengths together waste the least, and compile the fewest shapes.
    samples = sorted(samples, key=lambda sample: (sample.view_count, processor.length(sample)))
    for start in range(0, len(samples), _BATCH):
        pairs = [
            (s.content, s.load_views())
            for s in samples[start : start + _BATCH]
            if isinstance(s.content, QuestionAnswer)
        ]
        examples = [
            processor.question(blocked(Observation(views), block), asked.question) for asked, views in pairs
        ]
        for (asked, _), text in zip(pairs, answer(examples), strict=True):
            yield Answered(asked, text, score(asked.kind, asked.answer, text))


def report(kinds: dict[str, dict[str, float]]) -> str:
    """A Markdown table of `scoring.summarise`."""
    lines = [
        "| Kind | Questions | Accuracy (95% interval) | Readable | 3D IoU | Error |",
        "|---|---|---|---|---|---|",
    ]
    for kind, row in kinds.items():
        count = int(row["count"])
        low, high = interval(round(row["accuracy"] * count), count)
        accuracy = f"{row['accuracy']:.1%} ({low:.1%} to {high:.1%})"
        iou = f"{row['iou']:.3f}" if "iou" in row else ""
        error = f"{row['error']:.3f} {'degrees' if kind == 'direction' else 'm'}" if "error" in row else ""
        lines.append(f"| {kind} | {count} | {accuracy} | {row['readable']:.1%} | {iou} | {error} |")
    return "\n".join(lines) + "\n"
