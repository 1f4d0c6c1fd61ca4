use std::time::Duration;

use anyhow::{Result, bail};

use super::output::print_line;
use super::shards::run_and_print;
use crate::inbox::SCHEMA;
use crate::source::postgres::{Address, quote_literal};

#[derive(clap::Subcommand)]
pub enum Inbox {
    /// Install the inbox in a consumer's database, which needs no outbox. Safe to repeat
    Install(Install),
}

#[derive(clap::Args)]
pub struct Install {
    /// Let this role call inbox.first_time, and nothing else. May be repeated
    #[arg(long, value_name = "ROLE")]
    consumer: Vec<String>,

    /// How long an id is remembered, at least [default: unchanged, and 7d in a new inbox]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    retention: Option<Duration>,

    /// Print the SQL for an administrator to apply, and connect to nothing
    #[arg(long)]
    print: bool,
}

impl Install {
    fn render_sql(&self) -> String {
        let grants =
            self.consumer.iter().map(|role| format!("SELECT inbox.grant_consumer({});\n", quote_literal(role)));
        let retention = self.retention.map(|retention| {
            let days = retention.as_secs() / 86_400;
            format!("SELECT inbox.set_retention('{days} days {} seconds');\n", retention.as_secs() % 86_400)
        });
        std::iter::once(SCHEMA.into()).chain(grants).chain(retention).collect()
    }

    pub async fn execute(&self, get_shards: impl Fn() -> Result<Vec<Address>>) -> Result<()> {
        let sql = self.render_sql();
        if self.print {
            print_line(sql);
            return Ok(());
        }
        run_and_print(&get_shards()?, async |connection| match connection.run_script(&sql).await {
            Ok(_) => Ok("the inbox is installed".into()),
            Err(error) => match error.get_permission_message() {
                Some(message) => bail!("{message}: use the inbox's owner, or a role that may create a schema"),
                None => Err(error.into()),
            },
        })
        .await
    }
}
