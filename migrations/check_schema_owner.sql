-- The owner of the schema can replace any function in it, which would then run with our privileges.
DECLARE
    untrusted_owner regrole := (
        SELECT nspowner FROM pg_namespace JOIN pg_roles owner ON owner.oid = nspowner, pg_roles caller, pg_database
        WHERE nspname = 'outbox' AND caller.rolname = current_user AND datname = current_database()
          AND NOT (owner.rolsuper OR owner.oid = datdba OR NOT caller.rolsuper AND pg_has_role(owner.oid, 'MEMBER')));
BEGIN
    IF untrusted_owner IS NOT NULL THEN
        RAISE 'outbox: the schema outbox belongs to the role %, whose functions would run with the privileges of %: '
              'connect as that role, or drop the schema if it is not your outbox', untrusted_owner, current_user;
    END IF;
END;
