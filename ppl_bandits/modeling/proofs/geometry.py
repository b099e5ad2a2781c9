"""Proofs about the shape of a posterior that has to be sampled: its modes and its funnels."""

import enum
from collections.abc import Container, Mapping

import jax
import numpyro.distributions as dist

from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs import conjugacy
from ppl_bandits.modeling.proofs.structure import log_concave_link, structure
from ppl_bandits.tracing.graph import Node, carry
from ppl_bandits.tracing.primitives.rules import Cast, Move, Nested, Power, Product, Sum
from ppl_bandits.tracing.primitives.table import rule_of


class Modes(enum.Enum):
    """What is known of a part's modes."""

    ONE = enum.auto()
    """It is proved to be log-concave, as `is_log_concave` means that."""
    HIERARCHY = enum.auto()
    """It is collapsed, and shows none of the known causes of other modes. That is no proof."""
    UNKNOWN = enum.auto()


def modes_of(part: Model, sampled: Model) -> Modes:
    """Return what is known of the modes of a part, of which `sampled` is not collapsed."""
    if is_log_concave(part):
        return Modes.ONE
    collapsed = sampled.dim < part.dim and not sampled.observed
    if not collapsed or sampled.discrete:
        return Modes.UNKNOWN
    if not all(_has_one_peak(sampled.forms[name].family) for name in sampled.shapes):
        return Modes.UNKNOWN
    arguments = [(site.params, site.weight) for site in part.outputs.sites.values()]
    nodes = [n for n in part.graph.needed(arguments)[0] if part.labels[n.outputs[0]].sites]
    return Modes.UNKNOWN if _folds(part, nodes) or _bends(part, nodes) else Modes.HIERARCHY


def _has_one_peak(family: type) -> bool:
    """Tell whether a prior is one of NumPyro's own, and no mixture."""
    module = family.__module__
    return module.startswith("numpyro.") and module != dist.MixtureGeneral.__module__


def is_log_concave(model: Model) -> bool:
    """Tell whether the posterior is proved to have one mode, by being log-concave.

    That is the density which is sampled, with its Jacobians, as a function of the constrained
    latents. A transform can bend its one mode, but not split it.
    """
    return structure(model).glm or all(_log_concave(model, name) for name in model.forms)


def _log_concave(model: Model, name: str) -> bool:
    """Tell whether a site's density is log-concave, as `is_log_concave` means that."""
    facts = model.forms[name].facts
    site = model.outputs.sites[name]
    observed = name not in model.shapes
    if observed and log_concave_link(model, name)[0]:
        return True
    if observed and model.labels[site.value].sites:
        return False
    if observed and facts.counted:  # its density is a product of powers and exponentials
        free = facts.counted.argument
    elif facts.log_concave:
        free = "loc"
    else:
        return False
    labels = {argument: model.labels[variable] for argument, variable in site.params.items()}
    fixed = not any(label.sites for argument, label in labels.items() if argument != free)
    affine = all(label.affine for label in labels.values())
    return fixed and affine and conjugacy.plainly_weighted(model, name)


def _folds(model: Model, nodes: list[Node]) -> bool:
    """Tell whether latents that lie apart may give the distributions the same arguments.

    That takes a periodic function or a step, a power of something that can change sign, or a
    product of two such things.
    """

    def step(node: Node, signed: Mapping[int, bool]) -> dict[int, bool]:
        rule = rule_of(node)
        inherited = any(signed.get(variable, False) for variable in node.inputs)
        subtracts = rule.slope(1) < 0
        return dict.fromkeys(node.outputs, (inherited or subtracts) and not rule.link)

    seeds = {model.inputs.latents[name]: model.forms[name].signed for name in model.shapes}
    signed = carry(seeds, nodes, step)
    for node in nodes:
        rule = rule_of(node)
        count = sum(signed.get(variable, False) for variable in node.inputs)
        power = isinstance(rule, Power) and rule.elementwise and not rule.slope(0)
        if _repeats(node) or rule.jumps or (power and count):
            return True
        if isinstance(rule, Product) and count > 1:
            return True
    return any(form.is_factor for form in model.forms.values())


def _repeats(node: Node) -> bool:
    """Tell whether a node, or any program that it runs, is a periodic function."""
    rule = rule_of(node)
    if not isinstance(rule, Nested):
        return rule.folds
    return any(_repeats(inner) for graph in rule.graphs(node) for inner in graph.nodes)


def _bends(model: Model, nodes: list[Node]) -> bool:
    """Tell whether latents shape a curve over some data, as in `exp(-rate * x)` or a kernel."""
    graph = model.graph
    of_rows = set(jax.tree.leaves(model.inputs.row))

    def is_data(constant: int) -> bool:
        """Tell it from one number, which may have been repeated."""
        steps, variables = graph.needed([constant])
        sources = variables - {x for step in steps for x in step.outputs}
        joined = any(isinstance(rule, Move) and rule.joins for rule in map(rule_of, steps))
        built = joined or any(not step.inputs for step in steps)
        return built or any(x in of_rows or graph.size(x) > 1 for x in sources)

    with_data: set[int] = set()
    for node in nodes:
        rule = rule_of(node)
        constants = [x for x in node.inputs if not model.labels[x].sites]
        meets = not isinstance(rule, Move) and any(map(is_data, constants))
        if meets or not with_data.isdisjoint(node.inputs):
            if _is_curved(node, with_data):
                return True
            with_data.update(node.outputs)
    return False


def _is_curved(node: Node, varying: Container[int]) -> bool:
    """Tell whether a node is not linear in each of its `varying` operands."""
    rule = rule_of(node)
    if isinstance(rule, Product):
        return rule.divisor is not None and node.inputs[rule.divisor] in varying
    return not isinstance(rule, Move | Sum | Cast)


def centred_latents(sampled: Model) -> tuple[str, ...]:
    """Return the latents whose prior has a location, and a scale that other latents set."""
    found = []
    for name in sampled.shapes:
        form = sampled.forms[name]
        if form.facts.placement is None or form.altered:
            continue
        scale = sampled.outputs.sites[name].params.get(form.facts.scale or "scale")
        if scale is not None and sampled.labels[scale].sites:
            found.append(name)
    return tuple(found)
