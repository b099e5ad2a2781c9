"""Thompson sampling for any NumPyro reward model.

The public interface is `__all__` here and in `envs`, `extend`, `models`, `plots`, `predictors`
and `sets`. Every other module is private. JAX is loaded with the first name that needs it.
"""

import importlib
import os
import threading
from typing import TYPE_CHECKING

from ppl_bandits.agent.errors import StoreError, UnavailableError
from ppl_bandits.system import forking as _forking
from ppl_bandits.tracing.started import has_started as _has_started

if TYPE_CHECKING:
    from ppl_bandits import (
        envs,
        extend,
        models,
        plots,
        predictors,
        sets,
    )
    from ppl_bandits.agent.agent import Agent
    from ppl_bandits.agent.operating.store import Store
    from ppl_bandits.agent.reports.status import Status
    from ppl_bandits.checking.report import ModelCheck, ModelWarning
    from ppl_bandits.comparison.calibration import Calibration, calibrate
    from ppl_bandits.comparison.report import Comparison, compare_posteriors
    from ppl_bandits.envs.base import Environment
    from ppl_bandits.fitting.explain import explain
    from ppl_bandits.fitting.fit import fit
    from ppl_bandits.fitting.posterior import Posterior
    from ppl_bandits.inference.auto import Auto
    from ppl_bandits.inference.base import Inference
    from ppl_bandits.inference.conjugate.method import Conjugate
    from ppl_bandits.inference.langevin import Langevin
    from ppl_bandits.inference.laplace import Laplace
    from ppl_bandits.inference.nuts import NUTS
    from ppl_bandits.inference.smc import SMC
    from ppl_bandits.inference.svi import SVI
    from ppl_bandits.inputs.hashing import hash_features
    from ppl_bandits.logs.log import Log
    from ppl_bandits.logs.read import read_log
    from ppl_bandits.offline.estimates import compare_policies, evaluate
    from ppl_bandits.offline.gains.curve import gain_curve
    from ppl_bandits.offline.replay import Replay, replay
    from ppl_bandits.policies.base import Policy
    from ppl_bandits.policies.baselines import OFUL, BayesUCB, EpsilonGreedy, Greedy, LinUCB
    from ppl_bandits.policies.budgets.policy import Budgeted
    from ppl_bandits.policies.information import IDS
    from ppl_bandits.policies.model_free import UCB, Uniform
    from ppl_bandits.policies.posterior_policy import PosteriorPolicy
    from ppl_bandits.policies.theory import lai_robbins, theory_scale
    from ppl_bandits.policies.thompson import Thompson
    from ppl_bandits.policies.top_two import TopTwo
    from ppl_bandits.rounds import InferenceWarning
    from ppl_bandits.simulation.result import Result
    from ppl_bandits.simulation.simulate import simulate

__all__ = [
    "IDS",
    "NUTS",
    "OFUL",
    "SMC",
    "SVI",
    "UCB",
    "Agent",
    "Auto",
    "BayesUCB",
    "Budgeted",
    "Calibration",
    "Comparison",
    "Conjugate",
    "Environment",
    "EpsilonGreedy",
    "Greedy",
    "Inference",
    "InferenceWarning",
    "Langevin",
    "Laplace",
    "LinUCB",
    "Log",
    "ModelCheck",
    "ModelWarning",
    "Policy",
    "Posterior",
    "PosteriorPolicy",
    "Replay",
    "Result",
    "Status",
    "Store",
    "StoreError",
    "Thompson",
    "TopTwo",
    "UnavailableError",
    "Uniform",
    "calibrate",
    "compare_policies",
    "compare_posteriors",
    "envs",
    "evaluate",
    "explain",
    "extend",
    "fit",
    "gain_curve",
    "hash_features",
    "lai_robbins",
    "models",
    "plots",
    "predictors",
    "read_log",
    "replay",
    "sets",
    "simulate",
    "theory_scale",
]

_PACKAGES = ("envs", "extend", "models", "plots", "predictors", "sets")
_WITH_JAX = {
    "agent.agent": "Agent",
    "checking.report": "ModelCheck ModelWarning",
    "comparison.calibration": "Calibration calibrate",
    "comparison.report": "Comparison compare_posteriors",
    "envs.base": "Environment",
    "fitting.explain": "explain",
    "fitting.fit": "fit",
    "fitting.posterior": "Posterior",
    "inference.auto": "Auto",
    "inference.base": "Inference",
    "inference.conjugate.method": "Conjugate",
    "inference.langevin": "Langevin",
    "inference.laplace": "Laplace",
    "inference.nuts": "NUTS",
    "inference.smc": "SMC",
    "inference.svi": "SVI",
    "inputs.hashing": "hash_features",
    "logs.log": "Log",
    "logs.read": "read_log",
    "offline.estimates": "compare_policies evaluate",
    "offline.gains.curve": "gain_curve",
    "offline.replay": "Replay replay",
    "policies.base": "Policy",
    "policies.baselines": "OFUL BayesUCB EpsilonGreedy Greedy LinUCB",
    "policies.budgets.policy": "Budgeted",
    "policies.information": "IDS",
    "policies.model_free": "UCB Uniform",
    "policies.posterior_policy": "PosteriorPolicy",
    "policies.theory": "lai_robbins theory_scale",
    "policies.thompson": "Thompson",
    "policies.top_two": "TopTwo",
    "rounds": "InferenceWarning",
    "simulation.result": "Result",
    "simulation.simulate": "simulate",
}
"""The names that each module gives, as in the imports above."""
_WITHOUT_JAX = {"Status": "agent.reports.status", "Store": "agent.operating.store"}

_loading = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child would wait for good for imports that are half done
    os.register_at_fork(
        before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release
    )

_forking.watch(_has_started)


def _take(module: str, names: str) -> None:
    loaded = importlib.import_module(f"{__name__}.{module}")
    globals().update({name: getattr(loaded, name) for name in names.split()})


def _load_all() -> None:
    """Load all that needs JAX at once, so that no import falls into a trace or a live round."""
    importlib.import_module(f"{__name__}.system.frameworks")
    for package in _PACKAGES:
        importlib.import_module(f"{__name__}.{package}")
    for module, names in _WITH_JAX.items():
        _take(module, names)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # or else a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with _loading:
            if name in _WITHOUT_JAX:
                _take(_WITHOUT_JAX[name], name)
            else:
                _load_all()
        return globals()[name]
