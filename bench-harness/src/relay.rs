//! Drives the real `outbox-relay` binary.

use crate::http;
use crate::process::{self, Process, Signal, TempDirectory, find_free_port};
use anyhow::{Context, Result, ensure};
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Output};
use std::time::Duration;

/// A binary, with the databases and the environment that all its commands get.
#[derive(Clone)]
pub struct RelayCommand {
    binary: PathBuf,
    databases: Vec<String>,
    environment: Vec<(String, String)>,
}

impl RelayCommand {
    pub fn new(binary: impl Into<PathBuf>) -> Self {
        Self { binary: binary.into(), databases: Vec::new(), environment: Vec::new() }
    }

    /// Adds a shard.
    pub fn database(mut self, url: &str) -> Self {
        self.databases.push(url.to_owned());
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.environment.push((name.to_owned(), value.to_owned()));
        self
    }

    /// Builds a command that inherits none of the relay's settings from this process's environment.
    pub fn build_command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.binary);
        for (name, _) in std::env::vars_os() {
            if name == "DATABASE_URL" || name.to_string_lossy().starts_with("OUTBOX_") {
                command.env_remove(name);
            }
        }
        command.args(arguments).envs(self.environment.iter().cloned());
        command.args(self.databases.iter().flat_map(|url| ["--database-url", url]));
        command
    }

    /// Runs a command that must succeed, and returns its stdout.
    pub fn run(&self, arguments: &[&str]) -> Result<String> {
        process::run_command(&mut self.build_command(arguments))
    }

    /// Runs a command that may fail.
    pub fn output(&self, arguments: &[&str]) -> Result<Output> {
        Ok(self.build_command(arguments).output()?)
    }

    /// Starts `run` with these arguments and a free `--http` port, without waiting for it.
    pub fn spawn(&self, arguments: &[&str]) -> Result<Relay> {
        let (directory, port) = (TempDirectory::new("relay")?, find_free_port()?);
        let mut command = self.build_command(&["run", "--http", &format!("127.0.0.1:{port}")]);
        let process = Process::spawn(command.args(arguments), directory.join("log"), Signal::SIGKILL)?;
        Ok(Relay { process, _directory: directory, port })
    }

    /// As [`spawn`](Self::spawn), and waits until it is ready.
    pub fn start(&self, arguments: &[&str]) -> Result<Relay> {
        let mut relay = self.spawn(arguments)?;
        let port = relay.port;
        relay.process.wait_for_readiness("the relay", || {
            matches!(http::send_request(port, "GET", "/readyz", ""), Ok((200, _)))
        })?;
        Ok(relay)
    }
}

/// A running relay. Dropping it kills it.
pub struct Relay {
    pub process: Process,
    _directory: TempDirectory,
    /// Its `--http` port.
    pub port: u16,
}

impl Relay {
    pub fn pid(&self) -> i32 {
        self.process.pid()
    }

    /// Its standard output and error so far.
    pub fn read_log(&self) -> String {
        self.process.read_log()
    }

    /// Sends SIGTERM and waits for the exit.
    pub fn terminate(&mut self, timeout: Duration) -> Result<ExitStatus> {
        self.process.send_signal(Signal::SIGTERM)?;
        self.process.wait_for_exit(timeout)
    }

    pub fn kill(&mut self) -> Result<()> {
        self.process.stop_with_signal(Signal::SIGKILL).map(drop)
    }

    /// Sends SIGSTOP.
    pub fn suspend_process(&mut self) -> Result<()> {
        self.process.send_signal(Signal::SIGSTOP)
    }

    /// Sends SIGCONT.
    pub fn resume_process(&mut self) -> Result<()> {
        self.process.send_signal(Signal::SIGCONT)
    }

    /// The status and body of a page such as `/readyz`.
    pub fn http_get(&self, path: &str) -> Result<(u16, String)> {
        http::send_request(self.port, "GET", path, "")
    }

    /// The sum of a metric over all its labels. Fails if the relay exports no sample of it.
    pub fn get_metric(&self, name: &str) -> Result<f64> {
        let (status, page) = self.http_get("/metrics")?;
        ensure!(status == 200, "GET /metrics failed: status={status}");
        sum_samples(&page, name)
    }
}

fn sum_samples(page: &str, name: &str) -> Result<f64> {
    let samples = page.lines().filter(|line| line.strip_prefix(name).is_some_and(|rest| rest.starts_with(['{', ' '])));
    let values = samples.map(|line| {
        let value = line.rsplit(' ').next().unwrap_or_default();
        value.parse::<f64>().with_context(|| format!("invalid metric sample: {line}"))
    });
    values.reduce(|sum, value| Ok(sum? + value?)).with_context(|| format!("metric is not exported: name={name}"))?
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: &str = "# TYPE leases gauge\nleases{shard=\"a\"} 2\nleases{shard=\"b\"} 3\nleases_max 9\nerrors 0\n";

    #[test]
    fn samples_are_summed_over_labels() -> Result<()> {
        assert_eq!((sum_samples(PAGE, "leases")?, sum_samples(PAGE, "errors")?), (5.0, 0.0));
        Ok(())
    }

    #[test]
    fn an_absent_metric_is_an_error() {
        assert_eq!(sum_samples(PAGE, "lease").unwrap_err().to_string(), "metric is not exported: name=lease");
    }
}
