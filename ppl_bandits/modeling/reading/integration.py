"""Integrates out the latents that each row has of its own.

A discrete one is summed over. A continuous one has a formula where conjugacy is proved, and takes
quadrature elsewhere. The result is appended to the graph, so nothing later meets such a latent.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln, logsumexp

from ppl_bandits.families.priors import CountPrior, ScalarPrior
from ppl_bandits.modeling.labels import Label, label_graph
from ppl_bandits.modeling.reading.program import (
    Program,
    RowLatent,
    pack_typical,
    packed_size,
    unpack,
)
from ppl_bandits.modeling.reading.signature import ContractError
from ppl_bandits.modeling.reading.sites import Altered, SiteArrays, linked
from ppl_bandits.numerics import quadrature
from ppl_bandits.numerics.newton import transform
from ppl_bandits.numerics.square_root import inverse_root
from ppl_bandits.tracing.graph import Known, Variables
from ppl_bandits.tracing.primitives.rules import Power, Product
from ppl_bandits.tracing.primitives.table import rule_of

MAX_TERMS = 4096
"""The most terms in a row's sum: combinations of its discrete latents, times any nodes."""
MAX_GAUSSIAN = 64
AT_PEAKS = "quadrature around each peak"

_ACROSS_A_JUMP = {1: 50, 2: 4}  # by dimension, how many times finer a value's rule then is
_T = TypeVar("_T")


def integrated(program: Program) -> tuple[Program, dict[str, str]]:
    """Return the program without latents for each row, and how each of those went."""
    graph = program.graph
    outputs = program.outputs
    if not program.unknowns.per_row:
        return program, {}
    with_reward, scoring = outputs.per_row
    sites = dict(outputs.sites)
    forms = dict(program.forms)
    finer = {}
    ways: dict[str, str] = {}
    read = {
        name: _ancestors(program, with_reward, site.log_prob)
        for name, site in sites.items()
        if name not in program.unknowns.shared
    }
    for group in linked(read):
        names = sorted(group - read.keys())
        readers = {name: sites[name] for name in sorted(group & read.keys())}
        integral = _Integral(program, with_reward, names)
        way, log_prob = integral.likelihood(readers, finer=1)
        ways |= {name: "summed" if name in integral.discrete else way for name in names}
        if way in ("quadrature", AT_PEAKS):
            _, on_more_nodes = integral.likelihood(readers, finer=2)
            finer[next(iter(readers))] = (log_prob, on_more_nodes)
        share = graph.extend(functools.partial(_share, len(readers)), [log_prob])
        for name, site in readers.items():
            supported = site.supported
            if integral.reaches(supported):  # the density is 0 wherever that fails
                supported = graph.extend(lambda known: jnp.array(True), [])
            sites[name] = SiteArrays(
                value=site.value,
                log_prob=share,
                supported=supported,
                params={},
                residual=None,
                log_det=(),
                weight=None,
            )
            forms[name] = forms[name]._replace(altered=Altered.PER_ROW)
    value = outputs.value
    unscorable = program.unscorable
    if value is not None and (names := _ancestors(program, scoring, value)):
        try:
            value = _Integral(program, scoring, names).expectation(value)
        except ContractError as error:
            value = None
            unscorable = f"{error} Or compute the value from shared latents alone."
    program = program._replace(
        outputs=outputs._replace(sites=sites, value=value, finer=finer),
        forms={name: form for name, form in forms.items() if name in sites},
        unscorable=unscorable,
    )
    return program, ways


def _share(count: int, known: Known) -> Array | float:
    """Give each of the sites that are integrated together an equal share of their density."""
    return sum(known.values()) / count


def _ancestors(program: Program, latents: dict[str, RowLatent], wanted: Variables) -> list[str]:
    """Return the row's latents that `wanted` reads, and those that their priors read."""
    graph = program.graph
    inputs = program.graph.inputs[0].per_row
    found: list[str] = []
    while True:
        read = graph.needed((wanted, [latents[name].log_density for name in found]))[1]
        if (more := [name for name in latents if inputs[name] in read]) == found:
            return found
        found = more


class _Integral:
    """Sums and integrals over some of a row's latents."""

    def __init__(self, program: Program, latents: dict[str, RowLatent], names: list[str]) -> None:
        self._graph = program.graph
        self._forms = program.forms
        self._latents = {name: latents[name] for name in names}
        self._inputs = {name: program.graph.inputs[0].per_row[name] for name in names}
        found = {name: program.unknowns.per_row[name] for name in names}
        self.discrete = {n: x for n, x in found.items() if x.bounds is not None}
        self._shapes = {n: x.free_shape for n, x in found.items() if x.bounds is None}
        self._dim = packed_size(self._shapes)
        self._reached = self._graph.reached(self._inputs)
        self._values = {name: latents[name].terms.value for name in self._shapes}
        self._priors = [latent.log_density for latent in self._latents.values()]
        self._typical = {name: latents[name].typical for name in self._shapes}

    @functools.cached_property
    def _labels(self) -> list[Label]:
        return label_graph(self._graph, self._values)

    def reaches(self, variable: int) -> bool:
        """Tell whether a variable depends on any of the latents."""
        return variable in self._reached

    def likelihood(self, readers: dict[str, SiteArrays], finer: int) -> tuple[str, int]:
        """Return how the sites' joint log density is found, and its variable."""
        terms = [*self._priors, *(site.log_prob for site in readers.values())]
        supported = [site.supported for site in readers.values() if self.reaches(site.supported)]
        formula = self._formula(readers) if self._dim else None
        peaks = formula is None and self._dim == 1 and self._may_have_peaks(readers)

        def log_joint(known: Known) -> Array:
            densities, inside = self._graph.run((terms, supported), known)
            total = sum(density.sum() for density in densities)
            return jnp.where(jnp.array(inside).all(), total, -jnp.inf)

        def log_integral(known: Known) -> Array:
            if formula is not None:
                return formula(log_joint, known)
            log_weights, densities = self._on_nodes(log_joint, log_joint, known, finer, peaks)
            return logsumexp(log_weights + densities)

        def marginal(known: Known) -> Array:
            cases = self._cases(on_nodes=formula is None)
            possible = jnp.array(True)
            if self.discrete:  # an impossible case has no gradient, so the likeliest stands in
                trial = self._each(log_integral, jax.lax.stop_gradient(known), cases)
                possible = trial > -jnp.inf
                likeliest = cases[jnp.where(possible, trial, -jnp.inf).argmax()]
                cases = jnp.where(possible[:, None], cases, likeliest)
            each = self._each(log_integral, known, cases)
            found: Array = logsumexp(jnp.where(possible, each, -jnp.inf))
            return found

        way = "quadrature" if self._dim and formula is None else "conjugacy"
        return AT_PEAKS if peaks else way, self._appended(marginal, (terms, supported))

    def expectation(self, value: int) -> int:
        """Return the variable of a value's expectation under the latents' prior."""
        means = {self._values[name]: self._latents[name].mean for name in self._shapes}
        chances = [self._latents[name].log_density for name in self.discrete]
        linear = self._labels[value].affine and not any(
            self._labels[v].sites for v in jax.tree.leaves((means, chances))
        )

        nodes = self._graph.needed(value)[0]
        jumps = any(rule_of(n).jumps and self._labels[n.outputs[0]].sites for n in nodes)
        finer = _ACROSS_A_JUMP.get(self._dim, 2) if jumps else 1

        def log_prior(known: Known, terms: list[int] = self._priors) -> Array:
            return sum(self._graph.run(terms, known), jnp.zeros(()))

        def weighed(known: Known) -> tuple[Array, Array]:
            if linear:
                at_mean = self._graph.run(value, known | self._graph.run(means, known))
                return log_prior(known, chances)[None], at_mean[None]
            log_weights, (density, values) = self._on_nodes(
                log_prior, lambda x: (log_prior(x), self._graph.run(value, x)), known, finer
            )
            return log_weights + density, values

        def mean(known: Known) -> Array:
            log_weights, values = self._each(weighed, known, self._cases(on_nodes=not linear))
            weights = jax.nn.softmax(log_weights.ravel())[:, None]
            return jnp.where(weights > 0, weights * values.reshape(len(weights), 1), 0.0).sum(0)

        return self._appended(mean, (value, self._priors, means))

    def _may_have_peaks(self, readers: dict[str, SiteArrays]) -> bool:
        """Tell whether a site is a mixture, or gets equal arguments from latents that lie apart."""
        labels = self._labels
        sites = [*readers, *self._shapes]
        if any(self._forms[name].facts.mixture for name in sites):
            return True
        signed = any(self._forms[name].signed for name in self._shapes)
        arguments = [site.params for site in readers.values()]
        for node in self._graph.needed(arguments)[0]:
            rule = rule_of(node)
            reached = [labels[v] for v in node.inputs if labels[v].sites]
            either_sign = [x for x in reached if not x.link and (signed or x.power is None)]
            if rule.folds and reached:
                return True
            if isinstance(rule, Power) and either_sign:
                exponent = rule.exponent_of(self._graph, node)
                if exponent is None or exponent >= 2:
                    return True
            if isinstance(rule, Product) and rule.divisor is None and len(either_sign) > 1:
                return True
        return False

    def _appended(self, function: Callable[[Known], Array], wanted: Variables) -> int:
        """Append a function of all that `wanted` needs beside the latents."""
        wanted = wanted, self._typical
        nodes = [n for n in self._graph.needed(wanted)[0] if self.reaches(n.outputs[0])]
        read = {*jax.tree.leaves(wanted), *(v for node in nodes for v in node.inputs)}
        variable: int = self._graph.extend(
            function, read - self._reached - set(self._graph.constants)
        )
        return variable

    def _each(self, function: Callable[[Known], _T], known: Known, cases: Array) -> _T:
        shapes = {self._inputs[name]: latent.shape for name, latent in self.discrete.items()}
        return jax.vmap(lambda case: function(known | unpack(case, shapes)))(cases)

    def _cases(self, on_nodes: bool) -> Array:
        """Return every combination of the discrete latents."""
        bounds = [x.bounds for x in self.discrete.values() for _ in range(math.prod(x.shape))]
        self._check_size([high - low + 1 for low, high in filter(None, bounds)], on_nodes)
        ranges = (np.arange(low, high + 1) for low, high in filter(None, bounds))
        return jnp.asarray(np.array(list(itertools.product(*ranges))))

    def _check_size(self, sizes: list[float], on_nodes: bool) -> None:
        if not np.isfinite(sizes).all():
            raise ContractError(
                f"Each row has a count of its own among {list(self.discrete)}, with no fixed "
                "upper limit, so it cannot be summed out. Give it one, as in a Categorical or a "
                "Binomial with a constant total_count, or write its marginal distribution."
            )
        if on_nodes and self._dim > quadrature.MAX_DIM:
            raise ContractError(
                f"Each row has {self._dim} continuous latents of its own in {list(self._shapes)}, "
                f"past the limit of {quadrature.MAX_DIM} for quadrature. Add them up into fewer, "
                f"or make them conjugate: up to {MAX_GAUSSIAN} Gaussians under Gaussian rewards, "
                "or one Beta, Gamma or Dirichlet site under its own likelihood."
            )
        terms = math.prod(sizes)
        if on_nodes and self._dim:
            terms *= quadrature.node_count(self._dim)
        if terms > MAX_TERMS:
            raise ContractError(
                f"Summing out {list(self._latents)} would take {terms:,.0f} terms for each row, "
                f"past the limit of {MAX_TERMS:,}. Give a row fewer latents or classes, or sum "
                "independent ones apart with dist.MixtureSameFamily."
            )

    def _at(self, known: Known, free: Array) -> Known:
        return known | {self._inputs[n]: x for n, x in unpack(free, self._shapes).items()}

    def _start(self, known: Known) -> tuple[Array, Array]:
        """Return the prior's centre and spread, with any latent that they read at 0."""
        found = self._graph.run(self._typical, self._at(known, jnp.zeros(self._dim)))
        return pack_typical(found, self._shapes)

    def _on_nodes(
        self,
        log_density: Callable[[Known], Array],
        function: Callable[[Known], _T],
        known: Known,
        finer: int,
        peaks: bool = False,
    ) -> tuple[Array, _T]:
        """Return the log weights of nodes that suit `log_density`, and `function` at each."""
        nodes = jnp.zeros((1, 0))
        log_weights = jnp.zeros(1)
        if self._dim:
            fixed = jax.lax.stop_gradient(known)
            rule = quadrature.nodes_at_peaks if peaks else quadrature.adapted_nodes
            nodes, log_weights = rule(
                lambda free: log_density(self._at(fixed, free)), *self._start(fixed), finer
            )
        return log_weights, jax.vmap(lambda free: function(self._at(known, free)))(nodes)

    def _formula(
        self, readers: dict[str, SiteArrays]
    ) -> Callable[[Callable[[Known], Array], Known], Array] | None:
        """Return the closed form that is proved for the continuous latents, if any."""
        labels = self._labels
        own = [self._latents[name].terms for name in self._shapes]
        beside: list[int | None] = [self._latents[name].log_density for name in self.discrete]
        beside += [
            v for site in readers.values() for v in (site.value, site.weight, site.supported)
        ]
        if any(labels[v].sites for v in jax.tree.leaves(beside)):
            return None
        gaussian = all(self._forms[name].real for name in self._shapes) and all(
            site.residual is not None
            and labels[site.residual].affine
            and not any(labels[term].sites for term in site.log_det)
            for site in (*own, *readers.values())
        )
        if gaussian and self._dim <= MAX_GAUSSIAN:
            return self._gaussian
        prior = self._forms[next(iter(self._shapes))].facts.counts
        if prior is None or len(own) > 1:
            return None
        if not all(self._adds_counts(name, site, prior) for name, site in readers.items()):
            return None
        if isinstance(prior, ScalarPrior):
            return functools.partial(self._pair, prior)
        return self._dirichlet

    def _adds_counts(self, name: str, site: SiteArrays, prior: CountPrior) -> bool:
        pair = self._forms[name].facts.pair
        if pair is None or pair.prior is not prior:
            return False
        labels = {key: self._labels[v] for key, v in site.params.items()}
        label = labels.pop(pair.argument)
        return label.is_conjugate(prior) and not any(other.sites for other in labels.values())

    # Each formula reads its posterior's parameters off the derivatives of the joint density.

    def _gaussian(self, log_joint: Callable[[Known], Array], known: Known) -> Array:
        def at(free: Array) -> Array:
            return log_joint(self._at(known, free))

        centre = jax.lax.stop_gradient(self._start(known)[0])
        root = inverse_root(-jax.hessian(at)(centre))
        mode = centre + transform(root, transform(root.T, jax.grad(at)(centre)))
        return at(mode) + jnp.sum(jnp.log(jnp.diag(root) * math.sqrt(2 * math.pi)))

    def _pair(self, prior: ScalarPrior, log_joint: Callable[[Known], Array], known: Known) -> Array:
        at = jnp.zeros(self._dim)
        if prior.takes_exposure:
            at = jax.lax.stop_gradient(self._start(known)[0])
        expanded = jax.value_and_grad(lambda free: log_joint(self._at(known, free)))
        (value, slope), (_, bend) = jax.jvp(expanded, (at,), (jnp.ones(self._dim),))
        return jnp.asarray(value) + prior.log_integral(slope, bend)

    def _dirichlet(self, log_joint: Callable[[Known], Array], known: Known) -> Array:
        ((name, variable),) = self._values.items()
        latent = self._latents[name]
        shape = self._graph.shapes[variable]

        def on_simplex(point: Array) -> Array:
            at = self._at(known, jnp.zeros(self._dim)) | {variable: point}
            prior = self._graph.run(latent.terms.log_prob, at).sum()
            return log_joint(at | {latent.log_density: prior})

        point = jnp.full(shape, 1 / shape[-1])
        value, slope = jax.value_and_grad(on_simplex)(point)
        counts = 1 + point * slope
        normaliser = gammaln(counts).sum() - gammaln(counts.sum(-1)).sum()
        found: Array = value + normaliser - (point * slope * jnp.log(point)).sum()
        return found
