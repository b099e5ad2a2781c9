"""Breaks the library on purpose, one way at a time, and says whether a test notices.

`python tests/support/breaks.py [NAME...]` works on a copy of the checkout.
"""

import pathlib
import shutil
import subprocess
import sys
import tempfile

ROOT = pathlib.Path(__file__).parents[2]
# Each has a file, a piece of it, what takes its place, and the tests that ought to notice.
BREAKS = {
    "counts ignore failures": (
        "inference/conjugate/counts.py",
        'params.get("total_count", 1) - y',
        'params.get("total_count", 1) + 0 * y',
        "inference/test_conjugate.py",
    ),
    "counts never fade": (
        "inference/conjugate/counts.py",
        "(fade * state[0], fade * state[1])",
        "(fade * state[0], state[1])",
        "policies/test_policies.py",
    ),
    "scale is not squared": (
        "inference/conjugate/counts.py",
        "x / scale**2",
        "x / scale",
        "policies/test_policies.py",
    ),
    "ties go to the last arm": (
        "numerics/argmax.py",
        "(lottery << 32) | position",
        "position",
        "policies/test_policies.py",
    ),
    "the floor is ignored": (
        "policies/learner.py",
        "jnp.maximum(self.explore, EXPLORE",
        "jnp.maximum(0.0, EXPLORE",
        "policies/test_policies.py",
    ),
    "a failed fit does not explore": (
        "policies/learner.py",
        "EXPLORE_AFTER_FAILURE * state.failed",
        "0.0 * state.failed",
        "policies/test_policies.py",
    ),
    "late rows are not discounted": (
        "policies/learner.py",
        "batch.weight * self.discount**age",
        "batch.weight + 0 * age",
        "policies/test_policies.py",
    ),
    "optimism takes the minimum": (
        "policies/thompson.py",
        "jnp.maximum(drawn, values.mean)",
        "jnp.minimum(drawn, values.mean)",
        "policies/test_policies.py",
    ),
    "regret counts ineligible arms": (
        "rounds/offers.py",
        "best = values.max() if",
        "best = value(self.rows).max() if",
        "policies/test_policies.py",
    ),
    "random delays round down": (
        "simulation/pending.py",
        "jnp.ceil(draw(",
        "jnp.floor(draw(",
        "simulation/test_simulation.py",
    ),
    "intervals are too narrow": (
        "simulation/result.py",
        "(1 + level) / 2",
        "level",
        "simulation/test_simulation.py",
    ),
    "propensities forget the floor": (
        "agent/compiled.py",
        "propensity = (1 - share) * tallied + share / offer.eligible.sum()",
        "propensity = tallied",
        "agent/test_agent.py",
    ),
    "a changed reward is accepted": (
        "agent/answers.py",
        "if record.reward != reward and",
        "if False and",
        "agent/test_agent.py",
    ),
    "a window's last moment is late": (
        "agent/answers.py",
        "window < stamp",
        "window <= stamp",
        "agent/test_late_rewards.py",
    ),
    "open decisions ignore their rate": (
        "agent/provisional.py",
        "share * (1 - chance) / (1 - chance * share)",
        "share",
        "agent/test_late_rewards.py",
    ),
    "an unhealthy posterior stops": (
        "agent/agent.py",
        "rule) and self.health.ok",
        "rule)",
        "policies/test_policies.py",
    ),
    "the error is not shared out": (
        "policies/stopping.py",
        "(eligible.sum() + dropped) / self.error",
        "1 / self.error",
        "policies/test_stopping.py -k shared_among",
    ),
    "removed arms are not counted": (
        "policies/stopping.py",
        "eligible.sum() + dropped",
        "eligible.sum()",
        "policies/test_stopping.py -k shared_among",
    ),
    "doubly robust drops its weights": (
        "offline/estimates.py",
        'terms["dm"] + weight * (reward',
        'terms["dm"] + (reward',
        "offline/test_offline.py",
    ),
    "folds see their own rows": (
        "offline/per_arm.py",
        "(fold != number)",
        "(fold >= 0)",
        "agent/test_lift.py -k own_reward",
    ),
}


def noticed(copy, file, piece, broken, tests):
    path = copy / "ppl_bandits" / file
    text = path.read_text("utf-8")
    assert text.count(piece) == 1, f"{file} no longer has {piece!r} once"
    path.write_text(text.replace(piece, broken), "utf-8")
    command = [sys.executable, "-m", "pytest", "-qx", "--tb=no", *f"tests/{tests}".split()]
    done = subprocess.run(command, cwd=copy, capture_output=True, text=True, check=False)
    path.write_text(text, "utf-8")
    return next((x.split()[1] for x in done.stdout.splitlines() if x.startswith("FAILED")), None)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        copy = pathlib.Path(folder)
        for part in ("ppl_bandits", "tests", "examples"):
            shutil.copytree(ROOT / part, copy / part)
        shutil.copy(ROOT / "pyproject.toml", copy)
        for name in sys.argv[1:] or BREAKS:
            print(f"{name}: {noticed(copy, *BREAKS[name]) or 'NOT NOTICED'}", flush=True)
