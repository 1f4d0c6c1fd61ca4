-- The bytes of a key that an operator names: its text, or the hex form of key_bytes.
CREATE OR REPLACE FUNCTION outbox.parse_key(key text) RETURNS bytea
LANGUAGE sql STABLE
RETURN CASE WHEN key ~ E'^\\\\x([0-9a-f]{2})*$' THEN decode(substr(key, 3), 'hex') ELSE convert_to(key, 'UTF8') END;

-- One row per given partition. It counts parked events, but only probes the log.
CREATE OR REPLACE FUNCTION outbox.get_partition_status(subscription_name text, partition_ids integer[])
RETURNS TABLE (partition integer, owner text, written bigint, backlog bigint,
               oldest_seconds double precision, parked bigint, in_step boolean)
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT c.partition, r.name, last_position,
           CASE WHEN first_created_at IS NULL THEN 0 ELSE (
               SELECT coalesce(sum(upper(u) - lower(u)), 0)::bigint
               FROM unnest(unsent * int8multirange(int8range(1, last_position + 1))) u) END,
           CASE WHEN first_created_at IS NOT NULL THEN greatest(extract(epoch FROM clock_timestamp() - first_created_at), 0) END,
           (SELECT count(*) FROM outbox.parked p WHERE (p.subscription, p.partition) = (c.subscription, c.partition)),
           outbox.is_consistent(c.partition)
    FROM outbox.cursors c LEFT JOIN outbox.live_relays r USING (owner),
    LATERAL (SELECT CASE WHEN r.name IS NULL THEN pending ELSE pending - coalesced_ranges END AS unsent) positions,
    LATERAL (SELECT outbox.get_last_position(c.partition) AS last_position,
                    outbox.find_first_created_at(outbox.get_log_relation(c.partition), unsent) AS first_created_at OFFSET 0) probe
    WHERE c.subscription = subscription_name AND c.partition = ANY (partition_ids)
    ORDER BY 1
$$;

CREATE OR REPLACE FUNCTION outbox.status()
RETURNS TABLE (partition integer, owner text, written bigint, backlog bigint,
               oldest_seconds double precision, parked bigint, in_step boolean)
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT * FROM outbox.get_partition_status('default', ARRAY(SELECT partition FROM outbox.partitions))
$$;

-- Every event that is still stored, once per subscription, by the cursors' last checkpoint.
CREATE OR REPLACE VIEW outbox.event_status AS
SELECT e.id, e.topic, e.key, e.payload, e.payload_bytes, e.headers, e.created_at,
       partition, e.position, 'pending' AS status, NULL AS reason, e.key_bytes, c.subscription
FROM outbox.log e JOIN outbox.leaves l ON l.relation = e.tableoid JOIN outbox.cursors c USING (partition)
WHERE e.position >= (SELECT min(lower(pending)) FROM outbox.cursors) AND e.position <@ c.pending
UNION ALL
SELECT e.id, e.topic, e.key, e.payload, e.payload_bytes, e.headers, e.created_at,
       partition, e.position, 'delivered', NULL, e.key_bytes, subscription
FROM outbox.log e JOIN outbox.leaves l ON l.relation = e.tableoid CROSS JOIN outbox.subscriptions s
LEFT JOIN outbox.cursors c USING (subscription, partition)
WHERE (e.position <@ c.pending) IS NOT TRUE
  AND NOT EXISTS (SELECT FROM outbox.parked p WHERE (p.id, p.subscription) = (e.id, s.subscription))
  AND NOT EXISTS (SELECT FROM outbox.discarded d WHERE (d.id, d.subscription) = (e.id, s.subscription))
UNION ALL
SELECT id, topic, key, payload, payload_bytes, headers, created_at, partition, NULL, 'parked', reason, key_bytes, subscription
FROM outbox.parked JOIN outbox.blocked_keys USING (subscription, partition, blocked_hash)
UNION ALL
SELECT id, topic, key, payload, payload_bytes, headers, created_at, NULL, NULL, 'discarded', reason, key_bytes, subscription
FROM outbox.discarded;

-- Makes delivered events pending again, and returns how many match. It goes from the first match to
-- the end of the log, through later layouts too, so that every key's latest event is sent last. It
-- leaves out events that were discarded.
CREATE OR REPLACE FUNCTION outbox.replay(subscription_name text, since timestamptz, topic text, key text, dry_run boolean)
RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    active outbox.segments := outbox.lock_shard();
    history_from timestamptz := (SELECT history_from FROM outbox.shard);
    match_condition text := '($2 IS NULL OR topic = $2) AND ($3 IS NULL OR key = $3 OR key_bytes = outbox.parse_key($3))';
    partition_ids integer[] := '{}';
    spans int8multirange[] := '{}';
    partition_id integer;
    follows_match boolean;
    span int8multirange;
    event_count bigint;
    total_count bigint := 0;
BEGIN
    IF since <= history_from THEN
        RAISE 'outbox: events up to % are no longer stored: choose a later time', history_from;
    ELSIF outbox.is_repartitioning() THEN
        RAISE 'outbox: a repartitioning, or a replay from before one, is under way: replay when it is done';
    END IF;
    -- An earlier layout that has no rows may be partly dropped.
    FOR partition_id IN
        SELECT partition FROM outbox.partitions
        WHERE partition >= active.first_partition
           OR partition / 1000 IN (SELECT partition / 1000 FROM outbox.leaves WHERE pg_relation_size(relation) > 0)
        ORDER BY 1
    LOOP
        -- Then it is replayed even without a match, since one may commit during this search.
        follows_match := coalesce(partition_ids[1] / 1000 < partition_id / 1000, false);
        EXECUTE format($count$
            SELECT multirange(int8range(coalesce(first_position, 1), NULL)) - coalesce(discarded_positions, '{}'), match_count - discarded_count
            FROM (SELECT min(position) AS first_position, count(*) AS match_count FROM %1$s log WHERE %2$s AND position >= (
                      SELECT min(position) FILTER (WHERE created_at >= $1) FROM %1$s log WHERE %2$s)) matches,
            LATERAL (SELECT range_agg(int8range(position, position + 1)) AS discarded_positions, count(*) AS discarded_count
                     FROM %1$s log WHERE EXISTS (TABLE outbox.discarded) AND %2$s AND position >= first_position
                       AND (id, created_at, topic, coalesce(key, ''))
                           IN (SELECT id, created_at, topic, coalesce(key, '') FROM outbox.discarded WHERE subscription = $4)) discarded
        $count$, outbox.get_log_relation(partition_id), match_condition) INTO span, event_count
        USING CASE WHEN follows_match THEN '-infinity' ELSE since END, topic, key, subscription_name;
        CONTINUE WHEN event_count = 0 AND NOT follows_match;
        IF EXISTS (SELECT FROM outbox.cursors WHERE (subscription, partition) = (subscription_name, partition_id)
                   AND (replay_topic, replay_key) IS DISTINCT FROM (topic, key) AND pending && replay) THEN
            RAISE 'outbox: another replay is under way: wait until `outbox-relay status` shows no backlog';
        END IF;
        total_count := total_count + event_count;
        partition_ids := partition_ids || partition_id;
        spans := array_append(spans, span);
    END LOOP;
    IF dry_run THEN RETURN total_count; END IF;
    -- Cursors are locked only after the search. The new lease_epoch stops a checkpoint from undoing this.
    INSERT INTO outbox.cursors AS c (subscription, partition, pending, replay, replay_topic, replay_key)
    SELECT subscription_name, id, positions, positions, topic, key FROM unnest(partition_ids, spans) found (id, positions)
    ON CONFLICT (subscription, partition) DO UPDATE
    SET pending = c.pending + excluded.pending, coalesced_ranges = '{}', lease_epoch = c.lease_epoch + 1,
        replay = c.pending * c.replay + (excluded.pending - c.pending), replay_topic = topic, replay_key = key;
    -- The active layout now waits for an earlier one.
    UPDATE outbox.cursors SET lease_epoch = lease_epoch + 1, owner = NULL
    WHERE subscription = subscription_name AND partition_ids[1] < active.first_partition;
    RETURN total_count;
END $$;
