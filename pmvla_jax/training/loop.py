"""The training loop, for Stage 1, Stage 2 and fine-tuning."""

import collections
import contextlib
import logging
import os

import jax
from etils import epath

from pmvla_jax.checkpoints.run_folder import Saver, naming_a_full_disk, steps_in
from pmvla_jax.data.loader import load_batches
from pmvla_jax.errors import InputError
from pmvla_jax.formats import release
from pmvla_jax.training import hosts
from pmvla_jax.training.folder_lock import locked
from pmvla_jax.training.held_out import HeldOut
from pmvla_jax.training.mesh import make_mesh
from pmvla_jax.training.meter import Meter
from pmvla_jax.training.objectives import Counts
from pmvla_jax.training.recipe import Recipe
from pmvla_jax.training.reporting import Reporter
from pmvla_jax.training.startup import Run, as_parts, first_state, open_run, refuse_foreign_folder
from pmvla_jax.training.step_compilation import CompiledStep, compile_step
from pmvla_jax.training.train_step import Metrics, Trainer, TrainState

PROFILED_STEPS = 3
PROFILE_REQUEST = "profile-now"  # Creating this file in the run folder asks for a trace.

log = logging.getLogger(__name__)


def train(recipe: Recipe, workdir: str | os.PathLike) -> int:
    """Starts or resumes the run in `workdir`. Gives the step reached, which only a signal cuts short."""
    folder = epath.Path(workdir).expanduser()
    with naming_a_full_disk(folder), contextlib.ExitStack() as stack:
        with hosts.together():
            refuse_foreign_folder(folder)
            mesh = make_mesh(recipe)
            if hosts.is_first():
                stack.enter_context(locked(folder))
        with hosts.together():
            run = open_run(recipe, folder)
        with hosts.together():
            if hosts.is_first():
                run.record.write(folder)
                if not steps_in(folder):
                    release.write_spec(run.rows.processor.spec, folder)

        log.info("Mesh %s; %d rows of %s", dict(mesh.shape), recipe.rows, run.rows.budgets)
        trainer = Trainer(recipe, run.rows.processor.spec.architecture, mesh, run.has_token_loss)
        saver = Saver(folder, recipe.keep_checkpoints, as_parts(trainer.abstract_state))
        stack.callback(saver.close)
        stack.enter_context(hosts.leaving_when_a_peer_is_lost())
        state = first_state(run, trainer, saver)
        if (step := int(state.progress.step)) >= recipe.steps:
            log.info("The run is complete, at step %d.", step)
            return step
        return _Loop(run, compile_step(run, mesh), saver).train(state)


class _Loop:
    def __init__(self, run: Run, compiled_step: CompiledStep, saver: Saver):
        self.run = run
        self.recipe = run.recipe
        self.saver = saver
        self.trainer = compiled_step.trainer
        self.placement = compiled_step.placement
        self.train_step = compiled_step.executable
        self.held_out = HeldOut(self.trainer, run.rows, self.placement)
        self.meter = Meter(run)
        self.pending: collections.deque[tuple[int, Metrics]] = collections.deque()
        self.profile_at = run.recipe.profile_at

    def train(self, state: TrainState) -> int:
        recipe, step = self.recipe, int(state.progress.step)
        with contextlib.ExitStack() as stack, contextlib.ExitStack() as tracing:
            dataset = load_batches(
                self.run.rows, self.placement.lanes, range(step, recipe.steps), recipe.data.workers
            )
            batches = stack.enter_context(contextlib.closing(iter(dataset)))
            stack.enter_context(jax.set_mesh(self.trainer.mesh))
            log.info("Training")
            reporter = (
                stack.enter_context(Reporter(self.run.folder, recipe, step)) if hosts.is_first() else None
            )
            should_stop = stack.enter_context(hosts.preemption())
            self.meter.restart()
            stopping = False
            while not stopping:
                step += 1
                self._trace(step, state, tracing)
                state, metrics = self.train_step(state, self.placement.place(self.meter.timed(batches)))
                self.pending.append((step, metrics))
                stopping = should_stop(step) or step == recipe.steps
                saves = stopping or step % recipe.checkpoint_every == 0
                due = step == recipe.steps or step % recipe.held_out_every == 0
                scores = due and recipe.data.held_out_every > 0
                if scores or step in (1, recipe.steps) or step % recipe.log_every == 0:
                    self._report(step, state, reporter, scores)
                # The host stays one step ahead, so the device never waits for it.
                self._settle(keep=0 if saves else 1)
                if reporter:
                    reporter.advance(step)
                if saves:
                    if reporter:
                        reporter.publish()
                    self.saver.save(step, as_parts(state))
        if step < recipe.steps:
            log.info("Stopped at step %d. The same command resumes.", step)
        return step

    def _settle(self, keep: int) -> dict[str, float]:
        """Reads the metrics of all but the last `keep` steps, and gives the newest that it read."""
        values: dict[str, float] = {}
        while len(self.pending) > keep:
            step, metrics = self.pending.popleft()
            values = {name: float(value) for name, value in jax.device_get(metrics).items()}
            self.meter.add(values)
            if skipped := int(values["skipped_in_a_row"]):
                log.warning("Step %d was skipped: its loss or gradient is not finite.", step)
            if skipped >= self.recipe.optimizer.most_skipped:
                raise InputError(
                    f"{skipped} steps in a row were not finite, up to {step}. Check the data and rates."
                )
        return values

    def _report(self, step: int, state: TrainState, reporter: Reporter | None, scores: bool) -> None:
        values = {
            name: value for name, value in self._settle(keep=0).items() if name not in Counts._fields[1:]
        }
        values |= self.meter.rates() | {"skipped_steps": step - int(state.progress.updates)}
        del values["skipped_in_a_row"]
        if scores:
            values |= self.held_out.scores(state.params)
        if reporter:
            reporter.write(step, values)
        if hosts.is_first() and (request := self.run.folder / PROFILE_REQUEST).exists():
            request.unlink()
            self.profile_at = step + 1
        self.meter.restart()

    def _trace(self, step: int, state: TrainState, tracing: contextlib.ExitStack) -> None:
        if (
            self.profile_at is None
            or not hosts.is_first()
            or step not in (self.profile_at, self.profile_at + PROFILED_STEPS)
        ):
            return
        jax.block_until_ready(state.progress)
        tracing.close()
        if step == self.profile_at:
            tracing.enter_context(jax.profiler.trace(os.fspath(self.run.folder / "tensorboard")))
