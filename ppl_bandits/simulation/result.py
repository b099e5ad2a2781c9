"""What a simulation returns."""

import dataclasses
import os
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

from ppl_bandits.checking.report import ModelWarning
from ppl_bandits.rounds import InferenceWarning
from ppl_bandits.simulation import netcdf
from ppl_bandits.system.lazy import pd, xr
from ppl_bandits.types import HostArray


def mean_interval(
    samples: HostArray, level: float = 0.95
) -> tuple[HostArray, HostArray, HostArray]:
    """Return the mean over the first axis and its Student t interval (NaN for one sample)."""
    count = len(samples)
    mean = samples.mean(0)
    if count < 2:
        return mean, mean * np.nan, mean * np.nan
    half = stdtrit(count - 1, (1 + level) / 2) * samples.std(0, ddof=1) / np.sqrt(count)
    return mean, mean - half, mean + half


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Result:
    """The outcome of `simulate`. Print it for a summary.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> env = pb.envs.Bernoulli([0.5, 0.4, 0.4])
    >>> policies = {"ts": pb.Thompson(pb.models.bernoulli)}
    >>> result = pb.simulate(env, policies, horizon=500, runs=10)
    >>> result.summary().index.tolist()
    ['ts']
    >>> result.problems
    {'ts': []}

    A result can be kept in a file:

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     result.save(f"{folder}/regret.nc")
    ...     pb.Result.load(f"{folder}/regret.nc").regret.equals(result.regret)
    True
    """

    _data: xr.Dataset
    """As docs/scale.md describes for the saved file."""
    _fidelity: xr.Dataset | None = None

    @property
    def problems(self) -> dict[str, list[str]]:
        """For each policy, its inference's problems and its model's gross misfit, with remedies."""
        return self._sentences("reported", "doubted", "misfit")

    @property
    def unchecked(self) -> dict[str, list[str]]:
        """For each policy, why its posterior could not be checked, if so."""
        return self._sentences("unchecked")

    def _sentences(self, *kinds: str) -> dict[str, list[str]]:
        found = self._data[list(kinds)].to_dataarray().any(["variable", "run"]).to_pandas()
        return {str(name): found.columns[row].tolist() for name, row in found.iterrows()}

    @property
    def fidelity(self) -> xr.Dataset:
        """Each model-based policy's distance from the reference, with dims (policy, run, step).

        The variables are `mean_error`, `sd_ratio_min`, `sd_ratio_max`, `choice_tv`, `pareto_k`
        and `healthy`, as in `compare_posteriors`, and `reference_healthy`. They describe the
        posterior itself, before any `scale`. Each of the first four has a noise floor, as in
        `floor_mean_error`: what two exact samples with as many distinct draws differ by.
        """
        if self._fidelity is None:
            raise ValueError(
                "No posterior was compared. Pass checkpoints= to simulate, with a policy that "
                "has a model."
            )
        return self._fidelity

    @property
    def regret(self) -> xr.DataArray:
        """Cumulative expected regret, with dims (policy, run, step).

        The steps are an even grid, a logarithmic grid with every power of ten, and the last.
        """
        return self._data["regret"]

    @property
    def reward(self) -> xr.DataArray:
        """Cumulative expected reward, laid out as `regret` is."""
        return self._data["reward"]

    @property
    def stopping(self) -> pd.DataFrame:
        """A row for each policy, about the rule that was given as `stop`.

        `stopped` is the share of all runs in which it named an arm, and `wrong` the share in which
        that arm was not strictly the best. `steps` is the median duration, in which a run that
        never stopped lasts to the horizon. `loss` is the mean of the value that the named arm
        forgoes at each later decision, over the runs that stopped.
        """
        if "stopped_at" not in self._data:
            raise ValueError("No stopping rule was tried. Pass stop= to simulate.")
        step, loss, wrong = (self._data[x].to_pandas().T for x in ("stopped_at", "loss", "wrong"))
        steps = step.fillna(int(self.regret["step"][-1])).median()
        columns = {"stopped": step.notna().mean(), "wrong": wrong.mean(), "steps": steps}
        return pd.DataFrame(columns | {"loss": loss.mean()})

    def summary(self) -> pd.DataFrame:
        """Return a row for each policy, about the regret at the last step.

        Returns
        -------
        DataFrame
            The columns are:

            - `mean`, `low`, `high`: the mean over runs and its 95% interval.
            - `median`, `q95`: the median and the 95th percentile over runs.
            - `difference`, `difference_low`, `difference_high`: the mean of this policy's regret
              less the first policy's, run for run, and its 95% interval.
            - `unhealthy`: the share of updates whose inference had a problem.
            - `seconds`, `compile_seconds`: the wall time of the runs, and of compiling before them.
              With an executor, they are summed over its workers.
        """
        final = self.regret.values[..., -1].T
        data = self._data
        columns = dict(zip(("mean", "low", "high"), mean_interval(final), strict=True))
        columns |= {"median": np.median(final, axis=0), "q95": np.quantile(final, 0.95, axis=0)}
        names = ("difference", "difference_low", "difference_high")
        columns |= dict(zip(names, mean_interval(final - final[:, :1]), strict=True))
        columns["unhealthy"] = data["unhealthy"].mean("run").values
        columns |= {name: data[name].sum("run").values for name in ("seconds", "compile_seconds")}
        return pd.DataFrame(columns, index=data.indexes["policy"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a NetCDF-4 file, which `xarray.open_dataset` reads too.

        Parameters
        ----------
        path
            The file to write.
        """
        netcdf.write(path, self._data, self._fidelity)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Result":
        """Read a file that `save` wrote.

        Parameters
        ----------
        path
            The file to read.

        Returns
        -------
        Result
            The result as it was saved.
        """
        return cls(*netcdf.read(path))

    def __repr__(self) -> str:
        runs = self.regret.sizes["run"]
        steps = int(self.regret["step"][-1])
        lines = [
            f"Regret over {runs:,} runs of {steps:,} steps",
            self.summary().round(2).to_string(),
        ]
        if "stopped_at" in self._data:
            lines += ["The stopping rule", self.stopping.round(4).to_string()]
        notes = (*self.problems.items(), *self.unchecked.items())
        return "\n".join(lines + [f"{name}: {text}" for name, found in notes for text in found])


def joined(results: Sequence[Result], along: str) -> Result:
    """Join the results of different policies, or of different runs."""

    def join(parts: list[xr.Dataset]) -> xr.Dataset:
        whole = parts[0] if len(parts) == 1 else xr.concat(parts, along, join="outer", fill_value=0)
        return whole.sortby("run") if along == "run" else whole

    compared = [result._fidelity for result in results if result._fidelity is not None]
    return Result(join([result._data for result in results]), join(compared) if compared else None)


def renamed(result: Result, name: str, runs: Sequence[int]) -> Result:
    """Return those of `runs` that a single policy's result holds, under another name."""

    def cut(data: xr.Dataset) -> xr.Dataset:
        return data.isel(run=np.isin(data["run"], runs)).assign_coords(policy=[name])

    return Result(cut(result._data), None if result._fidelity is None else cut(result._fidelity))


def doubts(result: Result) -> list[Warning]:
    """Return a warning for each cause, with the policies that it affected and how much."""
    affected: dict[tuple[type[Warning], str], list[str]] = {}
    for name, messages in result.problems.items():
        for message in messages:
            data = result._data.sel(policy=name, problem=message)
            extent = f"{100 * float(data['unhealthy'].mean()):.3g}% of updates had a problem"
            if count := int(data["doubted"].sum()):
                extent = f"{count} of its spot checks"
                if result._fidelity is not None:
                    extent = f"{count} of {result.fidelity['healthy'][0].size} checkpoints"
            if data["misfit"].any():
                affected.setdefault((ModelWarning, message), []).append(repr(name))
            else:
                affected.setdefault((InferenceWarning, message), []).append(f"{name!r} ({extent})")
    return [
        kind(f"{text} Affected: {', '.join(names)}.") for (kind, text), names in affected.items()
    ]
