use super::certificates::Certificates;
use super::install;
use super::privileges::{chown_to_unprivileged_user, drop_privileges};
use super::settings::{Settings, build_settings};
use crate::process::{Process, SERVER_TIMEOUT, Signal, TempDirectory, find_free_port, run_command};
use crate::wait::wait_until_blocking;
use anyhow::{Context, Result, ensure};
use nix::unistd::Pid;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

const DEFAULT_SETTINGS: &[(&str, &str)] = &[
    ("listen_addresses", "127.0.0.1"),
    ("unix_socket_directories", ""),
    ("wal_level", "logical"),
    ("max_connections", "400"),
    ("max_prepared_transactions", "100"),
    ("max_replication_slots", "64"),
    ("max_wal_senders", "64"),
    ("max_locks_per_transaction", "256"),
];

#[derive(Default)]
pub struct PostgresOptions<'a> {
    /// The directory of `initdb`; by default `$OUTBOX_PG_BIN`, then the machine's, then a download.
    pub binaries: Option<PathBuf>,
    pub settings: Settings,
    /// Offers TLS with this certificate.
    pub tls: Option<&'a Certificates>,
    /// Requires SCRAM for every role, and gives `postgres` this password. Otherwise all are trusted.
    pub password: Option<&'a str>,
}

/// A PostgreSQL cluster whose superuser is `postgres`.
pub struct Postgres {
    process: Option<Process>,
    directory: TempDirectory,
    binaries: PathBuf,
    port: u16,
    password: Option<String>,
}

fn find_newest_binaries(root: &Path) -> Option<PathBuf> {
    let version = |path: &PathBuf| path.file_name()?.to_str()?.parse::<u32>().ok();
    let versions = install::list_directory(root.join("usr/lib/postgresql"));
    versions
        .into_iter()
        .filter(|path| path.join("bin/initdb").exists())
        .max_by_key(version)
        .map(|path| path.join("bin"))
}

pub(super) fn find_binaries() -> Result<PathBuf> {
    if let Some(directory) = std::env::var_os("OUTBOX_PG_BIN").map(PathBuf::from) {
        ensure!(directory.join("initdb").exists(), "OUTBOX_PG_BIN: no initdb in {}", directory.display());
        return Ok(directory);
    }
    let on_path = which::which("initdb").ok().and_then(|path| Some(path.canonicalize().ok()?.parent()?.to_owned()));
    if let Some(directory) = on_path.or_else(|| find_newest_binaries(Path::new("/"))) {
        return Ok(directory);
    }
    if let Some(prefix) = install::install_conda_packages("postgresql", &["postgresql>=14"])? {
        return Ok(prefix.join("bin"));
    }
    let root = install::unpack_debian_packages("postgresql", None, &["postgresql"])
        .context("install PostgreSQL 14 or later, or set OUTBOX_PG_BIN to the directory of its initdb")?;
    find_newest_binaries(&root).context("the PostgreSQL package holds no initdb")
}

fn build_tool_command(binaries: &Path, tool: &str) -> Command {
    let mut command = Command::new(binaries.join(tool));
    // Unpacked packages keep their libraries under ROOT, beside ROOT/usr/lib/postgresql/N/bin.
    if let Some(root) = binaries.ancestors().nth(5).filter(|root| root.join(".complete").exists()) {
        command.env("LD_LIBRARY_PATH", install::get_library_directory(root));
    }
    command
}

fn run_psql(binaries: &Path, url: &str, sql: &str) -> Result<String> {
    let stdout = run_command(build_tool_command(binaries, "psql").args(["-XAtqw", "-d", url, "-c", sql]))?;
    Ok(stdout.trim().to_owned())
}

pub(super) fn create_database(binaries: &Path, server: &str) -> Result<String> {
    let name = format!("outbox_{:012x}", rand::random::<u64>() >> 16);
    run_psql(binaries, server, &format!("CREATE DATABASE {name}"))?;
    let mut url = url::Url::parse(server)?;
    url.set_path(&name);
    Ok(url.into())
}

impl Postgres {
    /// Starts a new cluster with extra settings.
    pub fn new(extra: &[(&str, &str)]) -> Result<Self> {
        Self::with(PostgresOptions { settings: build_settings(extra), ..Default::default() })
    }

    pub fn with(options: PostgresOptions) -> Result<Self> {
        let binaries = options.binaries.map_or_else(find_binaries, Ok)?;
        let mut server = Self::allocate(binaries, options.password.map(str::to_owned))?;
        let mut initdb = server.build_command("initdb")?;
        initdb.args(["-D", "data", "-U", "postgres", "-E", "UTF8", "--locale=C", "--no-sync"]);
        match options.password {
            Some(password) => initdb
                .args(["-A", "scram-sha-256", "--pwfile"])
                .arg(server.write_secret_file("password", password.as_bytes())?),
            None => initdb.args(["-A", "trust"]),
        };
        run_command(&mut initdb)?;
        let mut settings = build_settings(DEFAULT_SETTINGS);
        if let Some(certificates) = options.tls {
            server.write_secret_file("data/server.pem", &certificates.read_identity_pem()?)?;
            settings.extend(build_settings(&[
                ("ssl", "on"),
                ("ssl_cert_file", "server.pem"),
                ("ssl_key_file", "server.pem"),
            ]));
        }
        settings.extend(options.settings);
        let lines: String =
            settings.iter().map(|(name, value)| format!("{name} = '{}'\n", value.replace('\'', "''"))).collect();
        let file = server.data_directory().join("postgresql.conf");
        fs::write(&file, fs::read_to_string(&file)? + &lines)?;
        server.start()?;
        Ok(server)
    }

    fn allocate(binaries: PathBuf, password: Option<String>) -> Result<Self> {
        let directory = TempDirectory::new("postgres")?;
        chown_to_unprivileged_user(directory.path())?;
        Ok(Self { process: None, directory, binaries, port: find_free_port()?, password })
    }

    fn write_secret_file(&self, name: &str, content: &[u8]) -> Result<PathBuf> {
        let path = self.directory.write(name, content)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;
        chown_to_unprivileged_user(&path)?;
        Ok(path)
    }

    /// Starts it again, on the same port, and waits until it accepts connections.
    pub fn start(&mut self) -> Result<()> {
        ensure!(self.process.is_none(), "PostgreSQL is already running");
        let mut command = self.build_command("postgres")?;
        command.args(["-D", "data", "-p", &self.port.to_string()]);
        let mut process = Process::spawn(&mut command, self.directory.join("log"), Signal::SIGQUIT)?;
        process.wait_for_readiness("PostgreSQL", || self.run_sql("SELECT").is_ok())?;
        self.process = Some(process);
        Ok(())
    }

    /// A fast shutdown.
    pub fn stop(&mut self) -> Result<()> {
        self.process.take().map_or(Ok(()), |mut process| process.stop_with_signal(Signal::SIGINT).map(drop))
    }

    /// An immediate shutdown: the next [`start`](Self::start) goes through crash recovery.
    pub fn crash(&mut self) {
        self.process = None;
    }

    /// Kills one backend with SIGKILL and waits for the recovery, which the postmaster survives.
    pub fn crash_backend(&self) -> Result<()> {
        let find_pid_sql = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'checkpointer'";
        let killed_pid = self.run_sql(find_pid_sql)?;
        nix::sys::signal::kill(Pid::from_raw(killed_pid.parse()?), Signal::SIGKILL)?;
        let has_recovered = || Ok(self.run_sql(find_pid_sql).is_ok_and(|pid| !pid.is_empty() && pid != killed_pid));
        wait_until_blocking("crash recovery", SERVER_TIMEOUT, has_recovered).map(drop)
    }

    /// Starts a streaming standby, whose `application_name` is `standby`.
    pub fn start_standby(&self) -> Result<Self> {
        let mut standby = Self::allocate(self.binaries.clone(), self.password.clone())?;
        let source = format!("{}?application_name=standby", self.url("postgres"));
        run_command(standby.build_command("pg_basebackup")?.args([
            "-D",
            "data",
            "-R",
            "-c",
            "fast",
            "--no-sync",
            "-d",
            &source,
        ]))?;
        standby.start()?;
        Ok(standby)
    }

    pub fn promote(&self) -> Result<()> {
        ensure!(self.run_sql("SELECT pg_promote()")? == "t", "the standby was not promoted in time");
        Ok(())
    }

    /// Creates an empty database and returns its URL.
    pub fn create_database(&self) -> Result<String> {
        create_database(&self.binaries, &self.url("postgres"))
    }

    /// Runs SQL in the database `postgres` and returns the rows as text.
    pub fn run_sql(&self, sql: &str) -> Result<String> {
        run_psql(&self.binaries, &self.url("postgres"), sql)
    }

    pub fn url(&self, database: &str) -> String {
        let password: String = self
            .password
            .iter()
            .flat_map(|password| {
                std::iter::once(":".to_owned()).chain(
                    url::form_urlencoded::byte_serialize(password.as_bytes()).map(|part| part.replace('+', "%20")),
                )
            })
            .collect();
        format!("postgres://postgres{password}@127.0.0.1:{}/{database}", self.port)
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// The path of a program such as `pg_dump`.
    pub fn get_tool_path(&self, name: &str) -> PathBuf {
        self.binaries.join(name)
    }

    /// A program such as `pg_upgrade`, run by the cluster's owner in a directory that it may write to.
    pub fn build_command(&self, tool: &str) -> Result<Command> {
        let mut command = build_tool_command(&self.binaries, tool);
        drop_privileges(&mut command, self.directory.path())?;
        Ok(command)
    }

    pub fn data_directory(&self) -> PathBuf {
        self.directory.join("data")
    }

    pub fn read_log(&self) -> String {
        fs::read_to_string(self.directory.join("log")).unwrap_or_default()
    }
}
