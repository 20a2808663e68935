-- Makes the first release's claims find nothing. Only they set `first_try_at` and not `sent_under`.

CREATE OR REPLACE FUNCTION resilience_outbox_fence() RETURNS trigger
LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';

DROP TRIGGER IF EXISTS resilience_outbox_fence ON resilience_outbox;
CREATE TRIGGER resilience_outbox_fence
BEFORE UPDATE OF first_try_at ON resilience_outbox FOR EACH ROW
WHEN (OLD.status <> 'processing' AND NEW.status = 'processing'
      AND NEW.sent_under IS DISTINCT FROM NEW.lease)
EXECUTE FUNCTION resilience_outbox_fence();
