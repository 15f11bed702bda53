"""What the 4B model's executables do on H100s, counted without one. It needs the `cuda` extra.

JAX_PLATFORMS=cpu python benchmarks/programs.py [--views 3 --tokens 240] [--recipes robocasa:4 stage2:64]
"""

import argparse
import functools
import time

import jax

from pmvla_jax.bench.inference import count_prediction_flops
from pmvla_jax.bench.workload import Settings, make_model_spec, make_training_batch
from pmvla_jax.inputs.processor import Processor
from pmvla_jax.model.execution import ExecutionConfig
from pmvla_jax.model.inference_params import prepare_inference_params
from pmvla_jax.model.vla import PointmapVLA
from pmvla_jax.ops.op import KERNEL_NAMES
from pmvla_jax.policies.jax_policy import get_abstract_policy_params, get_sampler
from pmvla_jax.policies.packed_inputs import PackedInputs
from pmvla_jax.training.planning import plan
from pmvla_jax.training.planning.programs import count_program
from pmvla_jax.training.planning.targets import parse_target
from pmvla_jax.training.recipe import load_recipe


def print_counts(name: str, hlo_text: str, model_flops: float) -> None:
    """Prints the counts of `hlo_text` for one device, which needs `model_flops`."""
    counts = count_program(hlo_text)
    print(
        f"{name}: {counts.kernels} kernels, {counts.moved_bytes / 1e9:.1f} GB moved, "
        f"{counts.matmul_flops / model_flops:.3f} hardware over model FLOPs, "
        f"{counts.blocking_collective_bytes:.0f} bytes of collectives that overlap nothing",
        flush=True,
    )


def count_prediction(settings: Settings, kernels: tuple[str, ...]) -> None:
    """Compiles one prediction for an H100 with `kernels`, and prints its counts."""
    spec = make_model_spec(settings)
    model = PointmapVLA(spec.architecture, ExecutionConfig(unroll=True, platform="gpu", kernels=kernels))
    batch = make_training_batch(Processor(spec), settings, 1)
    prepare = functools.partial(prepare_inference_params, model, images=spec.images)
    params = jax.eval_shape(prepare, get_abstract_policy_params(spec.architecture, "bfloat16"))
    target = parse_target("h100:1")
    sharding = jax.sharding.make_single_device_sharding(target.devices()[0])
    inputs = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        (params, PackedInputs.from_tree((batch, batch.actions[:, 0]))),
    )
    with target.enable_kernels():
        executable = get_sampler(model).lower(*inputs).compile({"xla_gpu_autotune_level": 0})
    print_counts("Prediction", executable.as_text(), count_prediction_flops(spec, batch))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--views", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=172)
    parser.add_argument("--recipes", nargs="*", default=["libero:8"], metavar="RECIPE:GPUS")
    parser.add_argument("--kernels", nargs="*", choices=KERNEL_NAMES, default=KERNEL_NAMES)
    options = parser.parse_args()
    count_prediction(Settings("4B", "bfloat16", options.views, options.tokens), tuple(options.kernels))
    for recipe_name, gpu_count in (entry.rsplit(":", 1) for entry in options.recipes):
        start = time.perf_counter()
        recipe = load_recipe(recipe_name, {"kernels": options.kernels})
        result, hlo_text = plan(recipe, parse_target(f"h100:{gpu_count}"))
        print_counts(f"{recipe_name} on {gpu_count}", hlo_text, result.needed_flops / int(gpu_count))
        print(f"  {result.peak_gib} GiB at the peak; compiled in {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
