import jax
import pytest
from jax.experimental.pallas import tpu as pallas_tpu
from jax.sharding import AbstractDevice, AbstractMesh

from pmvla_jax.model.tpu_options import get_tpu_options

DEVICE_KINDS = ("TPU v4", "TPU v5 lite", "TPU v5e", "TPU v5", "TPU v5p", "TPU v6 lite", "TPU v6e", "TPU7x")
VMEM_LIMIT = "xla_tpu_scoped_vmem_limit_kib"
COLLECTIVE_FUSION = "xla_tpu_enable_async_collective_fusion"


@pytest.fixture(autouse=True)
def clear_flags(monkeypatch):
    monkeypatch.delenv("LIBTPU_INIT_ARGS", raising=False)
    monkeypatch.delenv("XLA_FLAGS", raising=False)


def get_vmem_bytes(device_kind):
    device = AbstractDevice(device_kind=device_kind, num_cores=1, platform="tpu")
    with jax.sharding.use_abstract_mesh(AbstractMesh((1,), ("x",), abstract_device=device)):
        return pallas_tpu.get_tpu_info().vmem_capacity_bytes


@pytest.mark.parametrize("device_kind", DEVICE_KINDS)
def test_each_generation_has_options_within_its_vmem_capacity(device_kind):
    options = get_tpu_options(device_kind)
    assert options
    assert int(options.get(VMEM_LIMIT, 0)) * 1024 < get_vmem_bytes(device_kind)


def test_collective_fusion_is_enabled_only_on_v5e():
    enabled_kinds = [kind for kind in DEVICE_KINDS if get_tpu_options(kind).get(COLLECTIVE_FUSION) == "true"]
    assert enabled_kinds == ["TPU v5 lite", "TPU v5e"]


@pytest.mark.parametrize("device_kind", ["cpu", "NVIDIA H100 80GB HBM3", "TPU v3", "TPU v4 lite", "TPU8t"])
def test_other_devices_have_no_options(device_kind):
    assert get_tpu_options(device_kind) == {}


@pytest.mark.parametrize("variable", ["LIBTPU_INIT_ARGS", "XLA_FLAGS"])
@pytest.mark.parametrize(
    ("flags", "omitted_names"),
    [
        (f"--{VMEM_LIMIT}=65536", {VMEM_LIMIT}),
        (f"--{COLLECTIVE_FUSION}\n-{VMEM_LIMIT} 65536", {COLLECTIVE_FUSION, VMEM_LIMIT}),
        ("--noxla_enable_async_all_gather", {"xla_enable_async_all_gather"}),
        (f"--{COLLECTIVE_FUSION}_fuse_all_reduce=true --xla_dump_to=dump-{VMEM_LIMIT}", set()),
    ],
)
def test_options_that_the_user_set_are_omitted(variable, flags, omitted_names, monkeypatch):
    default_options = get_tpu_options("TPU v6 lite")
    monkeypatch.setenv(variable, flags)
    assert default_options.keys() - get_tpu_options("TPU v6 lite").keys() == omitted_names
