"""Writes an experiment's status for a terminal."""

import datetime as dt

import ppl_bandits as pb

_MOST_ARMS = 20


def printable(name: object) -> str:
    """Return a name with no character that a terminal would act on."""
    text = str(name)
    return text if text.isprintable() else repr(text)


def described(status: "pb.Status") -> str:
    """Return some lines: the verdict, the counts, the last update, the arms and any problems."""
    state = "running" if status.paused is None else f"paused on {printable(status.paused)}"
    lines = [
        f"{status.name}: {'healthy' if status.ok else 'UNHEALTHY'}, {state}",
        f"  decisions    {status.decisions:,} ({status.pending:,} open)",
        f"  rewards      {status.rewards:,} ({status.late:,} late)",
        f"  last update  {_when(status.updated)}",
        f"  arms         {len(status.arms):,}, with their closed decisions and past rows",
    ]
    arms = status.arms
    if len(arms) > _MOST_ARMS:
        arms = sorted(arms, key=status.counts.__getitem__, reverse=True)[:_MOST_ARMS]
    width = max(len(printable(arm)) for arm in arms)
    lines += [f"    {printable(arm):{width}}  {status.counts[arm]:9,.0f}" for arm in arms]
    if len(arms) < len(status.arms):
        lines.append(f"    and {len(status.arms) - len(arms):,} that have had no more")
    lines += [f"  problem      {printable(problem)}" for problem in status.problems]
    return "\n".join(lines)


def _when(moment: dt.datetime | None) -> str:
    if moment is None:
        return "unknown"
    seconds = max(round((dt.datetime.now(dt.UTC) - moment).total_seconds()), 0)
    return f"{moment:%Y-%m-%d %H:%M:%S %Z} ({dt.timedelta(seconds=seconds)} ago)"
