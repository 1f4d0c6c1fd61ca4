-- Which leaf of the log takes an event. The SQL functions here are inlined, and bind their names
-- when they are created.

-- The value of outbox.route: 1000 times the layout's highest partition, plus the segment.
CREATE OR REPLACE FUNCTION outbox.encode_route(segment outbox.segments) RETURNS bigint
LANGUAGE sql RETURN (segment.first_partition + segment.partition_count - 1) * 1000::bigint + segment.segment;

CREATE OR REPLACE FUNCTION outbox.get_leaf_number(segment integer, partition integer) RETURNS integer
LANGUAGE sql RETURN segment * 256 + partition % 1000;

-- The text that has these bytes, or else their hex form. A broker cannot tell key_bytes from a
-- `key` with the same bytes, so the two must share a partition.
CREATE OR REPLACE FUNCTION outbox.decode_key(key_bytes bytea) RETURNS text
LANGUAGE plpgsql STRICT STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN convert_from(key_bytes, 'UTF8');
EXCEPTION WHEN character_not_in_repertoire OR untranslatable_character THEN
    RETURN encode(key_bytes, 'hex');
END $$;

-- The hash remainder of an event, from 0 to partition_count - 1.
CREATE OR REPLACE FUNCTION outbox.get_remainder(id uuid, key text, key_bytes bytea, partition_count integer)
RETURNS integer
LANGUAGE sql RETURN abs(hashtext(coalesce(key, outbox.decode_key(key_bytes), id::text)) % partition_count);

CREATE OR REPLACE VIEW outbox.leaves AS
SELECT oid::regclass AS relation, split_part(relname, '_', 2)::smallint AS segment,
       split_part(relname, '_', 3)::integer AS partition
FROM pg_class
WHERE relnamespace = 'outbox'::regnamespace AND relkind = 'r' AND relname ~ '^log_[0-9]+_[0-9]+$'
-- Keeps a caller's condition from casting the names of other tables.
OFFSET 0;

-- The segments by the catalog, which unlike outbox.segments survives a schema-only restore.
CREATE OR REPLACE VIEW outbox.catalog_segments AS
SELECT segment, min(partition) / 1000 * 1000 AS first_partition, max(partition) % 1000 + 1 AS partition_count,
       NULL::timestamptz AS closed_at, NULL::bigint[] AS writer_xids
FROM outbox.leaves GROUP BY segment;

-- The first segment of the newest layout.
CREATE OR REPLACE FUNCTION outbox.find_default_segment() RETURNS outbox.segments
LANGUAGE sql RETURN (SELECT ROW(s.*)::outbox.segments FROM outbox.catalog_segments s ORDER BY first_partition DESC, segment LIMIT 1);

-- The route in a copy of the database whose sequences have no values, such as a schema-only restore.
CREATE OR REPLACE FUNCTION outbox.get_fallback_route() RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- outbox.install sets the route under a conflicting lock.
    LOCK outbox.uninitialized_appends IN ROW EXCLUSIVE MODE;
    IF pg_sequence_last_value('outbox.route') IS NOT NULL THEN
        RETURN pg_sequence_last_value('outbox.route');
    END IF;
    INSERT INTO outbox.uninitialized_appends SELECT WHERE NOT EXISTS (TABLE outbox.uninitialized_appends);
    RETURN outbox.encode_route(outbox.find_default_segment());
END $$;

-- Nested IF statements that run statements[i] when `variable` is sorted_values[i].
CREATE OR REPLACE FUNCTION outbox.generate_binary_search(variable text, sorted_values integer[], statements text[])
RETURNS text LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    total integer := cardinality(sorted_values);
    half integer := total / 2;
BEGIN
    RETURN CASE WHEN half = 0 THEN statements[1] ELSE
        format(E'IF %s OPERATOR(pg_catalog.<) %s THEN\n%s\nELSE\n%s\nEND IF;', variable, sorted_values[half + 1],
            outbox.generate_binary_search(variable, sorted_values[1 : half], statements[1 : half]),
            outbox.generate_binary_search(variable, sorted_values[half + 1 : total], statements[half + 1 : total])) END;
END $$;
