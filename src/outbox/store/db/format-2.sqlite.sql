-- What format 2 adds.

ALTER TABLE resilience_outbox ADD COLUMN queue      TEXT;
ALTER TABLE resilience_outbox ADD COLUMN expires_at INTEGER;
ALTER TABLE resilience_outbox ADD COLUMN sent_under INTEGER;
ALTER TABLE resilience_outbox ADD COLUMN endpoint   TEXT;
ALTER TABLE resilience_outbox ADD COLUMN try_log    TEXT;
ALTER TABLE resilience_outbox ADD COLUMN is_webhook INTEGER;

-- Statements must spell these expressions in the same way.
CREATE INDEX resilience_outbox_by_destination ON resilience_outbox (
    coalesce(queue, 'default'), substr(lane, 1, 512), coalesce(partition_name, ''), due_at
) WHERE due_at IS NOT NULL;
CREATE INDEX resilience_outbox_by_expiry ON resilience_outbox (coalesce(queue, 'default'), expires_at)
    WHERE expires_at IS NOT NULL AND status NOT IN ('processing', 'success', 'failed');

CREATE TABLE resilience_outbox_destinations (
    lane           BLOB    NOT NULL,
    partition_name TEXT    NOT NULL,
    updated_at     INTEGER NOT NULL,
    failures       INTEGER NOT NULL,
    since          INTEGER,
    last_message   INTEGER,
    repeats        INTEGER,
    reason         TEXT,
    rest_until     INTEGER,
    gap            INTEGER,
    probe          INTEGER,
    ramp           INTEGER,
    PRIMARY KEY (lane, partition_name)
) STRICT, WITHOUT ROWID;

CREATE TABLE resilience_outbox_pauses (
    queue          TEXT    NOT NULL,
    lane           BLOB    NOT NULL,
    partition_name TEXT    NOT NULL,
    paused_at      INTEGER NOT NULL,
    PRIMARY KEY (queue, lane, partition_name)
) STRICT, WITHOUT ROWID;

CREATE TABLE resilience_outbox_identity (id INTEGER NOT NULL) STRICT;
