"""The evidence, as the plain values and arrays that files and databases hold."""

from collections.abc import Sequence

import numpy as np

from ppl_bandits.agent.saving import saved_keys
from ppl_bandits.agent.saving.archive import Saved, ragged_in, ragged_out, require
from ppl_bandits.evidence.evidence import Evidence, Sums, Waiting
from ppl_bandits.evidence.pairs import Pairs
from ppl_bandits.evidence.plays import ENTRY, Plays, as_objects, distinct_tallies
from ppl_bandits.evidence.sample import Sample
from ppl_bandits.evidence.timeline import Timeline


def tallies_out(tallies: Sequence[bytes]) -> Saved:
    """Return the different tallies as words, and each row's place among them."""
    distinct, place = distinct_tallies(as_objects(tallies))
    return {"place": place, **ragged_out(distinct)}


def tallies_in(saved: Saved, num_arms: int) -> list[bytes]:
    """Undo `tallies_out`."""
    entries = np.frombuffer(saved["words"].tobytes(), ENTRY)
    known = (entries["arm"] >= 0) & (entries["arm"] < num_arms)
    possible = (entries["chance"] >= 0) & np.isfinite(entries["chance"])
    require(known.all() and possible.all(), "a tally is impossible")
    distinct = ragged_in(saved)
    return [distinct[place] for place in saved["place"].tolist()]


def _plays_out(plays: Plays) -> Saved:
    saved = dict(zip(saved_keys.PLAYS, plays, strict=True))
    return saved | {"tally": tallies_out(plays.tally.tolist())}


def _plays_in(saved: Saved, num_arms: int) -> Plays:
    plays = Plays._make(saved[key] for key in saved_keys.PLAYS)
    return plays._replace(tally=as_objects(tallies_in(saved["tally"], num_arms)))


def evidence_out(evidence: Evidence | None) -> Saved | None:
    """Return all of the evidence but its sums, which change less often."""
    if evidence is None:
        return None
    waiting = None
    if evidence.waiting:
        plays, place, inputs = Waiting.joined(evidence.waiting)
        waiting = {"plays": _plays_out(plays), "place": place, "inputs": inputs}
    return {
        "waiting": waiting,
        "given": evidence.given,
        "batches": evidence.batches,
        "dated": evidence.dated,
        "missed": evidence.missed,
    }


def evidence_in(saved: Saved | None, sums: Sums | None, num_arms: int) -> Evidence | None:
    """Undo `evidence_out`."""
    if saved is None:
        return None
    waiting = []
    if rows := saved["waiting"]:
        waiting.append(Waiting(_plays_in(rows["plays"], num_arms), rows["place"], rows["inputs"]))
    return Evidence(
        sums=sums,
        waiting=tuple(waiting),
        given=saved["given"],
        batches=saved["batches"],
        dated=saved["dated"],
        missed=saved["missed"],
    )


def sums_out(evidence: Evidence | None) -> Saved | None:
    """Return the sums of the evidence."""
    if evidence is None or (sums := evidence.sums) is None:
        return None
    saved: Saved = dict(zip(saved_keys.SUMS, sums, strict=True))
    saved["time"] = None if np.isnan(sums.time) else sums.time
    if sums.sample is not None:
        plays, *rest, threshold = sums.sample
        saved["sample"] = [_plays_out(plays), *rest, np.array(threshold)]
    return saved


def sums_in(saved: Saved | None, num_arms: int) -> Sums | None:
    """Undo `sums_out`."""
    if saved is None:
        return None
    sample = None
    if saved["sample"]:
        plays, inputs, size, lot, threshold = saved["sample"]
        sample = Sample(_plays_in(plays, num_arms), inputs, size, lot, float(threshold))
    pairs = Pairs(*saved["pairs"])
    require(len(pairs.keys) == len(pairs.sums), "its evidence lacks some sums")
    return Sums(
        origin=saved["origin"],
        powers=saved["powers"],
        pairs=pairs,
        faded=saved["faded"] and Pairs(*saved["faded"]),
        step=saved["step"],
        time=np.nan if saved["time"] is None else saved["time"],
        timed=Timeline(*saved["timed"]),
        untimed=Timeline(*saved["untimed"]),
        sample=sample,
    )
