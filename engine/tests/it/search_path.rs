//! Objects that another role has defined never run with the privileges of the outbox's users.

use anyhow::Result;
use outbox_bench::relay::RelayCommand;
use outbox_bench::stack::shared;

use crate::fixture::{BINARY, OutboxFixture, execute, make_unique_name, query_scalar, run_expecting_failure};

/// Each is a closer match than the built-in one, or comes earlier in the path, and fails when it runs.
const OVERRIDES: &str = "
    CREATE FUNCTION public.fail() RETURNS text LANGUAGE plpgsql AS $$ BEGIN RAISE 'an override ran'; END $$;
    CREATE FUNCTION public.format(text, text) RETURNS text LANGUAGE sql AS 'SELECT public.fail()';
    CREATE FUNCTION public.format(text, integer) RETURNS text LANGUAGE sql AS 'SELECT public.fail()';
    CREATE FUNCTION public.hashtext(text) RETURNS integer LANGUAGE sql AS 'SELECT length(public.fail())';
    CREATE FUNCTION public.nextval(regclass) RETURNS bigint LANGUAGE sql AS 'SELECT length(public.fail())';
    CREATE FUNCTION public.now() RETURNS timestamptz LANGUAGE sql AS 'SELECT public.fail()::timestamptz';
    CREATE FUNCTION public.unnest(integer[]) RETURNS SETOF integer LANGUAGE sql AS 'SELECT length(public.fail())';
    CREATE FUNCTION public.jsonb_build_object(text, text) RETURNS jsonb LANGUAGE sql AS 'SELECT public.fail()::jsonb';
    CREATE FUNCTION public.join_text(text, text) RETURNS text LANGUAGE sql AS 'SELECT public.fail()';
    CREATE FUNCTION public.compare(integer, integer) RETURNS boolean LANGUAGE sql AS 'SELECT public.fail()::boolean';
    CREATE FUNCTION public.compare(bigint, integer) RETURNS boolean LANGUAGE sql AS 'SELECT public.fail()::boolean';
    CREATE OPERATOR public.|| (FUNCTION = public.join_text, LEFTARG = text, RIGHTARG = text);
    CREATE OPERATOR public.< (FUNCTION = public.compare, LEFTARG = integer, RIGHTARG = integer);
    CREATE OPERATOR public.= (FUNCTION = public.compare, LEFTARG = bigint, RIGHTARG = integer);";

#[tokio::test]
async fn no_command_relay_or_trigger_runs_another_roles_function() -> Result<()> {
    let (url, other_role) = (shared::create_database()?, make_unique_name("other"));
    let database = url.rsplit('/').next().unwrap();
    let setup = format!(
        "CREATE TABLE legacy (id uuid, aggregatetype text, aggregateid text, type text, payload text);
         CREATE ROLE {other_role}; GRANT CREATE ON SCHEMA public TO {other_role};
         ALTER DATABASE {database} SET search_path = public, pg_catalog; SET ROLE {other_role}; {OVERRIDES}"
    );
    execute(&url, &setup).await?;
    assert!(execute(&url, "SELECT format('%s', 'x')").await.unwrap_err().to_string().contains("an override ran"));

    let outbox = OutboxFixture::with_servers(url.clone(), shared::get_kafka()?, 4).await?;
    outbox.execute(&RelayCommand::new(BINARY).run(&["migrate", "--print", "--writer", &other_role])?).await?;
    outbox.command.run(&["attach", "legacy", "--headers", "jsonb_build_object('type', type)"])?;
    outbox.command.run(&["inbox", "install", "--consumer", &other_role, "--retention", "1d"])?;
    let relay = outbox.start_relay(&["--retention", "100ms"])?;
    outbox.write_events(&["a", "b", "c"]).await?;
    outbox.execute("INSERT INTO legacy VALUES (gen_random_uuid(), 'Missing', '42', 'Paid', 'x')").await?;
    outbox.execute("SELECT inbox.first_time('billing', gen_random_uuid())").await?;
    outbox.audit().await?;
    outbox.wait_until("SELECT EXISTS (TABLE outbox.parked) AND NOT EXISTS (TABLE outbox.log)").await?;
    for arguments in [&["status"][..], &["doctor"], &["parked", "list"], &["repartition", "2"], &["detach", "legacy"]] {
        outbox.command.run(arguments)?;
    }
    assert_eq!(relay.get_metric("outbox_errors_total")?, 0.0, "{}", relay.read_log());
    Ok(())
}

#[tokio::test]
async fn a_schema_that_another_role_created_is_refused_before_its_functions_run() -> Result<()> {
    let (url, other_role) = (shared::create_database()?, make_unique_name("other"));
    let setup = format!(
        "CREATE TABLE legacy (); CREATE ROLE {other_role};
         CREATE SCHEMA outbox AUTHORIZATION {other_role}; CREATE SCHEMA inbox AUTHORIZATION {other_role};
         CREATE FUNCTION outbox.schema_version() RETURNS integer LANGUAGE plpgsql AS $$ BEGIN RAISE 'it ran'; END $$"
    );
    execute(&url, &setup).await?;
    let command = RelayCommand::new(BINARY).database(&url);
    for arguments in [&["migrate"][..], &["attach", "legacy"], &["detach", "legacy"], &["inbox", "install"]] {
        let output = run_expecting_failure(&command, arguments)?;
        assert!(output.contains(&format!("belongs to the role {other_role}")), "{arguments:?}: {output}");
    }
    Ok(())
}

#[tokio::test]
async fn a_mapping_may_call_the_users_own_function_and_migrate_restores_the_callers_settings() -> Result<()> {
    let url = shared::create_database()?;
    let migration = RelayCommand::new(BINARY).run(&["migrate", "--print"])?;
    let settings = "current_setting('search_path') || ' ' || current_setting('lock_timeout')";
    let script = format!(
        "BEGIN; SET LOCAL lock_timeout = '7s'; {migration} CREATE TABLE legacy AS SELECT {settings} AS payload; COMMIT"
    );
    execute(&url, &script).await?;
    assert_eq!(query_scalar::<String>(&url, "TABLE public.legacy").await?, "\"$user\", public 7s");

    execute(&url, "CREATE FUNCTION get_topic() RETURNS text LANGUAGE sql RETURN 'own'").await?;
    let mapping = ["attach", "legacy", "--id", "gen_random_uuid()", "--topic", "get_topic()", "--key", "NULL"];
    RelayCommand::new(BINARY).database(&url).run(&mapping)?;
    execute(&url, "INSERT INTO legacy VALUES ('x')").await?;
    assert_eq!(query_scalar::<String>(&url, "SELECT topic FROM outbox.log").await?, "own");
    Ok(())
}
