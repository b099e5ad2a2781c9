"""Finds the numbers in which a row's likelihood is log-concave."""

import math

from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.conjugacy import plainly_weighted
from ppl_bandits.tracing.primitives.rules import Product
from ppl_bandits.tracing.primitives.table import rule_of


def predictors_of(model: Model) -> dict[str, int]:
    """Return the variable that each observed site is log-concave in, for those that have one."""
    found = {}
    for name in model.observed:
        concave = model.forms[name].facts.concave
        params = model.outputs.sites[name].params
        if concave is None or concave.argument not in params or not plainly_weighted(model, name):
            continue
        variable: int | None = origin(model, params[concave.argument])
        if concave.link:
            variable = _before_link(model, params[concave.argument], concave.link)
        if variable is not None and model.labels[variable].sites:
            found[name] = variable
    return found


def read_otherwise(model: Model, predictors: dict[str, int]) -> set[str]:
    """Return the latents that reach a row's likelihood by any way but its site's predictor."""
    found = set[str]()
    for name in model.observed:
        site = model.outputs.sites[name]
        if name not in predictors:
            found |= model.reads(name)
            continue
        concave = model.forms[name].facts.concave
        assert concave is not None
        others = [v for argument, v in site.params.items() if argument != concave.argument]
        for variable in (site.value, site.supported, *others):
            found |= model.labels[variable].sites
        reached = model.graph.needed(site.log_prob, [predictors[name]])[1]
        found.update(latent for latent in model.shapes if model.inputs.latents[latent] in reached)
    return found


def origin(model: Model, variable: int) -> int:
    """Go back over the steps that only reshape or repeat a variable."""
    graph = model.graph
    while (node := graph.made_by.get(variable)) and rule_of(node).reshapes:
        if graph.dtypes[node.inputs[0]] != graph.dtypes[variable]:
            break
        variable = node.inputs[0]
    return variable


def _before_link(model: Model, variable: int, link: str) -> int | None:
    """Return what an inverse link is applied to. A rate may also have a factor, as an exposure."""
    node = model.graph.made_by.get(origin(model, variable))
    if node is None:
        return None
    rule = rule_of(node)
    if rule.link == link:
        return origin(model, node.inputs[0])
    if not (link == "exp" and isinstance(rule, Product) and rule.elementwise):
        return None

    def latents_behind(factor: int) -> int:
        return sum(math.prod(model.shapes.get(name, ())) for name in model.labels[factor].sites)

    factors = [v for place, v in enumerate(node.inputs) if place != rule.divisor]
    main = max(factors, key=latents_behind)
    others = list(node.inputs)
    others.remove(main)
    if model.labels[others[0]].sites & model.labels[main].sites:
        return None
    return _before_link(model, main, link)
