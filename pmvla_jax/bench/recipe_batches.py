"""Random batches with the shapes and the occupancy that `pmvla plan` assumes for a recipe."""

import numpy as np

from pmvla_jax.bench.workload import make_texture
from pmvla_jax.formats.model_spec import ImageFormat
from pmvla_jax.inputs.batch import Batch, Budgets, Collator, Control, Example, Target
from pmvla_jax.inputs.images import Canvas, resize
from pmvla_jax.training.planning.workload import Workload
from pmvla_jax.training.recipe import Recipe

_IMAGE_TOKEN = 1


def make_recipe_batch(recipe: Recipe, typical: Workload) -> Batch:
    """Returns `recipe.rows` sequences whose examples have the average counts of `typical`."""
    rng = np.random.default_rng(0)
    collator = Collator.of(typical.architecture, ImageFormat(typical.canvas), _IMAGE_TOKEN)
    averages = {name: count / recipe.batch_size for name, count in typical.counts.items()}
    examples_per_row = recipe.data.examples_per_row
    image_count = round(averages["images"] * examples_per_row)
    chunk_count = round(averages["chunks"] * examples_per_row)
    answer_length = round(averages["answer_tokens"] + averages["action_tokens"])
    image_tokens = image_count / examples_per_row * (collator.tokens_per_image + 2)
    text_length = int(averages["tokens"] - image_tokens - answer_length)
    image = resize(make_texture(rng), typical.canvas)
    view = Canvas(image, (image / 255).astype(np.float16))

    def sample_tokens(count: int) -> list[int]:
        return rng.integers(_IMAGE_TOKEN + 1, typical.architecture.text.vocabulary, count).tolist()

    def make_example(index: int) -> Example:
        view_count = len(range(index, image_count, examples_per_row))
        prompt = [0, _IMAGE_TOKEN, 0] * view_count + sample_tokens(text_length)
        control = Control(
            state=rng.normal(size=collator.state_dim),
            actions=rng.normal(size=collator.action_shape),
            mask=np.ones(collator.action_shape, bool),
            kept=np.zeros(collator.action_shape[0]),
        )
        answer = sample_tokens(answer_length)
        return Example(
            prompt, [view] * view_count, answer, Target.ACTION, control if index < chunk_count else None
        )

    row = typical.row
    certain_images = image_count if examples_per_row == 1 else 0
    limits = Budgets(row.tokens.shape[1], row.images.shape[1], row.state.shape[1], certain_images)
    return collator.collate(
        [list(map(make_example, range(examples_per_row))) for _ in range(recipe.rows)], limits
    )
