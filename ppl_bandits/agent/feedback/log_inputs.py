"""Puts a log's inputs in the columns and the codes that an agent knows."""

import warnings
from typing import Any

import numpy as np

from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.fitting.data import logged_reward
from ppl_bandits.inputs.arrays import side_by_side
from ppl_bandits.inputs.columns import decode, encode
from ppl_bandits.inputs.levels import Categories, Draft, Levels, Settled, is_missing, level_counts
from ppl_bandits.inputs.names import as_written
from ppl_bandits.logs.cells import tidy
from ppl_bandits.logs.log import Log, check_positions_read
from ppl_bandits.modeling.reading.signature import parameters
from ppl_bandits.numerics.batching import take
from ppl_bandits.policies.learner import ModelPolicy, takes_slates
from ppl_bandits.rounds import Rows
from ppl_bandits.rounds.slates import filled
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import Columns, HostArray, Name

_LOOKED_AT = 16  # of an open column's levels, to tell what kind they are


def takes_from_log(snapshot: Snapshot, name: str) -> bool:
    """Tell whether the agent needs a log's "context" or "features"."""
    if name == "features" and snapshot.setup.arms.features is not None:
        return False
    if snapshot.program is not None:
        return getattr(snapshot.program.example.rows, name) is not None
    policy = snapshot.setup.policy
    return isinstance(policy, ModelPolicy) and name in parameters(policy.model)


def log_inputs(
    snapshot: Snapshot, log: Log, features: Columns | None, categories: Categories
) -> tuple[Columns | None, Columns | None]:
    """Return the log's context, and `features` from it, as far as the agent needs them.

    Levels that the agent has not met are added to `categories`.
    """
    if isinstance(policy := snapshot.setup.policy, ModelPolicy):
        check_positions_read(log, parameters(policy.model))
    context, features = (
        _recoded(snapshot, log, name, inputs, categories)
        if takes_from_log(snapshot, name)
        else None
        for name, inputs in (("context", log._batch.rows.context), ("features", features))
    )
    return context, features


def log_reward(snapshot: Snapshot, log: Log, rows: Rows, categories: Draft) -> Columns:
    """Return the log's reward, with all its parts if the agent's model takes them."""
    policy = snapshot.setup.policy
    arms = snapshot.setup.arms
    reward: Columns = log._batch.reward
    if not isinstance(policy, ModelPolicy):
        return reward
    first = take(rows, slice(1))
    if arms.features is not None:
        first = first._replace(features=take(arms.features, first.arm))
    if takes_slates(policy) and log._position is not None:
        first = filled(first, int(log._position.max()) + 1)
    sizes = {column: categories.size(column) for column, x in categories.items() if x.open}
    counts = level_counts(categories, sizes)
    return logged_reward(policy.model, log, first, arms.places, counts)


def _recoded(
    snapshot: Snapshot, log: Log, name: str, inputs: Columns | None, categories: Categories
) -> Columns | None:
    program = snapshot.program
    wanted: Columns | None = getattr(program.example.rows, name) if program else None
    values = decode(name, inputs, log.categories)
    if not isinstance(values, dict):
        return None if values is None else _column(log, name, name, values, categories)
    if isinstance(wanted, np.ndarray):  # the agent took the columns as one array
        columns = [values[column] for column in getattr(log._batch.rows, name)]
        if len(columns) == 1 and wanted.ndim == 1:
            return _column(log, name, name, columns[0], categories)
        if log._order_lost and len(columns) > 1:
            warnings.warn(
                f"The log's agent was saved without the order of its columns, so {name} is taken "
                f"as {list(values)}. For another order, pass log.to_frame() to read_log with "
                f"{name}=[...].",
                stacklevel=2,
            )
        if name not in categories:
            columns = [encode(name, column, categories) for column in columns]
            return np.moveaxis(side_by_side(name, columns), 1, -1)
        return _column(log, name, name, np.stack(columns, -1), categories)
    return {
        column: _column(log, name, column, x, categories)
        for column, x in values.items()
        if wanted is None or column in wanted
    }


def _column(
    log: Log, name: str, column: Name, values: HostArray, categories: Categories
) -> HostArray:
    if column not in categories and column in log.categories:
        levels = Levels.of(column, log.categories[column])
        amounts = _as_amounts(levels, values) if isinstance(categories, Settled) else None
        if amounts is None:
            categories[column] = Levels(open=True) if levels.open else levels
        else:
            values = amounts
    if column in categories:
        codes, met = pd.factorize(values.ravel(), use_na_sentinel=False)
        levels = categories[column]
        match = _as_open_levels if levels.open else _as_closed_levels
        names = match(met.tolist(), levels, read_as_numbers=column not in log.categories)
        values = np.array(names, object)[codes].reshape(values.shape)
    encoded: HostArray = encode(name, {column: values}, categories)[column]
    return encoded


def _as_closed_levels(written: list[Any], levels: Levels, *, read_as_numbers: bool) -> list[Any]:
    places = levels.codes.find_written(written)
    if read_as_numbers:
        pairs = zip(written, places, strict=True)
        places = [_as_truth(x, levels) if at < 0 else at for x, at in pairs]
    return [x if at < 0 else levels[at] for x, at in zip(written, places, strict=True)]


def _as_open_levels(written: list[Any], levels: Levels, *, read_as_numbers: bool) -> list[Any]:
    """Undo a file's turning of "7" into 7, or of 7 into "7", without a pass over all the levels."""
    few = Levels(levels[:_LOOKED_AT])
    textual = {isinstance(level, str) for level in few if level is not None}
    own = set(written)

    def level_of(cell: Any) -> Any:
        if is_missing(cell) or cell in levels.codes:
            return cell
        if isinstance(cell, str):
            other = as_written(cell)
            if isinstance(other, str) or str(other) != cell:  # "007" is not 7
                return cell
        else:
            cell = int(cell) if cell % 1 == 0 else cell
            if read_as_numbers and (place := _as_truth(cell, few)) >= 0:
                return few[place]
            other = str(cell)
        like_the_rest = textual == {isinstance(other, str)}
        return other if other not in own and (like_the_rest or other in levels.codes) else cell

    return list(map(level_of, written))


def _as_amounts(levels: Levels, values: HostArray) -> Any:
    """Return a log's levels for an agent that has had the column as numbers, if they are such."""
    if not any(isinstance(level, str) for level in levels):
        if levels.open:
            return values
        return pd.Categorical(values, levels) if values.ndim == 1 else None
    # In a log with nothing but "no", that may have been a name.
    return np.zeros(values.shape, int) if all(tidy(x) == "0" for x in levels) else None


def _as_truth(number: object, levels: Levels) -> int:
    """Return the place of the one level, such as "yes", that a log has read as this number."""
    places = [place for place, level in enumerate(levels) if tidy(level) == str(number)]
    return places[0] if len(places) == 1 else -1
