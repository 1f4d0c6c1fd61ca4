-- These depend on no table, and are defined before the staging table, whose partition key uses one.

-- True if the event needs neither outbox.validate_event nor a default. It is inlined into every
-- INSERT, where each function call counts, and may be false for a valid event. A check added
-- there must be added here.
CREATE OR REPLACE FUNCTION outbox.is_plain_event(
    id uuid, topic text, key text, key_bytes bytea, payload text, payload_bytes bytea, tombstone boolean,
    headers jsonb, created_at timestamptz)
RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN id IS NOT NULL AND key_bytes IS NULL AND NOT tombstone AND isfinite(created_at)
   AND topic <> '' AND (key IS NULL OR key NOT LIKE E'\\\\x%')
   AND CASE WHEN payload_bytes IS NULL THEN payload NOT LIKE E'\\\\x%' ELSE payload IS NULL END
   AND (headers IS NULL OR headers @> '{}' AND NOT headers ? 'id')
   AND octet_length(topic || coalesce(key, '') || coalesce(headers::text, ''))
       + coalesce(octet_length(payload), octet_length(payload_bytes)) < 33000000;

-- An event's size in the relay's memory budget. It reads no out-of-line payload.
CREATE OR REPLACE FUNCTION outbox.get_event_size(
    topic text, key text, key_bytes bytea, payload text, payload_bytes bytea, headers text)
RETURNS integer LANGUAGE sql IMMUTABLE
RETURN 256 + octet_length(topic) + coalesce(octet_length(key), octet_length(key_bytes), 0)
     + coalesce(octet_length(payload), octet_length(payload_bytes), 0) + coalesce(octet_length(headers), 0);

-- Raises check_violation for an invalid event, and otherwise returns true.
CREATE OR REPLACE FUNCTION outbox.validate_event(
    topic text, key text, key_bytes bytea, payload text, payload_bytes bytea, tombstone boolean,
    headers jsonb, created_at timestamptz)
RETURNS boolean LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    payload_count integer := num_nonnulls(payload, payload_bytes, nullif(tombstone, false));
    error text := CASE
        WHEN coalesce(topic, '') = '' THEN
            'the event has no topic: set topic'
        WHEN payload_count = 0 THEN
            'the event has no payload: set payload or payload_bytes, or tombstone = true for a null value'
        WHEN payload_count > 1 THEN
            'the event has two payloads: set only one of payload, payload_bytes and tombstone (an empty string counts as set)'
        WHEN starts_with(payload, E'\\x') AND payload ~ E'^\\\\x[0-9a-f]*$' THEN
            'payload holds bytes in hex form: put bytes into payload_bytes'
        WHEN key IS NOT NULL AND key_bytes IS NOT NULL THEN
            'the event has two keys: set only one of key and key_bytes (an empty string counts as set)'
        WHEN starts_with(key, E'\\x') AND key ~ E'^\\\\x[0-9a-f]*$' THEN
            'key holds bytes in hex form: put bytes into key_bytes'
        WHEN jsonb_typeof(headers) NOT IN ('object', 'null') THEN
            'headers must be a JSON object, such as {"type": "OrderPaid"}'
        WHEN headers ? 'id' THEN
            'the header "id" is reserved for the id of the event: set the column id, or rename the header'
        WHEN NOT isfinite(created_at) THEN
            'created_at must be finite: leave it out'
        WHEN outbox.get_event_size(topic, key, key_bytes, payload, payload_bytes, headers::text) > 32 * 1024 * 1024 THEN
            'the event is larger than 32 MiB: store the data elsewhere and send a reference'
    END;
BEGIN
    IF error IS NOT NULL THEN
        RAISE check_violation USING MESSAGE = 'outbox: ' || error;
    END IF;
    -- Text that has no UTF-8 form could never be read, and would stop its partition.
    IF getdatabaseencoding() <> 'UTF8' THEN
        PERFORM convert_to(concat(topic, ' ', key, ' ', payload, ' ', headers), 'UTF8');
    END IF;
    RETURN true;
END $$;
