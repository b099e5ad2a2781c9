"""Draws the arms' scores in NumPy, where each arm's value is a Beta or Gamma latent of its own.

Only the order of the values matters to Thompson sampling. So a rate is drawn as its log odds, or
its logarithm, which do not round to a tie as the draws of Beta(0.001, 0.001) do. Such a score is
the difference of two independent terms, each of which reads one of the posterior's parameters.
"""

import operator
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.random import Generator

from ppl_bandits.agent.state.compiled.form import Leaves, StateForm
from ppl_bandits.agent.state.host.learners import places_in
from ppl_bandits.families.priors import BETA, GAMMA
from ppl_bandits.inference.conjugate import counts
from ppl_bandits.modeling.guards.rows import in_bounds
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.structure import structure
from ppl_bandits.policies.learner import Learner
from ppl_bandits.rounds import Rows
from ppl_bandits.tracing.compiling import compiled_quickly
from ppl_bandits.types import Floats, Integers

_Each = Iterable[float]
_FEW = 16  # arms, up to which a call for each is quicker than one for all
_LEAST_SHAPE = 1e-100  # one over it is far from overflowing


class Rates:
    """The arms' Beta posteriors, or else their Gamma ones."""

    def __init__(self, form: StateForm, prior: Floats, *, is_beta: bool) -> None:
        self._first, self._second = jax.tree.leaves(places_in(form).posterior)
        self._prior = prior
        self._prior_first, self._prior_second = prior.tolist()
        self._least = float(prior.min())  # rows only add to a parameter
        self._is_beta = is_beta

    @classmethod
    def of(cls, learner: Learner, form: StateForm) -> "Rates | None":
        """Return a learner's rates, if they are proved to rank its arms."""
        model = learner.model
        if type(learner.inference) is not counts.ExactCounts or not form.layout.is_bare:
            return None
        if not _value_is_own_latent(model):
            return None
        (latent,) = model.shapes
        family = counts.prior_of(model, latent)
        if family not in (BETA, GAMMA):
            return None
        ranks_arms, prior = map(np.asarray, _evaluated(model))
        proper = ((prior > _LEAST_SHAPE) & np.isfinite(prior)).all()
        return cls(form, prior, is_beta=family is BETA) if ranks_arms and proper else None

    def parameters(self, leaves: Leaves, arms: Integers | None) -> tuple[_Each, _Each]:
        """Return the two parameters of some arms' posteriors, or with None of all the arms'."""
        if arms is not None:
            first, second = self._parameters(leaves)[:, arms].tolist()
            return first, second
        # For a few numbers, Python adds quicker than NumPy starts to.
        return (
            map(operator.add, self._prior_first, np.asarray(leaves[self._first]).tolist()),
            map(operator.add, self._prior_second, np.asarray(leaves[self._second]).tolist()),
        )

    def _parameters(self, leaves: Leaves) -> Floats:
        added: Floats = np.array([np.asarray(leaves[x]) for x in (self._first, self._second)])
        return self._prior + added

    def scores(self, rng: Generator, leaves: Leaves, arms: Integers | None) -> list[float]:
        """Draw one score for each of some arms, or of all."""
        count = len(self._prior_first if arms is None else arms)
        if count <= _FEW and self._least >= 1:  # so the rates themselves do not tie
            first, second = self.parameters(leaves, arms)
            if self._is_beta:
                return list(map(rng.beta, first, second))
            return list(map(operator.truediv, map(rng.standard_gamma, first), second))
        both = self._parameters(leaves)
        if arms is not None:
            both = both[:, arms]
        if self._is_beta:
            above, below = _log_gamma(rng, both, None, self._least)
        else:
            above = _log_gamma(rng, both[0], None, self._least)
            below = np.log(both[1])
        scores: list[float] = (above - below).tolist()
        return scores

    def term(self, which: int, rng: Generator, parameter: float, size: int) -> Floats:
        """Draw term 0 or 1 of one arm's score, so many times. A Gamma's second is one number."""
        if which and not self._is_beta:
            return np.log([parameter])
        return _log_gamma(rng, parameter, size, least=parameter)


def _log_gamma(rng: Generator, shape: Floats | float, size: int | None, least: float) -> Floats:
    """Draw the logarithms of Gamma variables, none of whose shapes is below `least`."""
    if least >= 1:
        return np.log(rng.standard_gamma(shape, size))
    # Gamma(a) is Gamma(a + 1) times U ** (1 / a), and that factor could round to 0.
    body = np.log(rng.standard_gamma(shape + 1, size))
    return body - rng.standard_exponential(body.shape) / shape


def _value_is_own_latent(model: Model) -> bool:
    """Tell whether arm k's value is a constant times element k of the model's only latent."""
    blocks = structure(model).blocks
    in_order = blocks.count == model.num_arms and blocks.size == 1 and blocks.table is None
    value = model.labels[model.outputs.value]
    proportional = value.copy or (value.affine and value.power == 1)
    return len(model.shapes) == 1 and in_order and proportional


@compiled_quickly
def _evaluated(model: Model) -> tuple[Array, Array]:
    """Tell whether all the arms can be played and have one positive constant; give the prior."""
    rows = Rows(jnp.arange(model.dim))
    ones = {name: jnp.ones(shape) for name, shape in model.shapes.items()}
    constant = model.value(ones, rows)
    good = in_bounds(model, rows) & (constant == constant[0]) & (constant > 0)
    return good.all(), jnp.stack(counts.parameters(model, counts.no_counts(model)))
