-- The roles of version 1 get the privileges of version 2. This part runs after the functions are defined.
PERFORM outbox.grant_writer(rolname) FROM pg_roles WHERE oid IN (
    SELECT grantee FROM pg_attribute, aclexplode(attacl)
    WHERE attrelid = 'outbox.events'::regclass AND attname = 'topic' AND privilege_type = 'INSERT'
    UNION
    SELECT grantee FROM pg_class, aclexplode(relacl)
    WHERE oid = 'outbox.events'::regclass AND privilege_type = 'INSERT' AND grantee <> relowner);
PERFORM outbox.grant_relay(rolname) FROM pg_roles WHERE oid IN (
    SELECT grantee FROM pg_class, aclexplode(relacl)
    WHERE oid = 'outbox.server_epoch_token'::regclass AND privilege_type = 'INSERT' AND grantee <> relowner
    INTERSECT
    SELECT grantee FROM pg_proc, aclexplode(proacl) WHERE pronamespace = 'outbox'::regnamespace AND proname = 'status');
