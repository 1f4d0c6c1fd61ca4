use super::install;
use super::postgres::Postgres;
use super::privileges::{chown_to_unprivileged_user, drop_privileges};
use super::settings::{build_settings, format_properties};
use crate::process::{Process, Signal, TempDirectory, find_free_port, is_listening, run_command};
use anyhow::{Context, Result};
use std::process::Command;

/// The first release that supports prepared statements in transaction mode.
const MIN_VERSION: (u32, u32) = (1, 21);

const DEBIAN_13: &str =
    "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian trixie main\n";

/// PgBouncer and every library that it loads, so that it runs on an older system too.
const PACKAGES: &[&str] = &[
    "pgbouncer",
    "libc6",
    "libcares2",
    "libevent-2.1-7t64",
    "libpam0g",
    "libssl3t64",
    "libsystemd0",
    "libaudit1",
    "libcap-ng0",
    "libcap2",
    "zlib1g",
    "libzstd1",
];

/// PgBouncer in transaction mode, in front of every database of a cluster that trusts its users.
pub struct PgBouncer {
    _process: Process,
    _directory: TempDirectory,
    pub port: u16,
}

fn get_installed_version() -> Option<(u32, u32)> {
    let stdout = run_command(Command::new("pgbouncer").arg("--version")).ok()?;
    let mut parts = stdout.split_whitespace().nth(1)?.split('.');
    Some((parts.next()?.parse().ok()?, parts.next()?.parse().ok()?))
}

fn build_command() -> Result<Command> {
    if get_installed_version() >= Some(MIN_VERSION) {
        return Ok(Command::new("pgbouncer"));
    }
    let root = install::unpack_debian_packages("pgbouncer", Some(DEBIAN_13), PACKAGES)
        .context("put PgBouncer 1.21 or later on the PATH")?;
    let libraries = install::get_library_directory(&root);
    let loader =
        install::list_directory(&libraries).into_iter().find(|path| path.to_string_lossy().contains("/ld-linux"));
    let mut command = Command::new(loader.context("the libc6 package holds no loader")?);
    command.arg("--library-path").arg(libraries).arg(root.join("usr/sbin/pgbouncer"));
    Ok(command)
}

impl PgBouncer {
    /// Starts it with extra settings, for the user `postgres`.
    pub fn new(postgres: &Postgres, extra: &[(&str, &str)]) -> Result<Self> {
        let (directory, port) = (TempDirectory::new("pgbouncer")?, find_free_port()?);
        chown_to_unprivileged_user(directory.path())?;
        directory.write("users", "\"postgres\" \"\"\n")?;
        let configuration = format!(
            "[databases]\n*=host=127.0.0.1 port={}\n[pgbouncer]\nlisten_addr=127.0.0.1\nlisten_port={port}\nunix_socket_dir=\n\
             auth_type=trust\nauth_file=users\nadmin_users=postgres\npool_mode=transaction\nmax_prepared_statements=200\n\
             max_client_conn=500\nserver_login_retry=1\n{}",
            postgres.port(),
            format_properties(&build_settings(extra))
        );
        let mut command = build_command()?;
        drop_privileges(command.arg(directory.write("pgbouncer.ini", configuration)?), directory.path())?;
        let mut process = Process::spawn(&mut command, directory.join("log"), Signal::SIGKILL)?;
        process.wait_for_readiness("PgBouncer", || is_listening(port))?;
        Ok(Self { _process: process, _directory: directory, port })
    }

    /// The URL that reaches the database of `direct_url` through the pooler.
    pub fn url(&self, direct_url: &str) -> Result<String> {
        crate::proxy::replace_port(direct_url, self.port)
    }
}
