"""Packaging. Dependencies are listed once, in `requirements/`, so that each side installs alone."""

from pathlib import Path

from setuptools import find_packages, setup


def requirements(name: str) -> list[str]:
    lines = (Path(__file__).parent / "requirements" / f"{name}.txt").read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


setup(
    name="pmvla_jax",
    version="0.1.0",
    description="PointmapVLA in JAX: pretraining, fine-tuning and inference",
    python_requires=">=3.11",
    packages=find_packages(include=["pmvla_jax*"]),  # With `configs/`, through its link.
    package_data={"pmvla_jax": ["py.typed"]},
    install_requires=requirements("base") + requirements("jax"),
    extras_require={
        "cuda": ["jax[cuda13]"],
        "hopper": ["jax-linear-attention==0.1.0", "jax[cuda13]"],
        # tokamax's delta rule is experimental, so its release is pinned.
        "tpu": ["jax[tpu]", "tokamax==0.0.18; python_version >= '3.12'"],
        "libero": requirements("libero"),
        "rlds": ["tensorflow>=2.19", "h5py"],
        "torch": requirements("torch"),
        "viz": ["rerun-sdk>=0.24"],
        "wandb": ["wandb"],
        "dev": requirements("dev") + requirements("torch"),
    },
    entry_points={"console_scripts": ["pmvla = pmvla_jax.cli.main:main"]},
)
