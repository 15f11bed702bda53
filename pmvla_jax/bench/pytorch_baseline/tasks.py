"""The two timed tasks. Each reads fixed device buffers, so that it can be captured in a CUDA graph."""

import abc

import numpy as np
import torch
from torch import Tensor

from pmvla_jax.bench.pytorch_baseline.kernels import validate_close
from pmvla_jax.bench.pytorch_baseline.static_model import StaticModel
from pmvla_jax.bench.workload import NUM_TIMESTEP_SAMPLES, Settings, make_observation, make_training_batch
from pmvla_jax.formats.model_spec import ModelSpec
from pmvla_jax.inputs.actor import Chunks
from pmvla_jax.inputs.batch import Batch
from pmvla_jax.inputs.processor import Processor
from pmvla_jax.pytorch.policy import Policy

_ALIGNMENT_BYTES = 256


class Task(abc.ABC):
    batch: Batch
    sample_count: int | None = None
    _graph: tuple[torch.cuda.CUDAGraph, list[Tensor]] | None = None

    @abc.abstractmethod
    def compute_outputs(self) -> list[Tensor]:
        """Enqueues the device work, without synchronizing."""

    @abc.abstractmethod
    def run_iteration(self) -> None:
        """One blocking iteration: the function that is timed."""

    def launch(self) -> list[Tensor]:
        """Replays the graph if one was captured, and otherwise launches each kernel."""
        if self._graph is None:
            return self.compute_outputs()
        graph, outputs = self._graph
        graph.replay()
        return outputs

    def validate_outputs(self) -> None:
        if not torch.stack([output.isfinite().all() for output in self.launch()]).all():
            raise ArithmeticError(f"{type(self).__name__} returned non-finite outputs or gradients.")

    def capture_graph(self) -> None:
        """Captures on the current stream, which must not be the default stream, and validates a replay."""
        torch.manual_seed(0)  # Both runs must draw the same dropout masks.
        expected = self.compute_outputs()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            outputs = self.compute_outputs()
        torch.manual_seed(0)
        graph.replay()
        validate_close(outputs[:1], expected[:1], "The replayed output")
        if len(outputs) > 1:
            validate_close(outputs[1:], expected[1:], "The replayed gradient")
        self._graph = graph, outputs


class PredictTask(Task, Policy):
    """A policy whose inputs reach the device in one transfer. Their shapes are fixed by `settings`."""

    def __init__(self, spec: ModelSpec, static_model: StaticModel, settings: Settings):
        Policy.__init__(self, spec, static_model.model.eval())
        self.static_model = static_model
        self.observation = make_observation(self.processor, settings)
        arrays = [
            *self.collate([self.processor.task(self.observation, spec.embodiment())]),
            self.noise(0)[None],
        ]
        sizes = [-(-array.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES for array in arrays]
        device = static_model.device
        self._host_buffer = torch.zeros(sum(sizes), dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._device_buffer = torch.zeros_like(self._host_buffer, device=device)

        def make_views(buffer: Tensor) -> list[Tensor]:
            return [
                chunk[: array.nbytes].view(torch.from_numpy(array).dtype).view(array.shape)
                for chunk, array in zip(buffer.split(sizes), arrays, strict=True)
            ]

        self._host_arrays = [view.numpy() for view in make_views(self._host_buffer)]
        *fields, self._noise = make_views(self._device_buffer)
        self.batch = Batch(*fields)

    def sample(self, batch: Batch, noise: Chunks) -> Chunks:
        for destination, source in zip(self._host_arrays, [*batch, noise], strict=True):
            np.copyto(destination, source)
        self._device_buffer.copy_(self._host_buffer, non_blocking=True)
        return self.launch()[0].cpu().numpy()

    @torch.no_grad()
    def compute_outputs(self) -> list[Tensor]:
        return [self.static_model.sample_actions(self.batch, self._noise)]

    def run_iteration(self) -> None:
        self.act(self.observation)


class GradientTask(Task):
    def __init__(self, spec: ModelSpec, static_model: StaticModel, settings: Settings):
        self.static_model = static_model
        self.sample_count = settings.rows
        self._parameters = list(static_model.model.train().parameters())
        device = static_model.device
        arrays = make_training_batch(Processor(spec), settings, settings.rows)
        self.batch = Batch(*(torch.as_tensor(array, device=device) for array in arrays))
        self._noise = torch.randn(NUM_TIMESTEP_SAMPLES, *self.batch.actions[:, 0].shape, device=device)
        self._times = torch.rand(self._noise.shape[:2], device=device)

    def compute_outputs(self) -> list[Tensor]:
        """Returns the loss, then the gradient of every parameter that affects it."""
        loss = self.static_model.compute_loss(self.batch, self._noise, self._times)
        gradients = torch.autograd.grad(loss, self._parameters, allow_unused=True)
        return [loss.detach(), *(gradient for gradient in gradients if gradient is not None)]

    def run_iteration(self) -> None:
        self.launch()[0].item()  # Blocks until the stream, including the backward pass, has finished.
