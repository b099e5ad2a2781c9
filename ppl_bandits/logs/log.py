"""A log of decisions with their rewards."""

import dataclasses
import json
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from numpy.typing import NDArray

from ppl_bandits.inputs.columns import decode
from ppl_bandits.inputs.containers import unwrapped
from ppl_bandits.inputs.labels import BY_POSITION, is_default, matching, reordering
from ppl_bandits.inputs.levels import Categories, Levels, sorted_levels
from ppl_bandits.inputs.names import Places, as_index, sorted_names
from ppl_bandits.logs.cells import is_number
from ppl_bandits.logs.levels import survive_as_text
from ppl_bandits.logs.notes import NOTES_COLUMN, Notes, SlateNotes
from ppl_bandits.logs.slates import SIZE_COLUMN, Slates
from ppl_bandits.logs.stray_rows import may_be_taken_for_stray
from ppl_bandits.rounds import Batch, Rows
from ppl_bandits.system import trees
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import Booleans, Columns, Floats, HostArray, Integers, Name, Numbers


@dataclasses.dataclass(frozen=True)
class Offers:
    """What was on offer in each row: one of some pools, which are padded to the same length."""

    pool: Integers
    """Each row's pool `[rows]`."""
    arm: Integers
    eligible: Booleans
    """Both `[pools, candidates]`. Padding repeats a pool's first arm."""
    features: Columns | None = None
    """`[pools, candidates, ...]`, if every candidate's are known."""

    @classmethod
    def of(
        cls,
        pool: npt.ArrayLike,
        pools: Sequence[Sequence[int] | Integers],
        features: Sequence[Columns | None] | None = None,
    ) -> "Offers":
        """Pad lists of arms, and of their features."""
        sizes = np.array([len(arms) for arms in pools])
        joined = None
        if features:
            joined = trees.mapped(lambda *parts: np.concatenate(parts), *features)
        return cls.of_runs(pool, sizes.cumsum() - sizes, sizes, np.concatenate(pools), joined)

    @classmethod
    def of_runs(
        cls,
        pool: npt.ArrayLike,
        starts: Integers,
        sizes: Integers,
        arms: Integers,
        features: Columns | None = None,
    ) -> "Offers":
        """Do the same for pools that are runs in one array of arms, and in one of features."""
        eligible = np.arange(sizes.max()) < sizes[:, None]
        index = starts[:, None] + np.arange(sizes.max()) * eligible
        return cls(np.asarray(pool), arms[index], eligible, trees.take(features, index))

    def with_features(self, by_arm: Columns | None) -> "Offers":
        """Give every candidate its arm's fixed features."""
        return dataclasses.replace(self, features=trees.take(by_arm, self.arm))

    def places(self, arm: Integers) -> Integers:
        """Return the place of each row's `arm` among its candidates, or -1 if it is not there."""
        # One number stands for each pair of a pool and an arm, so that one search finds all.
        stride = max(self.arm.max(), arm.max()) + 1
        keys = (np.arange(len(self.arm))[:, None] * stride + self.arm).ravel()
        wanted = self.pool * stride + arm
        if len(self.arm) * stride <= len(arm):  # a table of them all is small, and quicker
            table = np.full(len(self.arm) * stride, -1)
            table[keys[self.eligible.ravel()]] = self.eligible.nonzero()[1]
            return np.asarray(table.take(wanted))
        order = np.argsort(keys, kind="stable")
        found = order[np.searchsorted(keys[order], wanted).clip(max=len(keys) - 1)]
        return np.where(keys[found] == wanted, found % self.arm.shape[1], -1)

    @property
    def sizes(self) -> Integers:
        """How many arms were eligible in each row."""
        return np.asarray(self.eligible.sum(-1)[self.pool])


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Log:
    """Logged decisions, as from `read_log` or `Agent.log`.

    Attributes
    ----------
    arms
        The arms' names: in the agent's order, in that of `read_log`'s `arms`, or else sorted. Every
        per-arm array that goes with the log is in this order.
    categories
        The levels of each text column, in the order of the codes that a model gets. In an open
        column, None is the level of the missing cells.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> log = pb.read_log({"arm": ["b", "a", "b"], "reward": [1, 0, 0]})
    >>> log
    <Log of 3 rows and 2 arms>
    >>> log.arms
    ['a', 'b']
    """

    arms: list[Name]
    categories: Categories
    _batch: Batch
    _offers: Offers
    _propensity: Floats | None
    _time: Floats | None
    _dated: bool
    _labels: pd.Index | None = None
    """What the rows were called where they came from."""
    _extra: dict[str, object] = dataclasses.field(default_factory=dict)
    _order_lost: bool = False
    """Whether the input columns are sorted by name, for want of the order that they came in."""
    _trials: Floats | None = None
    """How many occasions each row stands for, if its reward is their total."""
    _position: Integers | None = None
    """Each row's position in its slate, from 0."""
    _chances: Floats | None = None
    """`[rows, candidates]`, as in `_offers`: the chance with which each could have been played."""
    _unanswered: float = 0.0
    """The share of the decisions that are left out, since they await a reward with no window."""
    _in_spans: bool = False
    """Whether the times were timedeltas, and so are known to be seconds."""
    _roster: list[Name] | None = None
    """The arm at each of a model's numbers, which has one twice if it was removed and came back."""
    _parts: dict[Hashable, Numbers] | None = None
    """All the parts of the reward, if the batch holds only the one that is judged."""
    _slates: Slates | None = None
    """Present wherever there are positions."""
    _unread_position: str | None = None
    """A column of the table that seems to hold positions, and that `read_log` was not told of."""
    _ids: HostArray | None = None
    """Those of an agent's decisions, as objects. A long list would keep the collector busy."""

    def __len__(self) -> int:
        return len(self._batch.weight)

    def __repr__(self) -> str:
        return f"<Log of {len(self):,} rows and {len(self.arms):,} arms>"

    def to_frame(self, *, chances: bool = False) -> pd.DataFrame:
        """Return a row for each decision: arm, reward, and what else is known of it.

        An array input becomes the columns `context_0`, `context_1` and so on. An input column
        that has the name of another gets the prefix `context_` or `features_`. Several rewards
        have a column each. If a CSV file would blur the arms' names, as it would "1" or "a" and
        "A", the column `arm_as_json` spells them out for `read_log`. Where the rows do not show
        the arms or a column's levels in their order, that decisions are still open, or what kind
        of slates they made, the column `log_as_json` does. Positions count from 0.

        Parameters
        ----------
        chances
            Whether to add the column `chances`, for `read_log(chances="chances")`. It holds as
            JSON the chance of every arm that the row could have played.

        Returns
        -------
        pandas.DataFrame
            The columns `arm` and `reward`, and where they apply `trials`, `position`,
            `slate_size`, `propensity`, `time`, `eligible` and the inputs.

        Examples
        --------
        >>> import ppl_bandits as pb
        >>> pb.read_log({"arm": ["b", "a"], "reward": [1, 0]}).to_frame()
          arm  reward
        0   b     1.0
        1   a     0.0
        """
        rows = self._batch.rows
        offers = self._offers
        names = np.array(self.arms, object)
        columns: dict[str, Any] = {}
        if self._ids is not None:
            columns["id"] = self._ids.tolist()  # from which pandas finds their type
        columns |= self._extra
        if "holdout" in columns and self._has_input("holdout"):
            # Nothing reads the agent's flag back, so the user's column keeps its name.
            columns["decision_holdout"] = columns.pop("holdout")
        if self._position is not None:
            columns["position"] = self._position
        if self._slates is not None and self._slates.stated and np.ptp(self._slates.size):
            columns[SIZE_COLUMN] = self._slates.size
        columns["arm"] = as_index(self.arms).take(np.asarray(rows.arm))
        if not survive_as_text(self.arms):
            spelled = np.array([json.dumps([name]) for name in self.arms], object)
            columns[exact_column("arm")] = spelled[rows.arm].tolist()
        if not isinstance(self._batch.reward, dict):
            columns["reward"] = self._batch.reward
        if self._trials is not None:
            columns["trials"] = self._trials.astype(np.int64)
        if self._propensity is not None:
            columns["propensity"] = self._propensity
        if chances:
            columns["chances"] = self._written_chances()
        if self._time is not None and self._dated:
            columns["time"] = pd.to_datetime(self._time, unit="s", utc=True).round("us")
        elif self._time is not None:
            columns["time"] = self._time
        if (offers.sizes < len(names)).any():
            pools = [names[a[e]].tolist() for a, e in zip(offers.arm, offers.eligible, strict=True)]
            columns["eligible"] = [pools[pool] for pool in offers.pool]
        if isinstance(self._batch.reward, dict):
            _add_columns(columns, "reward", self._batch.reward)
        unseen_levels: dict[str, Levels] = {}
        for name, inputs in (("context", rows.context), ("features", rows.features)):
            added = _add_columns(columns, name, decode(name, inputs, self.categories))
            for label, key in added.items():
                if key in self.categories and not _shows(columns[label], self.categories[key]):
                    unseen_levels[str(label)] = self.categories[key]
        roster = self._roster or self.arms
        played = [self.arms[place] for place in np.unique(rows.arm)]
        plain = roster == sorted_names(played) and not may_be_taken_for_stray(self.arms)
        slates = self._slate_notes()
        if len(self) and (unseen_levels or self._unanswered or slates or not plain):
            notes = Notes(roster, unseen_levels, self._unanswered, slates)
            columns[NOTES_COLUMN] = notes.column(len(self))
        return pd.DataFrame(columns)

    def _slate_notes(self) -> SlateNotes | None:
        slates = self._slates
        if slates is None or self._position is None:
            return None
        if not (slates.stated or slates.whole or slates.solved or self._position.all()):
            return None
        size = int(slates.size[0]) if slates.stated and not np.ptp(slates.size) else 0
        return SlateNotes(int(self._position.max()), size, slates.whole, slates.solved)

    def _has_input(self, name: str) -> bool:
        return any(isinstance(inputs, dict) and name in inputs for inputs in self._batch.rows)

    def _written_chances(self) -> list[str]:
        if self._chances is None:
            raise ValueError(
                "The log does not know the chances of the arms that were not played. An agent "
                "keeps them if it has propensities and at most 64 candidates. Leave chances out."
            )
        names = [str(name) for name in self.arms]
        offered = self._offers.arm[self._offers.pool].tolist()
        return [
            json.dumps({names[arm]: x for arm, x in zip(arms, row, strict=True) if x})
            for arms, row in zip(offered, self._chances.tolist(), strict=True)
        ]


def _add_columns(columns: dict[str, Any], name: str, arrays: Columns | None) -> dict[str, Hashable]:
    """Add a column for each number in a row of `arrays`, and return the array behind each."""
    added: dict[str, Hashable] = {}
    if arrays is None:
        return added
    named = arrays if isinstance(arrays, dict) else {name: arrays}
    for key, array in named.items():
        label = f"{name}_{key}" if key in columns else key
        parts = {label: array}
        if array.ndim > 1:
            flat = array.reshape(len(array), -1).T
            parts = {f"{label}_{place}": part for place, part in enumerate(flat)}
        columns |= parts
        added |= dict.fromkeys(parts, key)
    return added


def with_all_rewards(log: Log) -> pd.DataFrame:
    """Return `to_frame`, followed by the parts of the reward that it leaves out."""
    table = log.to_frame()
    others = {name: x for name, x in (log._parts or {}).items() if x is not log._batch.reward}
    if not others:
        return table
    columns: dict[Any, Any] = dict(table.items())
    _add_columns(columns, "reward", others)
    return pd.DataFrame(columns)


def _shows(cells: Any, levels: Levels) -> bool:
    """Tell whether `read_log` would find exactly these levels in a file of these cells."""
    if levels.ordered or levels != sorted_levels(set(cells)):
        return False
    names = [level for level in levels if level is not None]
    return survive_as_text(names) and not any(is_number(level, ".") for level in names)


def exact_column(arm: Hashable) -> str:
    """Name the column that spells out the names in the column `arm`."""
    return f"{arm}_as_json"


def scored_reward(log: Log) -> Floats:
    """Return the one number a row by which policies are judged."""
    reward: Columns = log._batch.reward
    if isinstance(reward, dict) and len(reward) > 1 and "reward" not in reward:
        raise ValueError(
            f"The log has the rewards {list(reward)}, but a policy is judged by one number. Pass "
            "reward= with one name to read_log or agent.log, or call one of the columns 'reward'."
        )
    if isinstance(reward, dict):
        reward = reward.get("reward", next(iter(reward.values())))
    return np.asarray(reward)


def check_log(log: object) -> None:
    """Raise unless `log` is a `Log` with rows."""
    if not isinstance(log, Log):
        raise ValueError(
            f"Pass the result of pb.read_log or agent.log(), not a {type(log).__name__}."
        )
    if not len(log):
        raise ValueError("The log has no rows. An agent logs a decision once it has its reward.")


def check_positions_read(log: Log, arguments: Collection[str]) -> None:
    """Raise if a model with these arguments would take every row for the first of its slate."""
    if log._unread_position is not None and ("position" in arguments or "slate" in arguments):
        raise ValueError(
            f"The model needs each row's position, but the table's column {log._unread_position!r} "
            f"was not read. Pass position={log._unread_position!r} to read_log, or if the column "
            "means something else, drop it."
        )


def of_single_occasions(log: Log, purpose: str) -> Log:
    """Return a log without its trials, or raise unless each row is one occasion."""
    if log._trials is None:
        return log
    if (several := log._trials != 1).any():
        raise ValueError(
            f"{purpose} needs a row for each occasion, but the log has totals, such as one of "
            f"{log._trials[several.argmax()]:,.0f} trials. A total shows neither how its rewards "
            "varied, nor whether the arm was drawn anew for each. Read the rows behind the totals, "
            "or compare the arms with pb.fit(model, log=log)."
        )
    return dataclasses.replace(log, _trials=None)


def as_numbered(log: Log) -> Log:
    """Return a log whose arms have the numbers that its agent's model knew them by.

    They differ from their places only after an arm has returned, which then has its last number.
    """
    if log._roster is None or len(log._roster) == len(log.arms):
        return log
    number = np.array(Places.of(log._roster).find(log.arms))
    rows = log._batch.rows
    return dataclasses.replace(
        log,
        arms=log._roster,
        _batch=log._batch._replace(rows=rows._replace(arm=number[rows.arm])),
        _offers=dataclasses.replace(log._offers, arm=number[log._offers.arm]),
    )


def row_order(name: str, rows: pd.Index, log: Log) -> slice | NDArray[np.intp]:
    """Match row labels to those of the log's table, or else to its positions."""
    wanted = pd.RangeIndex(len(log)) if log._labels is None else log._labels
    if (log._labels is None or is_default(rows)) and reordering(rows, wanted) is None:
        return slice(None)
    if log._labels is None and not rows.equals(wanted):
        raise ValueError(
            f"The rows of {name} are labelled 0, 1, 2, ... in another order, and the log has no "
            "labels to tell whether it shares that order. If they count the log's rows, pass "
            f".sort_index(). {BY_POSITION}"
        )
    order = matching(name, rows, "the log's table", wanted)
    return slice(None) if order is None else order


def in_log_order(log: Log, **given: object) -> dict[str, Any]:
    """Unwrap columns that describe a log's rows, and put those with labels in its order."""

    def ordered(name: str, column: object) -> object:
        if isinstance(column, pd.Series) and len(column) == len(log):
            return column.iloc[row_order(name, column.index, log)]
        return column

    return {name: ordered(name, unwrapped(name, column)) for name, column in given.items()}


def unit_rows(
    arm: Numbers, context: Columns | None, features: Columns | None, reward: Columns
) -> Batch:
    """Return a batch in which every row has weight 1."""
    return Batch(Rows(arm, context, features), reward, np.ones(len(arm)))
