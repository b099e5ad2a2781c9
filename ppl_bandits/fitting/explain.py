"""Tells a user what was proved about their model."""

import dataclasses

import jax

from ppl_bandits.fitting.data import read_data
from ppl_bandits.fitting.plan_text import plan_text
from ppl_bandits.inference.planning import plan_of
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.read import probe_size
from ppl_bandits.modeling.reading.rewards import find_reward
from ppl_bandits.modeling.reading.signature import ContractError
from ppl_bandits.rounds import Rows
from ppl_bandits.tracing.precision import in_float64
from ppl_bandits.types import Columns, ModelFunction


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` proved. Print it for the details.

    Attributes
    ----------
    family
        The conjugate family, such as "Beta-Bernoulli", or those of all the parts; else None.
    """

    family: str | None
    _text: str

    @property
    def exact(self) -> bool:
        """Whether the posterior has a closed form."""
        return self.family is not None

    def __repr__(self) -> str:
        return self._text


@in_float64
def explain(model: ModelFunction, **data: object) -> Explanation:
    """Say what can be proved about a model's structure, and what `Auto` does with it.

    Parameters
    ----------
    model
        A NumPyro reward model.
    **data
        As for `fit`, but only the shapes matter, and `arm` and `reward` may be left out. It may
        also be what an `Agent` takes: `arms`, `categories`, and one decision's `context` and
        `features`.

    Returns
    -------
    Explanation
        Print it for the details. Its `exact` says whether the posterior has a closed form, and its
        `family` names the conjugate family, or is None.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> pb.explain(pb.models.bernoulli, num_arms=3).family
    'Beta-Bernoulli'
    """
    read, batch, *_ = read_data(model, data, complete=False, shapes_only=True)
    unplayable = read.unplayable
    if batch.reward is not None:
        unplayable = unplayable or _unlike_an_agents(read, batch.rows, batch.reward)
    return Explanation(plan_of(read).family, plan_text(read, unplayable))


def _unlike_an_agents(model: Model, rows: Rows, reward: Columns) -> str:
    """Return why an agent, which reads a model before it has a reward, could not take this one."""

    def form(reward: Columns) -> object:
        return jax.tree.map(lambda x: str(["rows", *x.shape[1:]]).replace("'", ""), reward)

    try:
        found = form(find_reward(model.caller, rows, probe_size(rows, model.num_arms)))
    except ContractError as error:
        found = f"none ({error})"
    return (
        ""
        if found == form(reward)
        else f"An agent works out the reward's form from the model alone, and finds {found} in "
        f"place of {form(reward)}. Take the reward as a dict with one number for each row and key, "
        'and read each as reward["key"].'
    )
