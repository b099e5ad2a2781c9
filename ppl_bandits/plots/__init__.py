"""Results in, matplotlib figures out. matplotlib is imported on the first call."""

import ppl_bandits.system.frameworks  # noqa: F401
from ppl_bandits.plots.agent import arms, history
from ppl_bandits.plots.checking import predictive
from ppl_bandits.plots.comparison import choices, contours, marginals
from ppl_bandits.plots.experiments import gain, learning_curve, lift, policies
from ppl_bandits.plots.ranks import calibration
from ppl_bandits.plots.simulation import fidelity, final_regret, regret, regret_against_compute

__all__ = [
    "arms",
    "calibration",
    "choices",
    "contours",
    "fidelity",
    "final_regret",
    "gain",
    "history",
    "learning_curve",
    "lift",
    "marginals",
    "policies",
    "predictive",
    "regret",
    "regret_against_compute",
]
