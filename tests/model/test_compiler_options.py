import pytest

from pmvla_jax.errors import InputError
from pmvla_jax.model.compiler_options import get_compiler_options
from pmvla_jax.model.execution import ExecutionConfig


def test_an_override_from_the_command_line_replaces_a_default_once():
    config = ExecutionConfig(platform="gpu", xla_options=(("xla_gpu_enable_triton_gemm", "true"),))
    assert get_compiler_options(config)["xla_gpu_enable_triton_gemm"] is True
    assert get_compiler_options(ExecutionConfig(platform="gpu"))["xla_gpu_enable_triton_gemm"] is False


@pytest.mark.parametrize("option", [("xla_no_such_option", 1), ("xla_cpu_prefer_vector_width", "wide")])
def test_an_invalid_override_is_named(option):
    with pytest.raises(InputError, match=option[0]):
        get_compiler_options(ExecutionConfig(xla_options=(option,)))


def test_only_training_on_a_tpu_gets_its_generations_options():
    assert get_compiler_options(ExecutionConfig(platform="tpu", training=True), "TPU v6 lite")
    assert not get_compiler_options(ExecutionConfig(platform="tpu"), "TPU v6 lite")
