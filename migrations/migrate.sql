-- Installs, upgrades or repairs the outbox. This is one statement, so it is atomic by itself, and it
-- can run inside a migration tool's transaction, whose settings it restores. It is safe to repeat.
DO $migrate$
DECLARE
    caller_search_path pg_catalog.text := pg_catalog.current_setting('search_path');
    caller_role pg_catalog.text := pg_catalog.current_setting('role');
    caller_lock_timeout pg_catalog.text := pg_catalog.current_setting('lock_timeout');
    caller_min_messages pg_catalog.text := pg_catalog.current_setting('client_min_messages');
BEGIN
SET LOCAL search_path = pg_catalog, pg_temp;
SET LOCAL client_min_messages = warning;
SET LOCAL lock_timeout = '60s';
IF current_setting('transaction_isolation') <> 'read committed' THEN
    RAISE 'outbox: the migration needs READ COMMITTED: run it after BEGIN ISOLATION LEVEL READ COMMITTED';
END IF;
PERFORM pg_advisory_xact_lock(hashtext('outbox-relay migrate'));
{{check_schema_owner}}

-- Writers queue behind a lock that this waits for. So each attempt times out soon, and is repeated.
SET LOCAL lock_timeout = '200ms';
FOR attempt IN 1..120 LOOP
DECLARE
    -- A function, because a schema-only restore keeps no rows.
    version integer := 0;
    -- Replacing a view locks it, so definitions that have not changed are left alone.
    definitions_hash text := '';
BEGIN
    IF EXISTS (SELECT FROM pg_proc JOIN pg_namespace n ON n.oid = pronamespace
               WHERE nspname = 'outbox' AND proname = 'schema_version') THEN
        version := outbox.schema_version();
    END IF;
    IF version > {{schema_version}} THEN
        RAISE 'outbox: the schema is version %, newer than this relay: upgrade outbox-relay', version;
    END IF;
    IF version >= 2 THEN
        definitions_hash := outbox.get_definitions_hash();
    END IF;
    IF version = 1 THEN
{{0002_commit_order/0_check}}
{{0002_commit_order/0_attachments}}
    END IF;
    -- New objects belong to the outbox's owner, whoever runs this.
    PERFORM set_config('role', pg_get_userbyid(relowner), true) FROM pg_class
    WHERE version > 0 AND oid = to_regclass('outbox.shard') AND pg_get_userbyid(relowner) <> current_user;
    IF version < 1 THEN
{{0001_outbox}}
    END IF;
    IF version < 2 THEN
{{functions/validation}}
{{0002_commit_order/1_coordination}}
{{0002_commit_order/2_log}}
{{0002_commit_order/3_staging}}
        CREATE OR REPLACE FUNCTION outbox.schema_version() RETURNS integer LANGUAGE sql RETURN {{schema_version}};
    END IF;
    IF definitions_hash <> '{{definitions_hash}}' THEN
{{functions}}
        CREATE OR REPLACE FUNCTION outbox.get_definitions_hash() RETURNS text LANGUAGE sql RETURN '{{definitions_hash}}';
    END IF;
    PERFORM outbox.install({{partition_count}});
    PERFORM outbox.set_public_privileges();
    IF version = 1 THEN
{{0002_commit_order/4_roles}}
    END IF;
    PERFORM outbox.grant_writer(role) FROM unnest(ARRAY[{{writer_roles}}]::text[]) role;
    PERFORM outbox.grant_relay(role) FROM unnest(ARRAY[{{relay_roles}}]::text[]) role;
    PERFORM outbox.repair_partition(partition) FROM outbox.partitions WHERE NOT outbox.is_consistent(partition);
    PERFORM set_config('role', caller_role, true);
    IF {{has_publication}} AND NOT EXISTS (SELECT FROM pg_publication WHERE pubname = '{{publication}}') THEN
        CREATE PUBLICATION {{publication}} FOR TABLE outbox.log WITH (publish = 'insert');
    END IF;
    EXIT;
EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
    IF attempt = 120 THEN
        RAISE object_in_use USING MESSAGE = 'outbox: the tables stayed locked for a minute, and nothing was changed: '
            'end the long transaction or pg_dump that uses the outbox, and migrate again';
    END IF;
    PERFORM pg_sleep(0.3);
END;
END LOOP;

PERFORM set_config('lock_timeout', caller_lock_timeout, true), set_config('client_min_messages', caller_min_messages, true),
        set_config('search_path', caller_search_path, true);
END $migrate$;
