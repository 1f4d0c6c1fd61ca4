-- The delay before the next attempt doubles from a second, with jitter, up to 8 s for a topic and
-- 60 s for a key. A key's minimum is blocked_key_count / 250 seconds, so that the retries of many
-- keys do not slow all others.
CREATE OR REPLACE FUNCTION outbox.get_retry_delay(blocked_hash bigint, attempts integer, blocked_key_count bigint)
RETURNS interval LANGUAGE sql
RETURN interval '1 second' * (0.5 + random() / 2)
     * CASE WHEN blocked_hash & 1 = 1 THEN least(2 ^ least(attempts, 10), 8)
            ELSE least(greatest(2 ^ least(attempts, 10), blocked_key_count / 250.0), 60) END;

-- Copies events from the log to the end of their queues.
CREATE OR REPLACE FUNCTION outbox.park_events(
    subscription text, partition integer, positions bigint[], blocked_hashes bigint[], key_hashes bigint[])
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    row_count bigint;
BEGIN
    EXECUTE format($park$
        WITH tails AS MATERIALIZED (
            SELECT blocked_hash, coalesce((
                SELECT max(queue_index) FROM outbox.parked p
                WHERE (p.subscription, p.partition, p.blocked_hash) = ($1, $2, h.blocked_hash)), 0) AS tail
            FROM (SELECT DISTINCT unnest($4) AS blocked_hash) h
        ), blocked AS (
            -- A relay that missed the response to an unblocking still treats the key as blocked.
            INSERT INTO outbox.blocked_keys (subscription, partition, blocked_hash, reason, attempts)
            SELECT $1, $2, blocked_hash, 'earlier events were parked', 0 FROM tails WHERE tail = 0 ON CONFLICT DO NOTHING)
        INSERT INTO outbox.parked (subscription, partition, blocked_hash, queue_index, key_hash,
                                   id, topic, key, key_bytes, payload, payload_bytes, headers, created_at)
        SELECT $1, $2, blocked_hash, tail + ordinal, key_hash, id, topic, key, key_bytes, payload, payload_bytes, headers, created_at
        FROM unnest($3, $4, $5) WITH ORDINALITY request (position, blocked_hash, key_hash, ordinal)
        JOIN tails USING (blocked_hash),
        LATERAL (SELECT * FROM %s log WHERE log.position = request.position LIMIT 1) e
    $park$, outbox.get_log_relation(partition)) USING subscription, partition, positions, blocked_hashes, key_hashes;
    -- The WAL stream has a commit just before it is visible. The cursor must not lose such an event.
    GET DIAGNOSTICS row_count = ROW_COUNT;
    IF row_count <> cardinality(positions) THEN
        RAISE 'outbox: an event to be parked is not visible yet: partition=%', partition;
    END IF;
END $$;

-- Moves the parked events of source_partition to the partitions of `target` that now take their keys.
CREATE OR REPLACE FUNCTION outbox.move_parked_events(subscription_name text, source_partition integer, target outbox.segments)
RETURNS void LANGUAGE sql SET search_path = pg_catalog, pg_temp SET enable_nestloop = off SET jit = off AS $$
    WITH removed AS (
        DELETE FROM outbox.parked WHERE (subscription, partition) = (subscription_name, source_partition)
        RETURNING *, target.first_partition + CASE
            WHEN target.segment >= 2 THEN outbox.get_remainder(id, key, key_bytes, target.partition_count)
            -- A layout of version 1 has PostgreSQL's hash partitioning, whose on-disk format fixes the constants.
            ELSE ((hashtextextended(coalesce(key, id::text), 8816678312871386365) + 23752253665144318179)
                  % 18446744073709551616 % target.partition_count)::integer END AS new_partition
    ), existing AS MATERIALIZED (
        SELECT partition AS new_partition, key_hash, min(blocked_hash) AS blocked_hash, max(queue_index) AS tail
        FROM outbox.parked WHERE subscription = subscription_name AND partition >= target.first_partition GROUP BY 1, 2
    ), moved AS (
        -- A key has one queue, so it joins the one that it may have in the target layout.
        SELECT removed.*, coalesce(existing.blocked_hash, removed.blocked_hash) AS new_hash
        FROM removed LEFT JOIN existing USING (new_partition, key_hash)
    ), inserted AS (
        INSERT INTO outbox.parked (subscription, partition, blocked_hash, queue_index, key_hash,
                                   id, topic, key, key_bytes, payload, payload_bytes, headers, created_at, parked_at)
        SELECT subscription, new_partition, new_hash,
               coalesce(tail, 0) + row_number() OVER (PARTITION BY new_partition, new_hash ORDER BY queue_index),
               key_hash, id, topic, key, key_bytes, payload, payload_bytes, headers, created_at, parked_at
        FROM moved LEFT JOIN (SELECT new_partition, blocked_hash AS new_hash, max(tail) AS tail FROM existing GROUP BY 1, 2) tails
                   USING (new_partition, new_hash)
    ), unblocked AS (
        DELETE FROM outbox.blocked_keys WHERE (subscription, partition) = (subscription_name, source_partition) RETURNING *
    )
    INSERT INTO outbox.blocked_keys (subscription, partition, blocked_hash, reason, attempts, retry_at)
    SELECT subscription, new_partition, blocked_hash, reason, attempts, retry_at
    FROM (SELECT DISTINCT new_partition, blocked_hash FROM moved WHERE blocked_hash = new_hash) queues
    JOIN unblocked USING (blocked_hash)
    ON CONFLICT DO NOTHING
$$;
