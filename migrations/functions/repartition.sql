-- Repartitioning builds a new layout beside the old one, switches writers to it, and retires the
-- old layout's cursors once they have nothing pending. Retention drops its tables later.

-- Does nothing if another repartitioning is under way.
CREATE OR REPLACE FUNCTION outbox.start_repartition(partition_count integer) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM outbox.lock_shard();
    PERFORM outbox.add_layout(partition_count) WHERE NOT outbox.is_repartitioning();
END $$;

-- Whether any of the writer_xids of these segments is still open.
CREATE OR REPLACE FUNCTION outbox.has_open_writers(first_partition_id integer) RETURNS boolean
LANGUAGE sql RETURN EXISTS (SELECT FROM outbox.segments WHERE first_partition = first_partition_id
                            AND CASE WHEN writer_xids <> '{}' THEN writer_xids && outbox.get_writer_xids() END);

-- Deletes up to 16 cursors of earlier layouts that have nothing pending, and moves their parked
-- events on. Returns how many.
CREATE OR REPLACE FUNCTION outbox.retire_cursors(active outbox.segments) RETURNS integer
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    candidate record;
    pending_positions int8multirange;
    retired_count integer := 0;
BEGIN
    -- Those with the smallest backlog first. Parked events must join the queues of the next layout
    -- that will be read, ahead of that layout's own events.
    FOR candidate IN
        SELECT subscription, partition, (
            SELECT s FROM outbox.segments s WHERE first_partition = (
                SELECT min(partition) / 1000 * 1000 FROM outbox.cursors later
                WHERE later.subscription = c.subscription AND later.partition / 1000 > c.partition / 1000) LIMIT 1) AS target
        FROM outbox.current_cursors c WHERE partition < active.first_partition
        ORDER BY outbox.get_last_position(partition) - lower(pending) LIMIT 16
    LOOP
        SELECT pending INTO pending_positions FROM outbox.cursors
        WHERE (subscription, partition) = (candidate.subscription, candidate.partition) FOR UPDATE SKIP LOCKED;
        CONTINUE WHEN NOT FOUND OR NOT outbox.is_consistent(candidate.partition)
            OR outbox.find_first_created_at(outbox.get_log_relation(candidate.partition), pending_positions) IS NOT NULL;
        DELETE FROM outbox.cursors WHERE (subscription, partition) = (candidate.subscription, candidate.partition);
        IF EXISTS (SELECT FROM outbox.blocked_keys WHERE (subscription, partition) = (candidate.subscription, candidate.partition)) THEN
            PERFORM outbox.move_parked_events(candidate.subscription, candidate.partition, candidate.target);
        END IF;
        retired_count := retired_count + 1;
    END LOOP;
    RETURN retired_count;
END $$;

-- Makes one step, with a bounded number of locks. `state` is null when none is left, and otherwise
-- says what was done or, if is_waiting, what the step waits for. Relays call this too, so a
-- repartitioning that was interrupted still ends. New tables are the owner's, whoever calls it.
CREATE OR REPLACE FUNCTION outbox.advance_repartition(OUT state text, OUT is_waiting boolean)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '50ms' AS $$
DECLARE
    active outbox.segments;
    newest outbox.segments;
BEGIN
    is_waiting := false;
    IF NOT outbox.is_repartitioning() THEN RETURN; END IF;
    active := outbox.lock_shard();
    newest := (SELECT s FROM outbox.segments s ORDER BY first_partition DESC, segment LIMIT 1);
    IF newest.first_partition = active.first_partition THEN
        -- Checked before the cursors, so that their snapshots have all that these writers appended.
        IF EXISTS (SELECT FROM (SELECT DISTINCT partition / 1000 * 1000 AS first_partition FROM outbox.cursors
                                WHERE partition < active.first_partition OFFSET 0) layouts
                   WHERE outbox.has_open_writers(first_partition)) THEN
            state := 'a transaction that appended to the old layout is still open';
            is_waiting := true;
        ELSIF outbox.retire_cursors(active) > 0 THEN
            state := 'retiring the old layout';
        ELSIF outbox.is_repartitioning() THEN
            state := 'the old layout has undelivered events, which a running relay must deliver';
            is_waiting := true;
        END IF;
    ELSIF outbox.build_layout(8) THEN
        state := 'building the new layout';
    ELSIF newest.writer_xids IS NULL THEN
        -- These transactions may not see the new tables, and would delay delivery after the switch.
        UPDATE outbox.segments SET writer_xids = outbox.get_writer_xids() WHERE segment = newest.segment;
        PERFORM outbox.create_cursors(newest.first_partition);
        PERFORM outbox.define_poll();
        state := 'the new layout is built';
    ELSIF outbox.has_open_writers(newest.first_partition) THEN
        state := 'a transaction that appended events is still open';
        is_waiting := true;
    ELSE
        PERFORM outbox.switch_segment(newest.segment);
        state := 'writers have switched to the new layout';
    END IF;
EXCEPTION WHEN lock_not_available THEN
    state := 'another session holds a lock on the outbox';
    is_waiting := true;
END $$;
