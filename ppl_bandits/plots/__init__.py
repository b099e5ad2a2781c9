"""Results in, matplotlib figures out. matplotlib is imported on the first call."""

from ppl_bandits.plots.simulation import regret

__all__ = ["regret"]
