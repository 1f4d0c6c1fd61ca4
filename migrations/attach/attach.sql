DO $attach$
DECLARE
    class pg_class := outbox.find_source_table(current_setting('outbox_attach.table'));
    source regclass := class.oid;
    id text := outbox.get_mapping(source, 'id', 'uuid');
    topic text := outbox.get_mapping(source, 'topic', 'text');
    key text := outbox.get_mapping(source, 'key', 'text');
    payload text := outbox.get_mapping(source, 'payload', 'text');
    bytes text := outbox.get_mapping(source, 'payload_bytes', 'bytea');
    headers text := outbox.get_mapping(source, 'headers', 'jsonb');
    backfill text := nullif(current_setting('outbox_attach.backfill'), '');
    tombstone text := format('%s IS NULL AND %s IS NULL', payload, bytes);
    mapping text;
    null_row_headers jsonb;
    constant_topic text := 'unknown';
    outcome text := 'attached';
BEGIN
    -- JsonConverter writes a null as the four letters, so it sends no tombstone.
    IF current_setting('outbox_attach.quote_key')::boolean THEN
        key := format('coalesce(outbox.quoted(%s), ''null'')', key);
    END IF;
    IF current_setting('outbox_attach.quote_payload')::boolean THEN
        payload := format('coalesce(outbox.quoted(%s), ''null'')', payload);
        tombstone := 'false';
    END IF;
    -- Numbers for names, so that --order-by id means the table's column.
    mapping := format('SELECT %s "1", %s "2", %s "3", %s "4", %s "5", %s "6", %s "7"',
        id, topic, key, payload, bytes, tombstone, headers);

    -- BEGIN ATOMIC binds names now. So a renamed column is followed, and dropping a mapped one
    -- is refused, where either would otherwise fail the application's next commit. The parameter
    -- has a name because pg_dump garbles a nameless one. The empty branch is for PostgreSQL 14,
    -- which protects only columns that are read from the table itself.
    PERFORM outbox.evaluate_mapping(format($define$
        CREATE OR REPLACE FUNCTION outbox.event_of(outbox_row %1$s)
        RETURNS TABLE ("1" uuid, "2" text, "3" text, "4" text, "5" bytea, "6" boolean, "7" jsonb)
        LANGUAGE sql STABLE BEGIN ATOMIC
            %2$s FROM unnest(ARRAY[outbox_row]) %3$I UNION ALL %2$s FROM %4$s WHERE false;
        END;
        SELECT NULL
    $define$, class.reltype::regtype, mapping, class.relname, source));

    -- What can be checked without a row: a constant topic, and the names of the headers.
    BEGIN
        constant_topic := outbox.evaluate_mapping('SELECT ' || topic);
    EXCEPTION WHEN undefined_column OR undefined_table THEN
        NULL;
    END;
    IF coalesce(constant_topic, '') = '' THEN
        RAISE 'outbox: --topic is null or empty: name a column, or a topic in single quotes';
    END IF;
    BEGIN
        null_row_headers := outbox.evaluate_mapping(
            format('SELECT %s FROM (SELECT (NULL::%s).*) %I', headers, class.reltype::regtype, class.relname));
        IF null_row_headers ? 'id' OR jsonb_typeof(null_row_headers) NOT IN ('object', 'null') THEN
            RAISE 'outbox: --headers must be a JSON object without the header "id", which --id fills';
        END IF;
    EXCEPTION WHEN null_value_not_allowed OR invalid_parameter_value THEN
        -- A header that takes its name from a column.
        NULL;
    END;
    -- Existing rows are a sample of future ones.
    BEGIN
        PERFORM outbox.evaluate_mapping(format($sample$
            SELECT count(outbox.validate_event("2", "3", NULL, "4", "5", "6", "7", NULL)) FROM (%s FROM %s LIMIT 1000) e
        $sample$, mapping, source));
    EXCEPTION WHEN check_violation OR data_exception THEN
        RAISE 'outbox: a row of % makes no valid event (%): change the mapping to cover such rows, or delete them',
            source, replace(SQLERRM, 'outbox: ', '');
    END;

    IF EXISTS (SELECT FROM pg_trigger WHERE tgrelid = source AND tgname = 'outbox_relay') THEN
        -- Its rows have been forwarded, so a backfill would send them again.
        outcome := 'was attached already: mapping replaced, nothing backfilled';
    ELSE
        -- This waits for the table's open writers and blocks new ones. So each row is either
        -- seen by the backfill or forwarded after it.
        EXECUTE format('CREATE CONSTRAINT TRIGGER outbox_relay AFTER INSERT ON %s '
            'DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION outbox.forward()', source);
        IF class.relkind = 'p' THEN
            -- A new partition gets a copy of the trigger, with the privileges of whoever creates it.
            EXECUTE format('GRANT EXECUTE ON FUNCTION outbox.forward() TO %s', class.relowner::regrole);
        END IF;
        IF backfill IS NOT NULL THEN
            BEGIN
                outcome := format('attached, %s rows backfilled', outbox.evaluate_mapping(format($backfill$
                    WITH inserted AS (
                        INSERT INTO outbox.events (id, topic, key, payload, payload_bytes, tombstone, headers)
                        %s FROM %s WHERE (%s
                        ) ORDER BY %s
                        RETURNING 1)
                    SELECT count(*) FROM inserted
                $backfill$, mapping, source, backfill, current_setting('outbox_attach.order_by'))));
            EXCEPTION WHEN syntax_error_or_access_rule_violation OR data_exception OR check_violation THEN
                RAISE 'outbox: the backfill failed (%): check --backfill and --order-by', replace(SQLERRM, 'outbox: ', '');
            END;
        END IF;
    END IF;
    -- It must fire under session_replication_role = replica too.
    IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = source AND tgname = 'outbox_relay' AND tgenabled = 'A') THEN
        EXECUTE format('ALTER TABLE %s ENABLE ALWAYS TRIGGER outbox_relay', source);
    END IF;
    PERFORM set_config('outbox_attach.outcome', current_setting('outbox_attach.table') || ' ' || outcome, true);
END $attach$;
