//! Assembles the SQL scripts that commands run or print.

macro_rules! include_scripts {
    ($($name:literal),* $(,)?) => { [$(($name, include_str!(concat!("../../../migrations/", $name, ".sql")))),*] };
}

/// The files under `migrations`, without their extension.
const SCRIPTS: &[(&str, &str)] = &include_scripts![
    "migrate",
    "check_schema_owner",
    "0001_outbox",
    "0002_commit_order/0_attachments",
    "0002_commit_order/0_check",
    "0002_commit_order/1_coordination",
    "0002_commit_order/2_log",
    "0002_commit_order/3_staging",
    "0002_commit_order/4_roles",
    "functions",
    "functions/install",
    "functions/layout",
    "functions/leases",
    "functions/operating",
    "functions/parking",
    "functions/privileges",
    "functions/reading",
    "functions/repair",
    "functions/repartition",
    "functions/retention",
    "functions/routing",
    "functions/validation",
    "functions/writing",
    "attach/attach",
    "attach/detach",
    "attach/forward",
    "attach/functions",
    "attach/prepare",
];

/// Returns the script `name`, with each `{{placeholder}}` replaced by the value or the script of that
/// name. Values are not searched for placeholders.
pub(super) fn render_script(name: &str, values: &[(&str, &str)]) -> String {
    if let Some((_, value)) = values.iter().find(|value| value.0 == name) {
        return (*value).to_owned();
    }
    let mut rest = SCRIPTS.iter().find(|script| script.0 == name).expect("a placeholder names a value or a script").1;
    let mut sql = String::new();
    while let Some((before, after)) = rest.split_once("{{") {
        let (placeholder, after) = after.split_once("}}").expect("a placeholder is closed");
        sql = sql + before + &render_script(placeholder, values);
        rest = after;
    }
    sql + rest
}

/// Quotes text for SQL, whatever `standard_conforming_strings` says. `$` is escaped so that it cannot
/// end a dollar-quoted body, and `:` so that no migration tool takes it for a parameter.
pub fn quote_literal(text: &str) -> String {
    format!("E'{}'", text.replace('\\', r"\x5c").replace('\'', "''").replace('$', r"\x24").replace(':', r"\x3a"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scripts_suit_any_database_encoding_and_have_no_bind_parameter() {
        for (name, sql) in SCRIPTS.iter().chain([&("inbox", crate::inbox::SCHEMA)]) {
            assert!(sql.is_ascii(), "{name}");
            let is_parameter = |text: &[u8]| text[0] != b':' && text[1] == b':' && text[2].is_ascii_alphanumeric();
            assert!(!sql.as_bytes().windows(3).any(is_parameter), "{name}");
        }
    }
}
