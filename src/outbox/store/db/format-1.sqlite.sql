-- Format 1. Released scripts never change; docs/outbox.md describes each column.

CREATE TABLE resilience_outbox (
    -- AUTOINCREMENT keeps the id of a purged message from being used again.
    id                 INTEGER PRIMARY KEY AUTOINCREMENT,
    status             TEXT    NOT NULL DEFAULT 'new'
                       CHECK (status IN ('new', 'processing', 'success', 'retry', 'failed')),
    lane               BLOB    NOT NULL,
    line               BLOB,
    created_at         INTEGER NOT NULL,
    updated_at         INTEGER NOT NULL,
    not_before         INTEGER NOT NULL,
    due_at             INTEGER,
    lease              INTEGER,
    lease_until        INTEGER,
    tries              INTEGER NOT NULL DEFAULT 0,
    first_try_at       INTEGER,
    may_have_acted     INTEGER NOT NULL DEFAULT FALSE,
    failure            TEXT,
    last_error         TEXT,
    entity             TEXT,
    service            TEXT,
    operation          TEXT,
    partition_name     TEXT,
    dedupe_key         TEXT,
    idempotency_key    TEXT,
    key_lifetime       INTEGER NOT NULL,
    repeat             TEXT    NOT NULL,
    timeout            INTEGER,
    method             TEXT    NOT NULL,
    url                TEXT    NOT NULL,
    headers            BLOB    NOT NULL,
    response_status    INTEGER,
    response_truncated INTEGER,
    -- Last, because SQLite reads through a large value to reach the columns after it.
    response_body      BLOB,
    body               BLOB
) STRICT;

-- Every SQLite index ends with the id.
CREATE INDEX resilience_outbox_by_status ON resilience_outbox (status);
CREATE INDEX resilience_outbox_by_due ON resilience_outbox (lane, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX resilience_outbox_by_line ON resilience_outbox (line) WHERE line IS NOT NULL;
CREATE INDEX resilience_outbox_by_entity ON resilience_outbox (entity) WHERE entity IS NOT NULL;
CREATE UNIQUE INDEX resilience_outbox_by_dedupe_key ON resilience_outbox (dedupe_key)
    WHERE dedupe_key IS NOT NULL;

CREATE TABLE resilience_outbox_bells (line BLOB PRIMARY KEY) STRICT, WITHOUT ROWID;
