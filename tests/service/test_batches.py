"""Requests that arrive together, without the web server around them."""

import asyncio
import datetime as dt
import threading
from unittest import mock

import hypothesis
import pytest
from hypothesis import strategies as st
from stores import ARMS, COINS, learnt, query

import ppl_bandits as pb
from ppl_bandits.agent.serving import steady
from ppl_bandits.service.http import clock
from ppl_bandits.service.http.batches import Batches, Choice, Rewards, Tick
from ppl_bandits.service.http.bodies import Observe
from ppl_bandits.service.http.lanes import MOST_TOGETHER, Lane
from ppl_bandits.service.http.metrics import Counts
from ppl_bandits.service.http.refusals import STORE_IS_DOWN, Refusal


def answerer(agent):
    return Batches(agent, clock.Clock(agent), Counts("tests", agent.arms), lambda _: None).answer


def rewards(*reports):
    return Rewards(
        clock.now(), [Observe(**report) for report in reports], [clock.now()] * len(reports)
    )


def test_a_batch_is_one_call_and_one_commit(tmp_path):
    with pb.Agent(COINS, ARMS, store=tmp_path / "a.db", learning="off") as agent:
        answer = answerer(agent)
        with mock.patch.object(agent, "choose_many", wraps=agent.choose_many) as spy:
            made = answer([Choice(clock.now())] * 50)
        assert spy.call_count == 1
        assert answer([rewards({"id": x.id, "reward": 1}) for x in made]) == [1] * 50
    turns = "SELECT count(*), count(DISTINCT closed_in) FROM ppl_bandits_decisions"
    assert query(f"sqlite:///{tmp_path}/a.db", turns) == [(50, 1)]


_IDS = st.sampled_from(["u", "v", "w", 7])
_CHOICES = st.builds(
    Choice,
    arrived=st.just(clock.now() - dt.timedelta(minutes=1)),
    context=st.sampled_from([None, None, None, {"x": 1}]),
    eligible=st.sampled_from([["a"], ["b"], ["z"], [["a"]]]),
    id=_IDS,
)
_REPORTS = st.fixed_dictionaries(
    {"id": _IDS, "reward": st.sampled_from([0, 1, [1], 2, None, "1", [0, 1], {"a": 1}])},
    optional={"add": st.booleans(), "event": st.sampled_from(["e", "f"])},
)


@hypothesis.given(
    st.lists(_CHOICES, min_size=2, max_size=8),
    st.lists(_REPORTS, min_size=2, max_size=8),
    st.booleans(),
)
def test_a_request_fares_in_a_batch_as_it_does_alone(choices, reports, sticky):
    def outcomes(together):
        agent = pb.Agent(COINS, ARMS, sticky=sticky, window="1h", learning="off")
        answer = answerer(agent)
        found = []
        # Only requests of one kind are answered in their order.
        by_kind = [[x for x in choices if (x.context is None) == bare] for bare in (True, False)]
        for questions in (*filter(None, by_kind), [rewards(report) for report in reports]):
            found += answer(questions) if together else [answer([x])[0] for x in questions]
        agent.update(clock.now() + dt.timedelta(hours=2))
        rows = agent.log().to_frame()[["arm", "reward"]].to_numpy().tolist()
        return [x.status if isinstance(x, Refusal) else x for x in found], rows

    assert outcomes(together=True) == outcomes(together=False)


def test_an_agent_that_is_full_is_unavailable_to_new_visitors_alone():
    answer = answerer(pb.Agent(COINS, ARMS, sticky=True, max_pending=2))
    answer([Choice(clock.now(), id="a")])
    found = answer([Choice(clock.now(), id=id) for id in "bca"])
    assert [x.status if isinstance(x, Refusal) else x.id for x in found] == ["b", 503, "a"]


def test_a_reward_that_came_in_time_counts_however_long_it_has_waited():
    agent = pb.Agent(COINS, ARMS, window="10s", keep_log=False)
    answer = answerer(agent)
    at = [clock.now() + dt.timedelta(seconds=n - 100) for n in range(20)]
    first, second = answer([Choice(at[0], eligible=["a"])] * 2)
    answer([Choice(at[5], eligible=["b"])])
    for made, behind in ((first, []), (second, [Choice(at[11], eligible=["b"]), Tick(at[12])])):
        reward = Rewards(at[9], [Observe(id=made.id, reward=1)], [at[9]])
        answer([Choice(at[8], eligible=["b"]), reward, *behind])
    assert (agent.dropped, learnt(agent)) == (0, [[2, 0, 0], [0, 0, 0]])


def asked_behind_a_first(answer, count):
    """Have so many questions arrive while a first is being answered, and return all outcomes."""
    all_have_come = threading.Event()

    def slowly(questions):
        all_have_come.wait(60)
        return answer(questions)

    async def run():
        lane = Lane(slowly, "tests")
        asked = [asyncio.create_task(lane.ask(0))]
        await asyncio.sleep(0.01)
        asked += [asyncio.create_task(lane.ask(n + 1)) for n in range(count)]
        await asyncio.sleep(0)
        all_have_come.set()
        found = await asyncio.gather(*asked, return_exceptions=True)
        lane.close()
        return found

    return asyncio.run(run())


def test_a_batch_is_no_larger_than_those_that_an_agent_prepares_for():
    assert MOST_TOGETHER <= steady.LARGEST


def test_those_that_wait_are_answered_together():
    sizes = asked_behind_a_first(lambda asked: [(x, len(asked)) for x in asked], MOST_TOGETHER + 2)
    assert sizes == list(enumerate([1] + [MOST_TOGETHER] * MOST_TOGETHER + [2, 2]))


def test_a_store_that_fails_is_waited_for_once_and_is_not_named():
    answer = mock.Mock(side_effect=pb.StoreError("The store postgresql://secret cannot be used."))
    refusals = asked_behind_a_first(answer, 3 * MOST_TOGETHER)
    assert answer.call_count == 1
    assert {(x.status, str(x)) for x in refusals} == {(503, str(STORE_IS_DOWN))}


@pytest.mark.parametrize(
    ("options", "first", "kind"),
    [
        ({}, None, dt.datetime),
        ({"window": "1h"}, None, dt.datetime),
        ({"window": 3600}, None, float),
        ({"window": "1h"}, 1.7e9, float),
        ({}, "2024-01-01", dt.datetime),
        ({}, 17, type(None)),
    ],
)
def test_the_server_keeps_to_an_experiments_kind_of_time(options, first, kind):
    agent = pb.Agent(COINS, ARMS, **options)
    if first is not None:
        agent.choose(time=first)
    told = clock.Clock(agent).told(clock.now())
    assert type(told) is kind
    agent.update(told)
    agent.choose(time=told)


def test_windows_on_a_clock_of_the_users_own_are_refused():
    agent = pb.Agent(COINS, ARMS, window=10)
    agent.choose(time=17)
    with pytest.raises(ValueError, match="not in seconds since 1970"):
        clock.Clock(agent)
