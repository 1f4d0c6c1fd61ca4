-- Keeps version 1 relays out. Their frequent statements lock these in the same order: with any other
-- order, a busy relay would deadlock with every attempt.
LOCK outbox.relays, outbox.shard, outbox.partitions, outbox.incarnation, outbox.holds, outbox.parked;

-- The view is replaced, not dropped, which keeps its grants and the views that depend on it.
CREATE OR REPLACE VIEW outbox.event_status AS
SELECT NULL::uuid AS id, NULL::text AS topic, NULL::text AS key, NULL::text AS payload, NULL::bytea AS payload_bytes,
       NULL::jsonb AS headers, NULL::timestamptz AS created_at, NULL::integer AS partition, NULL::bigint AS position,
       NULL::text AS status, NULL::text AS reason;
DROP VIEW IF EXISTS outbox.incarnation, outbox.leaves;
-- `status`, `grant_writer`, `grant_relay` and `schema_version` keep their signatures and grants.
DROP FUNCTION IF EXISTS outbox.checked, outbox.define_append, outbox.weight, outbox.last_position, outbox.oldest,
    outbox.old_layout_is_busy, outbox.read_statements, outbox.define_poll, outbox.poll, outbox.back_off, outbox.park,
    outbox.active_segment, outbox.define_log, outbox.create_leaf, outbox.create_layout, outbox.install, outbox.in_step,
    outbox.mend, outbox.lock_shard, outbox.writers, outbox.turn, outbox.give_up, outbox.expired, outbox.reclaim,
    outbox.rotate, outbox.clear_idle_segment, outbox.start_repartition, outbox.move_parked, outbox.advance_repartition,
    outbox.replay, outbox.secure;
DROP TYPE IF EXISTS outbox.polled;

-- A crash or a promotion empties this unlogged table, which changes outbox.server_epoch.
ALTER TABLE outbox.boot RENAME TO server_epoch_token;

-- Holds a random number. A copy that keeps the position sequences keeps it too, and a copy that
-- restarts them, such as logical replication, loses it.
ALTER SEQUENCE outbox.origin RENAME TO sequence_generation;

-- A subscription is one independent delivery of the log.
CREATE TABLE outbox.subscriptions (
    subscription text COLLATE "C" PRIMARY KEY,
    paused       boolean NOT NULL DEFAULT false
);
INSERT INTO outbox.subscriptions SELECT 'default', paused FROM outbox.shard;

-- One row per coordinator. Its leases expire together, so a renewal writes one row. There is no
-- unique index: a coordinator whose row is locked by another session inserts a second one.
ALTER TABLE outbox.relays DROP CONSTRAINT relays_pkey, REPLICA IDENTITY FULL,
    ADD owner uuid, ADD subscription text COLLATE "C" NOT NULL DEFAULT 'default';
ALTER TABLE outbox.relays RENAME absent TO is_ineligible;
-- Version 1 relays keep their leases until these expire, because they may still be sending.
UPDATE outbox.relays SET owner = overlay(encode(sha256(textsend(name)), 'hex') PLACING '' FROM 33 FOR 32)::uuid,
                         is_ineligible = true;
ALTER TABLE outbox.relays ALTER owner SET NOT NULL;

-- A subscription reads the lowest layout for which it has cursors.
CREATE TABLE outbox.cursors (
    subscription     text COLLATE "C" NOT NULL,
    partition        integer NOT NULL,
    owner            uuid,
    -- Grows with each acquisition, and whenever `pending` is changed by anyone but the owner.
    lease_epoch      bigint NOT NULL DEFAULT 0,
    -- Numbers the owner's writes under one lease_epoch, so that a late or repeated one has no effect.
    progress_number  bigint NOT NULL DEFAULT 0,
    -- Every position that is neither delivered nor parked.
    pending          int8multirange NOT NULL DEFAULT '{[1,)}',
    -- The span over which the ranges of `pending` were merged to limit their number.
    coalesced_ranges int8multirange NOT NULL DEFAULT '{}',
    -- Positions that are pending only for a replay, and the filter that applies to them.
    replay           int8multirange NOT NULL DEFAULT '{}',
    replay_topic     text,
    replay_key       text,
    PRIMARY KEY (subscription, partition)
) WITH (fillfactor = 20);
INSERT INTO outbox.cursors
SELECT 'default', partition, r.owner, term, 0, pending, padding, replay, replay_topic, replay_key
FROM outbox.partitions p LEFT JOIN outbox.relays r ON r.name = p.owner;

-- `partition` is 1000 times the layout's number plus the hash remainder. A partition is not read
-- or truncated while its sequence_generation differs from that sequence's value.
ALTER TABLE outbox.partitions DROP owner, DROP term, DROP pending, DROP padding,
    DROP replay, DROP replay_topic, DROP replay_key;
ALTER TABLE outbox.partitions RENAME origin TO sequence_generation;
UPDATE outbox.partitions SET sequence_generation = NULL WHERE partition IN (TABLE outbox.renumbered);
DROP TABLE outbox.renumbered;

-- Has a row if events were appended to a copy of the database before `migrate` ran on it. Their
-- positions are reused, and a data-only restore would otherwise hide that.
CREATE TABLE outbox.uninitialized_appends (appended_at timestamptz NOT NULL DEFAULT now());
ALTER TABLE outbox.uninitialized_appends REPLICA IDENTITY FULL;

-- One row per key, or whole topic, whose events are parked. blocked_hash is the relay's hash of it.
ALTER TABLE outbox.holds RENAME TO blocked_keys;
ALTER TABLE outbox.blocked_keys RENAME hold TO blocked_hash;
DROP INDEX outbox.holds_partition_retry_at_idx;
ALTER TABLE outbox.blocked_keys DROP CONSTRAINT holds_pkey, ADD subscription text COLLATE "C" NOT NULL DEFAULT 'default',
    ADD PRIMARY KEY (subscription, partition, blocked_hash);
CREATE INDEX ON outbox.blocked_keys (subscription, partition, retry_at);

-- All parked events of one key have the same blocked_hash, and are ordered by queue_index.
ALTER TABLE outbox.parked RENAME hold TO blocked_hash;
ALTER TABLE outbox.parked RENAME key_hold TO key_hash;
ALTER TABLE outbox.parked RENAME place TO queue_index;
ALTER TABLE outbox.parked DROP CONSTRAINT parked_pkey, ADD key_bytes bytea,
    ADD subscription text COLLATE "C" NOT NULL DEFAULT 'default',
    ADD PRIMARY KEY (subscription, partition, blocked_hash, queue_index);

ALTER TABLE outbox.discarded ADD key_bytes bytea, ADD subscription text COLLATE "C" NOT NULL DEFAULT 'default';

-- A row of outbox.poll: an event, the end of a partition's events, or the end of the poll.
CREATE TYPE outbox.poll_row AS (
    position bigint, id uuid, created_at timestamptz, topic text, key text, key_bytes bytea,
    payload text, payload_bytes bytea, headers text, size integer,
    partition integer, last_position bigint, is_complete boolean, packed bytea,
    visited_count integer, snapshot text
);
