/// Names and values for a server's configuration file.
pub type Settings = Vec<(String, String)>;

/// Builds [`Settings`] from literals.
pub fn build_settings(pairs: &[(&str, &str)]) -> Settings {
    pairs.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect()
}

pub fn format_properties(settings: &Settings) -> String {
    settings.iter().map(|(name, value)| format!("{name}={value}\n")).collect()
}
