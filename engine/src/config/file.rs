//! Reads the configuration file, and the files that hold secrets.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use clap::ValueEnum;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

/// The value itself, or the contents of the file that it names.
pub fn resolve_secret(value: &str) -> Result<String> {
    match value.strip_prefix("file:") {
        Some(path) => {
            Ok(read_text(Path::new(path))?.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).into())
        }
        None => Ok(value.into()),
    }
}

pub fn read_text(path: &Path) -> Result<String> {
    std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

pub fn read_toml<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = read_text(path)?;
    // The parser's full message would quote the line, and with it any password.
    toml::from_str(&text).map_err(|error| {
        let line =
            1 + text.bytes().take(error.span().map_or(0, |span| span.start)).filter(|&byte| byte == b'\n').count();
        anyhow!("{}, line {line}: {}", path.display(), error.message())
    })
}

pub fn deserialize_one_or_many<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    match toml::Value::deserialize(deserializer)? {
        toml::Value::Array(values) => Ok(values.into_iter().map(format_value).collect()),
        value => Ok(vec![format_value(value)]),
    }
}

pub fn deserialize_scalar<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    toml::Value::deserialize(deserializer).map(format_value).map(Some)
}

/// In any letter case, as for a flag.
pub fn deserialize_choice<'de, D: Deserializer<'de>, T: ValueEnum>(deserializer: D) -> Result<Option<T>, D::Error> {
    T::from_str(&String::deserialize(deserializer)?, true).map(Some).map_err(|_| {
        let values = T::value_variants().iter().filter_map(T::to_possible_value);
        let names: Vec<_> = values.map(|value| value.get_name().to_owned()).collect();
        serde::de::Error::custom(format!("write one of: {}", names.join(", ")))
    })
}

/// TOML reads `linger.ms = 5` as a table in a table, so names are joined again.
pub fn deserialize_properties<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    fn flatten_property((name, value): (String, toml::Value)) -> Vec<String> {
        match value {
            toml::Value::Table(table) => {
                table.into_iter().flat_map(flatten_property).map(|rest| format!("{name}.{rest}")).collect()
            }
            value => vec![format!("{name}={}", format_value(value))],
        }
    }
    match toml::Value::deserialize(deserializer)? {
        toml::Value::Table(table) => Ok(table.into_iter().flat_map(flatten_property).collect()),
        _ => Err(serde::de::Error::custom("write Kafka's properties as a table, under [kafka]")),
    }
}

fn format_value(value: toml::Value) -> String {
    match value {
        toml::Value::String(text) => text,
        other => other.to_string(),
    }
}
