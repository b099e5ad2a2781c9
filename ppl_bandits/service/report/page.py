"""Fills the report's template."""

import datetime
import unicodedata

import jinja2

import ppl_bandits as pb
from ppl_bandits.service.report.charts import charts_of
from ppl_bandits.service.report.findings import findings_of
from ppl_bandits.service.report.problems import caveats_of, problems_of
from ppl_bandits.service.report.table import table_of
from ppl_bandits.service.report.units import counted
from ppl_bandits.service.report.verdict import verdict_of

_LONGEST_NAME = 60


def page(agent: "pb.Agent", name: str, *, context: object = None, baseline: object = None) -> str:
    """Return an experiment's report: one HTML page that has no script and loads nothing.

    Parameters
    ----------
    agent
        The experiment's agent, which is only read.
    name
        The experiment's name, for the title.
    context
        As for `Agent.summary`. The page calls these contexts the visitors so far.
    baseline
        The name of the arm to compare the others with; by default the first.

    Returns
    -------
    str
        The page, to be written as UTF-8.
    """
    found = findings_of(agent, context, baseline)
    verdict = verdict_of(found)
    html = _template().render(
        name=name,
        now=datetime.datetime.now(datetime.UTC),
        found=found,
        averaged=context is not None,
        verdict=verdict,
        problems=problems_of(found),
        caveats=caveats_of(found),
        table=table_of(found) if found.decisions else None,
        charts=charts_of(found, named=verdict.arm),
    )
    # A name may hold half of a surrogate pair, which no file can.
    return html.encode(errors="replace").decode()


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ppl_bandits.service.report", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(counted=counted, visible=_visible, short=_short, place=_place)
    return environment.get_template("page.html")


def _visible(name: object) -> str:
    """Return a name as text, with something to see in place of control codes or of nothing."""
    text = "".join(
        "\N{REPLACEMENT CHARACTER}" if unicodedata.category(x) == "Cc" and not x.isspace() else x
        for x in str(name)
    )
    return text if text.strip() else "(no name)"


def _short(name: str) -> str:
    """Cut the middle out of a long name, since such names often differ only at their ends."""
    if len(name) <= _LONGEST_NAME:
        return name
    half = _LONGEST_NAME // 2
    return f"{name[:half]}\N{HORIZONTAL ELLIPSIS}{name[-half:]}"


def _place(percentage: float) -> str:
    return f"{percentage:.2f}%"
