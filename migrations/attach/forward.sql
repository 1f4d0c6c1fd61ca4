-- The trigger of every attached table. Each table has an `outbox.event_of` for its row type.
CREATE OR REPLACE FUNCTION outbox.forward() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- A restore, or a subscription that replicates the log too, brings this row's event by itself.
    IF current_setting('session_replication_role') = 'replica' THEN
        IF current_setting('check_function_bodies') = 'off'
           OR EXISTS (SELECT FROM pg_stat_subscription WHERE pid = pg_backend_pid())
              AND EXISTS (SELECT FROM pg_subscription_rel WHERE pg_partition_root(srrelid) = 'outbox.log'::regclass) THEN
            RETURN NULL;
        END IF;
    END IF;
    PERFORM outbox.append_events(
        id => ARRAY[e."1"], topic => ARRAY[e."2"], key => ARRAY[e."3"], payload => ARRAY[e."4"],
        payload_bytes => ARRAY[e."5"], tombstone => ARRAY[e."6"], headers => ARRAY[e."7"])
    FROM outbox.event_of(NEW) e;
    RETURN NULL;
END $$;
REVOKE ALL ON FUNCTION outbox.forward() FROM PUBLIC;
