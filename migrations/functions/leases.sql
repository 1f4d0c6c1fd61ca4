CREATE OR REPLACE VIEW outbox.live_relays AS
SELECT DISTINCT ON (owner) * FROM outbox.relays WHERE expires_at > now() ORDER BY owner, expires_at DESC;

-- True while a layout is being built, or a subscription still reads an earlier one.
CREATE OR REPLACE FUNCTION outbox.is_repartitioning() RETURNS boolean
LANGUAGE sql STABLE
RETURN (SELECT min(partition) FROM outbox.cursors) < (SELECT max(first_partition) FROM outbox.segments);

-- The cursors that can be leased. A later layout waits until all of an earlier one is delivered.
CREATE OR REPLACE VIEW outbox.current_cursors AS
SELECT * FROM (SELECT *, min(partition) OVER (PARTITION BY subscription) AS lowest_partition FROM outbox.cursors) c
WHERE partition / 1000 = lowest_partition / 1000;

-- Renews all leases of a coordinator, and returns what it needs to compute its assignment. It
-- waits for no row lock.
CREATE OR REPLACE FUNCTION outbox.heartbeat(
    subscription_name text, owner_id uuid, relay_name text, reader_state text, is_ineligible_now boolean,
    lease_duration interval, renewal_interval interval,
    OUT outbox_id uuid, OUT database_oid bigint, OUT server_epoch bigint, OUT is_paused boolean,
    OUT is_repartitioning boolean, OUT eligible_owners uuid[],
    OUT partitions integer[], OUT lease_epochs bigint[], OUT owners uuid[],
    OUT retry_due_partitions integer[], OUT inconsistent_partitions integer[])
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '2s'
SET plan_cache_mode = force_generic_plan SET jit = off AS $$
BEGIN
    -- A crash that loses this commit also changes the server epoch.
    PERFORM set_config('synchronous_commit', 'off', true);
    -- Always a write statement, so it fails on a server that has become read-only.
    WITH is_due AS (
        SELECT WHERE NOT EXISTS (
            SELECT FROM outbox.live_relays WHERE (owner, reader, is_ineligible) = (owner_id, reader_state, is_ineligible_now)
            AND expires_at BETWEEN now() + lease_duration - renewal_interval AND now() + lease_duration)
    ), renewed AS (
        UPDATE outbox.relays SET expires_at = now() + lease_duration, reader = reader_state, is_ineligible = is_ineligible_now
        WHERE EXISTS (TABLE is_due)
          AND ctid = ANY (ARRAY(SELECT ctid FROM outbox.relays WHERE owner = owner_id FOR UPDATE SKIP LOCKED))
        RETURNING 1)
    INSERT INTO outbox.relays (subscription, owner, name, expires_at, reader, is_ineligible)
    SELECT subscription_name, owner_id, relay_name, now() + lease_duration, reader_state, is_ineligible_now
    FROM is_due WHERE NOT EXISTS (TABLE renewed);
    IF NOT EXISTS (TABLE outbox.server_epoch_token) THEN
        INSERT INTO outbox.server_epoch_token DEFAULT VALUES ON CONFLICT DO NOTHING;
    END IF;

    SELECT s.outbox_id, (SELECT oid FROM pg_database WHERE datname = current_database()), e.server_epoch, paused,
           outbox.is_repartitioning(),
           ARRAY(SELECT owner FROM outbox.live_relays
                 WHERE subscription = subscription_name AND NOT is_ineligible ORDER BY name, owner),
           c.*
    INTO outbox_id, database_oid, server_epoch, is_paused, is_repartitioning, eligible_owners,
         partitions, lease_epochs, owners, retry_due_partitions, inconsistent_partitions
    FROM outbox.shard s, outbox.server_epoch e, outbox.subscriptions, (
        SELECT coalesce(array_agg(partition) FILTER (WHERE is_usable), '{}'),
               coalesce(array_agg(lease_epoch) FILTER (WHERE is_usable), '{}'),
               coalesce(array_agg(owner) FILTER (WHERE is_usable), '{}'),
               coalesce(array_agg(partition) FILTER (WHERE CASE WHEN owner = owner_id AND EXISTS (TABLE outbox.blocked_keys) THEN (
                   SELECT min(retry_at) FROM outbox.blocked_keys b
                   WHERE (b.subscription, b.partition) = (subscription_name, c.partition)) <= now() END), '{}'),
               coalesce(array_agg(partition) FILTER (WHERE NOT is_usable), '{}')
        FROM (SELECT partition, lease_epoch, r.owner, sequence_generation IS NOT NULL AS is_usable
              FROM outbox.current_cursors c JOIN outbox.partitions USING (partition)
              LEFT JOIN outbox.live_relays r USING (owner)
              WHERE c.subscription = subscription_name ORDER BY partition) c) c
    WHERE subscription = subscription_name;
END $$;

-- Leases up to max_count of `candidates`, in their order, and skips any that is taken or locked.
CREATE OR REPLACE FUNCTION outbox.acquire_leases(
    subscription_name text, owner_id uuid, expected_epoch bigint, candidates integer[], max_count integer)
RETURNS TABLE (partition integer, lease_epoch bigint, pending text, replay text, replay_topic text, replay_key bytea,
               blocked_hashes bigint[], last_position bigint)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '500ms' AS $$
#variable_conflict use_column
DECLARE
    candidate integer;
    previous_owner uuid;
BEGIN
    IF NOT EXISTS (SELECT FROM outbox.server_epoch WHERE server_epoch = expected_epoch) THEN RETURN; END IF;
    FOREACH candidate IN ARRAY candidates LOOP
        EXIT WHEN max_count <= 0;
        -- A lock on a row that a live peer owns would make its checkpoint fail.
        SELECT owner INTO previous_owner FROM outbox.cursors c
        WHERE (subscription, partition) = (subscription_name, candidate)
          AND NOT EXISTS (SELECT FROM outbox.live_relays r WHERE r.owner = c.owner AND r.owner <> owner_id)
        FOR UPDATE SKIP LOCKED;
        -- Each later statement has a snapshot with all that the previous owner wrote.
        CONTINUE WHEN NOT FOUND
            OR EXISTS (SELECT FROM outbox.live_relays WHERE owner = previous_owner AND owner <> owner_id)
            OR NOT EXISTS (SELECT FROM outbox.current_cursors WHERE (subscription, partition) = (subscription_name, candidate));
        max_count := max_count - 1;
        IF NOT outbox.is_consistent(candidate) THEN
            -- It must stay stopped after its sequence has caught up with the cursor.
            UPDATE outbox.partitions SET sequence_generation = NULL WHERE partition = candidate;
            CONTINUE;
        END IF;
        RETURN QUERY
            UPDATE outbox.cursors c SET owner = owner_id, lease_epoch = lease_epoch + 1, progress_number = 0
            WHERE (subscription, partition) = (subscription_name, candidate)
            RETURNING partition, lease_epoch, pending::text, (replay * pending)::text, replay_topic, outbox.parse_key(replay_key),
                ARRAY(SELECT blocked_hash FROM outbox.blocked_keys b WHERE (b.subscription, b.partition) = (c.subscription, c.partition)),
                outbox.get_last_position(partition);
    END LOOP;
END $$;
