"""Barriers against XLA fusion. On a CPU, a loop fused with a transpose, pad or last-axis reshape is not vectorized."""

import jax

optimization_barrier = jax.lax.optimization_barrier


def reshape_array_unfused(x: jax.Array, *shape: int) -> jax.Array:
    """Reshapes `x` without fusing it with its producer or its consumer, so that no data is copied."""
    return optimization_barrier(optimization_barrier(x).reshape(shape))
