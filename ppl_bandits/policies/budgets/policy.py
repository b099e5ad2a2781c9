"""The policy: Thompson sampling on each arm's value, less a price times its cost."""

import dataclasses
import math
import numbers
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.inference.auto import Auto
from ppl_bandits.inference.base import Inference
from ppl_bandits.modeling.derived.metrics import UnfitSiteError, with_value
from ppl_bandits.modeling.guards.rows import in_bounds
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import in_batches, size_of
from ppl_bandits.policies.base import Policy, Task
from ppl_bandits.policies.budgets.hindsight import Hindsight, latents_behind
from ppl_bandits.policies.learner import Learner, LearnerState, ModelPolicy, Rule
from ppl_bandits.rounds import Batch, Candidates, Offer, Rows, Score
from ppl_bandits.system.arguments import number_field
from ppl_bandits.types import Key, ModelFunction, Numbers

COST = "cost"
_MEAN_DRAWS = 8  # their noise cancels over decisions
_SURVEY_DRAWS = 64  # the fewest that a pool of draws should hold

_FIX = (
    "Write it as in numpyro.deterministic('cost', coupon[arm]), or as coupon[arm] * rate[arm] if "
    "it is paid only on a sale."
)
_OUT_OF_RANGE = (
    "An index in the model's cost is out of range. Give its table an entry for every arm, or pass "
    "the cost as a feature."
)


def _check_limit(limit: object) -> float:
    """Take a number of any sign, since a cost may be a saving."""
    if isinstance(limit, numbers.Real) and not isinstance(limit, bool) and math.isfinite(limit):
        return float(limit)
    raise ValueError(f"per_decision must be a finite number, such as 0.2, but got {limit!r}.")


class Budgeted(ModelPolicy):
    """Thompson sampling that keeps the mean cost of a decision within a limit.

    The model gives each row's expected cost in the site `"cost"`. A decision maximises value less
    price times cost, both under one posterior draw. The price is the one at which recent decisions
    would have met the limit, and it moves to make up for what has been spent too much or too little
    so far. It is 0 where the limit does not bind. A slate costs the sum over its rows.

    Every decision counts at once, at its expected cost. Where that is uncertain, as for a coupon
    that is paid only on a sale, it counts at what it came to once its reward has been learnt. Rows
    from `learn` are not spending. If no arm is cheap enough, the cheapest is played, and an agent's
    `health` has a problem with the code `"budget.exceeded"`.

    Parameters
    ----------
    model
        A NumPyro reward model with the site `"cost"`: a deterministic one that is written from
        latents and inputs, or an observed one, whose mean is then the expected cost.
    per_decision
        The limit on the mean cost of all decisions so far, in the units of that site.
    inference
        How to get posterior draws.
    floor
        The share of decisions spread evenly over the eligible arms. They are spending too.
    discount
        A row weighs `discount ** (decisions made since its own)`. The prior never fades.

    Examples
    --------
    >>> import jax.numpy as jnp, numpyro, numpyro.distributions as dist, ppl_bandits as pb
    >>> def model(arm, reward=None):
    ...     rate = numpyro.sample("rate", dist.Beta(1, 1).expand([2]))
    ...     numpyro.deterministic("cost", jnp.array([0.0, 1.0])[arm])
    ...     numpyro.sample("reward", dist.Bernoulli(rate[arm]), obs=reward)
    >>> agent = pb.Agent(pb.Budgeted(model, per_decision=0.2), ["nothing", "gift"])
    >>> agent.learn(["nothing", "gift"], [100, 300], trials=1000)
    >>> agent.probabilities().round(1).tolist()
    [0.8, 0.2]
    """

    model: ModelFunction = eqx.field(static=True)
    per_decision: float = eqx.field(converter=_check_limit, static=True)  # type: ignore[misc]
    inference: Inference = eqx.field(default_factory=Auto)
    floor: float = number_field("floor", 0.0, 1.0, kw_only=True)
    discount: float = number_field("discount", 1.0, 1.0, above=True, kw_only=True)

    def prepare(self, task: Task) -> Policy:
        """Read the model and its cost, and settle the inference method."""
        draws = max(task.update_every, _SURVEY_DRAWS)
        plain = self._learner(task, Priced(), draws, explore=self.floor, discount=self.discount)
        return BudgetedLearner.of(plain, task, self.per_decision)


def _cost_of(model: Model, example: Batch) -> Model:
    """Return a model with the same latents, whose value is the cost."""
    try:
        found = with_value(model, COST, example)
    except UnfitSiteError as error:
        fault = "has no site 'cost'"
        if error.shape is not None:
            fault = "has a site 'cost' that is not one number for each row"
        raise ValueError(f"A budget needs each row's cost, but the model {fault}. {_FIX}") from None
    if found.graph.depends(found.outputs.value, found.inputs.unseen):
        raise ValueError(
            "The model's cost depends on an observed site, but a decision needs its expected cost. "
            f"Put a probability or a mean in place of the outcome. {_FIX} What was really paid is "
            "then worked out from the rewards."
        )
    if found.unscorable:
        raise ValueError(f"The model's cost is not finite, or it mixes rows. {_FIX}")
    if [*found.param_shapes.values()] != [*model.param_shapes.values()]:
        raise ValueError(
            "The model's cost reads a numpyro.param that no reward informs. Make it a constant."
        )
    return found


class Price(NamedTuple):
    """A lottery between two prices, so that arms are mixed however sharp the posterior is."""

    low: Array
    high: Array
    chance: Array
    """That of the high one."""


class Drawn(NamedTuple):
    """The values and the costs of any rows, under one posterior draw."""

    value: Score
    cost: Score

    def at(self, price: Array) -> Score:
        """Return the score at a price."""
        return lambda rows: self.value(rows) - price * self.cost(rows)


class Priced(Rule):
    """Scores by value less price times cost."""

    def score(
        self, learner: Learner, state: LearnerState, step: Array, key: Key, eligible: Array | None
    ) -> Score:
        """Return the function to maximise in decision number `step`."""
        assert isinstance(learner, BudgetedLearner)
        assert state.price is not None
        price = Price(*state.price)
        lot = random.uniform(random.fold_in(key, -7))
        return learner.drawn(state, key).at(jnp.where(lot < price.chance, price.high, price.low))


class BudgetedLearner(Learner):
    """A `Learner` that knows what rows cost. Whoever runs it sets the price in its state."""

    cost: Hindsight = eqx.field(kw_only=True)
    limit: Numbers = eqx.field(kw_only=True)

    @classmethod
    def of(cls, plain: Learner, task: Task, limit: float) -> "BudgetedLearner":
        """Read the cost from a learner's model."""
        cost = Hindsight.of(plain.model, _cost_of(plain.model, plain.plan(task).example))
        shared = {field.name: getattr(plain, field.name) for field in dataclasses.fields(Learner)}
        return cls(**shared, cost=cost, limit=np.asarray(limit, float))

    @property
    def knows_cost(self) -> bool:
        """Whether the cost follows from a row's inputs alone."""
        return not latents_behind(self.cost.measure)

    def init(self, task: Task, key: Key) -> LearnerState:
        """Return the state before any update, at a price of 0."""
        return super().init(task, key)._replace(price=jnp.zeros(len(Price._fields)))

    def random_share(self, state: LearnerState) -> Array:
        """Return the floor. A failed fit adds to it only while the limit leaves room."""
        assert state.price is not None
        return jnp.where(state.price.any(), self.explore, super().random_share(state))

    def input_errors(self, data: Offer | Batch) -> dict[str, Array]:
        """Object to an index out of range in the cost, too."""
        rows = data._checked if isinstance(data, Candidates) else data.rows
        good = in_bounds(self.cost.measure, rows).all()
        if isinstance(data, Candidates) and data.pick > 1 and self.by_position:
            good &= in_bounds(self.cost.measure, data._at(jnp.array(data.pick - 1))).all()
        found = super().input_errors(data)
        return found | {_OUT_OF_RANGE: ~good & ~jnp.stack([*found.values()]).any()}

    def drawn(self, state: LearnerState, key: Key) -> Drawn:
        """Make one posterior draw."""
        if self.knows_cost:  # so a scorer will do, which draws only what the rows read
            scorer = self.inference.scorer(self.model, state.posterior, key, None)
            cost = self._valuer(self.cost.measure, state, {})
            return Drawn(lambda rows: scorer(self.model.taken(rows)), cost)
        latents = self.inference.sample(self.model, state.posterior, key)
        return Drawn(*(self._valuer(x, state, latents) for x in (self.model, self.cost.measure)))

    def _valuer(self, measure: Model, state: LearnerState, latents: Latents) -> Score:
        def score(rows: Rows) -> Array:
            with measure.at(self.inference._params(state.posterior)):
                return measure.value(latents, measure.taken(rows))

        return score

    def mean_cost(self, state: LearnerState, key: Key, count: int = _MEAN_DRAWS) -> Score:
        """Return what gives an unbiased estimate of any rows' expected costs.

        A cost that is not finite counts as 0, and the decision that meets it reports that.
        """
        draws: Latents = {}
        if not self.knows_cost:
            draws = self.inference.sample_many(self.model, state.posterior, key, count)

        def score(rows: Rows) -> Array:
            def of_draw(latents: Latents) -> Array:
                return self._valuer(self.cost.measure, state, latents)(rows)

            return _finite(jax.vmap(of_draw)(draws).mean(0) if draws else of_draw({}))

        return score

    def in_hindsight(self, of: Hindsight, state: LearnerState, batch: Batch, key: Key) -> Array:
        """Return what a quantity came to in each row, given its reward."""
        draws = self.inference.sample_many(self.model, state.posterior, key, _MEAN_DRAWS)
        params = self.inference._params(state.posterior)

        def of_row(row: Batch) -> Array:
            with self.model.at(params), of.measure.at(params):
                each = jax.vmap(of.of_row, (0, None, None))(draws, row.rows, row.reward)
            # Under a wide posterior a draw may be far off, which a sum would never forget.
            return jnp.median(each)

        taken = batch._replace(rows=self.model.taken(batch.rows))
        return in_batches(of_row, taken, size_of(draws))


def _finite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0.0)
