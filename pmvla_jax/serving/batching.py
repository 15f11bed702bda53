"""Running concurrent requests together, in shapes that were compiled before the first one came."""

import asyncio
import itertools
import logging
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pmvla_jax.errors import InputError
from pmvla_jax.formats.embodiment import Embodiment
from pmvla_jax.inputs.actor import NOT_FINITE, Actor, Chunks
from pmvla_jax.inputs.batch import Budgets, Example

BATCH_SIZES = (1, 4, 12)
INSTRUCTION_TOKENS = (24, 128)

log = logging.getLogger(__name__)


class Batcher:
    """Takes whatever is waiting when the model is free, so a lone request never waits for company."""

    def __init__(
        self,
        actor: Actor,
        robot: Embodiment,
        batch_sizes: Sequence[int] = BATCH_SIZES,
        instruction_tokens: Sequence[int] = INSTRUCTION_TOKENS,
    ):
        self._actor, self._collator, self._views = actor, actor.processor.collator, len(robot.cameras)
        self._bare = self._collator.length(actor.processor.prompter.task("", self._views, has_pointmap=True))
        self._sizes = sorted(set(batch_sizes))
        self._lengths = sorted({math.ceil((self._bare + tokens) / 8) * 8 for tokens in instruction_tokens})
        self._waiting: asyncio.Queue[tuple[Example, np.ndarray, asyncio.Future]] = asyncio.Queue()
        self._thread = ThreadPoolExecutor(1, "model")

    def warm_up(self) -> None:
        for size, length in itertools.product(self._sizes, self._lengths):
            log.info("Compiling for %d requests of %d tokens", size, length)
            self._sample([], np.zeros((0, *self._collator.action_shape), np.float32), size, length)

    async def actions(self, examples: Sequence[Example], noise: Chunks) -> Chunks:
        if (longest := max(self._collator.length(example.prompt) for example in examples)) > self._lengths[
            -1
        ]:
            raise InputError(
                f"The instruction has {longest - self._bare} tokens, and this server takes "
                f"{self._lengths[-1] - self._bare}. Start it with a larger --instruction-tokens."
            )
        futures = [asyncio.get_running_loop().create_future() for _ in examples]
        for entry in zip(examples, noise, futures, strict=True):
            self._waiting.put_nowait(entry)
        actions = np.stack(await asyncio.gather(*futures))
        if not np.isfinite(actions).all():
            raise InputError(NOT_FINITE)
        return actions

    async def run(self) -> None:
        """Until it is cancelled."""
        while True:
            entries = [await self._waiting.get()]
            while len(entries) < self._sizes[-1] and not self._waiting.empty():
                entries.append(self._waiting.get_nowait())
            examples, noise, futures = zip(*entries, strict=True)
            longest = max(self._collator.length(example.prompt) for example in examples)
            shape = (
                next(s for s in self._sizes if s >= len(examples)),
                next(n for n in self._lengths if n >= longest),
            )
            work = asyncio.get_running_loop().run_in_executor(
                self._thread, self._sample, examples, np.stack(noise), *shape
            )
            await asyncio.wait([work])
            for row, future in enumerate(futures):
                if future.done():
                    continue
                if error := work.exception():
                    future.set_exception(error)
                else:
                    future.set_result(work.result()[row])

    def _sample(self, examples: Sequence[Example], noise: Chunks, size: int, length: int) -> Chunks:
        spare = size - len(examples)
        rows = [*([example] for example in examples), *[[]] * spare]
        batch = self._collator.collate(rows, Budgets(length, self._views, 1, certain_images=self._views))
        return self._actor.sample(batch, np.pad(noise, [(0, spare), (0, 0), (0, 0)]))
