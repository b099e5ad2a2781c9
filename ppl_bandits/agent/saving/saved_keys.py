"""The keys under which an agent is saved, frozen since format 1.

They are written out here so that renaming a class or a field changes no file. Each tuple names
the fields of a class in order. To add, drop or move a field, raise the format's version, and
migrate the older ones as `format_1` does.
"""

from collections.abc import Iterator

import jax

from ppl_bandits.inference.alternating import state as alternating
from ppl_bandits.inference.alternating.online import Gaussians
from ppl_bandits.inference.alternating.sweep import Point
from ppl_bandits.inference.conjugate import regression
from ppl_bandits.inference.gaussian import BlockGaussian, FactorGaussian
from ppl_bandits.inference.history import History
from ppl_bandits.inference.langevin import chain as langevin_chain
from ppl_bandits.inference.langevin import engine as langevin
from ppl_bandits.inference.langevin.anchor import Anchor
from ppl_bandits.inference.langevin.rows import Store
from ppl_bandits.inference.laplace import dense, diagonal
from ppl_bandits.inference.lazy import laplace as lazy_laplace
from ppl_bandits.inference.lazy import nuts as lazy_nuts
from ppl_bandits.inference.lazy.evidence import Evidence
from ppl_bandits.inference.lazy.searching import Swarm
from ppl_bandits.inference.lazy.skew import Shape
from ppl_bandits.inference.nuts import chain
from ppl_bandits.inference.nuts import plain as nuts
from ppl_bandits.inference.parameters import method as parameters
from ppl_bandits.inference.refits import Schedule
from ppl_bandits.inference.search.scouts import Scouts
from ppl_bandits.inference.smc import engine as smc
from ppl_bandits.inference.sparse import method as sparse
from ppl_bandits.inference.sparse.gaussian import Frame, Member
from ppl_bandits.inference.svi import autoguide, gaussian
from ppl_bandits.modeling.proofs.summaries import Table
from ppl_bandits.numerics.tree_cholesky import Factor
from ppl_bandits.policies.learner import LearnerState
from ppl_bandits.policies.model_free import Tally
from ppl_bandits.rounds import Batch, Rows

SETTINGS = tuple(
    "seed draws refit_every window default_reward keep_log max_pending max_remembered sticky "
    "learning holdout delay half_life".split()
)
COUNTERS = ("decisions", "on_time", "late", "amended", "now", "dated", "leap")
PLAYS = tuple(
    "arm weight reward spread hidden step time in_slate tally group moment inverse".split()
)
SUMS = ("origin", "powers", "pairs", "faded", "step", "time", "timed", "untimed", "sample")
LOGGING = ("time", "dated", "group", "propensity", "tally", "in_slates")
SETTLED = ("since", "carried", "surprises", "repaid_by", "mean_square", "decisions")
PAIRS_OF_FORMAT_2 = (
    "Beta-Bernoulli",
    "Beta-Binomial",
    "Dirichlet-Categorical",
    "Dirichlet-Multinomial",
    "Gamma-Exponential",
    "Gamma-Poisson",
)
"""The conjugate pairs behind the plan of a file that lists none."""
HISTORY_WEIGHT = "history.chunks.weight"

STATES: dict[type, tuple[str, ...]] = {
    LearnerState: ("posterior", "failed", "updated_at", "key", "history", "substitute", "price"),
    Tally: ("total", "plays", "born", "now", "key"),
    History: ("chunks", "used"),
    Batch: ("rows", "reward", "weight"),
    Rows: ("arm", "context", "features", "position", "slate"),
    BlockGaussian: ("mean", "root"),
    FactorGaussian: ("mean", "sd", "factor"),
    regression.State: ("gaussian", "observations", "squared_error", "memory"),
    dense.State: ("gaussian", "history", "informed", "doubt"),
    diagonal.State: ("gaussian",),
    gaussian.State: ("gaussian", "noise", "history"),
    autoguide.State: ("params", "history"),
    nuts.State: ("chains", "pool", "stats", "history", "until_tuning", "recent", "stickiness"),
    chain.Chain: ("position", "root", "step_size"),
    chain.Stats: tuple("diverging acceptance_rate n_steps tree_depth energy lp step_size".split()),
    lazy_laplace.State: ("gaussian", "mode", "latest", "evidence", "schedule", "shape"),
    Shape: ("pool", "used"),
    lazy_nuts.State: tuple(
        "chains pool stats weights evidence schedule tuned_at recent stickiness swarm".split()
    ),
    lazy_nuts.Weights: ("chunks", "summarised", "rows", "start", "cumulative", "share", "idle"),
    Swarm: ("points", "scouts", "patience"),
    Scouts: ("points", "prior", "rows", "alarm"),
    Evidence: ("counts", "tables", "history", "hashes", "played"),
    Table: ("weight", "sums"),
    Schedule: ("due", "fitted", "held", "changed", "found"),
    parameters.State: ("history", "hashes", "params", "given", "schedule"),
    smc.State: ("pool", "log_weight", "cumulative", "past", "step_size", "history", "fresh"),
    langevin.State: tuple("pool log_weight oldest chain anchor store strain schedule".split()),
    langevin.Strain: ("rows", "step_size", "leverage"),
    langevin_chain.Chain: ("u", "momentum", "level", "stable", "noise", "path"),
    Anchor: ("point", "root", "gradient", "probes"),
    alternating.State: tuple("pool conditionals trace seen widths history hashes schedule".split()),
    Point: ("tables", "free"),
    Gaussians: ("mean", "root"),
    Store: ("history", "shares", "total", "unit"),
    sparse.State: tuple("members log_weight fitted widths history hashes schedule".split()),
    Member: ("frame", "factor", "skew"),
    Frame: ("scales", "origin", "cells"),
    Factor: ("top", "rows"),
}


def state_keys(state: object) -> list[str]:
    """Return the key of each array of a state, in order. A user's own parts name themselves."""
    return [".".join(path) for path in _paths(state)]


def _paths(node: object) -> Iterator[tuple[str, ...]]:
    parts = jax.tree.leaves_with_path(node, is_leaf=lambda part: part is not node)
    if len(parts) == 1 and parts[0][1] is node:
        yield ()
        return
    own = [jax.tree_util.keystr(path, simple=True) for path, _ in parts]
    for key, (_, part) in zip(STATES.get(type(node), own), parts, strict=True):
        yield from ((key, *path) for path in _paths(part))
