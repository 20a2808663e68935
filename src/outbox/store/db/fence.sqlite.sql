-- Makes the first release's claims find nothing. Only they set `first_try_at` and not `sent_under`.

CREATE TRIGGER IF NOT EXISTS resilience_outbox_fence
BEFORE UPDATE OF first_try_at ON resilience_outbox
WHEN OLD.status <> 'processing' AND NEW.status = 'processing' AND NEW.sent_under IS NOT NEW.lease
BEGIN
    SELECT RAISE(IGNORE);
END;
