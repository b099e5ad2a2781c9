"""Works out the form in which a model takes its reward."""

import itertools
from collections.abc import Hashable, Iterator

import jax
import numpy as np

from ppl_bandits.modeling.reading.discovery import survey
from ppl_bandits.modeling.reading.mismatches import naming_the_argument
from ppl_bandits.modeling.reading.signature import Caller, ContractError
from ppl_bandits.rounds import Rows
from ppl_bandits.types import Columns, Numbers

_MAX_TRIES = 24

Shapes = dict[Hashable, tuple[int, ...]]


def workable(caller: Caller, rows: Rows, reward: Columns, count: int) -> Columns:
    """Return the reward in types that the model runs on: a flag or an index may come as floats."""
    errors = []
    for attempt in itertools.islice(_retyped(reward), _MAX_TRIES):
        try:
            survey(caller, rows, attempt, count)
        except ContractError as error:
            errors.append(error)
        else:
            return attempt
    with naming_the_argument(caller, count):
        raise errors[0]


def _retyped(reward: Columns) -> Iterator[Columns]:
    """Yield the reward, and then with ever more of its arrays as booleans or integers."""
    leaves, structure = jax.tree.flatten(reward)
    for number in range(len(leaves) + 1):
        for places in itertools.combinations(range(len(leaves)), number):
            for kinds in itertools.product((bool, int), repeat=number):
                cast = {i: leaves[i].astype(kind) for i, kind in zip(places, kinds, strict=True)}
                retyped = [cast.get(place, leaf) for place, leaf in enumerate(leaves)]
                yield jax.tree.unflatten(structure, retyped)


def find_reward(caller: Caller, rows: Rows, count: int) -> Columns:
    """Work out the form of the reward before any has arrived, and return it filled with ones."""
    errors: list[ContractError] = []
    growing = _growing(caller, rows, count, errors)

    def ones(name: Hashable) -> Numbers:
        return np.ones((len(rows.arm), *growing.get(name, ())))

    last = "reward" if "reward" in growing else next(reversed(growing), None)
    # First as one array: in the shape of the likeliest site, and then as one number a row.
    likely = [last, None] if growing.get(last) else [None]
    for name in likely:
        if _observes(caller, rows, ones(name), count, errors, []):
            return ones(name)
    keys: list[Hashable] = []
    for _ in range(_MAX_TRIES):
        asked: list[Hashable] = []
        form = {key: ones(key) for key in keys}
        works = _observes(caller, rows, form, count, errors, asked)
        # A key that the model can do without is left out, unless it names a site.
        new = [k for k in dict.fromkeys(asked or growing) if k not in keys]
        new = [key for key in new if isinstance(key, str) and (key in growing or not works)]
        if works and not new:
            return form
        if not new:
            break
        keys += [key for key in new if key in growing] or new[-1:]
    telling = [e for e in errors if "None" not in str(e.__cause__)] or errors
    if telling:
        with naming_the_argument(caller, count):
            raise telling[-1] if keys else telling[0]
    raise ContractError(
        "The model never observes its reward. End it with "
        "numpyro.sample('reward', ..., obs=reward), or with a numpyro.factor that reads it."
    )


def _growing(caller: Caller, rows: Rows, count: int, errors: list[ContractError]) -> Shapes:
    """Return a row's shape for each site that could take a reward, as run without one."""
    asked: list[Hashable] = []
    for _ in range(_MAX_TRIES):
        # Only text names a part of the reward, and JAX cannot sort keys of mixed types.
        keys = [key for key in asked if isinstance(key, str)]
        blank = dict.fromkeys(keys) if errors else None
        try:
            many, one = (survey(caller, rows, blank, n, asked).sites for n in (count, 1))
        except ContractError as error:
            if blank is not None and all(key in blank for key in asked if isinstance(key, str)):
                break
            if not errors:
                errors.append(error)
        else:
            grows = {n: n in one and x.latent.shape != one[n].latent.shape for n, x in many.items()}
            return {
                name: site.latent.shape[1:] if grows[name] else site.latent.shape
                for name, site in many.items()
                if not site.observed and (grows[name] or name == "reward" or name in asked)
            }
    return {}


def _observes(
    caller: Caller,
    rows: Rows,
    form: Columns,
    count: int,
    errors: list[ContractError],
    asked: list[Hashable],
) -> bool:
    """Tell whether the model runs on this form in some types, and has a site that is observed."""
    for number, attempt in enumerate(itertools.islice(_retyped(form), _MAX_TRIES)):
        try:
            sites = survey(caller, rows, attempt, count, asked).sites
        except ContractError as error:
            if number == 0:  # the later attempts only try other types
                errors.append(error)
            if isinstance(error.__cause__, KeyError):
                break
        else:
            return any(site.observed for site in sites.values())
    return False
