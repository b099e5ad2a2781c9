"""Runs a model forwards: latents from its prior, and rewards given them."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.modeling.discovery import shaped
from ppl_bandits.modeling.graph import Traced
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.modeling.reading import read_model
from ppl_bandits.modeling.signature import Caller, Message
from ppl_bandits.modeling.sites import as_observed
from ppl_bandits.numerics import random
from ppl_bandits.numerics.precision import widened
from ppl_bandits.rounds import Batch, LevelCounts, Rows

RESHAPING = ("convert_element_type", "reshape", "squeeze", "broadcast_in_dim", "copy")


class Generator(eqx.Module):
    """A model's prior, with the latents in `fixed` held at their values, and its likelihood."""

    model: Model = eqx.field(static=True)
    latents: Traced
    """Draws the latents from a key."""
    _reward: Traced

    def __init__(
        self,
        function: Callable[..., Any],
        rows: Rows,
        num_arms: int | None,
        fixed: dict[str, Any],
        source: str,
        level_counts: LevelCounts,
    ) -> None:
        self.model = model = read_model(function, rows, None, num_arms, source, level_counts)
        caller = Caller(function, rows, num_arms, source, level_counts)
        _check_fixed(model, fixed)
        form = model.inputs.reward
        names = list(form) if isinstance(form, dict) else model.observed
        if not isinstance(form, dict) and len(names) != 1:
            raise ValueError(
                f"The model observes {names} from one array, so {source} cannot draw its reward. "
                "Take reward as a dict keyed by site name."
            )
        for name in names:
            _check_untransformed(model, name, source)
        blank = dict.fromkeys(form) if isinstance(form, dict) else None
        first = jax.tree.map(lambda x: np.array(x[:1]), rows)

        def run(given: dict[str, Any], row: Rows, key: Array) -> dict[str, Any]:
            sites = caller(row, blank, lambda site: given.get(site["name"]), key)
            return widened({name: sites[name]["value"] for name in (*model.shapes, *names)})

        def latents(key: Array) -> Latents:
            given = {name: jnp.asarray(value, float) for name, value in fixed.items()}
            drawn = run(given, widened(first), key)
            return {name: drawn[name] for name in model.shapes}

        def reward(latents: Latents, row: Rows, key: Array) -> Any:
            drawn = run(latents, row, key)
            rewards = {name: jnp.atleast_1d(drawn[name])[0] for name in names}
            return rewards if blank else rewards[names[0]]

        key = random.key_from_seed(0)
        with caller.reporting(rows, None):
            self.latents = Traced(latents, key)
            self._reward = Traced(reward, self.latents.graph.result, shaped(rows, 1), key)
        if fixed:
            self._check_support(list(fixed), key)

    def _check_support(self, names: list[str], key: Array) -> None:
        model = self.model
        wanted = {name: model.outputs.sites[name].supported for name in names}
        inside = jax.jit(lambda key: model.graph.run(wanted, model.given(self.latents(key))))(key)
        for name in names:
            if not inside[name]:
                raise ValueError(
                    f"truth[{name!r}] is outside the support of its "
                    f"{model.forms[name].family.__name__} prior. "
                    "Give a value that the model could have drawn."
                )

    def rewards(self, latents: Latents, rows: Rows, key: Array) -> Any:
        """Draw a reward for each row."""
        keys = random.key_array(key, len(rows.arm))
        each = jax.tree.map(lambda x: x[:, None], rows)
        return jax.vmap(lambda row, key: self._reward(latents, row, key))(each, keys)


def prior_sampler(model: Model, example: Batch) -> Traced:
    """Return a function of a key and `example` that draws the latents from their priors."""

    def draw(key: Array, row: Batch) -> Latents:
        def supply(site: Message) -> Array | None:
            return as_observed(site) if site["is_observed"] else None

        sites = model.caller(row.rows, row.reward, supply, key)
        return {name: jnp.asarray(sites[name]["value"], float) for name in model.shapes}

    with model.caller.reporting(example.rows, example.reward):
        return Traced(draw, random.key_from_seed(0), example)


def _check_untransformed(model: Model, name: str, source: str) -> None:
    form = model.inputs.reward
    nodes, used = model.graph.needed(model.outputs.sites[name].value)
    plain = all(node.primitive.name in RESHAPING for node in nodes)
    if not plain or (form[name] if isinstance(form, dict) else form) not in used:
        raise ValueError(
            f"The site {name!r} observes something other than the reward itself, so {source} "
            "cannot draw rewards from it. Move the transform into the distribution, as in "
            "LogNormal in place of obs=jnp.log(reward)."
        )


def _check_fixed(model: Model, fixed: dict[str, Any]) -> None:
    for name, value in fixed.items():
        if name not in model.shapes:
            raise ValueError(
                f"truth names {name!r}, but the model's latents are {list(model.shapes)}."
            )
        if np.shape(value) != model.shapes[name]:
            raise ValueError(
                f"truth[{name!r}] must have shape {model.shapes[name]}, but has {np.shape(value)}."
            )
    for name, form in model.forms.items():
        if name in model.shapes.keys() - fixed.keys() and form.family.__name__ == "ImproperUniform":
            raise ValueError(
                f"The prior of {name!r} is improper and cannot be drawn from. Fix its value."
            )
