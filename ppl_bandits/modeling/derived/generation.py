"""Runs a model forwards: latents from its prior, and rewards given them."""

import functools
import math
from collections.abc import Mapping

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.modeling.read import as_read, read_model
from ppl_bandits.modeling.reading.discovery import shaped
from ppl_bandits.modeling.reading.signature import Caller, Message
from ppl_bandits.modeling.reading.sites import steadied, supplied, terms_shape
from ppl_bandits.numerics import random
from ppl_bandits.rounds import Batch, LevelCounts, Rows
from ppl_bandits.tracing.compiling import once
from ppl_bandits.tracing.graph import Traced
from ppl_bandits.tracing.precision import widened
from ppl_bandits.tracing.primitives.table import rule_of
from ppl_bandits.types import Columns, Key, ModelFunction, Numbers


class Generator(eqx.Module):
    """A model's prior, with the latents in `fixed` held at their values, and its likelihood."""

    model: Model = eqx.field(static=True)
    latents: Traced
    """Draws the latents from a key."""
    _reward: Traced

    def __init__(
        self,
        function: ModelFunction,
        rows: Rows,
        num_arms: int | None,
        fixed: Mapping[str, Numbers],
        source: str,
        level_counts: LevelCounts,
    ) -> None:
        model = read_model(function, rows, None, num_arms, source, level_counts)
        self.model = model
        rows = model.taken(rows)
        _check_fixed(model, fixed)
        caller = model.caller
        _, _, stand_in = as_read(model)
        names = _drawn_sites(model, source)
        first = jax.tree.map(lambda x: np.array(x[:1]), rows)

        def latents(key: Key) -> Latents:
            given = {name: jnp.asarray(value, float) for name, value in fixed.items()}
            return _drawn_latents(model, given, widened(first), stand_in, key)

        def reward(latents: Latents, row: Rows, key: Key) -> Columns:
            drawn = drawn_rewards(model, caller, latents, row, key, stand_in)
            found: Columns = jax.tree.map(lambda name: drawn[name][0], names)
            return found

        key = random.key_from_seed(0)
        with caller.reporting(rows, None):
            self.latents = Traced(latents, key)
            self._reward = Traced(reward, self.latents.graph.result, shaped(rows, 1), key)
        if fixed:
            self._check_support(list(fixed), key)

    def _check_support(self, names: list[str], key: Key) -> None:
        model = self.model
        wanted = {name: model.outputs.sites[name].supported for name in names}
        inside = once(lambda key: model.graph.run(wanted, model.given(self.latents(key))), key)
        for name in names:
            if not inside[name]:
                raise ValueError(
                    f"truth[{name!r}] is outside the support of its "
                    f"{model.forms[name].family.__name__} prior. "
                    "Give a value that the model could have drawn."
                )

    def rewards(self, latents: Latents, rows: Rows, key: Key) -> Columns:
        """Draw a reward for each row."""
        keys = random.key_array(key, len(rows.arm))
        each = jax.tree.map(lambda x: x[:, None], self.model.taken(rows))
        drawn: Columns = jax.vmap(lambda row, key: self._reward(latents, row, key))(each, keys)
        return drawn


def prior_sampler(model: Model, example: Batch) -> Traced:
    """Return a function of a key and `example` that draws the latents from their priors."""

    def draw(key: Key, row: Batch) -> Latents:
        return _drawn_latents(model, {}, row.rows, model.cast(row.reward), key)

    with model.caller.reporting(example.rows, example.reward):
        return Traced(draw, random.key_from_seed(0), example)


def _drawn_latents(model: Model, given: Latents, row: Rows, reward: Columns, key: Key) -> Latents:
    sites = model.caller(row, reward, functools.partial(supplied, given), key)
    return {name: jnp.asarray(sites[name]["value"], float) for name in model.shapes}


def drawn_rewards(
    model: Model,
    caller: Caller,
    latents: Latents,
    row: Rows,
    key: Key,
    stand_in: Columns | None,
    params: Mapping[str, object] | None = None,
) -> dict[str, Array]:
    """Draw each observed site but a factor, for one row with a first axis of 1.

    A site may read an earlier reward in place of the site that observes it. So each draw replaces
    its part of `stand_in`, and the model runs again with the same key.
    """
    names = [n for n in model.observed if not model.forms[n].is_factor]
    observers = observers_of(model)
    reward = stand_in
    drawn = {}
    shapes = {name: model.graph.shapes[model.outputs.sites[name].value] for name in names}

    def supply(site: Message) -> Array | None:
        if site["name"] in names:
            if math.prod(shape := terms_shape(site)) > math.prod(site["fn"].batch_shape):
                site["fn"] = site["fn"].expand(shape)
            site.update(fn=steadied(site["fn"]), value=None, is_observed=False)
        return supplied(latents, site)

    def replaced(drawn: dict[str, Array], variable: int, old: Array) -> Array:
        if variable not in observers:
            return old
        return drawn[observers[variable]].reshape(old.shape).astype(old.dtype)

    for _ in names:
        sites = caller(row, reward, supply, key, params)
        drawn = {name: _as_row(sites[name]["value"], shapes[name]) for name in names}
        reward = jax.tree.map(functools.partial(replaced, drawn), model.inputs.reward, stand_in)
    return drawn


def _as_row(value: Array, observed: tuple[int, ...]) -> Array:
    array: Array = widened(value)
    array = array.reshape(observed) if array.size == math.prod(observed) else array
    return array if array.shape[:1] == (1,) else array.squeeze()[None]


def observers_of(model: Model) -> dict[int, str]:
    """Return, by its variable, the site that observes each array of the reward as it is."""
    found: dict[int, str] = {}
    for name in (n for n in model.observed if not model.forms[n].is_factor):
        value = model.outputs.sites[name].value
        graph = model.graph
        nodes, used = graph.needed(value)
        if all(rule_of(node).reshapes for node in nodes):
            for variable in used.intersection(jax.tree.leaves(model.inputs.reward)):
                if graph.size(variable) == graph.size(value):
                    found.setdefault(variable, name)
    return found


def _drawn_sites(model: Model, source: str) -> object:
    """Return the reward's form with a site's name for each array, or refuse to draw it."""
    form = model.inputs.reward
    observers = observers_of(model)
    if not isinstance(form, dict) and len(model.observed) != 1:
        raise ValueError(
            f"The model observes {model.observed} from one array, so {source} cannot draw its "
            "reward. Take reward as a dict keyed by site name."
        )
    for path, variable in jax.tree.leaves_with_path(form):
        values = {n: model.outputs.sites[n].value for n in model.observed}
        if variable in observers:
            continue
        if readers := [n for n, value in values.items() if model.graph.depends(value, variable)]:
            raise ValueError(
                f"The site {readers[0]!r} observes something other than the reward itself, so "
                f"{source} cannot draw rewards from it. Move the transform into the distribution, "
                "as in LogNormal in place of obs=jnp.log(reward)."
            )
        raise ValueError(
            f"No distribution in the model gives reward{jax.tree_util.keystr(path)}, which it only "
            f"reads as a flag or in a factor, so {source} cannot draw it. To simulate such "
            "rewards, write a pb.Environment."
        )
    return jax.tree.map(observers.get, form)


def _check_fixed(model: Model, fixed: Mapping[str, Numbers]) -> None:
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
        if name in model.shapes.keys() - fixed.keys() and form.improper:
            raise ValueError(
                f"The prior of {name!r} is improper and cannot be drawn from. Fix its value."
            )
