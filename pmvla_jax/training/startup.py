"""Everything before the first step: the data, the run folder, and the state, new or resumed."""

import dataclasses
import logging
import os

from etils import epath

from pmvla_jax.checkpoints import run_folder
from pmvla_jax.checkpoints.initialisation import initial_parameters
from pmvla_jax.checkpoints.sources import Checkpoint, open_checkpoint
from pmvla_jax.data.mixture import open_mixture
from pmvla_jax.data.rows import Rows, measure_budgets
from pmvla_jax.errors import InputError
from pmvla_jax.formats import release
from pmvla_jax.inputs.processor import Processor
from pmvla_jax.training import hosts
from pmvla_jax.training.preparation import prepare_spec
from pmvla_jax.training.recipe import Recipe
from pmvla_jax.training.run_record import RunRecord, plain, read_record
from pmvla_jax.training.train_step import Trainer, TrainState

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Run:
    folder: epath.Path
    recipe: Recipe
    rows: Rows
    record: RunRecord
    start: Checkpoint | None  # Where a new run's weights come from.

    @property
    def has_token_loss(self) -> bool:
        mixture = self.rows.mixture
        return bool(self.rows.processor.spec.token_horizon) or len(mixture.episode_stores()) < len(
            mixture.sources
        )


def refuse_foreign_folder(folder: epath.Path) -> None:
    """A run writes `config.yaml` and more, so it must not start in somebody's checkpoint."""
    ours = (release.CONFIG, release.STATISTICS, release.WEIGHTS, release.QWEN_FOLDER, "metrics.jsonl")
    if not (folder / release.RUN_RECORD).exists() and (
        taken := [name for name in ours if (folder / name).exists()]
    ):
        raise InputError(f"{folder} is not a run folder, and a run would overwrite its {taken[0]}.")


def open_run(recipe: Recipe, folder: epath.Path | None) -> Run:
    """Writes nothing. A folder without a checkpoint starts anew."""
    log.info("Opening the data")
    mixture = open_mixture(recipe.data, recipe.model.horizon)
    for source, share in zip(mixture.sources, mixture.shares, strict=True):
        log.info("  %5.1f%%  %s: %s frames", 100 * share, source.store.name, f"{source.store.frames:,}")
    datasets, start = mixture.fingerprints(), None
    if folder and run_folder.steps_in(folder):
        record, processor = read_record(folder), Processor(release.read_spec(folder))
        record.require_same(recipe, datasets)
        record = dataclasses.replace(record, recipe=plain(recipe) | {"init_from": record.recipe["init_from"]})
    else:
        log.info("Preparing the model: architecture, statistics and vocabularies")
        start = open_checkpoint(recipe.init_from) if recipe.init_from else None
        processor = Processor(prepare_spec(recipe, mixture, start.spec if start else None))
        record = RunRecord(plain(recipe), tuple(datasets), measure_budgets(mixture, processor, recipe.data))
    rows = Rows(mixture, processor, record.budgets, packed=recipe.data.examples_per_row > 1, seed=recipe.seed)
    return Run(folder or epath.Path(os.curdir), recipe, rows, record, start)


def first_state(run: Run, trainer: Trainer, saver: run_folder.Saver) -> TrainState:
    """From the newest checkpoint that loads, or else from the recipe."""
    steps = run_folder.steps_in(run.folder)
    if not steps:
        log.info("Loading weights from %s", run.recipe.init_from or "a random start")
        spec, recipe = run.rows.processor.spec, run.recipe
        return trainer.create_state(
            initial_parameters(
                spec,
                trainer.abstract_parameters,
                run.start,
                recipe.model.fresh,
                recipe.seed,
                recipe.model.second_encoder,
            )
        )

    damaged: list[int] = []
    for step in reversed(steps):
        log.info("Resuming from step %d", step)
        try:
            with hosts.together():
                parts = saver.restore(step)
        except InputError as error:
            if step == steps[0]:
                raise
            log.warning("%s\nTrying the checkpoint before it.", error)
            damaged.append(step)
        else:
            break
    for step in damaged:
        saver.set_aside(step)
    return TrainState(parts["params"], **parts["optimizer"], ema=parts.get("ema"))


def as_parts(state: TrainState) -> dict[str, object]:
    """Saved apart, so that a policy reads the weights alone."""
    parts = {"params": state.params, "optimizer": {"moments": state.moments, "progress": state.progress}}
    return parts | ({"ema": state.ema} if state.ema else {})  # type: ignore[return-value]
