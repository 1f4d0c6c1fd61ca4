-- The table of version 1 becomes outbox.log, and whatever a user has added to it would follow. There a
-- policy or trigger would not apply to writers, and an INSERT would fail. Read-only views suit the log.
DECLARE
    events regclass := 'outbox.events';
    custom_objects text;
BEGIN
    SELECT string_agg(DISTINCT description, ', ') INTO custom_objects FROM (
        SELECT pg_describe_object(classid, objid, 0) FROM pg_depend
        WHERE (refclassid, refobjid) IN (('pg_class'::regclass, events), ('pg_type'::regclass, 'outbox.events'::regtype))
          AND deptype <> 'i' AND CASE classid
              WHEN 'pg_policy'::regclass THEN true
              WHEN 'pg_proc'::regclass THEN objid <> coalesce(to_regproc('outbox.checked'), 0)
              WHEN 'pg_constraint'::regclass THEN (SELECT contype <> 'n' FROM pg_constraint WHERE oid = objid)
              WHEN 'pg_trigger'::regclass THEN (SELECT tgname <> 'append_only' FROM pg_trigger WHERE oid = objid)
              WHEN 'pg_rewrite'::regclass THEN (
                  SELECT ev_type <> '1' OR pg_relation_is_updatable(ev_class, false) <> 0 FROM pg_rewrite WHERE oid = objid)
          END
        UNION ALL
        SELECT 'row-level security' FROM pg_class WHERE oid = events AND relrowsecurity
        UNION ALL
        SELECT 'the added or changed column ' || quote_ident(attname)
        FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
        WHERE attrelid = events AND attnum > 0 AND NOT attisdropped AND attname NOT IN ('segment', 'spread', 'position')
          AND (attname, coalesce(pg_get_expr(adbin, adrelid), '')) NOT IN (
              ('id', 'gen_random_uuid()'), ('topic', ''), ('key', ''), ('payload', ''), ('payload_bytes', ''),
              ('tombstone', 'false'), ('headers', ''), ('created_at', 'clock_timestamp()'))
    ) objects (description);
    IF custom_objects IS NOT NULL THEN
        RAISE dependent_objects_still_exist USING MESSAGE = format(
            'outbox: the upgrade replaces the table outbox.events, and cannot carry over %s: remove them, migrate and add '
            'them again. With `outbox-relay migrate --print`, all three can be one transaction', custom_objects);
    END IF;
END;
