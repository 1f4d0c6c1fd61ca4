-- Whether a partition's cursors, rows and sequence still belong together.
CREATE OR REPLACE FUNCTION outbox.is_consistent(partition_id integer) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    highest_position bigint;
BEGIN
    EXECUTE format('SELECT max(position) FROM %s log', outbox.get_log_relation(partition_id)) INTO highest_position;
    highest_position := greatest(highest_position, 0,
        (SELECT max(lower(r)) - 1 FROM outbox.cursors, unnest(pending) r WHERE partition = partition_id));
    RETURN EXISTS (SELECT FROM outbox.partitions
                   WHERE partition = partition_id AND sequence_generation = pg_sequence_last_value('outbox.sequence_generation'))
       AND NOT EXISTS (TABLE outbox.uninitialized_appends)
       AND outbox.get_last_position(partition_id) >= highest_position;
END $$;

-- Makes a partition consistent again. Where positions were reused, they no longer tell the order
-- of events or whether they were sent. So all its events are appended again, by created_at.
CREATE OR REPLACE FUNCTION outbox.repair_partition(partition_id integer) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    log_relation text := outbox.get_log_relation(partition_id);
    sequence_name text := 'outbox.position_' || partition_id;
    reused_positions int8multirange;
    highest_position bigint;
BEGIN
    PERFORM FROM outbox.cursors WHERE partition = partition_id FOR UPDATE;
    EXECUTE (SELECT format('LOCK %s IN SHARE MODE', string_agg(relation::text, ', ')) FROM outbox.leaves WHERE partition = partition_id);
    reused_positions := int8multirange(int8range(1, outbox.get_last_position(partition_id) + 1));
    EXECUTE format('SELECT max(position) FROM %s log', log_relation) INTO highest_position;
    highest_position := greatest(highest_position, outbox.get_last_position(partition_id), 1,
        (SELECT max(lower(r)) FROM outbox.cursors, unnest(pending) r WHERE partition = partition_id));
    -- The restart makes setval part of this transaction, so a rollback undoes it.
    EXECUTE format('ALTER SEQUENCE %s RESTART', sequence_name);
    PERFORM setval(sequence_name, highest_position);
    -- A partition without cursors belongs to a layout that is delivered, and takes no appends.
    IF EXISTS (SELECT FROM outbox.cursors WHERE partition = partition_id)
       AND outbox.find_first_created_at(log_relation, reused_positions) IS NOT NULL THEN
        EXECUTE format($append$
            INSERT INTO outbox.log (id, topic, key, key_bytes, payload, payload_bytes, tombstone, headers, created_at, leaf, spread, position)
            SELECT id, topic, key, key_bytes, payload, payload_bytes, tombstone, headers, created_at, leaf, spread, nextval($1)
            FROM (SELECT * FROM %s log ORDER BY created_at, position) stored
        $append$, log_relation)
        USING sequence_name::regclass;
        UPDATE outbox.cursors SET pending = int8multirange(int8range(highest_position + 1, NULL)) WHERE partition = partition_id;
    END IF;
    UPDATE outbox.cursors SET coalesced_ranges = '{}', replay = '{}', lease_epoch = lease_epoch + 1, owner = NULL
    WHERE partition = partition_id;
    UPDATE outbox.partitions SET sequence_generation = pg_sequence_last_value('outbox.sequence_generation')
    WHERE partition = partition_id;
END $$;
