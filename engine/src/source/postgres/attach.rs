//! Feeds an application's own table into the outbox.
//!
//! Each script must run in one READ COMMITTED transaction, and returns a row that says what it did.

use super::SCHEMA_VERSION;
use super::script::{quote_literal, render_script};

/// `options` are the settings that `attach.sql` reads. An empty one is not set.
pub fn render_attach_sql(table: &str, options: &[(&str, &str)]) -> String {
    render_sql("attach/attach", table, options)
}

pub fn render_detach_sql(table: &str) -> String {
    render_sql("attach/detach", table, &[])
}

fn render_sql(script_name: &str, table: &str, options: &[(&str, &str)]) -> String {
    let to_statement =
        |(name, value): &(&str, &str)| format!("SET LOCAL outbox_attach.\"{name}\" = {};\n", quote_literal(value));
    let settings: String = [("table", table)].iter().chain(options).map(to_statement).collect();
    let values = [("settings", &*settings), ("schema_version", &SCHEMA_VERSION.to_string())];
    render_script("attach/prepare", &values)
        + &render_script(script_name, &values)
        + "SELECT current_setting('outbox_attach.outcome') AS outcome;\n"
}
