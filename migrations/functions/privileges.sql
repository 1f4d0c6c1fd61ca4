CREATE OR REPLACE FUNCTION outbox.grant_writer(role text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format($grant$
        GRANT USAGE ON SCHEMA outbox TO %1$I;
        GRANT INSERT (id, topic, key, key_bytes, payload, payload_bytes, tombstone, headers, created_at),
              SELECT (id, created_at) ON outbox.events TO %1$I;
        GRANT EXECUTE ON FUNCTION outbox.append_events TO %1$I;
    $grant$, role);
END $$;

CREATE OR REPLACE FUNCTION outbox.grant_relay(role text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format($grant$
        GRANT USAGE ON SCHEMA outbox TO %1$I;
        GRANT SELECT ON outbox.shard, outbox.subscriptions, outbox.segments, outbox.partitions, outbox.server_epoch,
            outbox.leaves, outbox.live_relays, outbox.current_cursors, outbox.event_status TO %1$I;
        GRANT UPDATE (paused) ON outbox.subscriptions TO %1$I;
        GRANT SELECT, UPDATE ON outbox.cursors TO %1$I;
        GRANT SELECT, INSERT ON outbox.server_epoch_token, outbox.discarded TO %1$I;
        GRANT SELECT, INSERT, UPDATE, DELETE ON outbox.relays, outbox.blocked_keys, outbox.parked TO %1$I;
        GRANT EXECUTE ON FUNCTION outbox.poll, outbox.acquire_leases, outbox.park_events, outbox.get_expired_leaves,
            outbox.truncate_leaf, outbox.rotate_log, outbox.rotate_staging, outbox.drop_retired_partitions,
            outbox.advance_repartition, outbox.get_partition_status, outbox.status, outbox.replay TO %1$I;
    $grant$, role);
END $$;

-- Revokes from PUBLIC what runs with the owner's privileges, and grants what every INSERT evaluates.
CREATE OR REPLACE FUNCTION outbox.set_public_privileges() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    function record;
BEGIN
    -- ALTER DEFAULT PRIVILEGES may have revoked the functions that run with the caller's privileges.
    FOR function IN SELECT oid::regprocedure AS name, prosecdef FROM pg_proc
                    WHERE pronamespace = 'outbox'::regnamespace AND proname <> 'event_of'
                      AND pg_has_role(proowner, 'USAGE') AND prosecdef = has_function_privilege('public', oid, 'EXECUTE') LOOP
        EXECUTE format(CASE WHEN function.prosecdef THEN 'REVOKE ALL ON FUNCTION %s FROM PUBLIC'
                            ELSE 'GRANT EXECUTE ON FUNCTION %s TO PUBLIC' END, function.name);
    END LOOP;
    IF NOT has_sequence_privilege('public', 'outbox.staging_segment', 'SELECT') THEN
        GRANT SELECT ON SEQUENCE outbox.staging_segment TO PUBLIC;
    END IF;
END $$;
