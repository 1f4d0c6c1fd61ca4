DO $detach$
DECLARE
    class pg_class := outbox.find_source_table(current_setting('outbox_attach.table'));
    source regclass := class.oid;
    outcome text := 'was not attached';
BEGIN
    IF EXISTS (SELECT FROM pg_trigger WHERE tgrelid = source AND tgname = 'outbox_relay') THEN
        EXECUTE format('DROP TRIGGER outbox_relay ON %s', source);
        outcome := 'detached';
    END IF;
    EXECUTE format('DROP FUNCTION IF EXISTS outbox.event_of(%s)', class.reltype::regtype);
    PERFORM set_config('outbox_attach.outcome', current_setting('outbox_attach.table') || ' ' || outcome, true);
END $detach$;
