-- What format 2 adds.

ALTER TABLE resilience_outbox
    ADD COLUMN queue      TEXT,
    ADD COLUMN expires_at BIGINT,
    ADD COLUMN sent_under BIGINT,
    ADD COLUMN endpoint   TEXT,
    ADD COLUMN try_log    TEXT,
    ADD COLUMN is_webhook BOOLEAN;

-- Statements must spell these expressions in the same way.
CREATE INDEX resilience_outbox_by_destination ON resilience_outbox (
    (coalesce(queue, 'default') COLLATE "C"),
    substr(lane, 1, 512),
    (coalesce(partition_name, '') COLLATE "C"),
    due_at,
    id
) WHERE due_at IS NOT NULL;
CREATE INDEX resilience_outbox_by_expiry ON resilience_outbox (
    (coalesce(queue, 'default') COLLATE "C"),
    expires_at
) WHERE expires_at IS NOT NULL AND status NOT IN ('processing', 'success', 'failed');

CREATE TABLE resilience_outbox_destinations (
    lane           BYTEA  NOT NULL,
    partition_name TEXT   COLLATE "C" NOT NULL,
    updated_at     BIGINT NOT NULL,
    failures       BIGINT NOT NULL,
    since          BIGINT,
    last_message   BIGINT,
    repeats        BIGINT,
    reason         TEXT,
    rest_until     BIGINT,
    gap            BIGINT,
    probe          BIGINT,
    ramp           BIGINT,
    PRIMARY KEY (lane, partition_name)
);

CREATE TABLE resilience_outbox_pauses (
    queue          TEXT   COLLATE "C" NOT NULL,
    lane           BYTEA  NOT NULL,
    partition_name TEXT   COLLATE "C" NOT NULL,
    paused_at      BIGINT NOT NULL,
    PRIMARY KEY (queue, lane, partition_name)
);

CREATE TABLE resilience_outbox_identity (id BIGINT NOT NULL);
