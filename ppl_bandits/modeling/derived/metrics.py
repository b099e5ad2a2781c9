"""Reads a model again, with another of its sites as the value."""

from typing import Any

import jax.numpy as jnp
import numpyro
from numpyro import handlers
from numpyro.primitives import Messenger

from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.ownership import arm_latents
from ppl_bandits.modeling.read import function_of, read_like
from ppl_bandits.modeling.reading.means import expectation
from ppl_bandits.modeling.reading.signature import ContractError, Message
from ppl_bandits.rounds import Batch
from ppl_bandits.types import ModelFunction

_RENAMED = "value (the model's own)"


class UnfitSiteError(ContractError):
    """The site that is to be measured is missing, or is not one number for each row."""

    def __init__(self, message: str, shape: tuple[int, ...] | None = None) -> None:
        super().__init__(message)
        self.shape = shape
        """None if the site is missing."""


class _Measured(Messenger):
    """A model whose value is a site's value, or its mean if it is observed."""

    def __init__(self, function: ModelFunction, metric: str, model: Model) -> None:
        variables = model.inputs.latents | model.deterministic
        self._metric = metric
        self._shared = metric in variables
        read = model.labels[variables[metric]].sites if self._shared else frozenset()
        self._by_arm = not read.isdisjoint(arm_latents(model))
        self._latents = list(model.shapes)
        super().__init__(function)

    def process_message(self, msg: Message) -> None:
        if msg["name"] == "value" and msg["type"] == "deterministic":
            msg["name"] = _RENAMED

    def __call__(self, **arguments: Any) -> None:
        assert self.fn is not None
        with handlers.trace() as sites, self:
            self.fn(**arguments)
        site = sites.get(f"{self._metric}_observed") or sites.get(self._metric)
        if site is None:
            names = [n for n, x in sites.items() if x["type"] in ("sample", "deterministic")]
            raise UnfitSiteError(
                f"The model has no site {self._metric!r}. Pass metric= one of "
                f"{[name.replace(_RENAMED, 'value') for name in names]}."
            )
        observed = site["type"] == "sample" and site["name"] not in self._latents
        value = jnp.asarray(expectation(site["fn"]).value if observed else site["value"])
        if self._by_arm and value.shape == (arguments.get("num_arms"),) and "arm" in arguments:
            value = value[arguments["arm"]]
        elif value.ndim > (0 if self._shared else 1):  # only a row's own site has an axis of rows
            raise UnfitSiteError(
                f"The site {self._metric!r} has shape {value.shape}, but a metric is one number "
                "for each row or arm. Add a numpyro.deterministic site that is.",
                value.shape,
            )
        numpyro.deterministic("value", value)


def with_value(model: Model, site: str, example: Batch) -> Model:
    """Read a model again with a site as its value, which may leave it unscorable."""
    return read_like(model, _Measured(function_of(model), site, model), example)


def measuring(model: Model, metric: object, example: Batch) -> Model:
    """Return a model with the same latents, whose value is the site `metric`."""
    if not isinstance(metric, str):
        raise ValueError(f"metric must name a site of the model, but got {metric!r}.")
    if metric == "value":
        return model
    found = with_value(model, metric, example)
    if found.unscorable or [*found.param_shapes.values()] != [*model.param_shapes.values()]:
        cause = found.unscorable or "It reads a numpyro.param that no reward informs."
        raise ValueError(f"The site {metric!r} cannot serve as a metric. {cause}")
    return found
