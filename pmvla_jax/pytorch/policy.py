"""The PyTorch model behind the same `act` and `predict` as the JAX policy."""

import os

import numpy as np
import torch
from transformers.initialization import no_init_weights

from pmvla_jax.errors import InputError, unknown
from pmvla_jax.formats import release
from pmvla_jax.formats.locations import locate
from pmvla_jax.formats.model_spec import ModelSpec
from pmvla_jax.formats.tensor_files import open_release_weights
from pmvla_jax.inputs.actor import Actor, Chunks
from pmvla_jax.inputs.batch import Batch
from pmvla_jax.pytorch.model import PointmapVLA

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


class Policy(Actor):
    """`model` may be moved to a device, trained, or replaced by its `torch.compile`."""

    def __init__(self, spec: ModelSpec, model: PointmapVLA):
        super().__init__(spec)
        self.model = model

    def tensors(self, batch: Batch) -> Batch:
        device = next(self.model.parameters()).device
        return Batch(*(torch.as_tensor(array, device=device) for array in batch))

    def sample(self, batch: Batch, noise: Chunks) -> Chunks:
        inputs = self.tensors(batch)
        with torch.no_grad():
            return self.model(inputs, torch.tensor(noise, device=inputs.tokens.device)).cpu().numpy()


def load_policy(folder: str | os.PathLike, dtype: str = "float32") -> Policy:
    """Loads an export, or one of the authors' checkpoints, by folder or hub id. Dropout is off."""
    if dtype not in _DTYPES:
        raise unknown("dtype", str(dtype), _DTYPES)
    path = locate(folder, "model", only=release.HUB_FILES)
    if (path / release.RUN_RECORD).exists():
        raise InputError(f"{folder} is a run folder. Make a checkpoint of it with `pmvla export`.")
    spec, tensors = open_release_weights(release.read_spec(path), path / release.WEIGHTS)
    with no_init_weights():
        model = PointmapVLA(spec, _DTYPES[dtype]).eval()
    targets = model.state_dict()
    if differing := set(targets) ^ set(tensors.shapes):
        raise InputError(f"This transformers names Qwen3.5's tensors differently, such as {min(differing)}.")
    for name, target in targets.items():
        target.copy_(torch.from_numpy(tensors.read(name, [(slice(None),)])[0].astype(np.float32)))
    return Policy(spec, model)
