"""The report's page, read as a browser would read it."""

import copy
import html.parser
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import ppl_bandits as pb
from ppl_bandits.health.verdict import verdict
from ppl_bandits.rounds import Problem
from ppl_bandits.service.report.page import page
from ppl_bandits.service.report.units import Unit, percent

POLICY = pb.Thompson(pb.models.bernoulli)
ARMS = ["control", "friendly", "urgent"]
DAYS = pd.date_range("2026-03-01", periods=14)
SECRET = "postgresql://ann:hunter2@db.example/shop"
ODD_NAMES = [
    ["<script>alert(1)</script>", "$x^2$", "a&b"],
    ["_hidden", "红色按钮", "🎉 party"],
    ['"><img src=x onerror=alert(1)>', "{{ 7 * 7 }}", "long" * 60],
    [0, 1, 2.5],
]


class Element:
    def __init__(self, tag, attributes):
        self.tag = tag
        self.attributes = dict(attributes)
        self.children = []

    def walk(self):
        for child in self.children:
            if isinstance(child, Element):
                yield child
                yield from child.walk()

    def all(self, name):
        """Return the elements inside with this tag, id or class."""
        return [x for x in self.walk() if name in x.names()]

    def names(self):
        return [self.tag, self.attributes.get("id"), *self.attributes.get("class", "").split()]

    def one(self, name):
        (element,) = self.all(name)
        return element

    def raw(self):
        return "".join(x if isinstance(x, str) else x.raw() for x in self.children)

    @property
    def text(self):
        return " ".join(self.raw().split())


class Parser(html.parser.HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Element("root", {})]

    def handle_starttag(self, tag, attributes):
        element = Element(tag, attributes)
        self.open[-1].children.append(element)
        if tag != "meta":
            self.open.append(element)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)


def report(agent, name="banner", **options):
    """Parse the page, and check what must hold for every agent."""
    source = page(agent, name, **options)
    parser = Parser()
    parser.feed(source)
    (root,) = parser.open
    assert not re.search(r"url\(|@import", root.one("style").text)
    for element in root.walk():
        assert element.tag not in ("script", "img", "link", "iframe", "a")
        assert not {"src", "href", "onerror"} & set(element.attributes)
    assert not re.search(r"\b(nan|inf|None|NaT)\b", source)
    assert headline(root).endswith(".")
    return root


def headline(root):
    return root.one("verdict").one("h2").text


def rows(root):
    bodies = root.all("tbody")
    return {row.one("bdi").raw(): row for body in bodies for row in body.all("tr")}


def numbers(element):
    found = re.findall(r"-?[\d,]+\.?\d*", element.text.replace("\N{MINUS SIGN}", "-"))
    return [float(x.replace(",", "")) for x in found]


def share(element, attribute):
    return float(element.attributes[attribute].removesuffix("%")) / 100


def with_totals(totals, trials=10_000, arms=ARMS, **options):
    agent = pb.Agent(POLICY, arms, seed=0, **options)
    agent.learn(arms, totals, trials=trials)
    return agent


def with_problem(monkeypatch, code, message):
    health = verdict([Problem(message, code=code)])
    monkeypatch.setattr(pb.Agent, "health", property(lambda self: health))


def test_a_clear_winner_is_named_with_its_lift():
    root = report(with_totals([400, 520, 900]))
    assert headline(root) == "“urgent” is the winner."
    assert rows(root)["urgent"].one("lift").one("b").text in root.one("verdict").text
    assert [arm for arm, row in rows(root).items() if "Winner" in row.text] == ["urgent"]
    assert not root.all("notices")


def test_equal_arms_have_no_winner_and_no_leader():
    root = report(with_totals([500, 500, 500]))
    assert headline(root) == "There is no clear winner yet, and no single option leads."
    assert not root.all("winner")
    assert len(root.all("across")) == 2


def test_a_likely_best_arm_only_leads_until_it_is_proved():
    agent = with_totals([500, 500, 585])
    assert agent.summary()["prob_best"]["urgent"] > 0.95
    assert not agent.should_stop()
    assert headline(report(agent)) == "There is no clear winner yet, but “urgent” leads."


def test_an_arm_without_rewards_has_no_figures_and_does_not_lead():
    agent = pb.Agent(POLICY, ARMS, seed=0)
    agent.learn(ARMS[:2], [40, 42], trials=1000)
    assert agent.summary()["expected_loss"].idxmin() == "urgent"  # by its prior alone
    root = report(agent)
    assert headline(root) == "There is no clear winner yet."
    assert not root.all("chance")
    assert rows(root)["urgent"].one("value").text == "No results yet"
    assert "no lift until" in report(agent, baseline="urgent").one("options").text


@pytest.mark.parametrize("baseline", [None, "friendly"])
def test_the_figures_are_those_of_the_summary(baseline):
    agent = with_totals([400, 520, 900])
    root = report(agent, baseline=baseline)
    baseline = baseline or "control"
    assert "per 100 decisions" in root.one("options").text
    assert list(rows(root)) == ["urgent", "friendly", "control"]
    for arm, own in agent.summary(baseline=baseline).iterrows():
        row = rows(root)[arm]
        value = 100 * own[["mean", "low", "high"]]
        lift = [] if arm == baseline else 100 * own[["lift", "lift_low", "lift_high"]]
        assert numbers(row.one("value")) == pytest.approx(list(value), abs=0.005)
        assert numbers(row.one("lift")) == pytest.approx(list(lift), abs=0.005)
        assert numbers(row.one("decisions")) == [10_000]
        assert ("Baseline" in row.text) == (arm == baseline)


def test_the_bars_share_one_scale_through_zero():
    agent = with_totals([400, 520, 900])
    lifts = agent.summary(baseline="friendly")["lift"]
    table = rows(report(agent, baseline="friendly"))
    zero = share(table["friendly"].one("zero"), "x1")
    up = share(table["urgent"].one("above").one("circle"), "cx") - zero
    down = share(table["control"].one("below").one("circle"), "cx") - zero
    assert up / down == pytest.approx(lifts["urgent"] / lifts["control"], rel=0.01)


def test_an_unknown_baseline_is_an_error():
    with pytest.raises(ValueError, match="'calm' is not an arm"):
        page(pb.Agent(POLICY, ARMS), "banner", baseline="calm")


def test_the_charts_show_a_season_that_makes_no_winner():
    agent = pb.Agent(POLICY, ARMS, seed=0)
    agent.learn(ARMS, [400, 50, 50], trials=[8000, 1000, 1000], time="2026-11-20")
    agent.learn(ARMS, [100, 200, 700], trials=[1000, 2000, 7000], time="2026-11-27")
    root = report(agent)
    assert "no clear winner" in headline(root)
    split = root.one("split")
    colors = {x.text: x.one("rect").attributes["fill"] for x in split.all("li")}
    blocks = split.one("plot").all("rect")
    control = [x for x in blocks if x.attributes["fill"] == colors["control"]]
    assert [share(x, "height") for x in control] == [0.8, 0.1]
    assert "20 Nov 2026 27 Nov 2026" in split.text

    rewards = root.one("rewards")
    level_at = {share(x, "y"): x.text for x in rewards.all("text")[:-2]}
    top = float(level_at[0])
    for series in rewards.all("series"):
        means = [top * (1 - share(x, "cy")) for x in series.all("circle")]
        assert means == pytest.approx([5, 10], abs=0.01)


@pytest.mark.parametrize(
    ("times", "words"),
    [
        ([None], "All so far There is only one period"),
        ([None, None], "Decisions made before each period"),
        ([1.5, 2000], "1.5 2,000 Start of each period"),
        (["2026-03-01 09:00", "2026-03-01 10:30"], "1 Mar 09:00 1 Mar 10:30"),
        ([None, "2026-03-01"], "leave out 3,000 that have no time"),
    ],
)
def test_periods_are_named_by_the_kind_of_time(times, words):
    agent = pb.Agent(POLICY, ARMS, seed=0)
    for time in times:
        agent.learn(ARMS, [50, 50, 50], trials=1000, time=time)
    assert words in report(agent).one("split").text


@pytest.mark.parametrize("arms", ODD_NAMES)
def test_names_stay_text(arms):
    agent = with_totals([900, 520, 400], arms=arms)
    agent.pause(arms[0])
    first = str(agent.arms[0])
    root = report(agent, name=f"</title>{first}")
    assert list(rows(root)) == list(map(str, agent.arms))
    assert headline(root) == f"“{first}” is the winner."
    assert root.one("h1").text == f"</title>{first}"
    assert f"Paused. Until the experiment is resumed, it picks “{first}”" in root.text


def test_names_that_cannot_be_seen_or_written_are_replaced():
    source = page(with_totals([900, 520, 400], arms=[" ", "a\x07b", "c"]), "half \ud83c")
    assert "(no name)" in source
    assert "\x07" not in source
    source.encode()


def test_an_agent_without_data_lists_its_arms():
    root = report(pb.Agent(POLICY, ARMS))
    assert headline(root) == "There are no results yet."
    assert "“control”, “friendly”, “urgent”" in root.one("options").text


def test_open_decisions_and_late_rewards_are_noted():
    agent = pb.Agent(POLICY, ARMS, seed=0, window=10)
    ids = [agent.choose(time=0).id for _ in range(30)]
    root = report(agent)
    assert headline(root) == "There are no results yet."
    assert "30 of the 30 decisions are still waiting" in root.one("notices").text
    agent.update(time=20)
    agent.observe(ids[0], 1, time=20)
    assert report(agent).one("notices").text == "Note. 1 reward came too late to be counted."


def test_a_removed_arm_stays_only_in_the_charts():
    agent = with_totals([400, 520, 900])
    agent.remove_arm("control")
    root = report(agent)
    assert list(rows(root)) == ["urgent", "friendly"]
    assert "control (removed)" in root.one("split").text
    agent.remove_arm("friendly")
    assert "“urgent” is the only option" in headline(report(agent))


def test_arms_that_never_met_are_a_problem():
    agent = pb.Agent(POLICY, ARMS, seed=0)
    for arm, total in zip(ARMS, [400, 520, 900], strict=True):
        agent.learn([arm], [total], trials=10_000)
    root = report(agent)
    assert "never ran at the same time" in root.one("problem").text
    assert not root.all("winner")


def test_an_unhealthy_posterior_names_no_arm(monkeypatch):
    agent = with_totals([400, 520, 900])
    with_problem(monkeypatch, "nuts.divergent", "Use <shorter> steps.")
    root = report(agent)
    assert "cannot be trusted" in headline(root)
    assert not root.all("winner")
    assert not root.all("chance")
    plain, detail = root.one("problem").all("p")
    assert "did not pass its own checks" in plain.text
    assert detail.text == "Use <shorter> steps."


@pytest.mark.parametrize("code", ["store.unreachable", "store.switched", "learning.failed"])
def test_problems_do_not_quote_the_store(monkeypatch, code):
    agent = with_totals([400, 520, 900])
    with_problem(monkeypatch, code, f"Cannot use {SECRET}.")
    history = agent.history()

    def warning_history(self):
        warnings.warn(f"Learning has failed: {SECRET}", pb.InferenceWarning, stacklevel=1)
        return history

    monkeypatch.setattr(pb.Agent, "history", warning_history)
    root = report(agent)
    assert root.all("problem")
    assert "db.example" not in root.text


@pytest.mark.parametrize("error", [pb.StoreError, pb.UnavailableError])
@pytest.mark.parametrize("method", ["history", "check", "summary", "should_stop"])
def test_a_store_that_fails_midway_is_not_taken_for_a_limit_of_the_model(
    monkeypatch, method, error
):
    def fail(*args, **options):
        raise error(f"Cannot use {SECRET}.")

    agent = with_totals([400, 520, 900])
    monkeypatch.setattr(pb.Agent, method, fail)
    with pytest.raises(error):
        report(agent)


def test_a_report_changes_nothing():
    agent = with_totals([500, 500, 500])
    twin = copy.deepcopy(agent)
    report(agent)
    pd.testing.assert_frame_equal(agent.summary(), twin.summary())
    assert [agent.choose().arm for _ in range(20)] == [twin.choose().arm for _ in range(20)]


@pytest.mark.parametrize(
    ("value", "margin", "text", "words"),
    [
        (0.05234, 0.004, "5.23", "per 100 decisions"),
        (0.0000312, 0.00001, "3.1", "per 100,000 decisions"),
        (-12.3456, 1.5, "\N{MINUS SIGN}12.3", "per decision"),
        (1_234_567, 25_000, "1,235,000", "per decision"),
        (3.21e-20, 1e-21, "3.21e-14", "per 1,000,000 decisions"),
        (4.2e30, 1e29, "4.2e+30", "per decision"),
        (0, 0, "0", "per decision"),
        (np.inf, np.nan, "n/a", "per decision"),
    ],
)
def test_digits_follow_the_margin(value, margin, text, words):
    unit = Unit.of([value], [margin])
    assert (unit.text(value), unit.words) == (text, words)


def test_no_chance_is_a_certainty():
    assert list(map(percent, [0, 0.42, 1])) == ["<1%", "42%", ">99%"]


def daily(rates, arms=None, trials=400):
    """Return an agent that has learnt two weeks of totals."""
    rng = np.random.default_rng(0)
    arms = arms or [f"headline {number}" for number in range(len(rates))]
    agent = pb.Agent(POLICY, arms, seed=0)
    for day in DAYS:
        agent.learn(arms, rng.binomial(trials, rates), trials=trials, time=day)
    return agent


def served(policy, arms=ARMS):
    rng = np.random.default_rng(0)
    agent = pb.Agent(policy, arms, seed=0)
    for _ in range(10):
        decisions = agent.choose_many(count=100)
        agent.observe_many(decisions["id"], rng.binomial(1, 0.2, 100))
    return agent


def revenue(mean, sd):
    def model(arm, num_arms, reward=None):
        level = numpyro.sample("level", dist.Normal(0, 10 * abs(mean)).expand([num_arms]))
        numpyro.sample("reward", dist.Normal(level[arm], sd), obs=reward)

    rng = np.random.default_rng(0)
    agent = pb.Agent(pb.Thompson(model), ARMS, seed=0)
    arm = rng.integers(3, size=3000)
    reward = rng.normal(mean + 0.3 * sd * arm, sd)
    agent.learn(np.array(ARMS)[arm], reward, time=np.arange(3000))
    return agent


def mailing(arm, num_arms, reward=None):
    with numpyro.plate("arm", num_arms):
        click = numpyro.sample("click", dist.Beta(1, 1))
        leave = numpyro.sample("leave", dist.Beta(1, 1))
    numpyro.sample("clicked", dist.Bernoulli(click[arm]), obs=reward["clicked"])
    numpyro.sample("unsubscribed", dist.Bernoulli(leave[arm]), obs=reward["unsubscribed"])
    numpyro.deterministic("value", click[arm])


def several_rewards():
    agent = pb.Agent(pb.Thompson(mailing), ARMS, seed=0)
    agent.learn(ARMS, {"clicked": [400, 520, 900], "unsubscribed": [20, 22, 90]}, trials=10_000)
    return agent


def assortment(slate, num_arms, reward=None):
    utility = numpyro.sample("utility", dist.Normal(0, 1).expand([num_arms]))
    chance = jax.nn.sigmoid(jnp.sum(utility[slate], -1))
    numpyro.sample("reward", dist.Bernoulli(chance), obs=reward)


def whole_slates():
    agent = pb.Agent(pb.Thompson(assortment, pb.Laplace()), ARMS, seed=0, propensities=False)
    for number in range(12):
        agent.observe(agent.choose_slate(2).id, number % 2)
    return agent


def contextual(rows):
    rng = np.random.default_rng(0)
    agent = pb.Agent(pb.Thompson(pb.models.linear_per_arm), ARMS, seed=0)
    visitors = pd.DataFrame({"constant": 1.0, "age": rng.normal(size=rows)})
    if rows:
        arm = rng.integers(3, size=rows)
        agent.learn(np.array(ARMS)[arm], rng.normal(arm + visitors["age"]), visitors)
    return agent, visitors


def misfit():
    rng = np.random.default_rng(0)
    agent = pb.Agent(pb.Thompson(pb.models.poisson), ARMS, seed=0)
    with warnings.catch_warnings(action="ignore", category=pb.ModelWarning):
        for day in DAYS:
            agent.learn(ARMS * 60, rng.negative_binomial(1, 0.2, 180), time=day)
    return agent


KINDS = {
    "one arm": (lambda: daily([0.1]), "is the only option"),
    "two arms": (lambda: daily([0.05, 0.1]), "“headline 1” is the winner"),
    "mixed names": (lambda: daily([0.05, 0.1], arms=["a", 7]), "“7” is the winner"),
    "no rewards above 0": (lambda: daily([0, 0]), "no single option leads"),
    "300 arms": (lambda: daily(np.linspace(0.02, 0.08, 300)), "no clear winner"),
    "live": (lambda: served(POLICY), "no clear winner"),
    "uniform": (lambda: served(pb.Uniform()), "not set up to name a winner"),
    "ucb": (lambda: served(pb.UCB()), "not set up to name a winner"),
    "no model or data": (lambda: pb.Agent(pb.UCB(), ARMS), "no results yet"),
    "large revenue": (lambda: revenue(2.5e6, 1e6), "“urgent” is the winner"),
    "negative revenue": (lambda: revenue(-40.0, 25.0), "“urgent” is the winner"),
    "tiny revenue": (lambda: revenue(3e-5, 1e-5), "“urgent” is the winner"),
    "several rewards": (several_rewards, "“urgent” is the winner"),
    "whole slates": (whole_slates, "No single option"),
    "inputs not met": (lambda: contextual(0)[0], "no results yet"),
    "contexts not given": (lambda: contextual(600)[0], "could not be compared"),
}


@pytest.mark.verify
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_agent_has_a_page(kind):
    make, words = KINDS[kind]
    agent = make()
    root = report(agent)
    assert words in headline(root)
    if not agent.history().empty:
        assert set(rows(root)) == set(map(str, agent.arms))
        assert len(root.all("rewards")) == len(agent.history().columns) - 2
        assert not any("%" in cell.text for cell in root.all("value") + root.all("lift"))


@pytest.mark.verify
def test_a_contextual_model_is_averaged_over_the_visitors():
    agent, visitors = contextual(600)
    root = report(agent, context=visitors)
    assert "averages over the visitors so far" in root.one("options").text
    lift = agent.summary(visitors, baseline="control")["lift"]["urgent"]
    assert numbers(rows(root)["urgent"].one("lift"))[0] == pytest.approx(lift, abs=0.005)


@pytest.mark.verify
def test_a_failed_check_is_said_before_the_figures():
    agent = misfit()
    root = report(agent)
    assert [x.attributes.get("id") for x in root.all("section")[:2]] == ["verdict", "notices"]
    plain, *details = root.one("problem").all("p")
    assert "do not behave as" in plain.text
    assert [detail.text for detail in details] == agent.check().problems
