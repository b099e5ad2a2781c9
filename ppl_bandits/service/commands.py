"""The command `ppl-bandits`. Each command imports what it needs, so that most load no JAX."""

import contextlib
import pathlib
import sys
from typing import Annotated

import typer

import ppl_bandits as pb
from ppl_bandits.service import agents_file, status_text
from ppl_bandits.service.arms import arm_named

UNHEALTHY = 1
MISTAKE = 2
"""The exit codes."""

File = Annotated[
    pathlib.Path,
    typer.Argument(metavar="SHOP.PY", help="A Python file whose agents() returns a list."),
]
Store = Annotated[str, typer.Argument(metavar="STORE", help="An SQLite file or a PostgreSQL URL.")]
Name = Annotated[str, typer.Argument(metavar="NAME", help="The name of an experiment.")]

app = typer.Typer(
    help="Serve bandit experiments over HTTP, and look after them.",
    add_completion=False,
    pretty_exceptions_enable=False,  # they would show variables, which may hold a password
    rich_markup_mode=None,
)


@app.command()
def serve(
    file: File,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    workers: Annotated[int, typer.Option(min=1, help="The number of processes.")] = 1,
) -> None:
    """Serve a file's agents. Callers need the token in PPL_BANDITS_TOKEN."""
    from ppl_bandits.service.http import running

    running.serve(file, host, port, workers)


@app.command()
def status(store: Store) -> None:
    """Show each experiment's arms, counts and health. Exit with 1 if one is unhealthy."""
    with pb.Store(store) as opened:
        found = [opened.status(name) for name in opened.names]
    print("\n\n".join(map(status_text.described, found)) or "The store has no experiments.")
    if not all(own.ok for own in found):
        raise typer.Exit(UNHEALTHY)


@app.command()
def export(
    store: Store,
    name: Name,
    file: Annotated[pathlib.Path, typer.Argument(metavar="FILE", help="A .csv or .parquet file.")],
) -> None:
    """Write an experiment's closed decisions to a file that pb.read_log reads."""
    with pb.Store(store) as opened:
        count = opened.export(name, file)
    print(f"Wrote {count:,} row{'' if count == 1 else 's'} to {file}.")


@app.command(context_settings={"ignore_unknown_options": True})  # an arm may be called -10%
def pause(
    store: Store,
    name: Name,
    arm: Annotated[str, typer.Argument(metavar="ARM", help="The arm that everyone is to get.")],
) -> None:
    """Have every worker serve one arm."""
    with pb.Store(store) as opened:
        paused = opened.pause(name, arm)
    print(f"Paused {name} on {status_text.printable(paused)}.")


@app.command()
def resume(store: Store, name: Name) -> None:
    """End a pause."""
    with pb.Store(store) as opened:
        opened.resume(name)
    print(f"Resumed {name}.")


@app.command()
def report(
    file: File,
    name: Name,
    page: Annotated[pathlib.Path, typer.Argument(metavar="FILE", help="An .html file to write.")],
    baseline: Annotated[
        str | None, typer.Option(help="The arm to compare with; by default the first.")
    ] = None,
) -> None:
    """Write one page about an experiment, for a colleague who writes no code."""
    from ppl_bandits.service.report.page import page as page_of

    # Arguments in the wrong order must not overwrite the agents' file or their store.
    if page.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"The report is a web page, but its file is {page}. End it in .html.")
    with contextlib.ExitStack() as stack:
        agents = agents_file.load(file)
        for agent in agents.values():
            stack.enter_context(agent)
        if name not in agents:
            raise ValueError(f"{file} has no experiment {name!r}. It has {list(agents)}.")
        agent = agents[name]
        agent.update()
        arm = None if baseline is None else arm_named(baseline, agent.arms)
        text = page_of(agent, name, context=agent.contexts(), baseline=arm)
    page.write_text(text, "utf-8")
    print(f"Wrote {page}, from {agent.options['store'] or 'memory'}.")


def main() -> None:
    """Run a command, and give any mistake one line."""
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="ppl-bandits", standalone_mode=False))
    except typer.TyperException as error:
        message = f"{error.format_message()} See ppl-bandits --help."
    except ModuleNotFoundError as error:
        message = f"{error}. Install the extra 'serve', as in: pip install \".[serve]\""
    except (ValueError, OSError, ImportError) as error:
        message = str(error)
    print("Error:", *message.split(), file=sys.stderr)
    sys.exit(MISTAKE)
