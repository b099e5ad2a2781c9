"""The method for a part that is proved to be sparse."""

import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.inference.base import SUMMARY_DRAWS, Checks
from ppl_bandits.inference.gaussian import IMPRECISE, MAX_BLOCK
from ppl_bandits.inference.history import History
from ppl_bandits.inference.merging import merged, no_hashes
from ppl_bandits.inference.refits import LazyInference, Schedule
from ppl_bandits.inference.sparse import online, scales, skew
from ppl_bandits.inference.sparse.fitting import settled
from ppl_bandits.inference.sparse.gaussian import Member, latents_at, others_at, prior_at, terms_of
from ppl_bandits.inference.usage import AGENT_DRAWS, Plan
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.modeling.sparsity.proof import sparsity_of
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import (
    all_finite,
    in_batches,
    mapped,
    rarely,
    select,
    size_of,
    take,
)
from ppl_bandits.numerics.tree_cholesky import Factor, Projection, factorise
from ppl_bandits.rounds import Batch, Problem, Problems, Rows, Score
from ppl_bandits.types import Key

NOT_FINITE = Problem(
    "The sparse fit found no finite posterior, so it kept its previous one. Check the model for a "
    "scale of zero, and centre and scale huge inputs.",
    failed=True,
    code="sparse.not_finite",
)
UNSETTLED = Problem(
    "The sparse fit did not settle, so its posterior may be off. Centre and scale huge inputs, and "
    "narrow a very wide prior.",
    code="sparse.unsettled",
)
SLOW = Problem(
    "The step sizes and noises of the sparse fit mix too slowly to be trusted, as they do when the "
    "rows tell only their sum or product. Fix one of them, or narrow its prior.",
    code="sparse.slow",
)
_PROBLEMS = (NOT_FINITE, UNSETTLED, SLOW, IMPRECISE._replace(lasting=False))
_LEAST_GROWTH = 0.01  # of the rows that are kept, between refits that a stray row calls for


class State(NamedTuple):
    """A weighted mixture of Gaussians, one for each draw of the scales, and all the rows."""

    members: Member
    log_weight: Array
    fitted: Factor | None
    """The first member's factor at the last refit, where online steps are not exact."""
    widths: Array
    """The slice sampler's."""
    history: History
    hashes: Array
    schedule: Schedule


class Sparse(LazyInference[State]):
    """Keeps a sparse Cholesky factor, of which a row or a decision reads only one path."""

    members: int = eqx.field(static=True)
    sweeps: tuple[int, int] = eqx.field(static=True)
    """How many sweeps over the scales warm up, and how many count."""
    growth: float = eqx.field(static=True)
    """The change in the rows, as a share, at which a refit is due."""
    sequential: bool = eqx.field(static=True)
    exact: bool = eqx.field(static=True)
    _checks: ClassVar[Checks] = Checks.REFITS

    @classmethod
    def of(cls, model: Model, plan: Plan) -> "Sparse":
        """Size the method for a use."""
        proof = sparsity_of(model)
        exact = proof.exact and not proof.scales
        numbers = (proof.fields.total + proof.tree.size) * proof.tree.width
        members = 1
        sweeps = 0, 0
        growth = 1.0 if exact else 0.25
        if proof.scales and not plan.sequential:
            members = int(np.clip(2**24 // numbers, 32, 512))
            sweeps = 48, 512
        elif proof.scales:
            most = 64 if plan.draws >= AGENT_DRAWS else 16
            members = int(np.clip(2**22 // numbers, 16, most))
            sweeps = 16, most
        # The factor does not fade between refits.
        return cls(members, sweeps, 0.1 if plan.forgets else growth, plan.sequential, exact)

    @property
    def name(self) -> str:
        """What results call this method."""
        return "Conjugate" if self.exact else "Sparse"

    @property
    def _exact(self) -> bool:
        return self.exact

    def init(self, model: Model, plan: Plan, key: Key) -> State:
        """Return the prior, at typical scales."""
        proof = sparsity_of(model)
        centre, spread = proof.scales.typical() if proof.scales else (jnp.zeros(0), jnp.zeros(0))
        prior = prior_at(model, centre, jnp.zeros(proof.tree.size))
        member = Member(prior.frame, factorise(proof.tree, prior.precision).factor)
        # In a band, each latent is informed by its neighbours' rows too, and is close to Gaussian.
        if not (proof.exact or proof.tree.banded):
            member = member._replace(skew=jnp.zeros((proof.tree.size + 1, len(skew.KNOTS))))
        return State(
            members=jax.tree.map(lambda x: jnp.repeat(x[None], self.members, 0), member),
            log_weight=jnp.zeros(self.members),
            fitted=member.factor if self.sequential and not proof.exact else None,
            widths=6 * spread,
            history=History.empty(plan),
            hashes=no_hashes(),
            schedule=Schedule.first(_PROBLEMS),
        )

    def absorb(
        self, model: Model, state: State, batch: Batch, fade: Array | None, key: Key
    ) -> tuple[State, Problems]:
        """Keep the rows, and unless a refit is due anyway, learn them one by one."""
        history, hashes = merged(state.history, state.hashes, batch, fade)
        schedule = state.schedule.advanced(batch, fade, self.growth, _PROBLEMS)
        due = jnp.array(True)
        members = state.members
        log_weight = state.log_weight
        if self.sequential:
            waiting = batch._replace(weight=jnp.where(schedule.due, 0.0, batch.weight))
            members, gain = online.learnt(model, members, waiting, key)
            log_weight += gain
            effective = 1 / (jax.nn.softmax(log_weight) ** 2).sum()
            due = schedule.due | ~(effective >= self.members / 2)
        if state.fitted is not None:
            strayed = online.has_strayed(model, take(members, 0), state.fitted, batch)
            # The next refit is brought forward, but no further than its cost allows.
            soon = jnp.minimum(schedule.fitted, _LEAST_GROWTH * history.used / self.growth)
            schedule = schedule._replace(fitted=jnp.where(strayed, soon, schedule.fitted))
            due |= schedule.changed > self.growth * schedule.fitted
        schedule = schedule._replace(due=due)
        new = State(members, log_weight, state.fitted, state.widths, history, hashes, schedule)
        return new, schedule.report(_PROBLEMS)

    def refit_if_due(self, model: Model, state: State, key: Key) -> tuple[State, Problems]:
        """Fit all the rows, or skip the work."""
        # The rows stay out of the branches, which would copy them.
        rest: State = state._replace(history=None, hashes=None)  # type: ignore[arg-type]
        new = rarely(state.schedule.due, lambda: self._refit(model, rest, state.history, key), rest)
        new = new._replace(history=state.history, hashes=state.hashes)
        return new, new.schedule.report(_PROBLEMS)

    def _refit(self, model: Model, state: State, history: History, key: Key) -> State:
        widths = state.widths
        slow = jnp.array(False)
        if widths.size:
            chain = scales.sampled(model, history, state.members, widths, self.sweeps, key)
            members, fit, widths, _, converged = chain
            slow = chain.slow
        else:
            fit, marginals, _, converged, _ = settled(model, history, take(state.members, 0))
            member = fit.member
            if state.members.skew is not None and marginals is not None:
                member = member._replace(skew=skew.measured(model, history, member, marginals))
            members = jax.tree.map(lambda x: x[None], member)
        good = all_finite(members)
        flags = ~good, good & ~converged, good & slow, fit.imprecise
        report = dict(zip(_PROBLEMS, flags, strict=True))
        members, widths = select(good, (members, widths), (state.members, state.widths))
        return state._replace(
            members=members,
            log_weight=jnp.zeros(self.members),
            fitted=state.fitted and take(members.factor, 0),
            widths=widths,
            schedule=state.schedule.refitted(report, _PROBLEMS),
        )

    def carried(
        self, model: Model, plan: Plan, old: Model, state: State, key: Key
    ) -> tuple[State, Problems]:
        """Start afresh from the rows."""
        fresh = self.init(model, plan, key)
        schedule = fresh.schedule._replace(held=state.schedule.held)
        return fresh._replace(history=state.history, hashes=state.hashes, schedule=schedule), {}

    def forget(self, model: Model, plan: Plan, state: State, arms: Array, key: Key) -> State:
        """Drop the arms' rows, and call for a refit."""
        schedule = state.schedule._replace(due=jnp.array(True))
        return state._replace(history=state.history.without(arms), schedule=schedule)

    def _picked(self, state: State, key: Key) -> Array | int:
        """Return the place of a member, drawn by its weight."""
        if self.members == 1:
            return 0
        shares = jnp.cumsum(jax.nn.softmax(state.log_weight))
        return (shares[:-1] <= random.uniform(random.fold_in(key, -1))).sum()

    def sample(self, model: Model, state: State, key: Key) -> Latents:
        """Return one posterior draw."""
        tree = sparsity_of(model).tree
        frame, factor, shifts = take(state.members, self._picked(state, key))
        noise = random.normal(key, (tree.size,))
        if shifts is not None:
            noise = skew.bent(noise, shifts[:-1])
        return latents_at(model, frame, factor.solve(tree, noise))

    def sample_many(self, model: Model, state: State, key: Key, count: int) -> Latents:
        """Return `count` draws, of which only a few are worked on at a time."""
        size = size_of(state.members.factor) // self.members
        return in_batches(
            functools.partial(self.sample, model, state), random.key_array(key, count), size
        )

    def moments(self, model: Model, state: State) -> tuple[Array, Array] | None:
        """Return the Gaussian's own moments, if there is only one and it is small."""
        frame, factor, shifts = take(state.members, 0)
        if self.members > 1 or shifts is not None or model.dim > MAX_BLOCK:
            return None

        def point(noise: Array) -> Array:
            unknowns = factor.solve(sparsity_of(model).tree, noise)
            return model.unconstrain(latents_at(model, frame, unknowns))

        zero = jnp.zeros(model.dim)
        return point(zero), jax.jacfwd(point)(zero)

    def scorer(self, model: Model, state: State, key: Key, scale: Array | None) -> Score:
        """Draw once, but only the numbers on the paths that the rows read."""
        return lambda rows: self._valuer(model, state, rows, scale)(key)

    def _values(self, model: Model, state: State, rows: Rows, key: Key) -> Array:
        size = len(rows.arm) * sparsity_of(model).tree.width
        keys = random.key_array(key, SUMMARY_DRAWS)
        return in_batches(self._valuer(model, state, rows, None), keys, size)

    def _valuer(
        self, model: Model, state: State, rows: Rows, scale: Array | None
    ) -> Callable[[Key], Array]:
        """Do the work that is the same for every draw, and return the rest."""
        proof = sparsity_of(model)
        predictors = proof.value
        assert predictors is not None

        def projected(member: Member) -> Projection:
            terms = terms_of(model, member.frame, [predictors], rows, None)
            return member.factor.project(proof.tree, terms)

        projections = mapped(projected, state.members)

        def values(key: Key) -> Array:
            picked = self._picked(state, key)
            projection = take(projections, picked)
            # These are the very normals that `sample` would draw at those places.
            noise = random.normal_at(key, projection.paths)
            if state.members.skew is not None:
                noise = skew.bent(noise, state.members.skew[picked, projection.paths])
            deviation = projection.deviation(random.normal_at(key, proof.tree.border), noise)
            drawn = projection.mean + (deviation if scale is None else scale * deviation)
            others = model.given(others_at(model, state.members.frame.scales[picked]))

            def of_row(own: Array, row: Rows) -> Array:
                return model.row_value(others | predictors.given(own), row)

            return jax.vmap(of_row)(drawn.reshape(len(rows.arm), -1), rows)

        return values
