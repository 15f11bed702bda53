"""Examples, and the rows of fixed size that hold one or several of them."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Float16, Int, UInt8

from pmvla_jax.errors import InputError
from pmvla_jax.formats.architecture import Architecture
from pmvla_jax.formats.model_spec import ImageFormat
from pmvla_jax.inputs.images import Canvas


class Target(enum.IntEnum):
    """What a token is asked to predict."""

    NOTHING = 0
    ANSWER = 1
    ACTION = 2


@dataclasses.dataclass(frozen=True)
class Control:
    """What the expert reads and learns, normalised and padded to the network's widths."""

    state: Float[np.ndarray, "state_dim"]
    actions: Float[np.ndarray, "horizon action_dim"]
    mask: Bool[np.ndarray, "horizon action_dim"]
    kept: Float[np.ndarray, "horizon"]  # While acting, how much of each step comes from `actions`.


@dataclasses.dataclass(frozen=True)
class Example:
    prompt: Sequence[int]  # With one image token a view.
    canvases: Sequence[Canvas]
    answer: Sequence[int] = ()
    target: Target = Target.NOTHING
    control: Control | None = None


class Batch(NamedTuple):
    """B rows of T tokens, I image slots and A action slots, as NumPy or JAX arrays.

    Padding comes first in a row. A position of T points at nothing.
    """

    tokens: Int[Any, "B T"]
    segments: Int[Any, "B T"]  # The row's examples count from 1; padding is 0.
    positions: Int[Any, "B T 3"]  # Time, row and column, from 0 in each example.
    targets: Int[Any, "B T"]  # The `Target` that the next token is.
    images: UInt8[Any, "B I H W 3"]
    pointmaps: Float16[Any, "B I H W 3"]  # With no slots at all for a model that sees no geometry.
    has_pointmap: Bool[Any, "B I"]
    image_starts: Int[Any, "B I"]  # The position of each slot's first token.
    action_segments: Int[Any, "B A"]  # The example that each action slot belongs to; 0 if empty.
    prompt_text: Int[Any, "B K"]  # Where the text of those examples' prompts is. No answer is among it.
    state: Float[Any, "B A state_dim"]
    actions: Float[Any, "B A horizon action_dim"]
    action_mask: Bool[Any, "B A horizon action_dim"]
    kept: Float[Any, "B A horizon"]  # While acting, how much of each step comes from `actions`.


@dataclasses.dataclass(frozen=True)
class Budgets:
    tokens: int
    images: int
    actions: int
    # Image slots that every row fills. The expert needs no room for text keys in their place.
    certain_images: int = 0


@dataclasses.dataclass(frozen=True)
class Collator:
    """Lays examples out in rows."""

    canvas: tuple[int, int]
    token_grid: tuple[int, int]
    image_token: int
    padding_token: int
    state_dim: int
    action_shape: tuple[int, int]
    sees_geometry: bool = True

    @classmethod
    def of(
        cls, architecture: Architecture, images: ImageFormat, image_token: int = 0, padding_token: int = 0
    ) -> "Collator":
        canvas, side, expert = images.canvas, architecture.vision.token_side, architecture.expert
        head = (expert.state_dim, (expert.horizon, expert.action_dim)) if expert else (0, (0, 0))
        return cls(
            canvas,
            (canvas[0] // side, canvas[1] // side),
            image_token,
            padding_token,
            *head,
            images.geometry != "none",
        )

    @property
    def tokens_per_image(self) -> int:
        return self.token_grid[0] * self.token_grid[1]

    def length(self, prompt: Sequence[int], answer: Sequence[int] = ()) -> int:
        return len(prompt) + prompt.count(self.image_token) * (self.tokens_per_image - 1) + len(answer)

    def empty(self, rows: int, budgets: Budgets) -> Batch:
        tokens, images, actions = ((rows, size) for size in (budgets.tokens, budgets.images, budgets.actions))
        text = budgets.tokens - budgets.certain_images * (self.tokens_per_image + 2) if budgets.actions else 0
        return Batch(
            tokens=np.full(tokens, self.padding_token, np.int32),
            segments=np.zeros(tokens, np.int32),
            positions=np.zeros((*tokens, 3), np.int32),
            targets=np.zeros(tokens, np.int32),
            images=np.zeros((*images, *self.canvas, 3), np.uint8),
            pointmaps=np.zeros((rows, budgets.images * self.sees_geometry, *self.canvas, 3), np.float16),
            has_pointmap=np.zeros(images, bool),
            image_starts=np.full(images, budgets.tokens, np.int32),
            action_segments=np.zeros(actions, np.int32),
            prompt_text=np.full((rows, text), budgets.tokens, np.int32),
            state=np.zeros((*actions, self.state_dim), np.float32),
            actions=np.zeros((*actions, *self.action_shape), np.float32),
            action_mask=np.zeros((*actions, *self.action_shape), bool),
            kept=np.zeros((*actions, self.action_shape[0]), np.float32),
        )

    def collate(self, rows: Sequence[Sequence[Example]], budgets: Budgets) -> Batch:
        batch = self.empty(len(rows), budgets)
        for index, examples in enumerate(rows):
            self._fill(Batch(*(array[index] for array in batch)), examples, budgets)
        return batch

    def _fill(self, row: Batch, examples: Sequence[Example], budgets: Budgets) -> None:
        needs = {
            "tokens": sum(self.length(example.prompt, example.answer) for example in examples),
            "images": sum(len(example.canvases) for example in examples),
            "actions": sum(example.control is not None for example in examples),
        }
        for name, need in needs.items():
            if need > getattr(budgets, name):
                raise InputError(f"A row needs {need} {name}, but its budget is {getattr(budgets, name)}.")

        start, image_slot, action_slot, text_keys = budgets.tokens - needs["tokens"], 0, 0, 0
        for segment, example in enumerate(examples, 1):
            tokens, positions, image_starts = self._expand([*example.prompt, *example.answer])
            stop = start + len(tokens)
            prompt_stop = stop - len(example.answer)
            row.tokens[start:stop], row.positions[start:stop], row.segments[start:stop] = (
                tokens,
                positions,
                segment,
            )
            row.targets[prompt_stop - 1 : stop - 1] = example.target
            is_text = np.ones(prompt_stop - start, bool)
            for canvas, first in zip(example.canvases, image_starts, strict=True):
                row.images[image_slot], row.image_starts[image_slot] = canvas.image, start + first
                if canvas.points is not None:
                    row.pointmaps[image_slot], row.has_pointmap[image_slot] = canvas.points, True
                is_text[first - 1 : first + self.tokens_per_image + 1] = False
                image_slot += 1
            if control := example.control:
                row.action_segments[action_slot], row.state[action_slot] = segment, control.state
                row.actions[action_slot], row.action_mask[action_slot] = control.actions, control.mask
                row.kept[action_slot] = control.kept
                text = start + np.flatnonzero(is_text)
                row.prompt_text[text_keys : text_keys + len(text)] = text
                action_slot, text_keys = action_slot + 1, text_keys + len(text)
            start = stop

    def _expand(
        self, ids: list[int]
    ) -> tuple[Int[np.ndarray, "L"], Int[np.ndarray, "L 3"], Int[np.ndarray, "V"]]:
        """Repeats each image token over its grid. Gives tokens, positions, and where images start."""
        is_image = np.array(ids) == self.image_token
        repeats, advance = (
            np.where(is_image, self.tokens_per_image, 1),
            np.where(is_image, max(self.token_grid), 1),
        )
        positions = np.repeat(np.cumsum(advance) - advance, repeats)[:, None].repeat(3, axis=1)
        starts = (np.cumsum(repeats) - repeats)[is_image]
        grid = np.indices(self.token_grid).reshape(2, -1).T
        for first in starts:
            positions[first : first + len(grid), 1:] += grid
        return np.repeat(ids, repeats), positions, starts
