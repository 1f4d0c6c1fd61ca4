//! Setting precedence, validation errors, and the reference pages.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use anyhow::Result;
use clap::{Arg, CommandFactory};
use outbox_bench::process::{TempDirectory, run_command};
use outbox_bench::relay::RelayCommand;
use outbox_bench::stack::shared;
use outbox_relay::cli::Cli;

use crate::fixture::{BINARY, create_migrated_database, run_expecting_failure};

const CONFIGURATION: &str = include_str!("../../../docs/configuration.md");
const COMMANDS: &str = include_str!("../../../docs/commands.md");

/// Never contacted: every command that uses it fails validation first.
const SINK: &str = "kafka://broker.invalid:9092";

fn build_command_with_config(directory: &TempDirectory, text: impl AsRef<[u8]>) -> Result<RelayCommand> {
    Ok(RelayCommand::new(BINARY).env("OUTBOX_CONFIG", &directory.write("relay.toml", text)?.to_string_lossy()))
}

#[track_caller]
fn assert_contains(text: &str, phrase: &str) {
    assert!(text.contains(phrase), "expected {phrase:?} in:\n{text}");
}

#[test]
fn precedence_is_flag_then_variable_then_file_then_database_url() -> Result<()> {
    // None of these databases exists, so the error names the one that was chosen.
    let (base, directory) = (shared::create_database()?, TempDirectory::new("files")?);
    let url = |source: &str| format!("{base}_{source}");
    let assert_selects = |command: &RelayCommand, arguments: &[&str], source: &str| {
        let error = run_expecting_failure(command, arguments)?;
        assert_contains(&error, &format!("_{source}\" does not exist"));
        assert_eq!(error.lines().count(), 1, "{error}");
        anyhow::Ok(())
    };
    assert_selects(&build_command_with_config(&directory, "")?.env("DATABASE_URL", &url("bare")), &["status"], "bare")?;
    let file = build_command_with_config(&directory, format!("database_url = '{}'", url("file")))?
        .env("DATABASE_URL", &url("bare"));
    assert_selects(&file, &["status"], "file")?;
    assert_selects(&file.clone().env("OUTBOX_DATABASE_URL", ""), &["status"], "file")?;
    let variable = file.env("OUTBOX_DATABASE_URL", &url("variable"));
    assert_selects(&variable, &["status"], "variable")?;
    assert_selects(&variable, &["status", "--database-url", &url("flag")], "flag")?;
    assert_selects(&variable, &["--database-url", &url("flag"), "status"], "flag")
}

#[test]
fn settings_and_kafka_properties_have_the_same_precedence() -> Result<()> {
    let directory = TempDirectory::new("files")?;
    let file = build_command_with_config(
        &directory,
        format!("sink = '{SINK}'\nhttp = 'file'\n[kafka]\ncompression.type = 'file'"),
    )?;
    let variable = file.clone().env("OUTBOX_HTTP", "variable").env("OUTBOX_KAFKA_COMPRESSION_TYPE", "variable");
    let flags = ["run", "--http", "flag", "--kafka", "compression.type=flag"];
    for (command, arguments, source) in
        [(&file, &flags[..1], "file"), (&variable, &flags[..1], "variable"), (&variable, &flags[..], "flag")]
    {
        let errors = run_expecting_failure(command, arguments)?;
        assert_contains(&errors, &format!("cannot listen on \"{source}\""));
        assert_contains(&errors, &format!("Invalid value \"{source}\""));
    }
    Ok(())
}

#[test]
fn an_unknown_key_or_choice_is_an_error_with_its_line() -> Result<()> {
    let directory = TempDirectory::new("files")?;
    let error = run_expecting_failure(
        &build_command_with_config(&directory, "sink = 'stdout'\n\nretension = '1h'\n")?,
        &["run"],
    )?;
    assert_contains(&error, "relay.toml, line 3: unknown field `retension`");
    assert_contains(&error, "`retention`");
    let error = run_expecting_failure(
        &build_command_with_config(&directory, "reader = 'WAL'\nlog_format = 'xml'\n")?,
        &["run"],
    )?;
    assert_contains(&error, "line 2: write one of: text, json");
    Ok(())
}

#[test]
fn files_saved_on_windows_are_read() -> Result<()> {
    let (shards, directory) =
        ([create_migrated_database()?.0, create_migrated_database()?.0], TempDirectory::new("files")?);
    let urls = directory.write("urls", format!("\u{feff}{}\r\n{}\r\n", shards[0], shards[1]))?;
    let text = format!("\u{feff}database_url = 'file:{}'\r\n# Où\r\nsink = 'stdout'\r\n", urls.display());
    let report = build_command_with_config(&directory, &text)?.run(&["doctor"])?;
    assert_eq!(report.matches("schema version").count(), 2, "{report}");
    assert_contains(&report, "\nstdout\n");

    let utf16: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_contains(&run_expecting_failure(&build_command_with_config(&directory, utf16)?, &["doctor"])?, "UTF-8");
    Ok(())
}

#[test]
fn properties_that_would_break_a_guarantee_are_rejected() -> Result<()> {
    let section = CONFIGURATION.split("\n## ").find(|section| section.starts_with("Kafka")).expect("the section");
    let rows = section.lines().filter(|line| line.starts_with("| `")).filter_map(|row| row.split('|').nth(1));
    let documented: Vec<_> = rows.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect();
    assert!(documented.contains(&"acks"));
    let aliases = ["request.required.acks", "topic.acks", "topic.request.required.acks", "delivery.timeout.ms"];
    for name in documented.into_iter().chain(aliases).chain(["message.send.max.retries", "metadata.broker.list"]) {
        let error = run_expecting_failure(
            &RelayCommand::new(BINARY),
            &["run", "--sink", SINK, "--kafka", &format!("{name}=1")],
        )?;
        assert_contains(&error, &format!("the Kafka property {name} cannot be set: "));
    }
    Ok(())
}

#[test]
fn all_validation_errors_are_reported_together() -> Result<()> {
    let line = format!("--database-url shop --sink {SINK} --kafka acks=0 --kafka lingr=1 --http here --memory 64");
    for command in ["run", "doctor"] {
        let arguments: Vec<_> = [command].into_iter().chain(line.split(' ')).collect();
        let errors = run_expecting_failure(&RelayCommand::new(BINARY), &arguments)?;
        for phrase in
            ["database URL", "acks cannot be set", "lingr is not valid", "cannot listen", "memory is too small"]
        {
            assert_contains(&errors, phrase);
        }
    }
    Ok(())
}

#[test]
fn completions_include_commands_and_flags() -> Result<()> {
    let (command, directory) = (RelayCommand::new(BINARY), TempDirectory::new("files")?);
    for shell in ["bash", "zsh", "fish"] {
        assert_contains(&command.run(&["completions", shell])?, "dead-letter-topic");
    }
    let script = directory.write("completions", command.run(&["completions", "bash"])?)?;
    let complete = r#"source "$0"; COMP_WORDS=(outbox-relay rep); COMP_CWORD=1
                      _outbox__relay outbox-relay rep outbox-relay; echo "${COMPREPLY[@]}"
                      COMP_WORDS=(outbox-relay run --dead); COMP_CWORD=2
                      _outbox__relay outbox-relay --dead run; echo "${COMPREPLY[@]}""#;
    assert_eq!(
        run_command(Command::new("bash").args(["-c", complete]).arg(script))?,
        "replay repartition\n--dead-letter-topic\n"
    );
    Ok(())
}

/// The table rows that describe a flag, by its name.
fn parse_flag_rows(page: &str) -> BTreeMap<&str, &str> {
    page.lines().filter_map(|row| Some((row.strip_prefix("| `--")?.split([' ', '`']).next()?, row))).collect()
}

/// Asserts that `page` has exactly one row per flag, with its variable and its default.
fn assert_documents<'a>(page: &str, arguments: impl Iterator<Item = &'a Arg>) {
    let flags: BTreeMap<_, _> = arguments.filter_map(|argument| Some((argument.get_long()?, argument))).collect();
    let rows = parse_flag_rows(page);
    assert!(rows.keys().eq(flags.keys()), "expected the flags {:?} in:\n{page}", flags.keys());
    for (row, flag) in rows.values().zip(flags.values()) {
        let help = flag.get_help().map(ToString::to_string).unwrap_or_default();
        let help_default = help.split_once("[default: ").and_then(|(_, rest)| rest.split(']').next());
        // A default with spaces is prose, which the page may phrase differently.
        let help_default = help_default.filter(|default| !default.contains(' '));
        let values = flag.get_default_values().iter().map(AsRef::as_ref).chain(flag.get_env());
        for value in values.filter_map(|value| value.to_str()).chain(help_default) {
            assert_contains(&row.replace("\\|", "|"), &format!("`{value}`"));
        }
    }
}

fn build_settings(cli: &clap::Command) -> impl Iterator<Item = &Arg> {
    cli.get_arguments().chain(cli.find_subcommand("run").expect("run").get_arguments())
}

#[test]
fn the_configuration_page_matches_the_cli() -> Result<()> {
    let (cli, directory) = (Cli::command(), TempDirectory::new("files")?);
    assert_documents(CONFIGURATION, build_settings(&cli));

    // The error for an unknown key lists the known ones.
    let error = run_expecting_failure(&build_command_with_config(&directory, "unknown = 1")?, &["run"])?;
    let keys: BTreeSet<_> = error.split('`').skip(3).step_by(2).map(|key| key.replace('_', "-")).collect();
    let flags = parse_flag_rows(CONFIGURATION).into_keys().filter(|&flag| flag != "config");
    assert_eq!(keys, flags.map(String::from).collect());

    // The example's only error is the missing `database-url` secret file.
    let example =
        CONFIGURATION.split("```toml\n").nth(1).and_then(|rest| rest.split("```").next()).expect("an example");
    let example = example.replace("/run/secrets", &directory.path().to_string_lossy());
    directory.write("kafka-password", "password")?;
    let error = run_expecting_failure(&build_command_with_config(&directory, example)?, &["run"])?;
    assert!(error.contains("cannot read") && error.lines().count() == 1, "{error}");
    Ok(())
}

/// The commands without subcommands, by their full names.
fn collect_leaf_commands<'a>(name: &str, command: &'a clap::Command) -> BTreeMap<String, &'a clap::Command> {
    if !command.has_subcommands() {
        return [(name.trim_start().to_owned(), command)].into();
    }
    command
        .get_subcommands()
        .flat_map(|inner| collect_leaf_commands(&format!("{name} {}", inner.get_name()), inner))
        .collect()
}

#[test]
fn the_commands_page_matches_the_cli() {
    let cli = Cli::command();
    let commands = collect_leaf_commands("", &cli);
    // A heading is a command's name, followed by its positional arguments in uppercase.
    let name = |section: &str| {
        let heading = section.strip_prefix('`')?.split('`').next()?;
        Some(heading.split(|c: char| c.is_uppercase() || c == '[').next()?.trim().to_owned())
    };
    let sections: BTreeMap<_, _> = COMMANDS.split("\n## ").filter_map(|text| Some((name(text)?, text))).collect();
    assert_eq!(Vec::from_iter(sections.keys()), Vec::from_iter(commands.keys()));
    for ((name, command), section) in commands.iter().zip(sections.values()) {
        let takes_settings = ["run", "doctor"].contains(&name.as_str());
        let is_own = |argument: &&Arg| !(takes_settings && build_settings(&cli).any(|setting| setting == *argument));
        assert_documents(section, command.get_arguments().filter(is_own));
        for positional in command.get_positionals() {
            let value = positional.get_value_names().map_or(positional.get_id().as_str(), |names| &names[0]);
            assert_contains(section.lines().next().unwrap_or_default(), &value.to_uppercase());
        }
    }
}
