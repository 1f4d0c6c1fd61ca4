-- Text as Kafka Connect's JsonConverter writes it. Unlike `to_json`, that uses capital hex digits
-- and escapes surrogate pairs, and one different byte moves a key to another Kafka partition.
CREATE OR REPLACE FUNCTION outbox.quoted(plain text) RETURNS text
LANGUAGE plpgsql IMMUTABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    special constant text := E'\\u0001-\\u0007\\u000b\\u000e-\\u001f\\U00010000-\\U0010ffff';
BEGIN
    IF plain COLLATE "C" !~ ('[' || special || ']') THEN
        RETURN to_json(plain);
    END IF;
    RETURN '"' || string_agg(CASE
        WHEN part[1] IS NOT NULL THEN left(substr(to_json(part[1])::text, 2), -1)
        WHEN code < 32 THEN E'\\u' || lpad(upper(to_hex(code)), 4, '0')
        ELSE E'\\u' || upper(to_hex(55232 + code / 1024)) || E'\\u' || upper(to_hex(56320 + code % 1024))
    END, '' ORDER BY ordinal) || '"'
    FROM regexp_matches(plain COLLATE "C", '([^' || special || ']+)|(.)', 'g') WITH ORDINALITY parts (part, ordinal),
         ascii(part[2]) code;
END $$;

-- Evaluates a query under the given search_path, and returns its first value as text.
CREATE OR REPLACE FUNCTION outbox.evaluate_query(query text, path text) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    result text;
BEGIN
    PERFORM set_config('search_path', path, true);
    EXECUTE query INTO result;
    RETURN result;
END $$;

-- Evaluates a query that contains the user's expressions. A function or operator in any schema of
-- the path can outrank a built-in one, so a schema in which an untrusted role owns one is left out.
CREATE OR REPLACE FUNCTION outbox.evaluate_mapping(query text) RETURNS text
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT outbox.evaluate_query(query, concat_ws(', ', 'pg_catalog', string_agg(quote_ident(name), ', ' ORDER BY ordinal), 'pg_temp'))
    FROM unnest(current_setting('outbox_attach.schemas')::text[]) WITH ORDINALITY schemas (name, ordinal)
    JOIN pg_namespace n ON nspname = name
    WHERE NOT EXISTS (
        SELECT FROM pg_roles owner, pg_roles caller, pg_database
        WHERE caller.rolname = current_user AND datname = current_database()
          AND NOT (owner.rolsuper OR owner.oid = datdba OR NOT caller.rolsuper AND pg_has_role(owner.oid, 'MEMBER'))
          AND owner.oid IN (SELECT proowner FROM pg_proc WHERE pronamespace = n.oid
                            UNION SELECT oprowner FROM pg_operator WHERE oprnamespace = n.oid))
$$;

-- The table that a user named, by the user's own search_path.
CREATE OR REPLACE FUNCTION outbox.find_source_table(name text) RETURNS pg_class
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    source pg_class;
    source_oid oid;
BEGIN
    BEGIN
        source_oid := outbox.evaluate_query(format('SELECT pg_catalog.to_regclass(%L)::pg_catalog.oid', name),
            (SELECT coalesce(string_agg(quote_ident(schema), ', '), '') FROM unnest(current_setting('outbox_attach.schemas')::text[]) schema));
        SELECT * INTO source FROM pg_class WHERE oid = source_oid;
    EXCEPTION WHEN invalid_name OR syntax_error THEN
        NULL;
    END;
    IF source.oid IS NULL THEN
        RAISE 'outbox: there is no table %: write its name as in SQL, such as shop."OutboxEvents"', name;
    ELSIF pg_partition_root(source.oid) IN ('outbox.events'::regclass, 'outbox.log'::regclass) THEN
        RAISE 'outbox: % is the outbox itself, and needs no attaching: name the application''s table', name;
    ELSIF source.relkind NOT IN ('r', 'p') THEN
        RAISE 'outbox: % is not a table: name the table that stores the rows', name;
    ELSIF EXISTS (SELECT FROM pg_trigger WHERE tgrelid = source.oid AND tgname = 'outbox_relay' AND tgparentid <> 0) THEN
        RAISE 'outbox: % is a partition of an attached table: name that table', name;
    END IF;
    RETURN source;
END $$;

-- The expression of one option, cast for its column. Refuses one that cannot fill that column.
CREATE OR REPLACE FUNCTION outbox.get_mapping(source regclass, option text, target regtype) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    given text := nullif(current_setting('outbox_attach.' || option), '');
    flag text := '--' || replace(option, '_', '-');
    -- The line break ends a trailing comment.
    expression text := '(' || given || E'\n)';
    type regtype;
    is_textual boolean;
    remedy text;
BEGIN
    IF given IS NULL THEN
        RETURN 'NULL::' || target;
    END IF;
    BEGIN
        -- WHERE admits no aggregate and no set. `coalesce` sees through a domain.
        type := outbox.evaluate_mapping(format(
            'SELECT pg_typeof(coalesce((SELECT %1$s FROM %2$s WHERE %1$s IS NULL LIMIT 0), NULL))::oid', expression, source))::oid;
    EXCEPTION WHEN syntax_error_or_access_rule_violation OR data_exception OR feature_not_supported THEN
        RAISE 'outbox: % % does not work (%): give % an SQL expression, with text in single quotes and functions qualified by their schema, over the columns %',
            flag, given, SQLERRM, flag,
            (SELECT string_agg(quote_ident(attname), ', ' ORDER BY attnum) FROM pg_attribute
             WHERE attrelid = source AND attnum > 0 AND NOT attisdropped);
    END;
    is_textual := (SELECT typcategory IN ('S', 'E') FROM pg_type WHERE oid = type);
    remedy := CASE
        WHEN option = 'id' AND type <> target THEN
            'cast it to uuid if it holds UUIDs, or use --id ''gen_random_uuid()'''
        WHEN option = 'payload' AND type = 'bytea'::regtype THEN
            'use --payload-bytes'
        WHEN option = 'payload_bytes' AND type <> target THEN
            'use --payload for text and JSON'
        WHEN option = 'key' AND type = 'bytea'::regtype THEN
            'make text of it with convert_from or encode'
        WHEN option = 'topic' AND NOT is_textual THEN
            'make text of it'
        WHEN option = 'headers' AND NOT is_textual AND type NOT IN ('json'::regtype, 'jsonb'::regtype) THEN
            'make a JSON object of it with jsonb_build_object'
    END;
    IF remedy IS NOT NULL THEN
        RAISE 'outbox: % % is of type %: %', flag, given, type, remedy;
    END IF;
    RETURN expression || '::' || target;
END $$;
