-- The tables of schema version 1, as released. Its functions are not needed to reach version 2.
CREATE SCHEMA IF NOT EXISTS outbox;

-- Names the segment that takes new events. A sequence, so that a turn takes no lock.
CREATE SEQUENCE outbox.segment AS smallint MINVALUE 0 MAXVALUE 1;

-- Holds a random number. A copy that keeps the positions' sequences keeps it too, and a copy
-- that restarts them, such as logical replication, loses it.
CREATE SEQUENCE outbox.origin;

CREATE TABLE outbox.events (
    id            uuid NOT NULL DEFAULT gen_random_uuid(),
    topic         text NOT NULL,
    key           text,
    payload       text,
    payload_bytes bytea,
    tombstone     boolean NOT NULL DEFAULT false,
    headers       jsonb,
    created_at    timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- The rest is the relay's. A sequence has no last value after a schema-only restore.
    segment       smallint NOT NULL DEFAULT coalesce(pg_sequence_last_value('outbox.segment'), 0),
    -- Stands in for a null key. `id` cannot: rows are routed before a null one is replaced.
    spread        smallint NOT NULL DEFAULT random() * 32767,
    position      bigint NOT NULL
) PARTITION BY LIST (segment);

CREATE TABLE outbox.events_0 PARTITION OF outbox.events
    FOR VALUES IN (0) PARTITION BY HASH ((coalesce(key, spread::text)));
CREATE TABLE outbox.events_1 PARTITION OF outbox.events
    FOR VALUES IN (1) PARTITION BY HASH ((coalesce(key, spread::text)));

-- One row: the state of the shard as a whole.
CREATE TABLE outbox.shard (
    single       boolean PRIMARY KEY DEFAULT true CHECK (single),
    paused       boolean NOT NULL DEFAULT false,
    -- The last turn, and the transactions that may have chosen the other segment before it.
    segment      smallint NOT NULL DEFAULT 0,
    turned_at    timestamptz NOT NULL DEFAULT now(),
    stragglers   text[] NOT NULL DEFAULT '{}',
    -- Events created up to this time may have been truncated.
    history_from timestamptz,
    -- While repartitioning, the first partition of the new layout.
    new_layout   integer
);

-- A crash or a promotion empties an unlogged table. Both can draw positions again, and the
-- server's start time misses a crash that the postmaster outlives.
CREATE UNLOGGED TABLE outbox.boot (
    single boolean PRIMARY KEY DEFAULT true CHECK (single),
    token  uuid NOT NULL DEFAULT gen_random_uuid()
);

-- A relay's memory is good only while this value stays the same.
CREATE VIEW outbox.incarnation AS
SELECT hashtextextended(token::text, extract(epoch FROM pg_postmaster_start_time())::bigint)
       # tableoid::bigint AS incarnation
FROM outbox.boot;

-- A relay's leases expire together, so keeping them alive writes one row.
CREATE TABLE outbox.relays (
    name       text PRIMARY KEY,
    expires_at timestamptz NOT NULL,
    reader     text NOT NULL,
    -- It wants no partitions.
    absent     boolean NOT NULL
);

CREATE TABLE outbox.partitions (
    -- A thousand times the number of the layout, plus the hash remainder.
    partition    integer PRIMARY KEY,
    owner        text,
    term         bigint NOT NULL DEFAULT 0,
    -- The cursor: every position not yet delivered or parked.
    pending      int8multirange NOT NULL DEFAULT '{[1,)}',
    -- The stretch over which `pending` was merged to keep it small.
    padding      int8multirange NOT NULL DEFAULT '{}',
    origin       bigint,
    -- Positions that are pending only for a replay, and the events it wants among them.
    replay       int8multirange NOT NULL DEFAULT '{}',
    replay_topic text,
    replay_key   text
) WITH (fillfactor = 20);

-- Partitions that were given rows with positions of their own, as a data-only restore does.
CREATE TABLE outbox.renumbered (partition integer NOT NULL);
ALTER TABLE outbox.renumbered REPLICA IDENTITY FULL;

-- A hold stops one key, or one topic, of a partition. `hold` is the relay's hash of it.
CREATE TABLE outbox.holds (
    partition   integer NOT NULL,
    hold        bigint NOT NULL,
    whole_topic boolean NOT NULL GENERATED ALWAYS AS (hold & 1 = 1) STORED,
    reason      text NOT NULL,
    attempts    integer NOT NULL DEFAULT 1,
    retry_at    timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (partition, hold)
);
CREATE INDEX ON outbox.holds (partition, retry_at);

-- All parked events of one key are under one hold, in order of `place`.
CREATE TABLE outbox.parked (
    partition     integer NOT NULL,
    hold          bigint NOT NULL,
    place         bigint NOT NULL,
    key_hold      bigint NOT NULL,
    id            uuid NOT NULL,
    topic         text NOT NULL,
    key           text,
    payload       text,
    payload_bytes bytea,
    headers       jsonb,
    created_at    timestamptz NOT NULL,
    parked_at     timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (partition, hold, place)
);

CREATE TABLE outbox.discarded (
    id            uuid NOT NULL,
    topic         text NOT NULL,
    key           text,
    payload       text,
    payload_bytes bytea,
    headers       jsonb,
    created_at    timestamptz NOT NULL,
    reason        text NOT NULL,
    discarded_at  timestamptz NOT NULL DEFAULT now(),
    discarded_by  text NOT NULL DEFAULT session_user
);
ALTER TABLE outbox.discarded REPLICA IDENTITY FULL;
