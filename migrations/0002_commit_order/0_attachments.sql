-- Attached tables append to the log directly, under any session_replication_role. They are locked
-- first, in the order in which their writers take locks. The trigger function of version 1 still
-- works through outbox.events, so a role that does not own these objects leaves them to `attach`.
DECLARE
    source regclass;
BEGIN
    IF to_regproc('outbox.forward') IS NOT NULL THEN
{{attach/forward}}
        DROP FUNCTION outbox.attachable, outbox.mapped;
        ALTER FUNCTION outbox.quoted SET search_path = pg_catalog, pg_temp;
    END IF;
    FOR source IN SELECT tgrelid FROM pg_trigger
                  WHERE tgfoid = to_regproc('outbox.forward') AND tgparentid = 0 AND tgenabled = 'O' LOOP
        EXECUTE format('ALTER TABLE %s ENABLE ALWAYS TRIGGER outbox_relay', source);
    END LOOP;
EXCEPTION WHEN insufficient_privilege THEN
    RAISE WARNING 'outbox: attached tables were left as they are (%): repeat `outbox-relay attach` as their owner', SQLERRM;
END;
