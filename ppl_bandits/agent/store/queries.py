"""The statements that a store runs. Each takes the experiment's number as the parameter `e`."""

import sqlalchemy as sa

from ppl_bandits.agent.store.schema import (
    COUNTED,
    counters,
    decisions,
    experiments,
    levels,
    parts,
    past,
)

_given = sa.bindparam
_D = decisions.c
_E = experiments.c
_P = past.c
_experiment = _E.number == _given("e")
_decisions = _D.experiment == _given("e")
_past = _P.experiment == _given("e")
_version = sa.select(_E.version).where(_experiment).scalar_subquery().label("version")
_revision = sa.select(_E.revision).where(_experiment).scalar_subquery().label("revision")
_record = _D[*"id step time size rows kinds tally held_out charged closed reward late".split()]
_keys = _D.key.in_(_given("keys", expanding=True))
_ready = _decisions, _D.learnt_in.is_(None), _D.closed == sa.true()
_ended = _decisions, _D.learnt_in.is_(None), _D.closed == sa.false(), _D.deadline <= _given("at")
_ready_past = _past, _P.learnt_in.is_(None)
_levels = levels.c.experiment == _given("e")
_last_learnt_first = _D.learnt_in.desc(), _D.number.desc()

JOIN = (
    experiments.update()
    .where(_E.name == _given("wanted"))
    .values(joined=_E.joined + 1)
    .returning(_E.number, _E.settings, _E.joined)
)
HEAD = (
    sa.select(
        _E.version,
        _E.revision,
        sa.select(sa.func.max(levels.c.number)).where(_levels).scalar_subquery().label("level"),
        *(sa.func.sum(counters.c[name]).label(name) for name in COUNTED),
        *(sa.func.max(counters.c[name]).label(name) for name in ("now", "dated", "leap")),
    )
    .where(_experiment, counters.c.experiment == _E.number)
    .group_by(_E.version, _E.revision)
)
COUNT = (
    counters.update()
    .where(counters.c.experiment == _given("e"), counters.c.shard == _given("own_shard"))
    .values({name: counters.c[name] + _given(f"more_{name}") for name in COUNTED})
    .values(
        now=_given("at"),
        leap=_given("ahead"),
        dated=sa.func.coalesce(counters.c.dated, _given("is_dated", type_=sa.Integer)),
    )
)
_period = sa.func.coalesce(counters.c.period, -1)
ENTER = (
    counters.update()
    .where(counters.c.experiment == _given("e"), counters.c.shard == _given("own_shard"))
    .where(_period <= _given("own_period"))
    .values(
        period=_given("own_period"),
        overspent=sa.case((_period == _given("own_period"), counters.c.overspent), else_=0.0)
        + _given("more_overspent"),
        survey=_given("own_survey"),
    )
)
BOOKS = sa.select(*counters.c["period", "overspent", "survey"]).where(
    counters.c.experiment == _given("e"), counters.c.period.is_not(None)
)
SET_CLOCK = (
    counters.update()
    .where(counters.c.experiment == _given("e"))
    .values(now=_given("at"), leap=None, dated=_given("is_dated", type_=sa.Integer))
)

PARTS = sa.select(parts.c.part, parts.c.content, _version.label("newest"), _revision).where(
    parts.c.experiment == _given("e"), parts.c.version > _given("since")
)
DROP_PARTS = parts.delete().where(parts.c.experiment == _given("e"))
CHANGE_PART = parts.update().where(
    parts.c.experiment == _given("e"), parts.c.part == _given("own_part")
)
ADVANCE = (
    experiments.update()
    .where(_experiment, _E.version == _given("old"))
    .values(version=_E.version + 1)
)
LOCK = experiments.update().where(_experiment).values(pruned=_E.pruned)
OUTDATE = (
    experiments.update().where(_experiment).values(version=_E.version + 1),
    parts.update()
    .where(parts.c.experiment == _given("e"), parts.c.part == "progress")
    .values(version=_version),
)
"""Gives the same snapshot a new version, so that whoever is learning starts again."""
REVISE = (
    experiments.update()
    .where(_experiment, _E.revision == _given("old"), _E.pruned <= _given("since"))
    .values(version=_E.version + 1, revision=_E.version + 1)
    .returning(_E.version)
)
UNLEARN = (
    decisions.update().where(_decisions, _D.learnt_in > _given("since")).values(learnt_in=None),
    past.update().where(_past, _P.learnt_in > _given("since")).values(learnt_in=None),
)

LEVELS = (
    sa.select(levels.c.entry)
    .where(_levels, levels.c.number >= _given("first"))
    .order_by(levels.c.number)
)
ADD_LEVELS = levels.insert().inline()
ADD = decisions.insert().inline()
ADD_PAST = past.insert().inline()
FIND = sa.select(_D.key, *_record, _revision).where(_decisions, _keys)
ANSWER = decisions.update().where(
    _decisions,
    _D.key == _given("own_key"),
    _D.step == _given("own_step"),
    _D.reward.is_not_distinct_from(_given("was_reward", type_=sa.LargeBinary)),
    _D.late == _given("was_late"),
    _D.closed == _given("was_closed"),
)
RENAME = (
    decisions.update()
    .where(_decisions, _D.key == _given("own_key"), _D.step == _given("own_step"))
    .returning(_D.closed, _D.learnt_in)
)
COUNT_KEPT = sa.select(sa.func.count()).where(_decisions)
COUNT_ENDED = sa.select(sa.func.count()).where(*_ended)
CLOSE_ENDED = decisions.update().where(*_ended).values(closed=True)
DIGEST = sa.select(_P.digest).where(_past, _P.key == _given("own_key"))

WAITING = sa.select(
    _version,
    sa.select(sa.func.sum(_D.size)).where(*_ready).scalar_subquery().label("size"),
    sa.select(sa.func.count()).where(*_ready_past).scalar_subquery().label("past"),
)
READY = sa.select(*_record, _version).where(*_ready).order_by(_D.step, _D.number)
READY_PAST = sa.select(past, _version).where(*_ready_past).order_by(_P.number)
MARK = decisions.update().where(_decisions, _keys)
MARK_PAST = past.update().where(_past, _P.number.in_(_given("numbers", expanding=True)))

_ahead = _D.learnt_in.is_(None), _D.learnt_in > _given("since")  # apart, each uses the index
_unlearnt = sa.union_all(
    *(sa.select(_D.slots, _D.closed).where(_decisions, stage) for stage in _ahead)
).subquery()
UNLEARNT = sa.select(*_unlearnt.c, sa.func.count()).group_by(*_unlearnt.c)
AHEAD = sa.union_all(*(sa.select(*_record).where(_decisions, x) for x in _ahead)).order_by("step")
LATEST = (
    sa.select(*_record)
    .where(_decisions, _D.learnt_in.is_not(None))
    .order_by(*_last_learnt_first)
    .limit(_given("count", type_=sa.Integer))
)
DECISIONS = (
    sa.select(decisions, (_D.learnt_in <= _given("since")).label("learnt"))
    .where(_decisions)
    .order_by(_D.learnt_in.nulls_last(), _D.number)
)
PAST = (
    sa.select(past, (_P.learnt_in <= _given("since")).label("learnt"))
    .where(_past)
    .order_by(_P.number)
)


def prune(
    connection: sa.Connection, experiment: int, keep: int, before: float | None, past_too: bool
) -> int:
    """Delete learnt decisions, and note the last version that can no longer be undone."""
    own = {"e": experiment}
    # This takes the experiment's lock, so no revision is undoing the rows meanwhile.
    connection.execute(LOCK, own)
    old = sa.select(_D.number).where(_decisions, _D.learnt_in.is_not(None))
    gone: list[sa.ColumnElement[bool]] = [
        _D.number.in_(old.order_by(*_last_learnt_first).offset(keep))
    ]
    gone += [] if before is None else [_D.time < before]
    last = connection.scalar(sa.select(sa.func.max(_D.learnt_in)).where(*gone), own)
    if last is None:
        return 0
    count = connection.execute(decisions.delete().where(*gone), own).rowcount
    if past_too:
        learnt = _past, _P.learnt_in <= last
        connection.execute(past.delete().where(*learnt, _P.key.is_(None)), own)
        connection.execute(
            past.update().where(*learnt, _P.data.is_not(None)).values(data=None), own
        )
    raised = experiments.update().where(_experiment, _E.pruned < last).values(pruned=last)
    connection.execute(raised, own)
    return count
