"""The public entry point of simulation."""

import numbers
import os
import warnings
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor

from ppl_bandits.envs.base import Environment
from ppl_bandits.inference.base import Inference
from ppl_bandits.policies.base import Policy, named_policies
from ppl_bandits.policies.learner import ModelPolicy
from ppl_bandits.simulation.checkpoints import checkpoint_steps
from ppl_bandits.simulation.pending import Delay
from ppl_bandits.simulation.pieces import check_executor, check_folder, play_in_pieces
from ppl_bandits.simulation.result import Result, doubts, joined
from ppl_bandits.simulation.runner import available_cores
from ppl_bandits.simulation.stopping import check_stop
from ppl_bandits.simulation.sweep import Sweep
from ppl_bandits.system.arguments import check_integer, check_seed
from ppl_bandits.tracing.precision import in_float64

_MAX_RUNS = 10**6  # over all policies; each keeps 4 kB


def check_runs(runs: int, policies: int) -> None:
    """Refuse more runs than one result can hold."""
    if runs * policies > _MAX_RUNS:
        raise ValueError(
            f"{runs:,} runs of {policies} policies are past the limit of {_MAX_RUNS:,} in one "
            "result. Split them over several calls, with different seeds."
        )


@in_float64
def simulate(
    env: Environment,
    policies: Mapping[str, Policy] | Policy,
    horizon: int = 10_000,
    runs: int = 100,
    update_every: int = 1,
    seed: int = 0,
    *,
    delay: Delay = 0,
    stop: Mapping[str, object] | None = None,
    checkpoints: int | Iterable[int] | None = None,
    checkpoint_runs: int = 10,
    reference: Inference | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    folder: str | os.PathLike[str] | None = None,
    piece_runs: int | None = None,
    progress: bool = True,
) -> Result:
    """Play each policy in the same worlds, run for run, and record expected regret.

    Parameters
    ----------
    env
        The environment.
    policies
        Policies by name, or a single one.
    horizon
        Decisions in each run.
    runs
        Independent runs. Run r is the same whatever `runs`, `workers` and the other policies.
    update_every
        Decisions between updates. The posterior is frozen meanwhile, but each decision still
        gets its own draw.
    seed
        A non-negative integer.
    delay
        Further decisions made before a reward arrives: a whole number, or a NumPyro distribution
        that is drawn for each decision and rounded up. The reward is learnt at the first update
        after that.
    stop
        Arguments of `Agent.should_stop`, such as `{"error": 0.05}`. The rule is tried at each
        update, for `result.stopping`, and the runs go on all the same. A policy without a model is
        judged by the model of the first that has one.
    checkpoints
        Steps at which to compare each policy's posterior with the reference on that policy's
        own history, for `result.fidelity`; or how many, on a logarithmic grid from step 10.
        Every run then keeps its rows.
    checkpoint_runs
        How many of the runs to compare. Each costs one reference fit for each checkpoint.
    reference
        As for `compare_posteriors`.
    workers
        Threads to use; by default one for each core, or one for each piece on an executor.
    executor
        A `concurrent.futures` executor to play the pieces on, such as `client.get_executor()` for
        a Dask cluster. The result is the same as without it.
    folder
        Where to keep each finished piece, so that an interrupted sweep resumes. A piece is used
        again only for the very same environment, policy and settings.
    piece_runs
        Runs of one policy in a piece. By default an eighth of them, up to 64, for each thread.
    progress
        Whether work longer than a few seconds shows a progress bar.

    Returns
    -------
    Result
        The regret of each policy in each run, with any problems that were found.

    Warns
    -----
    InferenceWarning
        Once for each kind of problem that any policy's inference reported.
    ModelWarning
        Once for each kind of gross misfit in the last rewards of a policy's first three runs.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> env = pb.envs.Bernoulli([0.5, 0.4, 0.4])
    >>> result = pb.simulate(env, {"ts": pb.Thompson(pb.models.bernoulli)}, horizon=500, runs=10)
    >>> result.regret.dims
    ('policy', 'run', 'step')
    """
    named = named_policies(policies)
    horizon = check_integer("horizon", horizon)
    runs = check_integer("runs", runs)
    check_runs(runs, len(named))
    check_executor(executor)
    if workers is None:
        workers = 1 if executor else available_cores()
    workers = check_integer("workers", workers)
    modelled = [policy for policy in named.values() if isinstance(policy, ModelPolicy)]
    sweep = Sweep(
        env=env,
        policies=named,
        horizon=horizon,
        update_every=min(check_integer("update_every", update_every), horizon),
        seed=check_seed(seed),
        delay=check_integer("delay", delay, 0) if isinstance(delay, numbers.Number) else delay,
        checkpoint_steps=checkpoint_steps(checkpoints, horizon),
        checkpoint_runs=check_integer("checkpoint_runs", checkpoint_runs),
        reference=reference,
        stop=check_stop(stop),
        observer=modelled[0] if modelled and stop is not None else None,
    )
    if executor is None and folder is None and piece_runs is None:
        played = sweep.play(sweep.prepare(range(runs)), range(runs), workers, progress)
        result = joined(played, "policy")
    else:
        usual = workers * min(-(-runs // 8), 64)
        size = usual if piece_runs is None else check_integer("piece_runs", piece_runs)
        path = check_folder(folder)
        result = play_in_pieces(sweep, runs, size, workers, executor, path, progress)
    for warning in doubts(result):
        warnings.warn(warning, stacklevel=3)
    return result
