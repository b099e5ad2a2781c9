"""Problems and plans are values. No sentence, and no name of a state's field, steers the code."""

import ast
import pathlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ppl_bandits as pb
from ppl_bandits.health.checks import Check, assess
from ppl_bandits.inference import auto, planning

DATA = {"features": [1.0], "reward": [2.0]}


class Sums(NamedTuple):
    """Its fields have the names of those that the library's own states hold."""

    stats: jax.Array
    evidence: jax.Array
    gaussian: jax.Array


class Ridge(pb.Inference):
    """The exact posterior of `models.linear` with one weight, unless `width` is not 1."""

    width: jax.Array

    def init(self, model, plan, key):
        return Sums(jnp.ones(()), jnp.zeros(()), jnp.zeros(()))

    def update(self, model, state, batch, fade, key):
        x = batch.rows.features.ravel()
        precision = state.stats + batch.weight @ x**2
        return Sums(precision, state.evidence + batch.weight @ (x * batch.reward), 0.0), {}

    def sample(self, model, state, key):
        noise = self.width * jax.random.normal(key, (1,)) / state.stats**0.5
        return model.constrain(state.evidence / state.stats + noise)


def test_a_users_state_may_have_fields_of_any_name():
    posterior = pb.fit(pb.models.linear, Ridge(np.array(1.0)), **DATA)
    assert posterior.health.ok
    assert posterior.health.statistics["sd_factor"] < 1.25
    assert posterior.to_arviz().posterior["weights"].mean() == pytest.approx(1, abs=0.05)

    with pytest.warns(pb.InferenceWarning, match="Exact moves"):
        narrow = pb.fit(pb.models.linear, Ridge(np.array(0.5)), **DATA)
    (problem,) = narrow.health.found
    assert problem.code == "draws.off"
    assert dict(problem.figures)["sd_factor"] == pytest.approx(2, rel=0.2)
    assert narrow.health.problems == [problem.message]


def test_each_of_the_librarys_problems_has_a_code_of_its_own():
    codes = []
    for path in pathlib.Path(pb.__file__).parent.rglob("*.py"):
        for node in ast.parse(path.read_text("utf-8")).body:
            if isinstance(node, ast.Assign) and ast.unparse(node.value).startswith("Problem("):
                options = {option.arg: option.value for option in node.value.keywords}
                codes.append(ast.unparse(options["code"]))
    assert len(codes) > 30
    assert len(set(codes)) == len(codes)


def test_auto_runs_the_plan_that_explain_prints(monkeypatch):
    def model(features, reward=None):
        pb.models.linear(features, reward, noise=1.2345)  # which no other test reads

    # Whatever the facts, both must follow the plan.
    monkeypatch.setattr(planning, "_fastest", lambda *_: planning.Method.ONLINE_LAPLACE)
    assert "Auto uses Laplace(covariance='diagonal', online=True)" in repr(
        pb.explain(model, **DATA)
    )
    monkeypatch.setattr(planning, "_fastest", None)  # and it is not worked out again
    monkeypatch.setitem(auto._NAMED, planning.Method.ONLINE_LAPLACE, Refusing())
    with pytest.raises(ValueError, match="was asked"):
        pb.fit(model, **DATA)


class Refusing(pb.Laplace):
    def prepare(self, model, plan):
        raise ValueError("The planned method was asked.")


class Stuck(Ridge):
    """Four chains that never meet. It keeps no rows, so only they can show that."""

    def examine(self, model, state, key, count):
        z = jax.random.normal(key, (4, 100, 1)) + 10 * jnp.arange(4.0)[:, None, None]
        return pb.extend.Draws(z, stats={"diverging": jnp.zeros((4, 100), bool)})


def test_a_users_chains_are_judged_in_an_agent():
    agent = pb.Agent(pb.Thompson(pb.models.linear, Stuck(np.array(1.0))), ["a"], propensities=False)
    agent.learn(["a"], [2.0], features=[[1.0]])
    assert agent.health.found[0].code == "nuts.disagree"
    assert agent.health.statistics["r_hat"] > 2


def test_the_statistics_are_the_worst_of_the_parts():
    parts = [Check({"r_hat": 1.0, "ess_bulk": 900}, []), Check({"r_hat": 1.2, "ess_bulk": 30}, [])]
    assert assess([], parts, []).statistics == {"r_hat": 1.2, "ess_bulk": 30}
