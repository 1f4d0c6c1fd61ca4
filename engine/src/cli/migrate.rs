use anyhow::Result;

use super::output::escape_control;
use super::shards::run_and_print;
use crate::admin::findings::check_attachment;
use crate::source::postgres::diagnostics::find_bypassable_attachments;
use crate::source::postgres::maintenance::advance_repartition_fully;
use crate::source::postgres::migrate::Migration;
use crate::source::postgres::status::get_shard_state;
use crate::source::postgres::{Address, SCHEMA_VERSION};

#[derive(clap::Args)]
pub struct Migrate {
    /// How many partitions a new outbox gets [default: 4]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    partitions: Option<u16>,

    /// Let this role insert events, and nothing else. May be repeated
    #[arg(long, value_name = "ROLE")]
    writer: Vec<String>,

    /// Let this role run and operate the relay, with no privilege to change the schema. May be repeated
    #[arg(long, value_name = "ROLE")]
    relay: Vec<String>,

    /// Also create the publication that --reader wal needs
    #[arg(long)]
    publication: bool,

    /// Print the SQL for an administrator or a migration tool to apply, and connect to nothing
    #[arg(long)]
    pub print: bool,
}

impl Migrate {
    pub fn render_sql(&self) -> String {
        let migration = Migration {
            partition_count: self.partitions,
            writer_roles: self.writer.clone(),
            relay_roles: self.relay.clone(),
            has_publication: self.publication,
        };
        migration.render_sql()
    }

    pub async fn execute(&self, shards: &[Address]) -> Result<()> {
        let sql = self.render_sql();
        run_and_print(shards, async |connection| {
            connection.run_script(&sql).await?;
            // An upgrade leaves the partitions of version 1 to be retired, which needs no relay if they are delivered.
            advance_repartition_fully(connection).await?;
            let partition_count = get_shard_state(connection).await?.partition_count;
            let mut lines = vec![format!("schema version {SCHEMA_VERSION}, {partition_count} partitions")];
            let tables = find_bypassable_attachments(connection).await?;
            lines.extend(tables.iter().map(|table| escape_control(&check_attachment(table).to_string())));
            Ok(lines.join("\n"))
        })
        .await
    }
}
