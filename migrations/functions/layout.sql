-- Creating layouts, and switching writers between segments.

-- Events are truncated, not vacuumed. A row that fits a page stays whole, since it is read once.
CREATE OR REPLACE FUNCTION outbox.configure_storage(relation regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('ALTER TABLE %s SET (toast_tuple_target = 8160, autovacuum_enabled = false, '
                   'toast.autovacuum_enabled = false)', relation);
    IF (SELECT 'lz4' = ANY (enumvals) FROM pg_settings WHERE name = 'default_toast_compression') THEN
        EXECUTE format('ALTER TABLE %s ALTER payload SET COMPRESSION lz4, ALTER payload_bytes SET COMPRESSION lz4', relation);
    END IF;
END $$;

-- Records a new layout. outbox.build_layout creates its tables.
CREATE OR REPLACE FUNCTION outbox.add_layout(partition_count integer) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    -- Segments 0 and 1 are those of schema version 1, and the column `leaf` can number the leaves of 128.
    free_segments integer[] := ARRAY(SELECT generate_series(2, 127) EXCEPT SELECT segment FROM outbox.segments ORDER BY 1 LIMIT 2);
BEGIN
    IF (partition_count BETWEEN 1 AND 256) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING MESSAGE = format('outbox: the partition count is %s, and must be from 1 to 256', partition_count);
    ELSIF cardinality(free_segments) < 2 THEN
        RAISE program_limit_exceeded USING MESSAGE =
            'outbox: 63 layouts are stored: wait until retention has dropped the earlier ones';
    END IF;
    INSERT INTO outbox.segments (segment, first_partition, partition_count)
    SELECT unnest(free_segments), coalesce(max(first_partition) + 1000, 0), add_layout.partition_count FROM outbox.segments;
END $$;

-- Creates up to max_count missing partitions of the newest layout. Returns false if none was missing.
CREATE OR REPLACE FUNCTION outbox.build_layout(max_count integer) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    newest_layout integer := (SELECT max(first_partition) FROM outbox.segments);
    missing_partitions integer[] := ARRAY(
        SELECT generate_series(first_partition, first_partition + partition_count - 1) FROM outbox.segments WHERE first_partition = newest_layout
        EXCEPT SELECT partition FROM outbox.partitions ORDER BY 1 LIMIT max_count);
    new_partition integer;
    leaf record;
BEGIN
    FOREACH new_partition IN ARRAY missing_partitions LOOP
        EXECUTE format('CREATE SEQUENCE outbox.position_%s CACHE 1', new_partition);
        FOR leaf IN SELECT format('outbox.log_%s_%s', segment, new_partition) AS name,
                           outbox.get_leaf_number(segment, new_partition) AS number
                    FROM outbox.segments WHERE first_partition = newest_layout LOOP
            EXECUTE format('CREATE TABLE %1$s (LIKE outbox.log); CREATE INDEX ON %1$s (position)', leaf.name);
            PERFORM outbox.configure_storage(leaf.name::regclass);
            -- Unlike CREATE TABLE ... PARTITION OF, this blocks no reader or writer of the log.
            EXECUTE format('ALTER TABLE outbox.log ATTACH PARTITION %s FOR VALUES IN (%s)', leaf.name, leaf.number);
        END LOOP;
        INSERT INTO outbox.partitions VALUES (new_partition, pg_sequence_last_value('outbox.sequence_generation'));
    END LOOP;
    RETURN missing_partitions <> '{}';
END $$;

-- Gives every subscription the cursors that it lacks, from first_partition on.
CREATE OR REPLACE FUNCTION outbox.create_cursors(first_partition integer) RETURNS void
LANGUAGE sql BEGIN ATOMIC
    INSERT INTO outbox.cursors (subscription, partition)
    SELECT subscription, partition FROM outbox.subscriptions, outbox.partitions WHERE partition >= first_partition
    ON CONFLICT DO NOTHING;
END;

-- The open transactions that have chosen a segment to append to.
CREATE OR REPLACE FUNCTION outbox.get_writer_xids() RETURNS bigint[]
LANGUAGE sql RETURN ARRAY(SELECT xid FROM outbox.get_sequence_holders() WHERE sequence_name = 'route');

CREATE OR REPLACE FUNCTION outbox.switch_segment(target_segment integer) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    target outbox.segments := (SELECT s FROM outbox.segments s WHERE segment = target_segment);
BEGIN
    PERFORM outbox.define_append_trigger(target);
    PERFORM setval('outbox.route', outbox.encode_route(target));
    UPDATE outbox.segments SET closed_at = clock_timestamp(), writer_xids = outbox.get_writer_xids()
    WHERE segment = (SELECT segment FROM outbox.shard);
    UPDATE outbox.shard SET segment = target_segment, switched_at = clock_timestamp();
END $$;

-- Every maintenance step starts here, so that no two overlap. Returns the active segment.
CREATE OR REPLACE FUNCTION outbox.lock_shard() RETURNS outbox.segments
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    stored_segment integer := (SELECT segment FROM outbox.shard FOR UPDATE);
    routed_segment integer := pg_sequence_last_value('outbox.route') % 1000;
BEGIN
    -- An older snapshot would miss a late writer's event, and TRUNCATE would destroy it.
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE 'outbox: maintenance needs READ COMMITTED';
    ELSIF routed_segment IS NULL THEN
        RAISE 'outbox: the sequences have no values, as after logical replication: run `outbox-relay migrate`';
    END IF;
    -- A rollback does not undo setval.
    IF stored_segment <> routed_segment THEN
        PERFORM outbox.switch_segment(routed_segment);
    END IF;
    RETURN (SELECT s FROM outbox.segments s WHERE segment = routed_segment);
END $$;
