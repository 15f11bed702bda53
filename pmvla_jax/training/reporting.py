"""Metrics, to `metrics.jsonl`, TensorBoard, the terminal and, if asked, Weights & Biases."""

import contextlib
import hashlib
import json
import logging
import math
import os
import tempfile
import time
from collections.abc import Mapping
from typing import Any

from etils import epath
from rich import progress
from rich.console import Console
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from pmvla_jax.errors import require_extra
from pmvla_jax.formats.documents import write_atomically
from pmvla_jax.formats.locations import absolute, is_remote
from pmvla_jax.training.recipe import Recipe

METRICS, TENSORBOARD = "metrics.jsonl", "tensorboard"

log = logging.getLogger(__name__)


class Reporter(contextlib.ExitStack):
    """For the first host. What an interrupted run logged after `step` goes, as those steps run again."""

    def __init__(self, folder: epath.Path, recipe: Recipe, step: int):
        super().__init__()
        self._folder, self._steps = folder, recipe.steps
        # A bucket's files cannot grow, so logs grow here and are copied over.
        remote = is_remote(folder)
        self._local = epath.Path(self.enter_context(tempfile.TemporaryDirectory())) if remote else folder
        write_atomically(self._local / METRICS, b"".join(_lines_until(folder / METRICS, step)))
        self.callback(self.publish)
        self._lines = self.enter_context(open(self._local / METRICS, "a", encoding="utf-8"))  # noqa: SIM115
        # Written on this thread, so that a failed write is an error here and cannot hang the run.
        (self._local / TENSORBOARD).mkdir(exist_ok=True)
        self._board = EventsWriter(os.fspath(self._local / TENSORBOARD / "events"), f".{step}")
        self.callback(self._board.close)
        self._event(step + 1, session_log=SessionLog(status=SessionLog.START))

        self._wandb: Any = None
        if recipe.wandb_project:
            identity = hashlib.sha256(os.fspath(absolute(folder)).encode()).hexdigest()[:16]
            wandb = require_extra("wandb", "wandb")
            self._wandb = wandb.init(
                project=recipe.wandb_project, name=folder.name, id=identity, resume="allow", dir=self._local
            )
            self.callback(self._wandb.finish)

        console = Console(stderr=True)
        columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
        self._bar = self.enter_context(
            progress.Progress(*columns, console=console, disable=not console.is_terminal)
        )
        self._task = self._bar.add_task("Training", total=recipe.steps, completed=step)

    def advance(self, step: int) -> None:
        self._bar.update(self._task, completed=step)

    def write(self, step: int, values: Mapping[str, float]) -> None:
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        print(
            json.dumps({"step": step} | {name: finite.get(name) for name in values}),
            file=self._lines,
            flush=True,
        )
        self._event(
            step,
            summary=Summary(value=[Summary.Value(tag=name, simple_value=v) for name, v in finite.items()]),
        )
        if self._wandb:
            self._wandb.log(finite, step=step)
        summary = "loss {loss:.4f}, {samples_per_second:.1f} samples/s, MFU {mfu:.1%}".format_map(values)
        if self._bar.disable:
            log.info(
                "Step %d of %d: %s, input wait %.0f%%", step, self._steps, summary, 100 * values["input_wait"]
            )
        self._bar.update(self._task, description=summary)

    def _event(self, step: int, **content: Any) -> None:
        self._board.write_event(Event(wall_time=time.time(), step=step, **content))
        self._board.flush()

    def publish(self) -> None:
        if self._local != self._folder:
            for path in (self._local / METRICS, *(self._local / TENSORBOARD).iterdir()):
                (self._folder / path.relative_to(self._local)).write_bytes(path.read_bytes())


def _lines_until(path: epath.Path, step: int) -> list[bytes]:
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    return [line for line in lines if line.endswith(b"}\n") and json.loads(line)["step"] <= step]
