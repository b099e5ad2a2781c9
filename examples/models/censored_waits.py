"""Find the reminder that gets invoices paid soonest, when each is followed for only two weeks.

An invoice that is still open then is censored: its wait is known only to be longer. A model that
takes those two weeks for the wait itself prefers the reminder whose slow payers it cannot see.
"""

import functools

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

import ppl_bandits as pb
from examples import running
from ppl_bandits.extend import Rows

FOLLOWED = 14.0
MEDIANS, SPREADS = (9.0, 7.0, 12.0), (0.4, 1.5, 0.4)


class Invoices(pb.Environment):
    """Waits are lognormal. The second reminder has the lowest median, but the highest mean."""

    num_arms: int = 3

    def _wait(self, rows: Rows) -> dist.LogNormal:
        return dist.LogNormal(jnp.log(jnp.array(MEDIANS))[rows.arm], jnp.array(SPREADS)[rows.arm])

    def value(self, world: None, rows: Rows) -> Array:
        """Return minus the mean wait."""
        return -jnp.asarray(self._wait(rows).mean)

    def reward(self, world: None, rows: Rows, key: jax.Array) -> dict[str, Array]:
        """Return the days that were seen to pass, and whether the invoice was paid by then."""
        days = self._wait(rows).sample(key)
        return {"days": jnp.minimum(days, FOLLOWED), "paid": days < FOLLOWED}


def waits(arm: Array, num_arms: int, reward: dict[str, Array], *, censor: bool = True) -> None:
    """Learn each reminder's median wait and spread."""
    with numpyro.plate("arm", num_arms):
        log_median = numpyro.sample("log_median", dist.Normal(2.0, 1.0))
        spread = numpyro.sample("spread", dist.LogNormal(-0.5, 0.5))
    wait = dist.LogNormal(log_median[arm], spread[arm])
    numpyro.deterministic("value", -wait.mean)
    seen = dist.RightCensoredDistribution(wait, censored=~reward["paid"] & censor)
    numpyro.sample("days", seen, obs=reward["days"])


def main(arguments: list[str] | None = None) -> pb.Result:
    """Play the model with and without its censoring."""
    options = running.parser(__doc__).parse_args(arguments)
    policies: dict[str, pb.Policy] = {"censored": pb.Thompson(waits)}
    if not options.quick:
        policies["taken as paid"] = pb.Thompson(functools.partial(waits, censor=False))
    horizon, runs = (400, 2) if options.quick else (2000, 20)
    result = pb.simulate(Invoices(), policies, horizon, runs, update_every=10)
    running.report_learning(result)
    running.save(pb.plots.regret(result), options, "censored_waits")
    return result


if __name__ == "__main__":
    main()
