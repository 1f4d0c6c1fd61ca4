use anyhow::{Result, bail};
use clap::builder::NonEmptyStringValueParser as NonEmpty;

use super::output::{escape_control, print_line};
use super::shards::{retry_on_lock_timeout, run_and_print};
use crate::source::postgres::Address;
use crate::source::postgres::attach::{render_attach_sql, render_detach_sql};

#[derive(clap::Args)]
pub struct Target {
    /// The table, as SQL names it: outbox_events, or 'shop."OutboxEvents"'
    table: String,

    /// Print the SQL, and connect to nothing
    #[arg(long)]
    dry_run: bool,
}

#[derive(clap::Args)]
#[command(after_help = "Each SQL is an expression over the table's columns. The defaults are Debezium's.")]
pub struct Attach {
    #[command(flatten)]
    target: Target,

    /// The event's id, a uuid
    #[arg(long, value_name = "SQL", default_value = "id", value_parser = NonEmpty::new())]
    id: String,

    /// The topic
    #[arg(long, value_name = "SQL", default_value = "'outbox.event.' || aggregatetype", value_parser = NonEmpty::new())]
    topic: String,

    /// The key. NULL gives up order
    #[arg(long, value_name = "SQL", default_value = "aggregateid", value_parser = NonEmpty::new())]
    key: String,

    /// The payload, as text or JSON. A null one makes a tombstone
    #[arg(long, value_name = "SQL", default_value = "payload", value_parser = NonEmpty::new())]
    payload: String,

    /// The payload, as bytea
    #[arg(long, value_name = "SQL", conflicts_with_all = ["payload", "quote_payload"], value_parser = NonEmpty::new())]
    payload_bytes: Option<String>,

    /// The headers, a JSON object: "jsonb_build_object('type', type)"
    #[arg(long, value_name = "SQL", value_parser = NonEmpty::new())]
    headers: Option<String>,

    /// Send the key as a JSON string, as Kafka Connect's JsonConverter does without schemas
    #[arg(long)]
    quote_key: bool,

    /// Send the payload as a JSON string, likewise. A null one goes as `null`, not as a tombstone
    #[arg(long)]
    quote_payload: bool,

    /// First send the existing rows that meet this condition. The table's writers wait meanwhile
    #[arg(long, value_name = "SQL", requires = "order_by", value_parser = NonEmpty::new())]
    backfill: Option<String>,

    /// The order of the backfill
    #[arg(long, value_name = "SQL", requires = "backfill", value_parser = NonEmpty::new())]
    order_by: Option<String>,
}

impl Attach {
    pub async fn execute(&self, get_shards: impl Fn() -> Result<Vec<Address>>) -> Result<()> {
        let options = [
            ("id", &*self.id),
            ("topic", &self.topic),
            ("key", &self.key),
            ("payload", if self.payload_bytes.is_some() { "" } else { &self.payload }),
            ("payload_bytes", self.payload_bytes.as_deref().unwrap_or_default()),
            ("headers", self.headers.as_deref().unwrap_or_default()),
            ("quote_key", &self.quote_key.to_string()),
            ("quote_payload", &self.quote_payload.to_string()),
            ("backfill", self.backfill.as_deref().unwrap_or_default()),
            ("order_by", self.order_by.as_deref().unwrap_or_default()),
        ];
        self.target.run_script(&render_attach_sql(&self.target.table, &options), get_shards).await
    }
}

impl Target {
    pub async fn detach(&self, get_shards: impl Fn() -> Result<Vec<Address>>) -> Result<()> {
        self.run_script(&render_detach_sql(&self.table), get_shards).await
    }

    async fn run_script(&self, sql: &str, get_shards: impl Fn() -> Result<Vec<Address>>) -> Result<()> {
        if self.dry_run {
            print_line(format!("BEGIN ISOLATION LEVEL READ COMMITTED;\n{sql}COMMIT;"));
            return Ok(());
        }
        run_and_print(&get_shards()?, async |connection| {
            match retry_on_lock_timeout(async || connection.run_script(sql).await).await {
                Ok(outcome) => Ok(escape_control(&outcome.unwrap_or_default())),
                Err(error) if error.is_lock_conflict() => {
                    bail!("the table stayed locked: end the long transaction or vacuum that uses it, and try again")
                }
                Err(error) => match error.get_permission_message() {
                    Some(message) => bail!("{message}: use a role that owns both the outbox and the table"),
                    None => Err(error.into()),
                },
            }
        })
        .await
    }
}
