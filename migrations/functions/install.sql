-- Gives the staging table its storage settings and triggers. It takes no lock if they are in place.
CREATE OR REPLACE FUNCTION outbox.install_staging() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    disabled record;
BEGIN
    IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = 'outbox.events'::regclass AND tgname = 'append') THEN
        PERFORM outbox.configure_storage(relid) FROM pg_partition_tree('outbox.events') WHERE isleaf;
        CREATE CONSTRAINT TRIGGER append AFTER INSERT ON outbox.events DEFERRABLE INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION outbox.append_staged_event();
        CREATE OR REPLACE TRIGGER prepare BEFORE INSERT ON outbox.staging_2 FOR EACH ROW EXECUTE FUNCTION outbox.prepare_staged_event();
        CREATE OR REPLACE TRIGGER prepare BEFORE INSERT ON outbox.staging_3 FOR EACH ROW EXECUTE FUNCTION outbox.prepare_staged_event();
        CREATE OR REPLACE TRIGGER append_only BEFORE UPDATE OR DELETE ON outbox.events EXECUTE FUNCTION outbox.refuse_change();
        CREATE OR REPLACE TRIGGER append_only BEFORE UPDATE OR DELETE ON outbox.log FOR EACH ROW EXECUTE FUNCTION outbox.refuse_change();
        -- In another encoding, every event must be checked for a UTF-8 form.
        IF getdatabaseencoding() <> 'UTF8' THEN
            ALTER TABLE outbox.events ALTER segment SET DEFAULT coalesce(pg_sequence_last_value('outbox.staging_segment'), 0) | 2;
        END IF;
    END IF;
    -- They must fire under session_replication_role = replica too. `pg_restore --disable-triggers` resets that.
    FOR disabled IN SELECT relid, tgname FROM pg_partition_tree('outbox.events') JOIN pg_trigger ON tgrelid = relid
                    WHERE tgname IN ('append', 'prepare') AND tgenabled <> 'A' ORDER BY level LOOP
        EXECUTE format('ALTER TABLE %s ENABLE ALWAYS TRIGGER %I', disabled.relid, disabled.tgname);
    END LOOP;
END $$;

-- Brings a new outbox, an upgraded one or a restored copy to a working state.
CREATE OR REPLACE FUNCTION outbox.install(requested_count integer) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    newest outbox.segments := outbox.find_default_segment();
    existing_count integer := coalesce(
        (SELECT partition_count FROM outbox.segments ORDER BY first_partition DESC LIMIT 1), newest.partition_count);
    -- pg_dump reads sequences outside its snapshot, so a restored route can name a layout that the dump lacks.
    is_unrouted boolean := NOT EXISTS (
        SELECT FROM outbox.shard, outbox.segments s JOIN outbox.catalog_segments USING (segment, first_partition, partition_count)
        JOIN outbox.cursors ON partition = first_partition
        WHERE outbox.encode_route(s) = pg_sequence_last_value('outbox.route'));
    is_upgrade boolean := newest.segment < 2;
BEGIN
    IF requested_count <> existing_count THEN
        RAISE invalid_parameter_value USING MESSAGE = format(
            'outbox: there are %s partitions already: change that with `outbox-relay repartition %s`',
            existing_count, requested_count);
    END IF;
    IF pg_sequence_last_value('outbox.sequence_generation') IS NULL THEN
        PERFORM setval('outbox.sequence_generation', 1 + (random() * 1e15)::bigint);
    END IF;
    IF is_unrouted OR EXISTS (TABLE outbox.uninitialized_appends) THEN
        LOCK outbox.uninitialized_appends IN EXCLUSIVE MODE;
        WITH appends AS (DELETE FROM outbox.uninitialized_appends RETURNING 1)
        UPDATE outbox.partitions SET sequence_generation = NULL WHERE EXISTS (TABLE appends);
    END IF;
    IF is_unrouted THEN
        -- A schema-only restore has the tables, and none of the rows that describe them.
        INSERT INTO outbox.shard DEFAULT VALUES ON CONFLICT DO NOTHING;
        INSERT INTO outbox.subscriptions SELECT 'default' WHERE NOT EXISTS (TABLE outbox.subscriptions);
        INSERT INTO outbox.segments TABLE outbox.catalog_segments
        ON CONFLICT (segment) DO UPDATE SET partition_count = excluded.partition_count;
        UPDATE outbox.segments SET closed_at = now();
        INSERT INTO outbox.partitions
        SELECT DISTINCT partition, pg_sequence_last_value('outbox.sequence_generation') FROM outbox.leaves ON CONFLICT DO NOTHING;
        IF coalesce(newest.segment, 0) < 2 THEN
            -- Writers wait for an upgrade, so a large layout is left to a repartitioning that follows it.
            PERFORM outbox.add_layout(CASE WHEN is_upgrade THEN least(existing_count, 16) ELSE coalesce(requested_count, 4) END);
            PERFORM outbox.build_layout(NULL);
            newest := outbox.find_default_segment();
        END IF;
        PERFORM outbox.create_cursors(CASE WHEN EXISTS (TABLE outbox.cursors) THEN newest.first_partition ELSE 0 END);
        PERFORM outbox.switch_segment(newest.segment);
        PERFORM outbox.add_layout(existing_count) WHERE is_upgrade AND existing_count > newest.partition_count;
    END IF;
    PERFORM outbox.define_append_trigger(outbox.lock_shard());
    PERFORM outbox.define_poll();
    PERFORM outbox.install_staging();
END $$;
