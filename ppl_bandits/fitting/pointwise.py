"""Each row's log likelihood and replicates under each draw, for ArviZ."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from ppl_bandits.checking.replicates import Replicator
from ppl_bandits.fitting.prediction import MAX_PREDICTED, Predictive, drawn_for_rows
from ppl_bandits.modeling.derived.generation import observers_of
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.numerics.batching import in_batches, take
from ppl_bandits.rounds import Batch
from ppl_bandits.rounds.padding import padded
from ppl_bandits.tracing.compiling import compiled
from ppl_bandits.types import Columns, HostArray, Key

_BERNOULLI = (dist.BernoulliProbs, dist.BernoulliLogits)


def rows_of(model: Model, batch: Batch | None, totals: bool, draws: int) -> Batch:
    """Return the rows that were seen, with one of whole weight repeated as often as it counts."""
    if batch is None or not np.any(batch.weight):
        raise ValueError(
            "This posterior keeps no rows, so it has no log likelihood or predictions for them. "
            "For an agent's, export pb.fit(model, log=agent.log())."
        )
    if totals and not (
        len(model.observed) == 1 and model.forms[model.observed[0]].family in _BERNOULLI
    ):
        raise ValueError(
            "With trials=, the rewards of single occasions are unknown, so they have no log "
            "likelihood or predictions. Pass a row for each, or model the totals themselves."
        )
    real: Batch = take(jax.device_get(batch), np.asarray(batch.weight) > 0)
    whole = not (real.weight % 1).any()
    count = real.weight.sum() if whole else len(real.weight)
    if count * draws > MAX_PREDICTED:
        raise ValueError(
            f"{draws:,} draws for {count:,.0f} rows are past the limit of {MAX_PREDICTED:,} "
            "numbers. Fit a sample of the rows to export them, or use posterior.check()."
        )
    if not whole:
        return real
    real = take(real, np.arange(len(real.weight)).repeat(real.weight.astype(int)))
    return real._replace(weight=np.ones(len(real.weight)))


def log_likelihood(model: Model, params: Array | None, latents: Latents, batch: Batch) -> HostArray:
    """Return `[draws, rows]`: the sum over a row's sites, times its weight."""
    found = np.asarray(_log_likelihood(model, params, latents, padded(batch)))
    weighted: HostArray = found[:, : len(batch.weight)] * batch.weight
    return weighted


@compiled
def _log_likelihood(model: Model, params: Array | None, latents: Latents, batch: Batch) -> Array:
    def one(draw: Latents) -> Array:
        return jax.vmap(model.row_log_likelihood, (None, 0, 0))(
            model.given(draw), batch.rows, batch.reward
        )

    size = (256 if model.integrals else 16) * sum(jnp.size(x) for x in jax.tree.leaves(batch))
    with model.at(params):
        return in_batches(one, latents, size)


def replicated(
    model: Model, params: Array | None, latents: Latents, batch: Batch, key: Key
) -> Columns:
    """Return draws `[draws, rows, ...]` of those parts of the reward that a site observes as is.

    Where a mask hides a part, it is a placeholder in the data, and so it is in the draws.
    """
    observers = observers_of(model)
    unchecked = dict(Replicator.of(model).unchecked)
    sites = drawn_for_rows(Predictive.of(model), params, latents, padded(batch).rows, key)

    def part(variable: int, reward: HostArray) -> HostArray | None:
        name = observers.get(variable)
        if name is None or name not in sites or name in unchecked:
            return None
        draws = np.array(sites[name][:, : len(reward)]).reshape(-1, *reward.shape)
        weight = model.outputs.sites[name].weight
        if weight is not None and not model.labels[weight].sites:
            shown = (
                jax.vmap(lambda *row: model.on_row(weight, {}, *row))(batch.rows, batch.reward) > 0
            )
            shown = np.asarray(shown).reshape(len(reward), -1)
            flat = np.where(
                shown, draws.reshape(*draws.shape[:2], -1), reward.reshape(len(reward), -1)
            )
            draws = flat.reshape(draws.shape)
        return draws

    found: Columns = jax.tree.map(part, model.inputs.reward, batch.reward)
    if not jax.tree.leaves(found):
        cause = next(iter(unchecked.values()), "no site observes the reward as it is")
        raise ValueError(
            f"The model cannot predict its rewards, since {cause}. Leave predictive off, or write "
            "one distribution of the reward, such as LogNormal in place of obs=jnp.log(reward)."
        )
    return found
