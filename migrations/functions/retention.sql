-- Each step takes a bounded number of locks. One that cannot acquire a lock does nothing, and the
-- relay calls it again later.

-- Locks a leaf if no subscription has any of its rows pending, and records that its history ends.
CREATE OR REPLACE FUNCTION outbox.lock_if_delivered(segment_id integer, partition_id integer) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    leaf text := format('outbox.log_%s_%s', segment_id, partition_id);
    -- Only a replay adds undelivered positions, and it takes the shard's lock too.
    pending_positions int8multirange := (SELECT range_agg(r) FROM outbox.cursors, unnest(pending) r WHERE partition = partition_id);
    newest_created_at timestamptz;
BEGIN
    -- Checked before the lock too, so that a backlog does not keep interrupting its reader.
    IF NOT outbox.is_consistent(partition_id) OR outbox.find_first_created_at(leaf, pending_positions) IS NOT NULL THEN
        RETURN false;
    END IF;
    EXECUTE 'LOCK ' || leaf;
    IF outbox.find_first_created_at(leaf, pending_positions) IS NOT NULL THEN RETURN false; END IF;
    -- Only a late writer's event is newer than closed_at, and a writer may have backdated the last one.
    EXECUTE format('SELECT least(greatest(created_at, $1), now()) FROM %s ORDER BY position DESC LIMIT 1', leaf)
    INTO newest_created_at USING (SELECT closed_at FROM outbox.segments WHERE segment = segment_id);
    UPDATE outbox.shard SET history_from = newest_created_at WHERE newest_created_at > coalesce(history_from, '-infinity');
    RETURN true;
END $$;

-- The segments that writers left more than `retention` ago.
CREATE OR REPLACE FUNCTION outbox.get_expired_segments(retention interval) RETURNS SETOF outbox.segments
LANGUAGE sql BEGIN ATOMIC
    SELECT * FROM outbox.segments WHERE closed_at + retention <= now() AND segment <> (SELECT segment FROM outbox.shard);
END;

-- Their leaves that still have rows.
CREATE OR REPLACE FUNCTION outbox.get_expired_leaves(retention interval) RETURNS TABLE (segment integer, partition integer)
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT segment, partition FROM outbox.get_expired_segments(retention) s,
         generate_series(first_partition, first_partition + partition_count - 1) partition
    WHERE pg_relation_size(to_regclass(format('outbox.log_%s_%s', segment, partition))) > 0
    ORDER BY closed_at, partition
$$;

-- The wait for the leaf is short, and only readers and late writers can queue behind it.
CREATE OR REPLACE FUNCTION outbox.truncate_leaf(segment_id integer, partition_id integer, retention interval) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '20ms' AS $$
BEGIN
    PERFORM outbox.lock_shard();
    IF EXISTS (SELECT FROM outbox.get_expired_segments(retention) WHERE segment = segment_id)
       AND EXISTS (SELECT FROM outbox.partitions WHERE partition = partition_id) THEN
        IF outbox.lock_if_delivered(segment_id, partition_id) THEN
            EXECUTE format('TRUNCATE outbox.log_%s_%s', segment_id, partition_id);
        END IF;
    END IF;
EXCEPTION WHEN lock_not_available THEN NULL;
END $$;

-- Switches to the layout's other segment once that is empty. A leaf that cannot be truncated
-- delays the switch by one more period at most, so that it does not make all others grow.
CREATE OR REPLACE FUNCTION outbox.rotate_log(retention interval) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '20ms' AS $$
DECLARE
    active outbox.segments;
    idle_segment integer;
BEGIN
    IF NOT EXISTS (SELECT FROM outbox.shard JOIN outbox.leaves USING (segment)
                   WHERE CASE WHEN switched_at + retention <= now() THEN pg_relation_size(relation) > 0 END) THEN
        RETURN;
    END IF;
    active := outbox.lock_shard();
    idle_segment := (SELECT segment FROM outbox.segments WHERE first_partition = active.first_partition AND segment <> active.segment);
    PERFORM outbox.switch_segment(idle_segment) FROM outbox.shard
    WHERE switched_at + retention <= now() AND NOT outbox.is_repartitioning()
      AND (switched_at + 2 * retention <= now()
           OR NOT EXISTS (SELECT FROM outbox.get_expired_leaves(retention) WHERE segment = idle_segment));
EXCEPTION WHEN lock_not_available THEN NULL;
END $$;

-- Drops up to 8 partitions of layouts that are wholly truncated, and that no subscription reads.
-- Returns whether it did.
CREATE OR REPLACE FUNCTION outbox.drop_retired_partitions() RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '20ms' AS $$
DECLARE
    active outbox.segments;
    retired integer[];
    segment_id integer;
BEGIN
    IF (SELECT count(DISTINCT first_partition) FROM outbox.segments) = 1 THEN RETURN false; END IF;
    active := outbox.lock_shard();
    retired := ARRAY(
        SELECT partition FROM outbox.partitions
        WHERE partition < active.first_partition AND partition / 1000 NOT IN (
            SELECT partition / 1000 FROM outbox.cursors
            UNION SELECT partition / 1000 FROM outbox.leaves WHERE pg_relation_size(relation) > 0)
        ORDER BY 1 LIMIT 8);
    IF retired = '{}' THEN RETURN false; END IF;
    -- Dropping a leaf locks the log. Waiting for that lock would make outbox.append_events wait.
    LOCK ONLY outbox.log NOWAIT;
    EXECUTE (SELECT 'DROP TABLE ' || string_agg(relation::text, ', ') FROM outbox.leaves WHERE partition = ANY (retired));
    EXECUTE (SELECT 'DROP SEQUENCE ' || string_agg('outbox.position_' || partition, ', ') FROM unnest(retired) partition);
    DELETE FROM outbox.partitions WHERE partition = ANY (retired);
    FOR segment_id IN DELETE FROM outbox.segments
                      WHERE first_partition < active.first_partition AND segment NOT IN (SELECT segment FROM outbox.leaves)
                      RETURNING segment LOOP
        EXECUTE format('DROP TABLE IF EXISTS outbox.log_%s', segment_id);
    END LOOP;
    RETURN true;
EXCEPTION WHEN lock_not_available THEN
    RETURN false;
END $$;

CREATE OR REPLACE FUNCTION outbox.get_staging_bytes(segment bigint) RETURNS bigint
LANGUAGE sql RETURN (
    SELECT sum(pg_table_size(oid)) FROM pg_class
    WHERE oid IN (('outbox.staging_' || segment)::regclass, ('outbox.staging_' || segment + 2)::regclass)
      AND pg_relation_size(oid) > 0);

-- Truncates the idle staging segment, or else switches to it once the active one is large or old.
-- A transaction holds a lock on the leaves of its staged rows until it has appended them.
CREATE OR REPLACE FUNCTION outbox.rotate_staging(retention interval) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '20ms' AS $$
DECLARE
    active_segment bigint := coalesce(pg_sequence_last_value('outbox.staging_segment'), 0);
    idle_leaves text := format('outbox.staging_%s, outbox.staging_%s', 1 - active_segment, 3 - active_segment);
BEGIN
    IF outbox.get_staging_bytes(1 - active_segment) > 0 THEN
        BEGIN
            PERFORM FROM outbox.shard FOR UPDATE;
            IF active_segment = coalesce(pg_sequence_last_value('outbox.staging_segment'), 0) THEN
                EXECUTE format('LOCK %1$s NOWAIT; TRUNCATE %1$s', idle_leaves);
            END IF;
            -- A switch now would send writers to the locked leaves.
            RETURN;
        EXCEPTION WHEN lock_not_available THEN
            -- A long transaction is open there. Switching anyway lets the other segment be truncated.
            NULL;
        END;
    END IF;
    UPDATE outbox.shard SET staging_switched_at = now()
    WHERE outbox.get_staging_bytes(active_segment)
          > CASE WHEN staging_switched_at + least(retention, '1 minute') <= now() THEN 0 ELSE 16 * 1024 * 1024 END;
    IF FOUND THEN
        PERFORM setval('outbox.staging_segment', 1 - active_segment);
    END IF;
EXCEPTION WHEN lock_not_available THEN NULL;
END $$;
