"""Executors, resuming, saved results and requests that cannot fit."""

import contextlib
import importlib
import multiprocessing
import os
import pathlib
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import h5py
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from distributed import Client, LocalCluster

import ppl_bandits as pb

COINS = pb.envs.Bernoulli([0.5, 0.4, 0.3])
THOMPSON = pb.Thompson(pb.models.bernoulli)
FIXTURE = pathlib.Path(__file__).parents[1] / "fixtures" / "result-1.nc"


@pytest.mark.verify
@pytest.mark.filterwarnings("default::DeprecationWarning", "default::ResourceWarning")
def test_a_cluster_gives_the_local_result_though_a_worker_is_killed(tmp_path):
    margins = np.array([1.0, 2.0, 1.5])

    def model(arm, num_arms, reward=None):
        demand = numpyro.sample("demand", dist.Gamma(2.0).expand([num_arms]))
        numpyro.deterministic("value", jnp.asarray(margins)[arm] * demand[arm])
        numpyro.sample("reward", dist.Poisson(demand[arm]), obs=reward)

    sweep = pb.envs.FromModel(model, 3), {"ts": pb.Thompson(model)}, 300, 12
    margins = margins[::-1]  # the world keeps the margins that it was made with
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **options) as cluster, Client(cluster) as client:
        pids = client.run(os.getpid)
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(
                pb.simulate, *sweep, executor=client.get_executor(), folder=tmp_path, piece_runs=2
            )
            while not (running.done() or list(tmp_path.glob("*.nc"))):
                time.sleep(0.01)
            busy = max(client.processing().items(), key=lambda item: len(item[1]))
            assert busy[1]
            os.kill(pids[busy[0]], signal.SIGKILL)
            xr.testing.assert_allclose(running.result().regret, pb.simulate(*sweep).regret)


class Fragile(ThreadPoolExecutor):
    """Counts its pieces, and fails after so many."""

    def __init__(self, lasts=np.inf):
        super().__init__(1)
        self.lasts, self.pieces = lasts, 0

    def submit(self, function, *arguments):
        def piece():
            self.pieces += 1
            if self.pieces > self.lasts:
                time.sleep(0.5)
                raise ConnectionError
            return function(*arguments)

        return super().submit(piece)


def test_an_interrupted_sweep_resumes_and_a_changed_one_starts_afresh(tmp_path):
    def play(executor, env=COINS, policy=THOMPSON, runs=6, **options):
        with executor:
            options |= {"executor": executor, "folder": tmp_path, "piece_runs": 2}
            return pb.simulate(env, {"ts": policy}, 100, runs, **options).regret, executor.pieces

    with pytest.raises(ConnectionError):
        play(Fragile(2))
    regret, pieces = play(Fragile())
    assert pieces == 1
    xr.testing.assert_allclose(regret, pb.simulate(COINS, {"ts": THOMPSON}, 100, 6).regret)
    fewer, pieces = play(Fragile(), runs=3)
    assert pieces == 0
    xr.testing.assert_equal(fewer, regret[:, :3])
    assert play(Fragile(), runs=2, seed=1)[1] == 1
    assert play(Fragile(), pb.envs.Bernoulli([0.5, 0.4, 0.2]), runs=2)[1] == 1
    assert play(Fragile(), policy=pb.Thompson(pb.models.bernoulli, floor=0.1), runs=2)[1] == 1


class Doubtful(pb.Uniform):
    def update(self, state, feedback, key):
        return state, {pb.extend.Problem("Déjà vu."): feedback.now == 3}


def unhealthy_updates(**options):
    policies = {"α, 1": THOMPSON, "doubtful": Doubtful()}  # noqa: RUF001
    with pytest.warns(pb.InferenceWarning, match=r"Déjà vu. Affected: 'doubtful' \(5% of"):
        return pb.simulate(COINS, policies, 20, 4, checkpoints=[20], checkpoint_runs=3, **options)


def test_a_result_survives_its_file_and_its_pieces(tmp_path):
    result = unhealthy_updates()
    result.save(tmp_path / "result.nc")
    unhealthy_updates(folder=tmp_path / "pieces", piece_runs=2)
    resumed = unhealthy_updates(folder=tmp_path / "pieces")
    loaded = pb.Result.load(tmp_path / "result.nc")
    pd.testing.assert_frame_equal(loaded.summary(), result.summary())
    for other in (loaded, resumed):
        xr.testing.assert_allclose(other.regret, result.regret)
        xr.testing.assert_allclose(other.fidelity, result.fidelity)
        assert other.problems == result.problems
    xr.testing.assert_equal(xr.load_dataset(tmp_path / "result.nc")["reward"], result.reward)


@pytest.mark.both_stacks
def test_format_1_opens():
    result = pb.Result.load(FIXTURE)
    assert result.problems == {"α, 1": [], "doubtful": ["Déjà vu."]}  # noqa: RUF001
    assert result.summary()["unhealthy"].tolist() == [0, 0.05]
    np.testing.assert_allclose((result.regret + result.reward)[..., -1], 20 * 0.5)
    assert result.fidelity["mean_error"].shape == (1, 3, 1)


@pytest.mark.both_stacks
def test_a_damaged_or_newer_file_is_refused(tmp_path):
    path, content = tmp_path / "result.nc", FIXTURE.read_bytes()
    number = pb.Result.load(FIXTURE).regret.values[0, 0].tobytes()
    steps = np.arange(1, 21).tobytes()
    for damaged in (
        content[:5000],
        b"regret",
        content.replace(number, bytes(len(number))),
        content.replace(steps, np.arange(2, 22).tobytes()),
        content.replace(b"doubtful", b"doubtfal"),
    ):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            pb.Result.load(path)
    xr.load_dataset(FIXTURE).assign_attrs(version=2).to_netcdf(path, engine="h5netcdf")
    with pytest.raises(ValueError, match="Upgrade"):
        pb.Result.load(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "claims more bytes"), ({"compression": "gzip"}, "is compressed")],
)
def test_a_variable_that_could_unpack_to_any_size_is_refused(options, message, tmp_path):
    path = tmp_path / "result.nc"
    path.write_bytes(FIXTURE.read_bytes())
    with h5py.File(path, "a") as file:
        file.create_dataset("huge", (10**12,), float, chunks=(1000,), **options)
    with pytest.raises(ValueError, match=f"damaged.*{message}"):
        pb.Result.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.assign(unhealthy=data["unhealthy"] * np.nan), "not finite"),
        (lambda data: data.assign(regret=data["regret"].isel(run=0, drop=True)), "the dims"),
        (lambda data: data.drop_vars("reported"), "reported"),
    ],
)
def test_what_no_simulation_gives_is_refused_despite_its_checksum(change, message, tmp_path):
    pb.Result(change(pb.Result.load(FIXTURE)._data)).save(tmp_path / "result.nc")
    with pytest.raises(ValueError, match=f"damaged.*{message}"):
        pb.Result.load(tmp_path / "result.nc")


def test_executors_and_work_that_cannot_serve_are_refused():
    lock = threading.Lock()

    def model(arm, num_arms, reward=None):
        with lock:
            pb.models.bernoulli(arm, num_arms, reward)

    with pytest.raises(ValueError, match="get_executor"):
        pb.simulate(COINS, THOMPSON, executor="dask")
    with contextlib.ExitStack() as stack:
        forking = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("fork")))
        with pytest.raises(ValueError, match="spawn"):
            pb.simulate(COINS, THOMPSON, executor=forking)
        with pytest.raises(ValueError, match="cannot be sent"):
            pb.simulate(
                pb.envs.FromModel(model, 3), THOMPSON, executor=stack.enter_context(Fragile())
            )


@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        (pb.Thompson(pb.models.bernoulli, pb.NUTS()), {"horizon": 10**10}, "online method"),
        (THOMPSON, {"horizon": 10**10, "delay": 10**9}, "Lower update_every or delay"),
        (THOMPSON, {"runs": 10**9}, "several calls"),
        (
            pb.Thompson(pb.models.bernoulli, pb.NUTS()),
            {"horizon": 10**12, "delay": dist.Geometric(0.2)},
            "online method",
        ),
        (pb.Uniform(), {"env": pb.envs.LinearGaussian(10**9, 1000, shared=True)}, "fewer arms"),
        (THOMPSON, {"folder": __file__}, "path of a folder"),
    ],
)
def test_what_cannot_fit_is_refused_at_once(policy, options, message):
    with pytest.raises(ValueError, match=message):
        pb.simulate(**{"env": COINS, "policies": policy} | options)


@pytest.mark.verify
def test_a_worker_that_would_play_another_model_is_refused(tmp_path, monkeypatch):
    (tmp_path / "shop.py").write_text(
        "import ppl_bandits as pb\n"
        "PRIOR = 1.0\n"
        "def model(arm, num_arms, reward=None):\n"
        "    pb.models.bernoulli(arm, num_arms, reward, alpha=PRIOR)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    shop = importlib.import_module("shop")
    sweep = COINS, pb.Thompson(shop.model), 100, 2
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        remote = pb.simulate(*sweep, delay=dist.Poisson(3.0), executor=pool, piece_runs=2)
        local = pb.simulate(*sweep, delay=dist.Poisson(3.0))
        xr.testing.assert_allclose(remote.regret, local.regret)
        shop.PRIOR = 500.0
        with pytest.raises(ValueError, match="import modules afresh"):
            pb.simulate(*sweep, executor=pool)


@pytest.mark.verify
@pytest.mark.slow
def test_more_runs_reuse_the_pieces_of_a_random_delay(tmp_path):
    for runs in (1, 8):
        pb.simulate(
            COINS, pb.UCB(), 5000, runs, delay=dist.LogNormal(0, 1.5), folder=tmp_path, piece_runs=8
        )
    assert sorted(path.name[20:] for path in tmp_path.iterdir()) == ["-0-0.nc", "-1-7.nc"]
