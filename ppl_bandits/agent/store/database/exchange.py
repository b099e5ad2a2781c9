"""The one errand on which a call goes to its database: it writes, and brings back all that is new.

`carry_out` runs the statements one at a time. PostgreSQL has the same ones in a procedure, so that
they take one round trip.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

Cells = Mapping[str, Any]
RawRow = Sequence[Any]


class Head(NamedTuple):
    """An experiment's row, which every write passes through."""

    turn: int
    version: int
    revision: int
    """The version of the shared snapshot, and that of its last change of arms, inputs or policy."""
    learnt_to: int
    """That snapshot has learnt what had closed by this turn."""
    last_closed: int
    last_past: int
    last_owed: int
    """The last turns that closed a decision, brought past rows, and had a worker learn alone."""
    last_level: int
    paused: str | None
    decisions: int
    pending: int
    on_time: int
    late: int
    amended: int
    deadline: float | None
    """No open decision's window ends before this."""
    now: float | None
    dated: int | None
    leap: float | None
    period: int
    overspent: float
    survey: bytes | None


class Order(NamedTuple):
    """What to do in an exchange."""

    experiment: int
    name: str
    known_version: int
    since: int
    most: int
    """It brings up to so many decisions that closed after `since`, if the version is still that."""
    keys: Sequence[Cells] = ()
    """The decisions to look up. Nothing is written if one is found."""
    rise: int = 0
    """How far the turn rises, or 0 to write nothing."""
    known_revision: int = 0
    least_turn: int = 0
    known_turn: int | None = None
    """Nothing is written unless the revision is still that, and any turn too. A turn below the
    least shows that a backup has been restored."""
    renamed: Sequence[Cells] = ()
    added: Sequence[Cells] = ()
    answered: Sequence[Cells] = ()
    close_by: float | None = None
    closes: bool = False
    owes: bool = False
    first_deadline: float | None = None
    more_decisions: int = 0
    more_pending: int = 0
    more_on_time: int = 0
    more_late: int = 0
    more_amended: int = 0
    own_now: float | None = None
    own_dated: int | None = None
    own_leap: float | None = None
    sets_clock: bool = False
    """Whether the shared clock takes `own_now` even if that is earlier."""
    own_period: int | None = None
    more_overspent: float = 0.0
    own_survey: bytes | None = None


class Reply(NamedTuple):
    """What an exchange brings back."""

    head: Head | None
    """None if there is no such experiment."""
    found: Sequence[RawRow] = ()
    written: bool = False
    ended: int = 0
    intact: bool = True
    """Whether the turn `since` is still part of the experiment's history."""
    closed: Sequence[RawRow] = ()
    """Those that the order's own answers closed are left out."""


RECORD = (
    "id, step, time, size, rows, kinds, tally, held_out, charged, events, retracted, closed_in, "
    "reward, late"
)
"""The columns of a decision in a `Reply`."""
HEAD_COLUMNS = ", ".join(Head._fields)
_OWN = "experiment = :experiment"
# The sum keeps a planner off the index by stage, which it may prefer while the table is young.
_KEYED = "key = :own_key AND experiment + 0 = :experiment"
_DECISION = f"{_KEYED} AND step = :own_step"
_ADDED = (
    "key deadline slots id step time size kinds rows offered_arms offered_features tally held_out "
    "charged plain_id plain_plays plain_context plain_rewards"
).split()

FIND = f"SELECT {RECORD} FROM ppl_bandits_decisions WHERE {_KEYED}"
HEAD = f"""
SELECT {HEAD_COLUMNS} FROM ppl_bandits_experiments WHERE number = :experiment AND name = :name"""
RENAME = f"UPDATE ppl_bandits_decisions SET key = :key, id = :id WHERE {_DECISION}"
ADD = f"""
INSERT INTO ppl_bandits_decisions (experiment, late, {", ".join(_ADDED)})
VALUES (:experiment, false, {", ".join(f":{column}" for column in _ADDED)})
ON CONFLICT (key, experiment) DO NOTHING"""
ANSWER = f"""
UPDATE ppl_bandits_decisions SET
    reward = :reward, late = :late, events = :events, slots = :slots,
    plain_rewards = :plain_rewards,
    closed_in = coalesce(closed_in, CASE WHEN :closed THEN :new_turn END)
WHERE {_DECISION} AND rows = :rows AND late = :was_late AND events = :was_events
    AND (closed_in IS NOT NULL) = :was_closed
    AND (reward = :was_reward OR (reward IS NULL AND :was_unanswered))"""
CLOSE = f"""
UPDATE ppl_bandits_decisions SET closed_in = :new_turn
WHERE {_OWN} AND closed_in IS NULL AND deadline <= :close_by"""
_COUNTS = """
    turn = :new_turn,
    last_closed = CASE WHEN :closes OR :ended > 0 THEN :new_turn ELSE last_closed END,
    last_owed = CASE WHEN :owes AND (:closes OR :ended > 0) THEN :new_turn ELSE last_owed END,
    decisions = decisions + :more_decisions,
    pending = pending + :more_pending - :ended,
    on_time = on_time + :more_on_time,
    late = late + :more_late,
    amended = amended + :more_amended"""
_CLOCK_AND_BOOKS = f"""
    deadline = CASE
        WHEN :recounts THEN
            (SELECT min(deadline) FROM ppl_bandits_decisions WHERE {_OWN} AND closed_in IS NULL)
        WHEN deadline IS NULL OR :first_deadline < deadline THEN :first_deadline
        ELSE deadline END,
    now = CASE WHEN :sets_clock OR now IS NULL OR :own_now > now THEN :own_now ELSE now END,
    dated = coalesce(dated, :own_dated),
    leap = CASE WHEN :tells_clock THEN :own_leap ELSE leap END,
    period = CASE WHEN :own_period > period THEN :own_period ELSE period END,
    overspent = CASE
        WHEN :own_period > period THEN :more_overspent
        WHEN :own_period = period THEN overspent + :more_overspent
        ELSE overspent END,
    survey = CASE WHEN :own_period >= period THEN :own_survey ELSE survey END"""
ADVANCE = f"UPDATE ppl_bandits_experiments SET {_COUNTS} WHERE number = :experiment"
ADVANCE_FULLY = f"""
UPDATE ppl_bandits_experiments SET {_COUNTS}, {_CLOCK_AND_BOOKS} WHERE number = :experiment"""
"""It takes several times as long, so it is only for an order that needs it."""
HOLDS = f"""(
    EXISTS (SELECT 1 FROM ppl_bandits_decisions WHERE {_OWN} AND closed_in = :since)
    OR EXISTS (SELECT 1 FROM ppl_bandits_past WHERE {_OWN} AND closed_in = :since))"""
"""Whether something closed in the turn `since`."""
CLOSED = f"""
SELECT {RECORD} FROM ppl_bandits_decisions
WHERE {_OWN} AND closed_in > :since AND closed_in <= :until
ORDER BY closed_in LIMIT :most"""


def values_of(order: Order) -> dict[str, Any]:
    """Return the parameters that an order gives the statements."""
    values = order._asdict()
    values["recounts"] = order.close_by is not None
    values["tells_clock"] = order.own_now is not None
    needs = order.close_by, order.own_now, order.first_deadline, order.own_period
    values["fully"] = needs != (None, None, None, None)
    return values


class Session(Protocol):
    """Runs statements with parameters such as `:name`, on one connection."""

    def rows(self, statement: str, values: Cells) -> Sequence[RawRow]:
        """Return the rows that a statement gives."""

    def change(self, statement: str, each: Sequence[Cells]) -> int:
        """Run a statement for each set of values, and return how many rows it changed."""

    def begin(self, experiment: int) -> None:
        """Start a transaction in which nobody else changes the experiment's row."""

    def end(self, *, keep: bool) -> None:
        """Commit it, or roll it back."""


def carry_out(session: Session, order: Order) -> Reply:
    """Do what an order says."""
    values = values_of(order)
    own = {"experiment": order.experiment}
    # The head is read after these, so it knows every arm and level that they have.
    found = [row for key in order.keys for row in session.rows(FIND, {**own, **key})]
    if order.rise:
        session.begin(order.experiment)
    heads = session.rows(HEAD, values)
    if not heads:
        return Reply(None)
    head = Head._make(heads[0])
    until = head.last_closed
    ended = None
    if order.rise:
        as_known = order.known_revision == head.revision and order.known_turn in (None, head.turn)
        if as_known and head.turn >= order.least_turn and not found:
            own["new_turn"] = values["new_turn"] = head.turn + order.rise
            ended = _write(session, order, own)
        if ended is not None:
            values["ended"] = ended
            session.change(ADVANCE_FULLY if values["fully"] else ADVANCE, [values])
            head = Head._make(session.rows(HEAD, values)[0])  # which is quicker than RETURNING
            until = head.last_closed if ended else until
    intact = True
    closed: Sequence[RawRow] = ()
    if head.version == order.known_version:  # or else the worker starts from the new snapshot
        if order.since not in (head.learnt_to, until):
            intact = bool(session.rows(f"SELECT {HOLDS}", values)[0][0])
        if until > order.since:
            closed = session.rows(CLOSED, values | {"until": until})
    if order.rise:
        session.end(keep=ended is not None)
    return Reply(head, found, ended is not None, ended or 0, intact, closed)


def _write(session: Session, order: Order, own: Cells) -> int | None:
    """Return how many windows have closed, or None if a decision was not as the order expects."""
    changes = (RENAME, order.renamed), (ADD, order.added), (ANSWER, order.answered)
    for statement, each in changes:
        if each and session.change(statement, [{**own, **cells} for cells in each]) != len(each):
            return None
    if order.close_by is None:
        return 0
    return session.change(CLOSE, [{**own, "close_by": order.close_by}])
