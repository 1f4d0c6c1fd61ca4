//! How commands print.

use std::io::Write;

use comfy_table::{Table, presets};

/// Unlike `println!`, it does not panic when the reader, such as `head`, has gone.
pub fn print_line(line: impl std::fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

pub fn format_table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| escape_control(&cell))));
    table.trim_fmt()
}

/// Keeps a key or a reason from sending control sequences to the terminal.
pub fn escape_control(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.into() }).collect()
}

/// Hides passwords in a message that quotes an invalid argument. It goes by lines, since a password
/// may have spaces in it.
pub fn redact_passwords(message: &str) -> String {
    let redact_line = |line: &str| {
        if let Some((before, _)) = line.split_once("password=") {
            return format!("{}password=***", redact_passwords(before));
        }
        let url = line.split_once("://").filter(|(_, rest)| !rest.starts_with("USER:"));
        url.and_then(|(before, rest)| Some(format!("{before}://***@{}", rest.rsplit_once('@')?.1)))
            .unwrap_or(line.into())
    };
    message.split('\n').map(redact_line).collect::<Vec<_>>().join("\n")
}
