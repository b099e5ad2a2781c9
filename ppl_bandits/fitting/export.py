"""Lays a posterior out in the container of whichever ArviZ is installed."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ppl_bandits.modeling.model import Model
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Batch
from ppl_bandits.system.lazy import xr
from ppl_bandits.system.threads import WARNING_FILTERS
from ppl_bandits.types import Columns, HostArray, Name, Numbers

_WEIGHT = (
    "How many times the row counts. A total over trials appears as evenly spread rewards that add "
    "up to it, which are not the rewards that were seen."
)


def latent_dims(model: Model, name: str) -> list[str]:
    """Name the axes of a latent or a deterministic site by their plates."""
    if name in model.shapes:
        shape = model.shapes[name]
        around = model.forms[name].plates
    else:
        shape = model.graph.shapes[model.deterministic[name]]
        around = model.plates[name]
    plates = {axis + len(shape): plate for plate, axis in around}
    taken = {*model.shapes, *model.deterministic, "chain", "draw"}
    return [
        plates[axis] if plates.get(axis, name) not in taken else f"{name}_dim_{axis}"
        for axis in range(len(shape))
    ]


def to_arviz(
    model: Model,
    latents: dict[str, HostArray],
    stats: Mapping[str, Numbers] | None,
    batch: Batch | None,
    arms: list[Name] | None,
    by_row: Mapping[str, Columns],
) -> Any:
    """Build the container from latents and statistics `[chains, draws, ...]`.

    `by_row` holds further groups, each laid out as a reward is, after a first axis of all draws.
    """
    lead = ("chain", "draw")
    posterior = xr.Dataset({n: ((*lead, *latent_dims(model, n)), x) for n, x in latents.items()})
    groups = {"posterior": posterior}
    if stats is not None:
        groups["sample_stats"] = xr.Dataset({name: (lead, x) for name, x in stats.items()})
    if batch is not None:
        rows, reward, weight = take(jax.device_get(batch), np.asarray(batch.weight) > 0)
        single = model.observed[0] if len(model.observed) == 1 else "reward"
        groups["observed_data"] = _table(reward if isinstance(reward, dict) else {single: reward})
        groups["constant_data"] = _table(rows._asdict())
        if (weight != 1).any():
            groups["constant_data"]["weight"] = "row", weight, {"description": _WEIGHT}
        for name, x in by_row.items():
            chains = posterior.sizes["chain"]
            split = jax.tree.map(lambda x, chains=chains: x.reshape(chains, -1, *x.shape[1:]), x)
            groups[name] = _table(split if isinstance(x, dict) else {single: split}, lead)
        if "log_likelihood" in groups:
            groups["log_likelihood"] = _for_each_site(
                groups["log_likelihood"], groups["observed_data"]
            )
    for name, group in groups.items():
        groups[name] = group.assign_coords({d: np.arange(n) for d, n in group.sizes.items()})
    if arms is not None and posterior.sizes.get("arm") == len(arms):
        groups["posterior"] = groups["posterior"].assign_coords(arm=arms)
    with WARNING_FILTERS, warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # 0.23 announces 1.0 once a day
        import arviz
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**groups)  # type: ignore[arg-type, unused-ignore]
    return xr.DataTree.from_dict(groups)


def _for_each_site(log_likelihood: xr.Dataset, observed: xr.Dataset) -> xr.Dataset:
    """Let a row's log likelihood be found under the name of each part of the reward.

    `loo` and `compare` want one variable, while `loo_pit` looks one up for each part. Coordinates
    serve both, and share the one array.
    """
    (whole,) = log_likelihood.data_vars.values()
    parts = {name: whole.variable for name in observed.data_vars if name != whole.name}
    return log_likelihood.assign_coords(parts)


def _table(columns: Mapping[str, Columns | None], lead: tuple[str, ...] = ()) -> xr.Dataset:
    named = {
        "_".join(str(part.key) for part in path).replace("/", "_"): x
        for path, x in jax.tree.leaves_with_path(columns)
    }
    return xr.Dataset(
        {
            n: ((*lead, "row", *(f"{n}_dim_{i}" for i in range(1, x.ndim - len(lead)))), x)
            for n, x in named.items()
        }
    )
