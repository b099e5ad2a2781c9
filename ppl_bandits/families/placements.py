"""The location and the scale of a latent's unconstrained elements, given its prior's arguments."""

import jax.numpy as jnp
from jax import Array


def of_element(arguments: dict[str, Array]) -> tuple[Array, Array]:
    """Return them for a family whose elements each have a `loc` and a `scale`."""
    return arguments["loc"], arguments["scale"]


def of_vector(arguments: dict[str, Array]) -> tuple[Array, Array]:
    """Return the means and the standard deviations of a multivariate Normal."""
    return arguments["loc"], jnp.linalg.norm(arguments["scale_tril"], axis=-1)
