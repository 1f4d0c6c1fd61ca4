-- Names the staging segment that takes new rows.
CREATE SEQUENCE outbox.staging_segment AS smallint MINVALUE 0 MAXVALUE 1;

-- What writers see. A deferred trigger appends each row to outbox.log at commit, so the staged
-- copy needs no WAL and no index.
--
-- A BEFORE trigger or a CHECK costs each statement three times as much as a test in the partition
-- key. So plain events go to staging_0 and staging_1, and only the others go to staging_2 and
-- staging_3, whose BEFORE trigger validates them and fills in nulls.
CREATE TABLE outbox.events (
    id            uuid NOT NULL DEFAULT gen_random_uuid(),
    topic         text NOT NULL,
    key           text,
    payload       text,
    payload_bytes bytea,
    tombstone     boolean NOT NULL DEFAULT false,
    headers       jsonb,
    created_at    timestamptz NOT NULL DEFAULT clock_timestamp(),
    key_bytes     bytea,
    -- The rest is the relay's. The volatile default also keeps COPY from buffering rows by leaf,
    -- which would reorder their triggers.
    segment       smallint NOT NULL DEFAULT coalesce(pg_sequence_last_value('outbox.staging_segment'), 0),
    -- Differs from now() in a row that an earlier transaction staged and a restore loads again.
    staged_at     timestamptz DEFAULT now()
) PARTITION BY LIST ((
    CASE WHEN outbox.is_plain_event(id, topic, key, key_bytes, payload, payload_bytes, tombstone, headers, created_at)
         THEN segment ELSE segment | 2::smallint END));

CREATE UNLOGGED TABLE outbox.staging_0 PARTITION OF outbox.events FOR VALUES IN (0);
CREATE UNLOGGED TABLE outbox.staging_1 PARTITION OF outbox.events FOR VALUES IN (1);
CREATE UNLOGGED TABLE outbox.staging_2 PARTITION OF outbox.events FOR VALUES IN (2);
CREATE UNLOGGED TABLE outbox.staging_3 PARTITION OF outbox.events FOR VALUES IN (3);

DECLARE
    statement text;
BEGIN
    -- Grants move to the new table. Nobody but the owner may insert into the log.
    FOR statement IN
        SELECT format('GRANT %1$s %2$s ON outbox.events TO %3$s %4$s;', privilege_type, columns, role,
                      CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END)
               || CASE WHEN privilege_type = 'INSERT' THEN format('REVOKE INSERT ON outbox.log FROM %s CASCADE', role) ELSE '' END
        FROM (SELECT NULL AS columns, relacl AS acl FROM pg_class WHERE oid = 'outbox.log'::regclass
              UNION ALL
              SELECT format('(%I)', attname), attacl FROM pg_attribute
              WHERE attrelid = 'outbox.log'::regclass AND attname NOT IN ('leaf', 'spread', 'position')) acls,
             aclexplode(acl), LATERAL (SELECT coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC') AS role) names
        WHERE grantee <> (SELECT relowner FROM pg_class WHERE oid = 'outbox.log'::regclass)
    LOOP
        EXECUTE statement;
    END LOOP;
END;
