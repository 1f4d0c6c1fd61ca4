-- The inbox. It needs no outbox, and is safe to repeat while consumers run. This is one statement,
-- which restores the search_path of the transaction that it runs in.
DO $inbox$
DECLARE
    caller_search_path pg_catalog.text := pg_catalog.current_setting('search_path');
    untrusted_owner pg_catalog.regrole;
BEGIN
SET LOCAL search_path = pg_catalog, pg_temp;
PERFORM pg_advisory_xact_lock(hashtext('outbox-relay inbox'));

-- The owner of the schema can replace any function in it, which would then run with our privileges.
SELECT nspowner INTO untrusted_owner
FROM pg_namespace JOIN pg_roles owner ON owner.oid = nspowner, pg_roles caller, pg_database
WHERE nspname = 'inbox' AND caller.rolname = current_user AND datname = current_database()
  AND NOT (owner.rolsuper OR owner.oid = datdba OR NOT caller.rolsuper AND pg_has_role(owner.oid, 'MEMBER'));
IF FOUND THEN
    RAISE insufficient_privilege USING MESSAGE = format(
        'the schema inbox belongs to the role %s, whose functions would run with the privileges of %I', untrusted_owner, current_user);
END IF;

-- IF NOT EXISTS would lock the table, and demand the privilege to create what is already there.
IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'inbox') THEN
    CREATE SCHEMA inbox;
END IF;
IF NOT EXISTS (SELECT FROM pg_tables WHERE schemaname = 'inbox' AND tablename = 'seen') THEN
    CREATE TABLE inbox.seen (
        id       uuid NOT NULL,
        seen_at  timestamptz NOT NULL DEFAULT clock_timestamp(),
        consumer text COLLATE "C" NOT NULL,
        PRIMARY KEY (id, consumer)
    );
    CREATE INDEX ON inbox.seen (seen_at);
    -- A function, because a schema-only restore keeps no rows.
    CREATE FUNCTION inbox.retention() RETURNS interval LANGUAGE sql STABLE RETURN interval '7 days';
END IF;

-- Deletes a batch of expired ids, and waits for no lock.
CREATE OR REPLACE FUNCTION inbox.prune() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    DELETE FROM inbox.seen WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM inbox.seen WHERE seen_at < now() - inbox.retention()
        ORDER BY seen_at LIMIT 128 FOR UPDATE SKIP LOCKED));
EXCEPTION WHEN serialization_failure THEN
    -- Above READ COMMITTED: another consumer pruned these rows after our snapshot.
    NULL;
END $$;

-- True unless this consumer has committed a call with this id within the retention. Call it in the
-- transaction that applies the event. A concurrent call with the same id waits for that to end.
CREATE OR REPLACE FUNCTION inbox.first_time(consumer text, id uuid) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF consumer IS NULL OR id IS NULL THEN
        RAISE null_value_not_allowed USING MESSAGE =
            'inbox: first_time was given a null: pass the consumer''s name and the message''s header "id"';
    END IF;
    INSERT INTO inbox.seen (consumer, id) VALUES (first_time.consumer, first_time.id) ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    -- On average a new id can remove four expired ones, so the table needs no scheduled job.
    IF random() * 32 < 1 THEN
        PERFORM inbox.prune();
    END IF;
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION inbox.set_retention(retention interval) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF (retention BETWEEN interval '1 second' AND interval '100 years') IS NOT TRUE THEN
        RAISE invalid_parameter_value USING MESSAGE = 'inbox: the retention must be from 1 second to 100 years';
    END IF;
    EXECUTE format(
        'CREATE OR REPLACE FUNCTION inbox.retention() RETURNS interval LANGUAGE sql STABLE RETURN interval %L',
        justify_hours(retention));
END $$;

CREATE OR REPLACE FUNCTION inbox.grant_consumer(role text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('GRANT USAGE ON SCHEMA inbox TO %1$I; GRANT EXECUTE ON FUNCTION inbox.first_time TO %1$I', role);
END $$;

REVOKE ALL ON FUNCTION inbox.first_time FROM PUBLIC;

PERFORM set_config('search_path', caller_search_path, true);
END $inbox$;
