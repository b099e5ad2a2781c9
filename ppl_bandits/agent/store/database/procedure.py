"""Writes the statements of an exchange as a procedure of PostgreSQL.

A call of it is one round trip, and the server keeps its plans. Prepared statements would not last
behind a pooler, which gives each transaction another connection.
"""

import re

from ppl_bandits.agent.store.database import exchange
from ppl_bandits.agent.store.database.dialect import PATIENCE

_WRITERS = 0x70706C77  # the first key of their advisory lock
_OF_ORDER = {
    "integer": "experiment most own_dated ended",
    "bigint": "known_version since rise known_revision least_turn known_turn new_turn until "
    "own_period more_decisions more_pending more_on_time more_late more_amended",
    "float8": "close_by first_deadline own_now own_leap more_overspent",
    "boolean": "closes owes sets_clock recounts tells_clock fully",
    "text": "name",
    "bytea": "own_survey",
    "jsonb": "keys renamed added answered",
}
_OF_ROW = {
    "integer": "size",
    "bigint": "step own_step",
    "float8": "deadline time",
    "boolean": "held_out late closed was_late was_closed was_unanswered",
    "text": "key own_key id slots kinds events was_events plain_id plain_plays plain_context "
    "plain_rewards",
    "bytea": "rows offered_arms offered_features tally charged reward was_reward",
}


def _fields(types: dict[str, str]) -> str:
    return ", ".join(f'"{name}" {kind}' for kind, names in types.items() for name in names.split())


def _bound(statement: str, row: str = "r") -> str:
    """Have a statement read its parameters from the order `o` and from a `row`."""
    of_order = " ".join(_OF_ORDER.values()).split()
    return re.sub(r":(\w+)", lambda x: f'{"o" if x[1] in of_order else row}."{x[1]}"', statement)


def _for_each(rows: str) -> str:
    return f"FOR r IN SELECT * FROM jsonb_to_recordset(o.{rows}) AS x({_fields(_OF_ROW)})"


def _each_must_change(rows: str, statement: str) -> str:
    return f"""
            IF o.{rows} IS NOT NULL THEN
                {_for_each(rows)} LOOP
                    {_bound(statement)};
                    IF NOT FOUND THEN RAISE no_data_found; END IF;
                END LOOP;
            END IF;"""


def _all_must_be_added() -> str:
    """Insert all the rows in one statement, which for a batch is far quicker than a loop."""
    rows = f"FROM jsonb_to_recordset(o.added) AS each_row({_fields(_OF_ROW)})"
    statement = re.sub(r"VALUES \((.*)\)", rf"SELECT \1 {rows}", _bound(exchange.ADD, "each_row"))
    return f"""
            IF o.added IS NOT NULL THEN
                {statement};
                GET DIAGNOSTICS changed = ROW_COUNT;
                IF changed < jsonb_array_length(o.added) THEN RAISE no_data_found; END IF;
            END IF;"""


CREATE = f"""
CREATE PROCEDURE ppl_bandits_exchange(INOUT message text) LANGUAGE plpgsql AS $$
DECLARE
    o record;
    r record;
    h record;
    found_rows jsonb := '[]';
    closed_rows json := '[]';
    written boolean := false;
    intact boolean := true;
    changed bigint;
    ended bigint := 0;
    setting text;
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    END IF;
    IF current_setting('lock_timeout') = '0' THEN
        setting := set_config('lock_timeout', '{PATIENCE}s', true);
    END IF;
    setting := set_config('enable_seqscan', 'off', true);  -- its plans outlive a small table
    setting := set_config('bytea_output', 'hex', true);
    setting := set_config('extra_float_digits', '3', true);
    SELECT * INTO o FROM jsonb_to_record(message::jsonb) AS x({_fields(_OF_ORDER)});

    IF o.keys IS NOT NULL THEN
        SELECT coalesce(jsonb_agg(jsonb_build_array({exchange.RECORD})), '[]') INTO found_rows
        FROM jsonb_to_recordset(o.keys) AS wanted(own_key text),
            LATERAL ({_bound(exchange.FIND, row="wanted")} LIMIT 1) AS d;
    END IF;
    IF o.rise > 0 THEN
        -- Writers queue here, which costs far less than to wait for the row and read it again.
        setting := pg_advisory_xact_lock({_WRITERS}, o.experiment);
        {_bound(exchange.HEAD)} FOR NO KEY UPDATE INTO h;
    ELSE
        {_bound(exchange.HEAD)} INTO h;
    END IF;
    IF NOT FOUND THEN
        message := '[]';
        RETURN;
    END IF;
    o.until := h.last_closed;

    IF o.rise > 0 AND o.known_revision = h.revision AND coalesce(o.known_turn = h.turn, true)
        AND h.turn >= o.least_turn AND found_rows = '[]'
    THEN
        o.new_turn := h.turn + o.rise;
        BEGIN
            {_each_must_change("renamed", exchange.RENAME)}
            {_all_must_be_added()}
            {_each_must_change("answered", exchange.ANSWER)}
            written := true;
        EXCEPTION WHEN no_data_found THEN NULL;
        END;
    END IF;
    IF written THEN
        IF o.recounts THEN
            {_bound(exchange.CLOSE)};
            GET DIAGNOSTICS ended = ROW_COUNT;
        END IF;
        o.ended := ended;
        IF o.fully THEN
            {_bound(exchange.ADVANCE_FULLY)} RETURNING {exchange.HEAD_COLUMNS} INTO h;
        ELSE
            {_bound(exchange.ADVANCE)} RETURNING {exchange.HEAD_COLUMNS} INTO h;
        END IF;
        IF ended > 0 THEN o.until := h.last_closed; END IF;
    END IF;

    IF h.version = o.known_version THEN
        IF o.since NOT IN (h.learnt_to, o.until) THEN
            intact := {_bound(exchange.HOLDS)};
        END IF;
        IF o.until > o.since THEN
            SELECT coalesce(json_agg(json_build_array({exchange.RECORD})), '[]') INTO closed_rows
            FROM ({_bound(exchange.CLOSED)}) AS d;
        END IF;
    END IF;
    message := json_build_array(h, found_rows, written, ended, intact, closed_rows);
END
$$"""
