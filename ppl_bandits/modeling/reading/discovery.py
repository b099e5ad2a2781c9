"""Finds a model's latents and parameters by tracing it at two numbers of rows."""

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpyro.distributions.transforms import biject_to

from ppl_bandits.families import supports
from ppl_bandits.modeling.reading import sites
from ppl_bandits.modeling.reading.signature import Caller, ContractError, Message, param_transform
from ppl_bandits.rounds import Rows
from ppl_bandits.tracing.footprint import check_fits
from ppl_bandits.tracing.graph import Graph, assign
from ppl_bandits.tracing.user_code import trace
from ppl_bandits.types import Columns, Floats, Numbers

MAX_DISCRETE = 1024
"""The most discrete numbers that rows may share. Each transition tries them one by one."""
_LEAST_BYTES = 48  # for each latent number, under the method that needs least


class Latent(NamedTuple):
    """A latent's shape, as sampled and in unconstrained space."""

    shape: tuple[int, ...]
    free_shape: tuple[int, ...]
    bounds: tuple[float, float] | None = None
    """For a discrete one, its lowest and highest value; infinite where the model computes one."""
    row_axis: int = 0
    """For one that each row has, the axis that grows with them."""


class Parameter(NamedTuple):
    """A `numpyro.param` site, which may hold a whole pytree."""

    structure: jax.tree_util.PyTreeDef
    first: list[Floats]
    """The unconstrained starting value of each leaf."""


class Unknowns(NamedTuple):
    """All of a model that is not observed."""

    shared: dict[str, Latent]
    per_row: dict[str, Latent]
    """Their shapes are those for one row."""
    params: dict[str, Parameter]

    def param_trees(self, leaves: Mapping[str, Iterable[Numbers]]) -> dict[str, object]:
        """Put each parameter's leaves back into its pytree."""
        return {n: jax.tree.unflatten(x.structure, leaves[n]) for n, x in self.params.items()}


class Seen(NamedTuple):
    """A sample site at some number of rows."""

    latent: Latent
    observed: bool
    event: tuple[int, ...]
    """The shape that one draw of its distribution ties together."""


class Survey(NamedTuple):
    """What one run of a model showed."""

    sites: dict[str, Seen]
    params: dict[str, list[tuple[int, ...]]]
    asked: list[Hashable]
    """The keys that it looked for in a dict of rewards."""
    deterministic: set[str]


class Watched(dict[Hashable, object]):
    """A dict of rewards that notes the keys that a model looks for."""

    def __init__(self, rewards: Mapping[Hashable, object], asked: list[Hashable]) -> None:
        super().__init__(rewards)
        self._asked = asked

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, key: object) -> object:
        self._asked.append(key)
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self._asked.append(key)
        return super().__contains__(key)

    def get(self, key: object, default: object = None) -> object:
        """Return a reward, if it is there."""
        self._asked.append(key)
        return super().get(key, default)


jax.tree_util.register_pytree_node(
    Watched, lambda watched: ((dict(watched),), None), lambda _, parts: next(iter(parts))
)


def shaped(tree: object, count: int) -> Any:
    """Return the shapes and types of `tree`, had it `count` rows."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape[1:]), x.dtype), tree)


def _stand_in(site: Message) -> Array:
    return sites.as_observed(site) if site["is_observed"] else sites.placeholder(site)


def survey(
    caller: Caller, rows: Rows, reward: object, count: int, asked: list[Hashable] | None = None
) -> Survey:
    """Run a model on `count` rows. `asked` is filled even if the model fails."""
    found = Survey({}, {}, [] if asked is None else asked, set())

    def run(rows: Rows, reward: object) -> None:
        reward = Watched(reward, found.asked) if isinstance(reward, dict) else reward
        for name, site in caller(rows, reward, _stand_in).items():
            if site["type"] == "param" and site.get("_control_flow_done"):
                raise ContractError(
                    f"The parameter {name!r} is declared inside scan or cond, where NumPyro "
                    "cannot set it. Call numpyro.param before that, and use the result inside."
                )
            if site["type"] == "param" and site["value"] is not None:
                found.params[name] = [np.shape(x) for x in jax.tree.leaves(site["value"])]
            if site["type"] == "deterministic":
                found.deterministic.add(name)
            if site["type"] == "sample":
                shape = sites.site_shape(site)
                support = site["fn"].support
                latent = Latent(
                    shape, shape, supports.bounds(support) if support.is_discrete else None
                )
                if not (site["is_observed"] or support.is_discrete):
                    latent = Latent(shape, tuple(biject_to(support).inverse_shape(shape)))
                event = tuple(sites.unwrapped(site["fn"]).event_shape)
                found.sites[name] = Seen(latent, site["is_observed"], event)

    with caller.reporting(rows, reward if jax.tree.leaves(reward) else None, count):
        trace(run, shaped(rows, count), shaped(reward, count))
    return found


def find_unknowns(caller: Caller, rows: Rows, reward: Columns, count: int) -> Unknowns:
    """Return the latents in order and the parameters, refusing those that cannot be carried."""
    many, one = (survey(caller, rows, reward, n) for n in (count, 1))
    if one.sites.keys() != many.sites.keys():
        raise ContractError(
            "The model's sites change with the number of rows. Replace the Python loop over "
            "rows by one vectorised numpyro.sample."
        )
    found = Unknowns({}, {}, _parameters(caller, rows, reward) if one.params else {})
    for name, shapes in one.params.items():
        if shapes != many.params.get(name):
            raise ContractError(
                f"The parameter {name!r} grows with the rows, so it would say nothing of a new "
                "one. Give it a prior with numpyro.sample, and it will be integrated out."
            )
    for name, (latent, observed, event) in one.sites.items():
        if observed:
            continue
        if name == "reward" or (isinstance(reward, dict) and name in reward):
            raise ContractError(
                f"The site {name!r} is never observed. Pass it the reward, as in "
                f"numpyro.sample({name!r}, ..., obs=reward), or rename it if it is a latent."
            )
        if latent.bounds is not None and event:
            raise ContractError(
                f"The latent {name!r} is a vector of counts that are tied together, which cannot "
                "be changed one at a time. Write it as separate Categorical or Binomial draws."
            )
        larger = many.sites[name]
        if latent.shape == larger.latent.shape:
            found.shared[name] = latent
            continue
        if name in one.asked:
            raise ContractError(
                f"The site {name!r} grows with the rows but is not observed: reward has only "
                f"{list(reward)}. Add that key."
            )
        axis = _row_axis(latent.shape, larger.latent.shape, count)
        if event != larger.event or axis is None:
            raise joint_over_rows(name)
        found.per_row[name] = latent._replace(row_axis=axis)
    if not found.shared:
        raise ContractError(
            "The model has no latent to learn that its rows share, so nothing would be uncertain "
            "and no arm explored. Give the arms' effects a prior with numpyro.sample."
        )
    shared = {name: latent.shape for name, latent in found.shared.items()}
    check_fits(_LEAST_BYTES * sum(map(math.prod, shared.values())), shared)
    discrete = sum(math.prod(x.shape) for x in found.shared.values() if x.bounds is not None)
    if discrete > MAX_DISCRETE:
        raise ContractError(
            f"The model has {discrete:,} discrete latents, past the limit of {MAX_DISCRETE:,}. "
            "Sum them out with dist.MixtureSameFamily, or use a continuous prior such as the "
            "horseshoe."
        )
    return found


def joint_over_rows(name: str) -> ContractError:
    """Return the error for one distribution that spans all the rows."""
    return ContractError(
        f"The model couples its rows: {name!r} is one joint distribution over all of them, as in "
        "a marginal Gaussian process. Sample the function as a latent of fixed size instead, and "
        "let each row read it: f ~ MultivariateNormal over the arms or a grid, and then "
        "Normal(f[arm], noise). pb.models.gaussian_process and hilbert_gp are written that way."
    )


def _row_axis(one: tuple[int, ...], many: tuple[int, ...], count: int) -> int | None:
    """Return the axis along which a shape for one row grows to that for `count`, if any."""
    axes = (a for a, size in enumerate(one) if size == 1)
    return next((a for a in axes if many == (*one[:a], count, *one[a + 1 :])), None)


def _parameters(caller: Caller, rows: Rows, reward: object) -> dict[str, Parameter]:
    def starts(rows: Rows, reward: object) -> dict[str, object]:
        return {
            name: jax.tree.map(param_transform(site).inv, site["value"])
            for name, site in caller(rows, reward, _stand_in).items()
            if site["type"] == "param" and site["value"] is not None
        }

    # No row of the call's may show in the start, which has to be the same on every reading.
    ones = jax.tree.map(lambda x: np.ones((1, *x.shape[1:]), x.dtype), (rows, reward))
    with caller.reporting(rows, reward):
        graph = Graph(starts, *ones)
    found = {}
    for name, tree in graph.run(graph.outputs, assign(graph.inputs, ones)).items():
        leaves, structure = jax.tree.flatten(tree)
        found[name] = Parameter(structure, [np.array(x, float) for x in leaves])
        if not all(np.isfinite(x).all() for x in found[name].first):
            raise ContractError(
                f"The parameter {name!r} starts outside its constraint, or on its edge. Give it "
                "an initial value strictly inside."
            )
    return found
