"""The shipped recipes. Each file's `get_config` sets keys of `pmvla_jax.training.recipe.Recipe`."""
