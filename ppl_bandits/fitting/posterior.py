"""A fitted posterior, as users see it."""

import math
import warnings
from typing import Any

import jax
import numpy as np
from jax import Array

from ppl_bandits.checking.monitor import Monitor, Source
from ppl_bandits.checking.report import ModelCheck, Names, report
from ppl_bandits.fitting import export, pointwise
from ppl_bandits.fitting.new_rows import read_new_rows
from ppl_bandits.fitting.prediction import predicted
from ppl_bandits.fitting.priors import learnt_groups
from ppl_bandits.fitting.stream import Stream, mark_of
from ppl_bandits.fitting.unseen import Refit, with_unseen
from ppl_bandits.health.fitted import EXAMINED_DRAWS, Fitted, constrained, sampled
from ppl_bandits.health.verdict import Health, warn
from ppl_bandits.inference.gaussian import GaussianInference
from ppl_bandits.inference.narrowed import real_part
from ppl_bandits.inputs.containers import DataLike
from ppl_bandits.inputs.levels import Categories
from ppl_bandits.modeling.derived.learnt_prior import Learnt, LearntPrior, columns_of
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.modeling.read import as_read, function_of
from ppl_bandits.modeling.reading.program import unpack
from ppl_bandits.modeling.reading.signature import parameters
from ppl_bandits.numerics import random
from ppl_bandits.system.arguments import check_choice, check_integer, check_seed
from ppl_bandits.tracing.compiling import compiled, compiled_quickly
from ppl_bandits.tracing.footprint import largest_latent
from ppl_bandits.tracing.precision import in_float64
from ppl_bandits.types import Columns, Floats, HostArray, ModelFunction, Name

_MAX_SAMPLED = 2**29
_MAX_DERIVED = 2**27


@compiled
def _derived(
    model: Model, params: Array | None, latents: Latents, names: tuple[str, ...]
) -> Latents:
    with model.at(params):
        return jax.vmap(lambda draw: model.derived(draw, names))(latents)


@compiled_quickly
def _params(model: Model, params: Array | None) -> dict[str, list[Array]]:
    with model.at(params):
        found: dict[str, list[Array]] = model.graph.run(model.outputs.params, {})
    return found


class Posterior:
    """A fitted posterior. It can be pickled and copied.

    Get one from `fit` or `Agent.posterior`. The constructor is not public.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> posterior = pb.fit(pb.models.bernoulli, arm=[0, 0, 1], reward=[1, 1, 0], num_arms=2)
    >>> posterior.method, posterior.health.ok
    ('Conjugate', True)
    """

    @in_float64
    def __init__(
        self,
        fitted: Fitted,
        arms: list[Name] | None = None,
        categories: Categories | None = None,
        features: Columns | None = None,
        monitor: Monitor | None = None,
        discounting: tuple[float, int] = (1.0, 0),
        stream: Stream | None = None,
        source: tuple[int, ...] | None = None,
        refit: Refit | None = None,
    ) -> None:
        """`stream` gives the seeds that the user does not, from `source` or else from the fit."""
        self._stream = stream or Stream()
        self._source = source
        self._monitor = monitor or Monitor(0, live=False)
        self._discounting = discounting
        self._fitted = fitted
        self._arms = arms
        self._categories = categories or {}
        self._features = features
        self._refit = refit
        _ = fitted.trial  # before any global can change

    @property
    def method(self) -> str:
        """The name of the method that was used, such as "Conjugate"."""
        return self._fitted.inference.name

    @property
    def categories(self) -> dict[Any, list[Any]]:
        """The levels of each text column, in the order of their codes. None is for missing text."""
        return {column: list(levels) for column, levels in self._categories.items()}

    @property
    @in_float64
    def health(self) -> Health:
        """`.ok`, the `.problems` if it is not, and the `.statistics` behind them."""
        return self._fitted.health

    @in_float64
    def check(self) -> ModelCheck:
        """Tell whether the model fits the rewards: `.ok`, the `.problems` if not, and a `.table`.

        It looks for wrong noise, skew, tails and zeros, for an arm or a range of an input that the
        model misses, and for drift along the rows. `health` judges the inference instead.

        Returns
        -------
        ModelCheck
            The verdict, a sentence for each kind of misfit, and the figures behind them.

        Examples
        --------
        >>> import ppl_bandits as pb
        >>> reward = [0, 0, 9, 0, 7, 0] * 20
        >>> pb.fit(pb.models.poisson, arm=[0] * 120, reward=reward, num_arms=1).check().ok
        False
        """
        model = self._fitted.model
        inference = self._fitted.inference
        state = self._fitted.state
        self._monitor = self._monitor.with_scores(
            Source(model, inference, state, *self._discounting)
        )
        return report(self._monitor, model, Names(self._arms, self._categories))

    @property
    @in_float64
    def params(self) -> dict[str, Any]:
        """The fitted value of each `numpyro.param` site: an array, or a pytree of arrays."""
        model = self._fitted.model
        leaves = _params(model, self._fitted.params)
        return {
            name: jax.tree.unflatten(param.structure, [np.array(x) for x in leaves[name]])
            for name, param in model.unknowns.params.items()
            if not model.param_shapes.keys().isdisjoint(model.inputs.params[name])
        }

    @in_float64
    def sample(self, num_samples: int = 1000, seed: int | None = None) -> dict[str, HostArray]:
        """Return draws `[num_samples, ...]` of each latent, in its constrained space.

        Deterministic sites that do not grow with the rows come too. A latent that each row has of
        its own does not, since it is integrated out. NUTS and SMC draw from their pool, and
        repeat as few of its members as they can.

        Parameters
        ----------
        num_samples
            How many draws to take.
        seed
            A non-negative integer, to repeat the draws. By default each call gives new ones, from
            a stream that follows the seed of the fit or the agent.

        Returns
        -------
        dict
            An array `[num_samples, ...]` for each site, by name.

        Examples
        --------
        >>> import ppl_bandits as pb
        >>> posterior = pb.fit(pb.models.bernoulli, arm=[0, 0, 1], reward=[1, 1, 0], num_arms=2)
        >>> posterior.sample(1000, seed=1)["rate"].shape
        (1000, 2)
        """
        return self._with_deterministic(self._latents(num_samples, self._seed(seed)))

    def _seed(self, given: object) -> int:
        if given is not None:
            return check_seed(given)
        if self._source is None:
            self._source = self._monitor.seed, *mark_of(self._fitted.batch)
        return self._stream.next_seed(self._source)

    def _latents(self, num_samples: int, seed: int, fitted: Fitted | None = None) -> dict[str, Any]:
        count = check_integer("num_samples", num_samples)
        fitted = fitted or self._fitted
        key = random.key_from_seed(seed)
        if count * fitted.model.dim > _MAX_SAMPLED:
            raise ValueError(
                f"{count:,} draws of {fitted.model.dim:,} latents are past the limit of "
                f"{_MAX_SAMPLED:,} numbers. {largest_latent(fitted.model.shapes)} Take fewer at a "
                "time, or use moments()."
            )
        draws = sampled(fitted.model, fitted.inference, fitted.state, key, count)
        order = np.random.default_rng(seed).permutation(count)  # a pool comes in chain order
        return {name: np.asarray(draws[name])[order] for name in fitted.model.shapes}

    def _with_deterministic(self, latents: dict[str, Any]) -> dict[str, HostArray]:
        model = self._fitted.model
        count = len(next(iter(latents.values())))
        sizes = {n: math.prod(model.graph.shapes[v]) for n, v in model.deterministic.items()}
        names = tuple(name for name, size in sizes.items() if count * size <= _MAX_DERIVED)
        if large := [name for name in sizes if name not in names]:
            warnings.warn(
                f"The deterministic sites {large} are left out: {count:,} draws of each are past "
                f"the limit of {_MAX_DERIVED:,} numbers. Take fewer draws to get them.",
                stacklevel=4,
            )
        if names or model.discrete:
            found = _derived(model, self._fitted.params, latents, names)
            latents = {name: found[name] for name in (*model.shapes, *names)}
        return {name: np.require(x, requirements="W") for name, x in latents.items()}

    @in_float64
    def predict(
        self,
        num_samples: int = 1000,
        seed: int | None = None,
        *,
        arm: DataLike | None = None,
        context: DataLike | None = None,
        features: DataLike | None = None,
        position: DataLike | None = None,
        slate: DataLike | None = None,
    ) -> dict[str, HostArray]:
        """Draw the value and the rewards of new rows.

        Given a `seed`, draw number i uses the latents of draw number i of `sample` with the same
        arguments. A site is drawn as if no mask or censoring hid it, and a `factor` has no draws.
        Each level of an open column that the fit never saw gets latents of its own from the prior,
        given that draw's population.

        Parameters
        ----------
        num_samples
            How many draws to take.
        seed
            As for `sample`.
        arm, context, features, position, slate
            The inputs of the new rows, given as they were to `fit` or the agent.

        Returns
        -------
        dict
            Draws `[num_samples, rows]` under "value", and under the name of each observed site.

        Examples
        --------
        >>> import ppl_bandits as pb
        >>> posterior = pb.fit(pb.models.poisson, arm=[0, 1], reward=[4, 9], num_arms=2)
        >>> posterior.predict(500, arm=[0, 1, 1])["reward"].shape
        (500, 3)
        """
        fitted = self._fitted
        check_integer("num_samples", num_samples)  # first, as rows may have been put in its place
        given = {"arm": arm, "context": context, "features": features}
        given |= {"position": position, "slate": slate}
        model, rows, categories = read_new_rows(
            fitted.model, given, self._arms, self._categories, self._features
        )
        model, fitted, extended = with_unseen(fitted, model, rows, categories, self._refit)
        if num_samples * model.dim > _MAX_SAMPLED >= num_samples * fitted.model.dim:
            raise ValueError(
                f"With the new levels, {num_samples:,} draws are past the limit of "
                f"{_MAX_SAMPLED:,} numbers. Take fewer draws, or predict the rows in parts."
            )
        seed = self._seed(seed)
        key = random.key_from_seed(seed)
        latents = extended(self._latents(num_samples, seed, fitted), random.fold_in(key, -2))
        return predicted(model, fitted.params, latents, rows, random.fold_in(key, -1))

    @in_float64
    def moments(self) -> tuple[dict[str, Floats], dict[str, Floats]]:
        """Return each latent's posterior mean, and its standard deviation.

        They are exact for a Gaussian posterior over unconstrained latents, and else come from
        4,000 draws.

        Returns
        -------
        mean : dict
            The mean of each latent, by name.
        sd : dict
            The standard deviation of each latent, by name.

        Examples
        --------
        >>> import ppl_bandits as pb
        >>> mean, sd = pb.fit(pb.models.linear, features=[[1.0]] * 50, reward=[2.0] * 50).moments()
        >>> mean["weights"].round(1).tolist()
        [2.0]
        """
        fitted = self._fitted
        (model, inference, state), *others = fitted.pieces
        if isinstance(inference, GaussianInference) and fitted.model.real and not others:
            mean, sd = (
                real_part(fitted.inference, unpack(np.array(x), model.shapes), fitted.model)
                for x in state.gaussian.marginals()
            )
            return mean, sd
        draws = self._latents(EXAMINED_DRAWS, 0)
        return {n: x.mean(0) for n, x in draws.items()}, {n: x.std(0) for n, x in draws.items()}

    @in_float64
    def as_prior(self, model: ModelFunction | None = None) -> ModelFunction:
        """Return a model whose latents outside the "arm" plate start from this posterior.

        New arms then start from what the old ones taught about their population, with the
        uncertainty that is left. The new model gets the same plan from `Auto`.

        Parameters
        ----------
        model
            A model that has some of those latents, under the same names and with the same shapes.
            By default it is the one that was fitted.

        Returns
        -------
        callable
            A NumPyro reward model. It can be pickled, and `Agent.save` keeps what it has learnt.

        Examples
        --------
        >>> import ppl_bandits as pb
        >>> old = pb.fit(pb.models.linear, features=[[1.0]] * 50, reward=[2.0] * 50)
        >>> pb.explain(old.as_prior(), features=[[1.0]]).exact
        True
        """
        old = function_of(self._fitted.model)
        rows = as_read(self._fitted.model)[1]
        parameters(old if model is None else model)
        params = old.learnt.params if isinstance(old, LearntPrior) else {}
        params = params | {name: jax.tree.leaves(x) for name, x in self.params.items()}
        levels = [(column, list(own)) for column, own in self._categories.items()]
        learnt = Learnt(learnt_groups(self._fitted), params, columns_of(rows), levels)
        prior = LearntPrior(old if model is None else model, learnt)
        warn(self.health.found, "In the fit behind the prior: {}", stacklevel=3)
        return prior

    @in_float64
    def to_arviz(self, *, log_likelihood: bool = False, predictive: bool = False) -> Any:
        """Return the draws and the data in ArviZ's container.

        Axes are named by their plates. NUTS gives its chains and `sample_stats`. Other methods give
        4,000 draws, laid out as four chains. The rewards are in `observed_data` and the inputs in
        `constant_data`. With either option, rows are repeated by their weights, if all the weights
        are whole numbers.

        Parameters
        ----------
        log_likelihood
            Whether to add each row's log likelihood, for ArviZ's `loo` and `compare`.
        predictive
            Whether to add the group `posterior_predictive`.

        Returns
        -------
        InferenceData or DataTree
            An `InferenceData` under ArviZ 0.23, and a `DataTree` under ArviZ 1.

        Examples
        --------
        >>> import ppl_bandits as pb
        >>> posterior = pb.fit(pb.models.bernoulli, arm=[0, 0, 1], reward=[1, 1, 0], num_arms=2)
        >>> posterior.to_arviz().posterior["rate"].shape
        (4, 1000, 2)
        """
        fitted = self._fitted
        batch = self._fitted.batch
        check_choice("log_likelihood", log_likelihood, (False, True))
        check_choice("predictive", predictive, (False, True))
        if log_likelihood or predictive:
            batch = pointwise.rows_of(fitted.model, batch, self._monitor.totals, EXAMINED_DRAWS)
        model = fitted.model
        chains = 4
        stats = None
        if fitted.chained:
            z, _, stats = fitted.draws
            latents = constrained(model, fitted.params, z.reshape(-1, model.dim))
            chains = len(z)
        else:
            latents = self._latents(EXAMINED_DRAWS, 0)
        draws = {
            name: x.reshape(chains, -1, *x.shape[1:])
            for name, x in self._with_deterministic({n: latents[n] for n in model.shapes}).items()
        }
        by_row: dict[str, Columns] = {}
        if batch is not None:
            arguments = model, fitted.params, {n: latents[n] for n in model.shapes}, batch
            if log_likelihood:
                by_row["log_likelihood"] = pointwise.log_likelihood(*arguments)
            if predictive:
                by_row["posterior_predictive"] = pointwise.replicated(*arguments, fitted.key)
        return export.to_arviz(model, draws, stats, batch, self._arms, by_row)

    def __repr__(self) -> str:
        shapes = self._fitted.model.shapes
        latents = ", ".join(f"{name}{list(shape) or ''}" for name, shape in shapes.items())
        verdict = "healthy" if self.health.ok else "not healthy: " + " ".join(self.health.problems)
        verdict += "".join(f". {note.removesuffix('.')}" for note in self.health.unchecked)
        return f"<Posterior over {latents} by {self.method}, {verdict}>"
