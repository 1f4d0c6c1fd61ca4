-- The user's table and expressions are resolved in these schemas, and nothing of ours is.
SELECT pg_catalog.set_config('outbox_attach.schemas', pg_catalog.current_schemas(false)::pg_catalog.text, true);
SET LOCAL search_path = pg_catalog, pg_temp;
SET LOCAL client_min_messages = warning;
-- Writers queue behind a lock that this waits for.
SET LOCAL lock_timeout = '200ms';
-- Row security would hide rows from a backfill. With it off, that is an error.
SET LOCAL row_security = off;
{{settings}}
DO $prepare$
BEGIN
PERFORM pg_advisory_xact_lock(hashtext('outbox-relay migrate'));
{{check_schema_owner}}
IF to_regproc('outbox.schema_version') IS NULL THEN
    RAISE 'outbox: the outbox is not installed in this database: run `outbox-relay migrate`';
END IF;
IF outbox.schema_version() <> {{schema_version}} THEN
    RAISE 'outbox: the schema is version % and this script needs version {{schema_version}}: run the newest `outbox-relay migrate`',
        outbox.schema_version();
END IF;
END $prepare$;

{{attach/forward}}
{{attach/functions}}
