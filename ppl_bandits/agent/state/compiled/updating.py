"""The compiled calls that check rows and learn from them."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.agent.state.compiled.form import (
    QUERIES,
    REFITS,
    UPDATES,
    Leaves,
    StateForm,
    stream_key,
    to_leaves,
)
from ppl_bandits.inference.history import histories
from ppl_bandits.inference.refits import refit_due
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import in_batches, size_of, take
from ppl_bandits.policies.base import Feedback, Policy
from ppl_bandits.policies.learner import Learner
from ppl_bandits.rounds import Batch, CheckFlags
from ppl_bandits.types import Key

_LIKELIHOOD_DRAWS = 32


def _strong(state: object) -> list[Array]:
    """Return leaves whose types are those of the arrays that they replace, so none recompiles."""
    return [x.astype(x.dtype) for x in to_leaves(state)]


def updates_quickly(policy: Policy, state: object) -> bool:
    """Tell whether an update takes about the same short time however many rows have been learnt."""
    return (isinstance(policy, Learner) and policy.defers) or not histories(state)


def deferred(policy: Policy, state: object) -> Array | bool:
    """Tell whether a policy has left a refit for the agent to run."""
    return isinstance(policy, Learner) and policy.defers and refit_due(state)


def check(
    form: StateForm, policy: Policy, no_state: Leaves, words: Array
) -> tuple[Array, CheckFlags]:
    """Return the bits of each row's errors, for the words of a `PackedBatch`."""
    flags = CheckFlags()

    def bits(row: Batch) -> Array:
        return flags.bits(policy.input_errors(take(row, None)))

    batch, _ = form.layout.taught(words)
    return jnp.asarray(form.layout.for_members(jax.vmap(bits)(batch))), flags


def learn(
    form: StateForm, policy: Policy, only_changes: bool, leaves: Leaves, words: Array
) -> tuple[list[Array | None], Array, CheckFlags]:
    """Return the next state, the bits of its errors and problems, and if a refit is due.

    With `only_changes`, an array that the update leaves alone is None, which spares its copy.
    """
    # The words start with those of `UPDATE`: the seed, the decisions, the updates and the fading.
    batch, decided = form.layout.taught(words[4:])
    feedback = Feedback(batch, decided, words[1].astype(int))
    flags = CheckFlags()
    key = stream_key(words, UPDATES, words[2])
    fading = isinstance(policy, Learner) and policy.forgets
    faded = [words[3:4].view(float)[0]] if fading else []
    old = form.state(leaves)
    before = jax.tree.leaves(old)
    state, problems = policy.update(old, feedback, key, *faded)
    errors = flags.bits(policy.input_errors(batch))
    found = [errors, flags.bits(problems), deferred(policy, state)]
    each = zip(_strong(state), jax.tree.leaves(state), before, strict=True)
    changed = [None if only_changes and new is was else x for x, new, was in each]
    return changed, jnp.array(found), flags


def refit(
    form: StateForm, policy: Policy, leaves: Leaves, words: Array
) -> tuple[list[Array], Array, CheckFlags]:
    """Return the state after a deferred refit, and the bits of the problems."""
    flags = CheckFlags()
    assert isinstance(policy, Learner)
    state, problems = policy.refit(form.state(leaves), stream_key(words, REFITS, words[2]))
    return _strong(state), flags.bits(problems), flags


def chance_of_rewards(
    form: StateForm, policy: Policy, leaves: Leaves, words: Array
) -> tuple[Array, Array]:
    """Return the posterior mean of each row's likelihood, and whether that is a probability."""
    batch, _ = form.layout.taught(words[3:])
    assert isinstance(policy, Learner)
    model = policy.model
    state = form.state(leaves).posterior
    wanted = {name: model.outputs.sites[name].log_prob for name in model.observed}

    def of_draw(key: Key) -> tuple[Array, Array]:
        given = model.given(policy.inference.sample(model, state, key))
        with model.at(policy.inference._params(state)):
            each = jax.vmap(functools.partial(model.on_row, wanted, given))(
                batch.rows, batch.reward
            )
        each = {name: x.reshape(len(x), -1).sum(-1) for name, x in each.items()}
        masses = [(x == 0).all() | model.forms[name].discrete for name, x in each.items()]
        return jnp.exp(sum(each.values())), jnp.stack(masses).all()

    keys = random.key_array(stream_key(words, QUERIES, words[2]), _LIKELIHOOD_DRAWS)
    likelihoods, masses = in_batches(of_draw, keys, size_of(batch) + model.dim)
    return jnp.asarray(form.layout.for_members(likelihoods.mean(0))), masses.all()
