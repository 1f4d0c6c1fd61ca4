//! Installs, upgrades and repairs the schema.

use xxhash_rust::xxh3::xxh3_64;

use super::script::{quote_literal, render_script};
use super::{PUBLICATION, SCHEMA_VERSION};

#[derive(Clone, Debug, Default)]
pub struct Migration {
    pub partition_count: Option<u16>,
    pub writer_roles: Vec<String>,
    pub relay_roles: Vec<String>,
    pub has_publication: bool,
}

impl Migration {
    /// One statement for any starting point, safe to repeat and to run beside another. It takes no
    /// lock that a writer needs when there is nothing to change.
    pub fn render_sql(&self) -> String {
        let quote_roles =
            |roles: &[String]| roles.iter().map(|role| quote_literal(role)).collect::<Vec<_>>().join(", ");
        let values = [
            ("schema_version", &*SCHEMA_VERSION.to_string()),
            ("definitions_hash", &format!("{:016x}", xxh3_64(render_script("functions", &[]).as_bytes()))),
            ("partition_count", &self.partition_count.map_or("NULL".into(), |count| count.to_string())),
            ("writer_roles", &quote_roles(&self.writer_roles)),
            ("relay_roles", &quote_roles(&self.relay_roles)),
            ("has_publication", &self.has_publication.to_string()),
            ("publication", PUBLICATION),
        ];
        render_script("migrate", &values)
    }
}
