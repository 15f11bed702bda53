"""Losses and answer scores on the episodes and scenes that training never sees."""

import dataclasses
import functools

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from pmvla_jax.data.loader import load_batches
from pmvla_jax.data.rows import Rows
from pmvla_jax.data.sources import SceneSource
from pmvla_jax.inputs.batch import Batch, Budgets
from pmvla_jax.inputs.processor import QuestionAnswer
from pmvla_jax.model.decoding import generate
from pmvla_jax.model.params import Params
from pmvla_jax.questions.scoring import score, summarise
from pmvla_jax.training.mesh import RowPlacement
from pmvla_jax.training.train_step import Trainer


class HeldOut:
    """The same examples and noise each time, so that scores compare between steps."""

    def __init__(self, trainer: Trainer, rows: Rows, placement: RowPlacement):
        self._trainer, self._placement, every = trainer, placement, trainer.recipe.data.held_out_every
        mixture = rows.mixture.only([0 < every <= source.store.clips for source in rows.mixture.sources])
        self._rows = Rows(mixture, rows.processor, rows.budgets, rows.packed, rows.seed, held_out=True)
        self._scenes = mixture.only([isinstance(source, SceneSource) for source in mixture.sources])

    def scores(self, params: Params) -> dict[str, float]:
        scores = self._losses(params) if self._rows.mixture.sources else {}
        if self._scenes.sources and self._trainer.recipe.held_out_questions:
            scores |= self._answers(params)
        return {f"held_out/{name}": value for name, value in scores.items()}

    def _losses(self, params: Params) -> dict[str, float]:
        batches = load_batches(
            self._rows, self._placement.lanes, range(self._trainer.recipe.held_out_batches), workers=0
        )
        results = [
            self._trainer.evaluate(params, self._placement.place(batch), n) for n, batch in enumerate(batches)
        ]
        return {name: float(np.mean([result[name] for result in results])) for name in results[0]}

    def _answers(self, params: Params) -> dict[str, float]:
        batch, questions, limit = self._questions
        prompter = self._rows.processor.prompter
        generated = self._generate(params, batch, limit=limit).tolist()
        results = [
            (asked.kind, score(asked.kind, asked.answer, prompter.decode(ids)))
            for asked, ids in zip(questions, generated, strict=False)
        ]
        return {
            f"{kind}/{name}": value for kind, row in summarise(results).items() for name, value in row.items()
        }

    @functools.cached_property
    def _generate(self) -> jax.stages.Wrapped:
        trainer, stop = self._trainer, self._rows.processor.prompter.turn_end

        def greedy(params: Params, batch: Batch, limit: int) -> jax.Array:
            rows = jax.tree.map(lambda x: x[0], batch)
            return generate(
                trainer.scanned_model, params, rows, jax.random.key(0), 0.0, limit=limit, stop=stop
            )

        return jax.jit(
            greedy, static_argnames="limit", out_shardings=NamedSharding(trainer.mesh, PartitionSpec())
        )

    @functools.cached_property
    def _questions(self) -> tuple[Batch, list[QuestionAnswer], int]:
        processor, rng = self._rows.processor, np.random.default_rng(self._rows.seed)
        samples = [
            self._scenes.draw(rng, held_out=True) for _ in range(self._trainer.recipe.held_out_questions)
        ]
        questions = [sample.content for sample in samples if isinstance(sample.content, QuestionAnswer)]
        limit = max(len(processor.prompter.answer(asked.answer)) for asked in questions) + 8
        budgets = Budgets(
            max(map(processor.length, samples)), max(sample.view_count for sample in samples), 0
        )
        placement = RowPlacement.at_once(len(samples), self._trainer.mesh)
        rows = [
            [] if lane is None else [dataclasses.replace(processor.example(samples[lane]), answer=())]
            for lane in placement.lanes
        ]
        return placement.place(processor.collator.collate(rows, budgets)), questions, limit
