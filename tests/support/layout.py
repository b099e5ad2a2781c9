"""The rules of the layout that import-linter has no contract for. `make lint` runs them."""

import ast
import graphlib
import pathlib
import re

from importlinter import Contract, ContractCheck, fields, output

PACKAGE = pathlib.Path(__file__).parents[2] / "ppl_bandits"


class Rule(Contract):
    """A contract that is kept when `breaches` yields nothing."""

    def check(self, graph, verbose):
        found = list(self.breaches(graph))
        return ContractCheck(kept=not found, metadata={"breaches": found})

    def render_broken_contract(self, check):
        for breach in check.metadata["breaches"]:
            output.print_error(breach, bold=False)


class NoCycles(Rule):
    """The graph holds the imports inside functions, and under TYPE_CHECKING, too."""

    def breaches(self, graph):
        imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
        try:
            graphlib.TopologicalSorter(imports).prepare()
        except graphlib.CycleError as error:
            yield " is imported by ".join(error.args[1])


class SmallFolders(Rule):
    most = fields.IntegerField()

    def breaches(self, graph):
        for marker in PACKAGE.rglob("__init__.py"):
            count = len(list(marker.parent.glob("*.py")))
            if count > self.most:
                yield f"{marker.parent.relative_to(PACKAGE.parent)} holds {count} modules."


class Internals(Rule):
    """A forbidden contract can name neither a part of another library nor an attribute."""

    only_in = fields.StringField()
    names = fields.ListField(fields.StringField())

    def breaches(self, graph):
        pattern = re.compile("|".join(rf"{re.escape(name)}\b" for name in self.names))
        for path in sorted(PACKAGE.rglob("*.py")):
            if path.is_relative_to(PACKAGE / self.only_in):
                continue
            for node in ast.walk(ast.parse(path.read_text("utf-8"))):
                for name in filter(pattern.search, dotted_names(node)):
                    yield f"{path.relative_to(PACKAGE.parent)}:{node.lineno} uses {name}"


class PublicOnly(Rule):
    """A package may import only itself and `ppl_bandits`, and read no private attribute."""

    package = fields.StringField()

    def breaches(self, graph):
        module = rf"^ppl_bandits\.(?!{self.package}\b)"
        private = re.compile(rf"{module}|^(?!self\.)\w*\._(?!replace|exit)[a-z]")
        for path in sorted((PACKAGE / self.package).rglob("*.py")):
            for node in ast.walk(ast.parse(path.read_text("utf-8"))):
                for name in filter(private.search, dotted_names(node)):
                    yield f"{path.relative_to(PACKAGE.parent)}:{node.lineno} uses {name}"


def dotted_names(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    if isinstance(node, ast.Attribute):
        return [f"{getattr(node.value, 'id', '')}.{node.attr}"]
    return []
