import os

# Before JAX, the hub client or MuJoCo load: no accelerator, no network and no cloud metadata service.
os.environ.update(
    JAX_PLATFORMS="cpu",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    MUJOCO_GL="disable",
    NO_GCE_CHECK="true",
    TPU_SKIP_MDS_QUERY="1",
    TOKENIZERS_PARALLELISM="false",
)

import pytest

from tests.golden import load_cases
from tests.support import DATA, TINY


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Workers and the commands that they start compile each program once."""
    import jax

    base = tmp_path_factory.getbasetemp()
    folder = os.environ.setdefault(
        "JAX_COMPILATION_CACHE_DIR",
        str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "jax"),
    )
    jax.config.update("jax_compilation_cache_dir", folder)


@pytest.fixture(scope="session")
def cases():
    return load_cases()


@pytest.fixture(scope="session")
def golden():
    import numpy as np

    return dict(np.load(DATA / "geometry.npz"))


@pytest.fixture(scope="session")
def tiny():
    from pmvla_jax.checkpoints.sources import open_checkpoint

    return open_checkpoint(TINY)


@pytest.fixture(scope="session")
def tiny_params(tiny):
    from pmvla_jax.model.params import abstract_parameters, unflatten

    return unflatten(tiny.load(abstract_parameters(tiny.spec.architecture)))


@pytest.fixture(scope="session")
def policy():
    import pmvla_jax

    return pmvla_jax.load_policy(TINY, dtype="float32")


@pytest.fixture(scope="session")
def tabletop(tmp_path_factory):
    """A folder with the corpora `episodes` and `scenes`."""
    from etils import epath

    from pmvla_jax.demo.recording import record

    folder = tmp_path_factory.mktemp("tabletop")
    record(epath.Path(folder), 24)
    return folder
