-- Changes with every crash, promotion or restore, after which positions may be allocated again.
-- The server's start time alone misses a crash that the postmaster outlives.
CREATE OR REPLACE VIEW outbox.server_epoch AS
SELECT hashtextextended(token::text, extract(epoch FROM pg_postmaster_start_time())::bigint)
       # tableoid::bigint AS server_epoch
FROM outbox.server_epoch_token;

CREATE OR REPLACE FUNCTION outbox.get_last_position(partition integer) RETURNS bigint
LANGUAGE sql RETURN coalesce(pg_sequence_last_value('outbox.position_' || partition), 0);

-- The SQL for all rows of a partition. Both segments are read in one statement, because a slow
-- writer may append to the previous one after a switch.
CREATE OR REPLACE FUNCTION outbox.get_log_relation(partition integer) RETURNS text
LANGUAGE sql STABLE
RETURN (SELECT '(' || string_agg(format('TABLE outbox.log_%s_%s', segment, partition), ' UNION ALL ') || ')'
        FROM outbox.segments WHERE first_partition = partition / 1000 * 1000);

-- created_at of the first visible event of `relation` among `positions`; null if there is none.
CREATE OR REPLACE FUNCTION outbox.find_first_created_at(relation text, positions int8multirange) RETURNS timestamptz
LANGUAGE plpgsql STRICT STABLE SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    first_created_at timestamptz;
BEGIN
    EXECUTE format($find$
        SELECT e.created_at FROM unnest($1) r, LATERAL (
            SELECT created_at FROM %s log
            WHERE position >= lower(r) AND position < coalesce(upper(r), 9223372036854775807)
            ORDER BY position LIMIT 1) e
        LIMIT 1 $find$, relation) INTO first_created_at USING positions;
    RETURN first_created_at;
END $$;

-- The other open transactions that have used a sequence of the outbox. They keep its lock until
-- they end, also when prepared. One pass with grouping: a self-join of pg_locks is quadratic.
CREATE OR REPLACE FUNCTION outbox.get_sequence_holders() RETURNS TABLE (sequence_name text, xid bigint)
LANGUAGE sql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT c.relname::text,
           -- Widens a 32-bit id to the 64-bit one that is nearest to a recent one.
           recent_xid + ((short_xid::text::bigint - recent_xid) << 32 >> 32)
    FROM (SELECT array_agg(relation) FILTER (WHERE locktype = 'relation') AS relations,
                 array_agg(transactionid) FILTER (WHERE locktype = 'transactionid') AS short_xids
          FROM pg_locks
          WHERE pid IS DISTINCT FROM pg_backend_pid()
            AND (locktype = 'transactionid' AND mode = 'ExclusiveLock'
                 OR locktype = 'relation' AND mode = 'RowExclusiveLock'
                    AND database = (SELECT oid FROM pg_database WHERE datname = current_database()))
          GROUP BY virtualtransaction) transactions,
         unnest(relations) relation,
         LATERAL (SELECT relname FROM pg_class
                  WHERE oid = relation AND relkind = 'S' AND relnamespace = 'outbox'::regnamespace OFFSET 0) c,
         unnest(short_xids) short_xid,
         (SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint AS recent_xid) recent
$$;

-- The statements of outbox.poll that read one partition. Each partition has its own, because
-- planning one per read would cost more than the read.
--
-- A few events, or large ones, are cheapest as rows. Many small ones take a third of the CPU when
-- packed column by column into one value: a count, the fixed-width columns, then the texts, each
-- ended by a NUL. UTF-8 has no bytes FF and FE, so FF stands for null, and FE starts a length and
-- raw bytes. A running total would double the cost of packing, so a pack that turns out too large
-- is discarded, and rows are returned instead.
CREATE OR REPLACE FUNCTION outbox.generate_read_statements(partition integer) RETURNS text
LANGUAGE sql STABLE
RETURN format($read$
        IF pack_count > 0 THEN
            SELECT coalesce(sum(size), 0), count(*) < pack_count,
                   int4send(count(*)::integer)
                   || string_agg(int8send(position), NULL)
                   || string_agg(uuid_send(id), NULL)
                   || string_agg(timestamptz_send(created_at), NULL)
                   || string_agg(textsend(topic), %2$s) %3$s || %2$s
                   || string_agg(coalesce(textsend(key), %4$s || int4send(length(key_bytes)) || key_bytes, %5$s), %2$s) %3$s || %2$s
                   || string_agg(coalesce(textsend(headers), %5$s), %2$s) %3$s || %2$s
                   || string_agg(coalesce(textsend(payload), %4$s || int4send(length(payload_bytes)) || payload_bytes, %5$s), %2$s) %3$s
            INTO result.size, result.is_complete, result.packed
            FROM (%1$s LIMIT pack_count) events
            HAVING count(*) = 0 OR max(size) <= max_packed_size AND sum(size) <= 2 * max_bytes;
        END IF;
        IF result.size IS NULL THEN
            FOR event IN SELECT *, NULL::integer, NULL::bigint, NULL::boolean, NULL::bytea, NULL::integer, NULL::text
                         FROM (%1$s) events LOOP
                RETURN NEXT event;
                available_bytes := available_bytes - event.size;
                EXIT WHEN available_bytes <= 0;
            END LOOP;
            result.is_complete := available_bytes > 0;
        ELSE
            available_bytes := available_bytes - result.size;
        END IF;$read$,
    format($select$
        SELECT e.*, outbox.get_event_size(topic, key, key_bytes, payload, payload_bytes, headers) AS size
        FROM generate_series(first_range, range_ends[i]) r, LATERAL (
            SELECT position, id, created_at, topic, key, key_bytes, payload, payload_bytes, headers::text
            FROM %s log WHERE position >= starts[r] AND position < ends[r]
            ORDER BY position) e $select$, outbox.get_log_relation(partition)),
    $nul$decode('00', 'hex')$nul$, 'FILTER (WHERE size <= max_packed_size)', $raw$decode('fe', 'hex')$raw$,
    $null$decode('ff', 'hex')$null$);

-- Defines outbox.poll for the partitions that exist.
--
-- A poll is one round trip and one snapshot. partitions[i] is read in the ranges [starts[r], ends[r])
-- for r up to range_ends[i]. If it may have new events it gets them, as rows or up to pack_count of
-- them packed, and a row that ends them, whose is_complete says that none was left out. Reading
-- stops after max_bytes, or after 32 partitions, which bounds the locks. Nothing is read once one
-- of blocking_xids has ended. The last row has the number of partitions visited, and the snapshot,
-- which is null under another server epoch.
CREATE OR REPLACE FUNCTION outbox.define_poll() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    partitions integer[] := ARRAY(SELECT partition FROM outbox.partitions ORDER BY 1);
BEGIN
    EXECUTE format($define$
        CREATE OR REPLACE FUNCTION outbox.poll(
            expected_epoch bigint, blocking_xids text[], partitions integer[], range_ends integer[],
            starts bigint[], ends bigint[], pack_count integer, max_bytes bigint)
        RETURNS SETOF outbox.poll_row
        LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
        -- A plan made while a leaf was empty must still suit it when it is large.
        SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
        SET plan_cache_mode = force_generic_plan SET work_mem = '64MB'
        -- A backend that waits for a lock does not notice that its relay has timed out.
        SET lock_timeout = '8s' AS $poll$
        DECLARE
            available_bytes bigint := max_bytes;
            -- Bounds the memory of a pack that is discarded.
            max_packed_size constant bigint := 32 * 1024 * 1024 / nullif(pack_count, 0);
            read_count integer := 0;
            first_range integer;
            last_position bigint;
            event outbox.poll_row;
            result outbox.poll_row;
            trailer outbox.poll_row;
        BEGIN
            SELECT pg_current_snapshot()::text INTO trailer.snapshot
            FROM outbox.server_epoch WHERE server_epoch = expected_epoch;
            trailer.visited_count := CASE WHEN FOUND THEN cardinality(partitions) ELSE 0 END;
            IF blocking_xids <> '{}' THEN
                PERFORM FROM unnest(blocking_xids) xid WHERE pg_visible_in_snapshot(xid::xid8, pg_current_snapshot());
                trailer.visited_count := CASE WHEN FOUND THEN 0 ELSE trailer.visited_count END;
            END IF;
            FOR i IN 1..trailer.visited_count LOOP
                first_range := coalesce(range_ends[i - 1], 0) + 1;
                -- A dropped partition has no sequence. Its reader sees the position go back.
                last_position := pg_sequence_last_value(to_regclass('outbox.position_' || partitions[i]));
                CONTINUE WHEN first_range = range_ends[i] AND coalesce(last_position, 0) + 1 = starts[first_range];
                result := NULL;
                result.partition := partitions[i];
                result.last_position := coalesce(last_position, 0);
                result.is_complete := true;
                IF last_position IS NOT NULL THEN
                    %s
                END IF;
                RETURN NEXT result;
                read_count := read_count + 1;
                IF available_bytes <= 0 OR read_count = 32 THEN
                    trailer.visited_count := i;
                    EXIT;
                END IF;
            END LOOP;
            RETURN NEXT trailer;
        END $poll$;
    $define$, outbox.generate_binary_search('partitions[i]', partitions,
        ARRAY(SELECT outbox.generate_read_statements(partition) FROM unnest(partitions) partition)));
END $$;
