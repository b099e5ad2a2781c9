"""The statements beside an exchange. Each takes the experiment's number as the parameter `e`."""

import sqlalchemy as sa

from ppl_bandits.agent.store.database.exchange import Head
from ppl_bandits.agent.store.database.schema import decisions, experiments, levels, parts, past
from ppl_bandits.agent.store.sql.cells import RECORD_COLUMNS

VERSIONS_BELOW = 2**31  # so that their sum cannot overflow
_given = sa.bindparam
_D = decisions.c
_E = experiments.c
_P = past.c
_experiment = _E.number == _given("e")
_decisions = _D.experiment == _given("e")
_past = _P.experiment == _given("e")
_parts = parts.c.experiment == _given("e")
_numbered = _D.number.in_(_given("numbers", expanding=True))
_own_past = _P.number == _given("own_number")
_learnt = _D.closed_in <= _given("learnt_to")
_last_closed_first = _D.closed_in.desc(), _D.number.desc()

NAMES = sa.select(_E.name, _E.number).order_by(_E.number)
NAMED = sa.select(_E.number).where(_E.name == _given("wanted"))
JOIN = (
    experiments.update()
    .where(_E.name == _given("wanted"))
    .values(joined=_E.joined + 1)
    .returning(_E.number, _E.settings, _E.joined)
)
DESCRIPTION = sa.select(_E.settings, _E.policy).where(_experiment)
ROW = sa.select(experiments).where(_experiment)
DROP_VERDICT = (
    experiments.update().where(_experiment, _E.verdict == _given("own")).values(verdict=sa.null())
)
STANDING = sa.select(
    _E.version,
    _E.revision,
    _E.learnt_to,
    _E.forgot_to,
    sa.or_(
        _E.learnt_to == _given("since"),
        sa.exists().where(_decisions, _D.closed_in == _given("since")),
        sa.exists().where(_past, _P.closed_in == _given("since")),
    ).label("holds"),
).where(_experiment)
"""The versions, and whether the turn `since` is still part of the experiment's history."""
SET = experiments.update().where(_experiment)
NEXT_TURN = _E.turn + _given("rise", type_=sa.BigInteger)
TAKE_TURN = (
    experiments.update()
    .where(_experiment)
    .values(turn=NEXT_TURN, pending=_E.pending + _given("more_pending"))
    .returning(*_E[*Head._fields])
)
"""It also sets any columns that it is given."""

_all_parts = parts.alias()
PARTS = sa.select(
    *parts.c["part", "content", "version"],
    _E.version.label("newest"),
    _E.revision,
    _E.learnt_to,
    sa.select(sa.func.sum(_all_parts.c.version % VERSIONS_BELOW))
    .where(_all_parts.c.experiment == _given("e"))
    .scalar_subquery()
    .label("total"),
).where(_experiment, parts.c.experiment == _E.number, parts.c.version > _given("since"))
NAMED_PARTS = sa.select(*parts.c["part", "content"]).where(
    _parts, parts.c.part.in_(_given("names", expanding=True))
)
DROP_PARTS = parts.delete().where(_parts)
CHANGE_PART = parts.update().where(_parts, parts.c.part == _given("own_part"))

LEVELS = (
    sa.select(levels.c.entry, levels.c.stamp)
    .where(levels.c.experiment == _given("e"), levels.c.number >= _given("first"))
    .order_by(levels.c.number)
)
ADD_LEVELS = levels.insert().inline()

ADD = decisions.insert().inline()
CLOSED = (
    sa.select(*RECORD_COLUMNS)
    .where(_decisions, _D.closed_in > _given("since"), _D.closed_in <= _given("until"))
    .order_by(_D.closed_in)
)
REQUEUE = decisions.update().where(
    _decisions,
    _D.closed_in == _given("was_closed_in"),
    _D.step == _given("own_step"),
    _D.rows == _given("own_rows"),
)
COUNT_KEPT = sa.select(sa.func.count()).where(_decisions)
COUNT_ENDED = sa.select(sa.func.count()).where(
    _decisions, _D.closed_in.is_(None), _D.deadline <= _given("at")
)
_ahead = _D.closed_in.is_(None), _D.closed_in > _given("learnt_to")  # apart, each uses the index
_closed = _D.closed_in.is_not(None).label("closed")
_unlearnt = sa.union_all(
    *(sa.select(_D.slots, _closed).where(_decisions, stage) for stage in _ahead)
).subquery()
UNLEARNT = sa.select(*_unlearnt.c, sa.func.count()).group_by(*_unlearnt.c)
CLOSED_AHEAD = (
    sa.select(_D.slots, sa.func.count().label("times"))
    .where(_decisions, _D.closed_in > _given("learnt_to"))
    .group_by(_D.slots)
)
AHEAD = sa.union_all(*(sa.select(*RECORD_COLUMNS).where(_decisions, x) for x in _ahead)).order_by(
    "step"
)
_of_rows = (*_D["step", "time", "size", "rows", "kinds", "reward", "late"], _closed)
PAGES_AHEAD = sa.union_all(*(sa.select(*_of_rows).where(_decisions, x) for x in _ahead))
PAGES = sa.select(
    *_of_rows,
    *_D["id", "tally", "held_out", "offered_arms", "offered_features", "closed_in", "number"],
).where(_decisions)
LATEST = (
    sa.select(*RECORD_COLUMNS)
    .where(_decisions, _learnt)
    .order_by(*_last_closed_first)
    .limit(_given("count", type_=sa.Integer))
)
DECISIONS = (
    sa.select(*RECORD_COLUMNS, *_D["offered_arms", "offered_features", "key", "number"])
    .where(_decisions)
    .order_by(_D.closed_in.nulls_last(), _D.number)
)
CLOSE = decisions.update().where(_numbered, _D.closed_in.is_(None))
CHANGE = decisions.update().where(_D.number == _given("own_number"))
DROP = decisions.delete().where(_numbered).returning(*_D["number", "reward", "late"])

ADD_PAST = past.insert().inline()
DIGEST = sa.select(_P.digest).where(_past, _P.key == _given("own_key"))
PAST = sa.select(past).where(_past).order_by(_P.number)
NEW_PAST = PAST.where(_P.closed_in > _given("since"), _P.closed_in <= _given("until"))
CHANGE_PAST = past.update().where(_own_past)
DROP_PAST = past.delete().where(_own_past)

_forgotten = (
    sa.select(_D.number, _D.closed_in)
    .where(_decisions, _learnt)
    .order_by(*_last_closed_first)
    .offset(_given("keep", type_=sa.Integer))
)
LAST_TO_FORGET = _forgotten.with_only_columns(_D.closed_in).limit(1)
_forgotten_past = _past, _P.closed_in <= _given("forgot_to")
FORGET = (
    decisions.delete().where(_D.number.in_(_forgotten.with_only_columns(_D.number))),
    past.delete().where(*_forgotten_past, _P.key.is_(None)),
    past.update().where(*_forgotten_past, _P.data.is_not(None)).values(data=sa.null()),
)
"""Without a log, these drop what has been learnt, but for the last decisions and batches' ids."""
