-- A transaction keeps two locks for each partition that it appends to, and the server's lock table
-- has about 64 per session. So one that appends many events to a large layout first takes one of as
-- many slots as fit that table. It waits only when all are taken, and for 30 seconds at most.
CREATE OR REPLACE FUNCTION outbox.reserve_locks(partition_count integer, event_count integer) RETURNS void
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    max_unreserved_count integer := current_setting('max_locks_per_transaction')::integer * 3 / 8;
    appended_count integer := coalesce(nullif(current_setting('outbox.appended_count', true), ''), '0');
    slot_count integer;
    deadline timestamptz;
BEGIN
    IF appended_count > max_unreserved_count THEN RETURN; END IF;
    appended_count := set_config('outbox.appended_count', (appended_count + event_count)::text, true);
    IF least(appended_count, partition_count) <= max_unreserved_count THEN RETURN; END IF;
    slot_count := greatest(1, current_setting('max_locks_per_transaction')::bigint
                              * current_setting('max_connections')::integer / (2 * partition_count));
    deadline := clock_timestamp() + interval '30 seconds';
    WHILE clock_timestamp() < deadline LOOP
        FOR slot IN 1..slot_count LOOP
            IF pg_try_advisory_xact_lock(hashtext('outbox-relay append'), slot) THEN RETURN; END IF;
        END LOOP;
        PERFORM pg_sleep(0.01);
    END LOOP;
END $$;

-- Appends events to the log at once, in array order. Element i of each array belongs to event i.
CREATE OR REPLACE FUNCTION outbox.append_events(
    topic text[], key text[] DEFAULT NULL, payload text[] DEFAULT NULL, payload_bytes bytea[] DEFAULT NULL,
    tombstone boolean[] DEFAULT NULL, headers jsonb[] DEFAULT NULL, id uuid[] DEFAULT NULL,
    created_at timestamptz[] DEFAULT NULL, key_bytes bytea[] DEFAULT NULL)
RETURNS void LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    -- The transaction takes its id first: closing gaps and switching layouts identify writers by it.
    route bigint := CASE WHEN pg_current_xact_id() IS NOT NULL
                         THEN coalesce(pg_sequence_last_value('outbox.route'), outbox.get_fallback_route()) END;
    segment integer := route % 1000;
    last_partition integer := route / 1000;
    is_utf8 boolean := getdatabaseencoding() = 'UTF8';
BEGIN
    IF cardinality(topic) <> ANY (ARRAY[
        cardinality(key), cardinality(payload), cardinality(payload_bytes), cardinality(tombstone),
        cardinality(headers), cardinality(id), cardinality(created_at), cardinality(key_bytes)])
    THEN
        RAISE array_subscript_error USING MESSAGE = format(
            'outbox: the arrays differ in length: give each %s elements, as topic has, or leave it out', cardinality(topic));
    END IF;
    IF last_partition % 1000 >= 32 THEN
        PERFORM outbox.reserve_locks(last_partition % 1000 + 1, cardinality(topic));
    END IF;
    -- An asynchronous commit is visible before it is durable, so a crash could undo a delivered event.
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    INSERT INTO outbox.log (id, topic, key, key_bytes, payload, payload_bytes, tombstone, headers, created_at, leaf, position)
    SELECT e.id, e.topic, e.key, e.key_bytes, e.payload, e.payload_bytes, e.tombstone, nullif(e.headers, 'null'), e.created_at,
           outbox.get_leaf_number(segment, remainder), nextval('outbox.position_' || last_partition / 1000 * 1000 + remainder)
    FROM (SELECT *, outbox.get_remainder(e.id, e.key, e.key_bytes, last_partition % 1000 + 1) AS remainder
          FROM (SELECT coalesce(given.id, gen_random_uuid()) AS id, given.topic, given.key, given.key_bytes, given.payload,
                       given.payload_bytes, coalesce(given.tombstone, false) AS tombstone, given.headers,
                       coalesce(given.created_at, clock_timestamp()) AS created_at
                FROM (SELECT unnest(id) AS id, unnest(topic) AS topic, unnest(key) AS key, unnest(key_bytes) AS key_bytes,
                             unnest(payload) AS payload, unnest(payload_bytes) AS payload_bytes, unnest(tombstone) AS tombstone,
                             unnest(headers) AS headers, unnest(created_at) AS created_at) given) e) e
    WHERE CASE WHEN is_utf8 AND outbox.is_plain_event(
                        e.id, e.topic, e.key, e.key_bytes, e.payload, e.payload_bytes, e.tombstone, e.headers, e.created_at)
               THEN true
               ELSE outbox.validate_event(
                        e.topic, e.key, e.key_bytes, e.payload, e.payload_bytes, e.tombstone, e.headers, e.created_at) END;
END $$;

-- The BEFORE trigger of staging_2 and staging_3.
CREATE OR REPLACE FUNCTION outbox.prepare_staged_event() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF outbox.validate_event(
        NEW.topic, NEW.key, NEW.key_bytes, NEW.payload, NEW.payload_bytes, NEW.tombstone, NEW.headers, NEW.created_at)
    THEN
        NEW.id := coalesce(NEW.id, gen_random_uuid());
        NEW.created_at := coalesce(NEW.created_at, clock_timestamp());
        NEW.tombstone := coalesce(NEW.tombstone, false);
        NEW.headers := nullif(NEW.headers, 'null');
        -- The row may be a plain event now, and must still satisfy this leaf's constraint.
        NEW.segment := NEW.segment | 2;
    END IF;
    RETURN NEW;
END $$;

-- Appends a staged row under any route.
CREATE OR REPLACE FUNCTION outbox.append_by_any_route(event outbox.events) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- A row that was appended already comes back with a restore, whose script turns
    -- check_function_bodies off, or with the initial copy of logical replication.
    IF event.staged_at <> now()
       AND (current_setting('check_function_bodies') = 'off' OR current_setting('session_replication_role') = 'replica') THEN
        RETURN;
    END IF;
    PERFORM outbox.append_events(
        ARRAY[event.topic], ARRAY[event.key], ARRAY[event.payload], ARRAY[event.payload_bytes], ARRAY[event.tombstone],
        ARRAY[event.headers], ARRAY[event.id], ARRAY[event.created_at], ARRAY[event.key_bytes]);
END $$;

-- The route, if a staged row needs none of the special cases of outbox.append_by_any_route.
CREATE OR REPLACE FUNCTION outbox.get_direct_route(staged_at timestamptz, key_bytes bytea) RETURNS bigint
LANGUAGE sql RETURN CASE WHEN key_bytes IS NULL AND staged_at = now() AND current_setting('synchronous_commit') <> 'off'
                         THEN pg_sequence_last_value('outbox.route') END;

-- Defines the deferred trigger function of outbox.events. It runs when the transaction's statements
-- have taken their row locks, so the positions of one key are in commit order.
--
-- Under the route of `active`, it inserts straight into the leaf, which costs a writer a fifth
-- less than outbox.append_by_any_route. A backend that still has an older definition takes that
-- path instead. So does a layout of more than 32 partitions, to bound each backend's plans.
CREATE OR REPLACE FUNCTION outbox.define_append_trigger(active outbox.segments) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    direct_insert text;
BEGIN
    SELECT format(
        E'IF remainder IS NOT NULL THEN\n%s\nRETURN NULL;\nEND IF;',
        outbox.generate_binary_search('remainder', array_agg(remainder), array_agg(format($insert$
            INSERT INTO outbox.log_%1$s_%2$s (id, topic, key, payload, payload_bytes, tombstone, headers, created_at, leaf, position)
            VALUES (NEW.id, NEW.topic, NEW.key, NEW.payload, NEW.payload_bytes, NEW.tombstone, NEW.headers, NEW.created_at,
                    %3$s, pg_catalog.nextval('outbox.position_%2$s'));$insert$,
            active.segment, active.first_partition + remainder, outbox.get_leaf_number(active.segment, remainder)))))
    INTO direct_insert FROM generate_series(0, active.partition_count - 1) remainder HAVING active.partition_count <= 32;
    -- Setting search_path would cost every commit, so each name in the body is qualified instead.
    EXECUTE format($define$
        CREATE OR REPLACE FUNCTION outbox.append_staged_event() RETURNS trigger
        LANGUAGE plpgsql SECURITY DEFINER AS $append$
        DECLARE
            remainder integer := CASE WHEN outbox.get_direct_route(NEW.staged_at, NEW.key_bytes) OPERATOR(pg_catalog.=) %s
                                      THEN outbox.get_remainder(NEW.id, NEW.key, NULL, %s) END;
        BEGIN
            %s
            PERFORM outbox.append_by_any_route(ROW(NEW.id, NEW.topic, NEW.key, NEW.payload, NEW.payload_bytes, NEW.tombstone,
                NEW.headers, NEW.created_at, NEW.key_bytes, NEW.segment, NEW.staged_at)::outbox.events);
            RETURN NULL;
        END $append$
    $define$, outbox.encode_route(active), active.partition_count, direct_insert);
END $$;

CREATE OR REPLACE FUNCTION outbox.refuse_change() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE feature_not_supported USING MESSAGE = format(
        'outbox: %s is refused, because events are append-only: insert a new event; retention removes old ones',
        TG_OP);
END $$;
