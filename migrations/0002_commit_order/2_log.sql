-- Writers wait from here to the commit. Nothing below scans or rewrites the log.
LOCK outbox.events;

-- The log has one leaf, log_<segment>_<partition>, per segment and hash partition. The column
-- `leaf` numbers them, because a constraint of one comparison keeps a direct INSERT cheap.
--
-- Leaves of version 1 stay under log_0 and log_1, which partition them by `key` or `spread`.
-- outbox.install switches writers to a new layout, and retention drops the old one.
ALTER TABLE outbox.events RENAME TO log;
ALTER TABLE outbox.log RENAME segment TO leaf;
ALTER TABLE outbox.log ADD key_bytes bytea, ALTER leaf DROP DEFAULT, ALTER spread DROP DEFAULT, ALTER spread DROP NOT NULL;

DECLARE
    name text;
BEGIN
    FOR name IN SELECT substr(proname, 8) FROM pg_proc
                WHERE pronamespace = 'outbox'::regnamespace AND proname ~ '^append_[0-9]+$' LOOP
        EXECUTE format('DROP VIEW outbox.log_%1$s; DROP FUNCTION outbox.append_%1$s CASCADE', name);
    END LOOP;
    FOR name IN SELECT relname FROM pg_partition_tree('outbox.log') JOIN pg_class ON oid = relid WHERE level > 0 LOOP
        IF name ~ '^events_[01]$' AND NOT EXISTS (SELECT FROM pg_inherits WHERE inhparent = ('outbox.' || name)::regclass) THEN
            EXECUTE format('DROP TABLE outbox.%I', name);
        ELSE
            EXECUTE format('ALTER TABLE outbox.%I RENAME TO %I', name, replace(name, 'events_', 'log_'));
        END IF;
    END LOOP;
END;

-- A layout is a set of hash partitions. It has two segments, which are written in turn.
CREATE TABLE outbox.segments (
    segment         smallint PRIMARY KEY,
    first_partition integer NOT NULL,
    partition_count integer NOT NULL,
    -- When writers were last switched away from it.
    closed_at       timestamptz,
    -- The transactions that were appending at that time or, in a new layout, once it was built.
    writer_xids     bigint[]
);

-- Names the active segment and its layout, as outbox.encode_route describes. It is a sequence so
-- that a switch takes no lock, and every writer sees it at once, whatever its snapshot.
CREATE SEQUENCE outbox.route;
DROP SEQUENCE outbox.segment;

-- `segment` follows outbox.route. Events created up to `history_from` may have been truncated.
ALTER TABLE outbox.shard DROP paused, DROP stragglers, DROP new_layout,
    ADD outbox_id uuid NOT NULL DEFAULT gen_random_uuid(), ADD staging_switched_at timestamptz NOT NULL DEFAULT now();
ALTER TABLE outbox.shard RENAME turned_at TO switched_at;
