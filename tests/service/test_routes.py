"""One service, which all these tests call over HTTP. Each leaves it as able as it found it."""

import datetime as dt
import json
import resource
import selectors
import time

import hypothesis
import jsonschema
import openapi_spec_validator
import pytest
from hypothesis import strategies as st
from openfeature import api
from openfeature.contrib.provider.ofrep import OFREPProvider
from openfeature.evaluation_context import EvaluationContext
from served import TOKEN, Service, eventually, locked
from stores import query

import ppl_bandits as pb
from ppl_bandits.service.http import bodies, routes

SHOP = """
import warnings

import numpyro
import numpyro.distributions as dist

import ppl_bandits as pb

warnings.simplefilter("error", pb.InferenceWarning)  # which must not fail a call that is stored


def by_device(arm, context, num_arms, reward=None):
    rate = numpyro.sample("rate", dist.Beta(1, 1).expand([num_arms, 2]))
    numpyro.sample("reward", dist.Bernoulli(rate[arm, context["mobile"]]), obs=reward)


def agents():
    def agent(name, model=pb.models.bernoulli, arms=("a", "b", "c"), **options):
        return pb.Agent(pb.Thompson(model), arms, store="shop.db", name=name, **options)

    switched = pb.Agent(pb.UCB(), ["a", "b", "c"], store="shop.db", name="switched")
    return [
        agent("plain"),
        agent("fresh"),
        agent("a/b test", arms=[10, 20, 30], sticky=True, window="1h"),
        agent("sticky", sticky=True, window="1h"),
        agent("brief", window=0.5),
        agent("device", by_device),
        switched,
    ]
"""
FLAGS = "/ofrep/v1/evaluate/flags"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    # The service, like this process, needs a file for each waiting request.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 8192), most))
    with Service(tmp_path_factory.mktemp("shop"), SHOP) as running:
        yield running
        assert TOKEN not in running.output
        assert "Traceback" not in running.output


def stored(
    service, statement="SELECT * FROM ppl_bandits_log WHERE experiment <> 'brief'", **values
):
    return query(f"sqlite:///{service.folder}/shop.db", statement, **values)


def reward_of(service, id):
    return [
        x
        for (x,) in stored(service, "SELECT reward FROM ppl_bandits_log WHERE id = :id", id=str(id))
    ]


def test_rewards_give_the_exact_posterior_and_the_metrics(service):
    rewards = {"a": [1] * 2 + [0] * 58, "b": [1] * 50 + [0] * 10, "c": []}
    assert service.call("fresh", "summary")["should_stop"] is False
    for arm, own in rewards.items():
        made = [service.call("fresh", "choose", {"eligible": [arm]}) for _ in range(len(own) + 1)]
        assert {(x["arm"], x["propensity"]) for x in made} == {(arm, 1)}
        reports = [{"id": x["id"], "reward": y} for x, y in zip(made, own, strict=False)]
        assert service.call("fresh", "observe", reports) == {"observed": len(own)}
    own = {"experiment": "fresh"}
    eventually(lambda: service.metric("ppl_bandits_unlearnt_decisions", **own) == 0)

    found = service.call("fresh", "summary?baseline=a")
    rows = {row["arm"]: row for row in found["summary"]}
    assert [(x["count"], x["pending"]) for x in rows.values()] == [(60, 1), (60, 1), (0, 1)]
    # Each is the mean of 10,000 draws, whose sd is at most 0.29.
    assert [x["mean"] for x in rows.values()] == pytest.approx([3 / 62, 51 / 62, 0.5], abs=0.012)
    assert rows["b"]["lift_low"] < 48 / 62 < rows["b"]["lift_high"]
    assert found["health"] == {"ok": True, "problems": []}
    decisions = [service.metric("ppl_bandits_decisions_total", arm=arm, **own) for arm in rows]
    assert decisions == [61, 61, 1]
    assert service.metric("ppl_bandits_rewards_total", **own) == 120
    assert service.metric("ppl_bandits_open_decisions", **own) == 3
    assert service.metric("ppl_bandits_healthy", **own) == 1
    assert 0 < service.metric("ppl_bandits_posterior_age_seconds", **own) < 120
    timed = "ppl_bandits_request_duration_seconds_count"
    assert service.metric(timed, route="choose", status="200") >= 123


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"Authorization": "Bearer"},
        {"Authorization": f"Bearer {TOKEN[:-1]}"},
        {"Authorization": f"Bearer {TOKEN}é"},
        {"Authorization": f"Basic {TOKEN}"},
        {"X-API-Key": ""},
    ],
)
def test_every_route_but_one_needs_the_token(service, headers):
    before = stored(service)
    for path in ("/experiments/plain/choose", "/experiments/no/observe", f"{FLAGS}/plain", "/no"):
        assert service.post(path, {}, headers).status == 401
    for path in ("/experiments/plain/summary", "/metrics", "/openapi.json"):
        answer = service.get(path, headers)
        assert (answer.status, answer.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert service.get("/healthz", headers).status == 200
    assert stored(service) == before


def test_a_slate_takes_a_reward_for_each_position(service):
    slate = service.call("plain", "choose", {"size": 2, "eligible": ["c", "a"]})
    assert sorted(slate["arm"]) == ["a", "c"]
    assert slate["propensity"][0] == slate["propensity"][1] > 0
    halves = [{"id": slate["id"], "reward": 1}] * 2
    assert service.post("/experiments/plain/observe", halves).status == 400
    service.call("plain", "observe", {"id": slate["id"], "reward": [1, None]})
    assert reward_of(service, slate["id"]) == [1, None]


def test_a_list_of_rewards_is_stored_whole_or_not_at_all(service):
    for id in ("ann", "bob"):
        assert service.call("sticky", "choose", {"id": id})["id"] == id
    reports = [
        {"id": "ann", "reward": 0, "time": dt.datetime.now(dt.UTC).isoformat()},
        {"id": "bob", "reward": 1, "add": True, "event": "order 1", "time": 1000 * time.time()},
    ]
    refused = service.post("/experiments/sticky/observe", [*reports, {"id": "eve", "reward": 1}])
    assert (refused.status, "'eve' is unknown" in refused.body["error"]) == (400, True)
    assert reward_of(service, "ann") == reward_of(service, "bob") == [None]
    for _ in range(2):
        service.call("sticky", "observe", reports)
    assert (reward_of(service, "ann"), reward_of(service, "bob")) == ([0], [1])


def test_a_window_closes_with_no_request_to_close_it(service):
    *others, id = [service.call("brief", "choose")["id"] for _ in range(10)]
    eventually(lambda: reward_of(service, id) == [0])
    service.call("brief", "observe", [{"id": x, "reward": 1} for x in (*others, id)])
    assert reward_of(service, id) == [0]
    assert service.metric("ppl_bandits_late_rewards", experiment="brief") == 10


def test_an_experiment_that_another_process_has_switched_is_unavailable_and_unhealthy(service):
    with pb.Agent(pb.UCB(), store=service.folder / "shop.db", name="switched") as other:
        other.switch(pb.Uniform())
    answer = service.post("/experiments/switched/choose")
    assert (answer.status, "different policy" in answer.body["error"]) == (503, True)
    assert service.metric("ppl_bandits_healthy", experiment="switched") == 0
    assert service.get("/healthz").status == 200


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("choose", b"{", 400, "not valid JSON"),
        ("choose", b'{"context": NaN}', 400, "not valid JSON"),
        ("choose", b'"\xff"', 400, "not valid JSON"),
        ("choose", [], 400, "JSON object"),
        ("choose", {"eligble": ["a"]}, 400, "eligble"),
        ("choose", {"eligible": ["z"]}, 400, "'z'"),
        ("choose", {"size": 4}, 400, "slate of 4"),
        ("choose", {"id": True}, 400, "id: must be text"),
        ("choose", {"id": "\x1freplaced at 1 x"}, 400, "must not begin"),
        ("choose", {"context": {"x": 1}}, 400, "context"),
        ("choose", b'{"context": %b}' % (b"[" * 16 + b"]" * 16), 400, "nested over 16"),
        ("choose", b"[" * 100_000, 400, "recursion"),
        ("choose", b" " * (bodies.MOST_BYTES + 1), 413, "1,048,576 bytes"),
        ("choose", iter([b" " * 2**16] * 17), 413, "1,048,576 bytes"),
        ("observe", {"id": "cy"}, 400, "reward"),
        ("observe", {"id": "cy", "reward": 2}, 400, "got the reward [2.0]"),
        ("observe", {"id": "cy", "reward": 1, "time": "2999-01-01"}, 400, "the server's is only"),
        ("observe", {"id": "cy", "reward": 1, "time": "2020-01-01"}, 400, "cannot have led to it"),
        ("observe", {"id": "cy", "reward": 1, "time": 17}, 400, "since 1970"),
        ("observe", [{"id": "cy", "reward": 1}] * 10_001, 400, "at most 10000"),
        ("summary", {}, 405, "no route POST"),
        ("chose", {}, 404, "no route"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_request_is_told_its_cause_and_changes_nothing(service, route, body, status, cause):
    service.call("sticky", "choose", {"id": "cy"})
    before = stored(service)
    answer = service.post(f"/experiments/sticky/{route}", body)
    assert (answer.status, cause in answer.body["error"]) == (status, True), answer.body
    assert stored(service) == before


def test_past_the_limit_a_request_is_refused_while_the_others_wait(service):
    before = len(stored(service))
    path = "/experiments/plain/choose"
    with selectors.DefaultSelector() as answered, locked(service.folder / "shop.db"):
        links = [service.send("POST", path) for _ in range(routes.MOST_WAITING + 5)]
        for link in links:
            answered.register(link.sock, selectors.EVENT_READ)
        eventually(lambda: len(answered.select(0)) >= 5, seconds=8)
    answers = [service.receive(link) for link in links]
    assert [x.headers["Retry-After"] for x in answers if x.status == 429] == ["1"] * 5
    ids = {x.body["id"] for x in answers if x.status == 200}
    assert len(ids) == len(stored(service)) - before == routes.MOST_WAITING


@pytest.fixture
def flags(service):
    provider = OFREPProvider(service.url, headers_factory=lambda: {"X-API-Key": TOKEN})
    api.set_provider_and_wait(provider)
    yield api.get_client()
    provider.session.close()
    api.shutdown()


def test_the_openfeature_provider_gets_decisions(service, flags):
    visitor = EvaluationContext("dee", {"email": "dee@example.com", "plan": {"seats": [1, 2]}})
    first, again = (flags.get_integer_details("a/b test", 0, visitor) for _ in range(2))
    assert (first.error_code, first.reason, first.variant) == (None, "SPLIT", str(first.value))
    assert first.value in (10, 20, 30)
    assert first.flag_metadata["id"] == "dee"
    assert first.flag_metadata["propensity"] == pytest.approx(1 / 3, abs=0.06)  # 4 sd of a tally
    assert again == first
    ids = {flags.get_string_details("plain", "", visitor).flag_metadata["id"] for _ in range(3)}
    assert len(ids) == 3
    service.call("plain", "observe", [{"id": id, "reward": 0} for id in ids])

    with pb.Store(service.folder / "shop.db") as store:
        store.pause("plain", "c")
        paused = flags.get_string_details("plain", "")
        store.resume("plain")
    assert (paused.value, paused.reason, paused.flag_metadata["propensity"]) == ("c", "STATIC", 1)
    assert flags.get_string_details("plain", "").reason == "SPLIT"


def test_attributes_that_the_model_does_not_read_are_ignored_from_the_first(service, flags):
    def evaluate(**attributes):
        return flags.get_string_details("device", "fallback", EvaluationContext("u", attributes))

    service.call("device", "summary")
    # The provider would not wait for the first request to compile.
    first = {"context": {"mobile": 1, "email": "a@example.com", "plan": {}, "age": None}}
    assert service.post(f"{FLAGS}/device", first).status == 200
    assert evaluate(mobile=0, other=[1, 2]).value in "abc"
    assert evaluate(mobile=7).error_code == "INVALID_CONTEXT"
    lacking = evaluate(email="a@example.com")
    assert (lacking.value, lacking.error_code) == ("fallback", "INVALID_CONTEXT")
    assert "'mobile' is missing" in lacking.error_message
    contexts = stored(service, "SELECT context FROM ppl_bandits_log WHERE experiment = 'device'")
    assert {name for (text,) in contexts for name in json.loads(text)} == {"mobile"}
    assert len(service.call("device", "summary")["summary"]) == 3


def test_openfeatures_errors_have_their_codes(service, flags):
    assert flags.get_string_details("no such", "").error_code == "FLAG_NOT_FOUND"
    assert flags.get_string_details("sticky", "").error_code == "TARGETING_KEY_MISSING"
    for body, code in [
        (b"{", "PARSE_ERROR"),
        ([], "PARSE_ERROR"),
        ({"context": 3}, "INVALID_CONTEXT"),
        ({"context": {"targetingKey": ["a"]}}, "INVALID_CONTEXT"),
    ]:
        answer = service.post(f"{FLAGS}/sticky", body)
        assert (answer.status, answer.body["key"], answer.body["errorCode"]) == (
            400,
            "sticky",
            code,
        )
        assert answer.body["errorDetails"]
    bulk = service.post(FLAGS, {"context": {}})
    assert (bulk.status, "nobody sees" in bulk.body["errorDetails"]) == (404, True)


@pytest.fixture(scope="module")
def description(service):
    return service.get("/openapi.json").body


def check_is_described(description, path, answer):
    (operation,) = (x for x in description["paths"][path].values() if isinstance(x, dict))
    schema = operation["responses"][str(answer.status)]["content"]["application/json"]["schema"]
    jsonschema.validate(answer.body, schema | {"components": description["components"]})


def test_the_description_is_valid_openapi(service, description):
    openapi_spec_validator.validate(description)
    for asked in ("summary", "summary?baseline=20", "summary?baseline=40"):
        answer = service.get(f"/experiments/a%2Fb%20test/{asked}")
        assert answer.status == (400 if "40" in asked else 200)
        check_is_described(description, "/experiments/{name}/summary", answer)


_LIKELY = st.sampled_from(["a", "b", "c", "cy", 0, 1, 2, 0.5, -1, 1e308, 2**63, 10**400, "", "\0"])
_CELLS = _LIKELY | st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
_KEYS = st.sampled_from(["mobile", "reward", "a", "targetingKey", ""])
_VALUES = st.recursive(
    _CELLS, lambda x: st.lists(x, max_size=3) | st.dictionaries(_KEYS, x, max_size=3), max_leaves=6
)
_CHOICES = st.fixed_dictionaries({}, optional=dict.fromkeys(bodies.Choose.model_fields, _VALUES))
_REPORTS = st.fixed_dictionaries(
    {"id": st.just("fuzzed") | _VALUES, "reward": _VALUES},
    optional={"time": _VALUES, "add": st.booleans() | _VALUES, "event": _VALUES},
)
_ANY = st.binary(max_size=20) | _VALUES.map(json.dumps)
_REQUESTS = st.one_of(
    st.tuples(st.just("/experiments/{name}/choose"), _CHOICES | _ANY),
    st.tuples(st.just("/experiments/{name}/observe"), _REPORTS | st.lists(_REPORTS) | _ANY),
    st.tuples(st.just(FLAGS + "/{name}"), st.fixed_dictionaries({"context": _VALUES}) | _ANY),
)


@pytest.mark.parametrize("count", [300, pytest.param(5000, marks=pytest.mark.verify)])
def test_no_malformed_request_gets_a_500(service, description, count):
    names = ["plain", "sticky", "device"]
    for name in names:
        context = {"mobile": 1} if name == "device" else None
        service.post(f"/experiments/{name}/choose", {"id": "fuzzed", "context": context})
    turns = "SELECT sum(decisions + on_time + late), count(*) FROM ppl_bandits_experiments"

    @hypothesis.settings(max_examples=count, suppress_health_check=list(hypothesis.HealthCheck))
    @hypothesis.given(st.sampled_from(names), _REQUESTS)
    def check(name, request):
        path, body = request
        before = stored(service, turns)
        answer = service.post(path.format(name=name), body)
        assert answer.status in (200, 400), answer.body
        check_is_described(description, path, answer)
        assert answer.status == 200 or stored(service, turns) == before
        assert not any(leak in str(answer.body) for leak in ("Traceback", "shop.db", "shop.py"))

    check()
