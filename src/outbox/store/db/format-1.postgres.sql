-- Format 1. Released scripts never change; docs/outbox.md describes each column.

CREATE TABLE resilience_outbox (
    id                 BIGINT  GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    status             TEXT    COLLATE "C" NOT NULL DEFAULT 'new'
                       CHECK (status = ANY ('{new, processing, success, retry, failed}')),
    lane               BYTEA   NOT NULL,
    line               BYTEA,
    created_at         BIGINT  NOT NULL,
    updated_at         BIGINT  NOT NULL,
    not_before         BIGINT  NOT NULL,
    due_at             BIGINT,
    lease              BIGINT,
    lease_until        BIGINT,
    tries              BIGINT  NOT NULL DEFAULT 0,
    first_try_at       BIGINT,
    may_have_acted     BOOLEAN NOT NULL DEFAULT FALSE,
    failure            TEXT,
    last_error         TEXT,
    entity             TEXT    COLLATE "C",
    service            TEXT,
    operation          TEXT,
    partition_name     TEXT,
    dedupe_key         TEXT    COLLATE "C",
    idempotency_key    TEXT,
    key_lifetime       BIGINT  NOT NULL,
    repeat             TEXT    NOT NULL,
    timeout            BIGINT,
    method             TEXT    NOT NULL,
    url                TEXT    NOT NULL,
    headers            BYTEA   NOT NULL,
    response_status    BIGINT,
    response_truncated BOOLEAN,
    response_body      BYTEA,
    body               BYTEA
) WITH (
    -- Claims step over the dead index entries of delivered messages until a vacuum, which by
    -- default comes later the larger the table is.
    autovacuum_vacuum_scale_factor = 0,
    autovacuum_vacuum_threshold = 20000,
    vacuum_index_cleanup = on
);

-- The condition always holds. It keeps the planner from reading all of this index to find an id.
CREATE INDEX resilience_outbox_by_status ON resilience_outbox (status, id) WHERE status IS NOT NULL;
CREATE INDEX resilience_outbox_by_due ON resilience_outbox (lane, due_at, id) WHERE due_at IS NOT NULL;
CREATE INDEX resilience_outbox_by_line ON resilience_outbox (line, id) WHERE line IS NOT NULL;
CREATE INDEX resilience_outbox_by_entity ON resilience_outbox (entity, id) WHERE entity IS NOT NULL;
CREATE UNIQUE INDEX resilience_outbox_by_dedupe_key ON resilience_outbox (dedupe_key)
    WHERE dedupe_key IS NOT NULL;

CREATE TABLE resilience_outbox_bells (line BYTEA PRIMARY KEY);
