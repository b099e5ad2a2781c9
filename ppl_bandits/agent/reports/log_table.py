"""Puts what has been read of the decisions together as a `Log`. That takes no model, and no JAX."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ppl_bandits.agent.reports.log_parts import Part, Reading
from ppl_bandits.agent.state.packed_rows import Layout
from ppl_bandits.agent.store import pages
from ppl_bandits.inputs.levels import Categories
from ppl_bandits.logs.log import Log, Offers, unit_rows
from ppl_bandits.logs.slates import Slates
from ppl_bandits.system import trees
from ppl_bandits.types import Booleans, Columns, Floats, HostArray, Integers, Name


class Legend(NamedTuple):
    """What the words of an experiment's decisions stand for."""

    names: list[Name]
    features: Columns | None
    """Both by slot, as in `ArmTable`."""
    categories: Categories
    """With the levels of the open columns."""
    columns: Mapping[str, list[Name]]
    layout: Layout | None
    """None until the experiment has met its inputs."""
    whole_slates: bool
    default_reward: bytes
    """Empty if there is no window."""
    has_holdout: bool
    dated: bool


class _Table(NamedTuple):
    """The columns of a log. Those that it has no use for are None."""

    id: HostArray
    arm: Integers
    context: Columns | None
    features: Columns | None
    reward: Columns
    pool: Integers
    held_out: Booleans
    propensity: Floats
    time: Floats
    chances: Floats | None
    in_slates: "_InSlates | None"


class _InSlates(NamedTuple):
    """Where rows stand in their slates."""

    position: Integers
    size: Integers
    is_first: Booleans
    """Whether no earlier row of the slate counts."""


def as_log(reading: Reading, legend: Legend, site: str | None) -> Log:
    """Return the closed decisions, in the order in which they were made. It uses up the reading."""
    arms = list(dict.fromkeys(legend.names))
    layout = legend.layout
    if not reading.parts or layout is None:
        return _without_rows(arms)
    number = {name: place for place, name in enumerate(arms)}
    code = np.array([number[name] for name in legend.names])
    places = pages.places_by_step([part.counted for part in reading.parts])
    table = pages.gathered(_tables(reading.parts, layout, legend.default_reward, code), places)

    reward = table.reward
    parts = None
    if isinstance(reward, dict) and (site or "reward") in reward:
        parts = reward
        reward = reward[site or "reward"]
    elif isinstance(reward, dict) and site is not None:
        raise ValueError(f"The model has no reward {site!r}. Pass reward= one of {list(reward)}.")
    if any(x.ndim > 1 for x in trees.leaves(reward)):
        raise ValueError("A log has one number as each reward, but this model has several.")
    inputs = {"context": table.context, "features": table.features}
    tables = {name for name, x in inputs.items() if isinstance(x, dict)}
    context, features = (_as_they_came(name, x, legend) for name, x in inputs.items())
    # With a window, time alone says which decisions are open.
    waiting = 0 if legend.default_reward else reading.waiting
    known = not np.isnan(table.propensity).any()
    position = None
    slates = None
    if table.in_slates is not None:
        position, size, is_first = table.in_slates
        varied = np.ptp(size) > 0 or reading.has_empty
        solved = bool(varied and known and reading.sizes_were_drawn)
        whole = legend.whole_slates
        slates = Slates(is_first.cumsum() - 1, size, stated=True, whole=whole, solved=solved)
    return Log(
        arms=arms,
        categories=legend.categories,
        _batch=unit_rows(table.arm, context, features, reward),
        _offers=reading.pools.offers(table.pool, layout, legend.features, code),
        _propensity=table.propensity if known else None,
        _time=None if np.isnan(table.time).any() else table.time,
        _dated=legend.dated,
        _extra={"holdout": table.held_out} if legend.has_holdout else {},
        _order_lost=not tables <= legend.columns.keys(),
        _position=position,
        _slates=slates,
        _chances=table.chances,
        _unanswered=waiting / (waiting + len(table.arm)),
        _roster=list(legend.names),
        _parts=parts,
        _ids=table.id,
    )


def _without_rows(arms: list[Name]) -> Log:
    nothing = np.zeros(0, int)
    rows = unit_rows(nothing, None, None, np.zeros(0))
    return Log(arms, {}, rows, Offers.of(nothing, [np.arange(len(arms))]), np.zeros(0), None, False)


def _as_they_came(name: str, inputs: Columns | None, legend: Legend) -> Columns | None:
    """Put the columns of the context or of the features in the order of their first coming."""
    if not isinstance(inputs, dict):
        return inputs
    first = {column: inputs[column] for column in legend.columns.get(name, ()) if column in inputs}
    return first | inputs


def _tables(parts: list[Part], layout: Layout, default: bytes, code: Integers) -> Iterator[_Table]:
    """Yield the columns of each part, and take it off the list so that its memory is free."""
    has_slates = any(part.size.max() > 1 for part in parts)
    widths = [None if part.chances is None else part.chances.shape[1] for part in parts]
    width = None if None in widths else max(filter(None, widths))
    parts.reverse()
    while parts:
        counted, id, size, held_out, pool, own_chances = parts.pop()
        slot, propensity, context, features = layout.row.unpack(counted.words, counted.kinds)
        chances = None
        if width is not None and own_chances is not None:
            chances = np.zeros((len(slot), width))
            chances[:, : own_chances.shape[1]] = own_chances
        in_slates = None
        if has_slates:
            in_slates = _InSlates(counted.position, size, np.diff(counted.owner, prepend=-1) > 0)
        yield _Table(
            id=id,
            arm=code[slot],
            context=context,
            features=features,
            reward=layout.reward.unpack(counted.rewards(layout, default).view(np.uint64)),
            pool=pool,
            held_out=held_out,
            propensity=propensity,
            time=counted.time,
            chances=chances,
            in_slates=in_slates,
        )
