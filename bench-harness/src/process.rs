//! Child processes and directories that never outlive this process, however it ends.

use crate::wait::wait_until_blocking;
use anyhow::{Context, Result, bail, ensure};
pub use nix::sys::signal::Signal;
use nix::sys::signal::{kill, killpg};
use nix::unistd::Pid;
use std::ffi::OsStr;
use std::fs;
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

/// How long a server may take to start or stop on a busy machine.
pub(crate) const SERVER_TIMEOUT: Duration = Duration::from_secs(120);

/// A shell that runs a script when its stdin closes, which the kernel does when this process exits.
/// Destructors do not run for statics or on SIGKILL, and a parent-death signal fires when the spawning thread exits.
struct Watchdog(Child);

impl Watchdog {
    fn spawn(script: &str, argument: impl AsRef<OsStr>) -> Result<Self> {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("read _ || {{ {script}; }}"), "outbox-watchdog"]).arg(argument);
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(Self(shell.process_group(0).spawn().context("starting sh")?))
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if let Some(mut input) = self.0.stdin.take() {
            let _ = input.write_all(b"\n");
        }
        let _ = self.0.wait();
    }
}

/// A temporary directory.
pub struct TempDirectory {
    directory: tempfile::TempDir,
    _watchdog: Watchdog,
}

impl TempDirectory {
    pub fn new(name: &str) -> Result<Self> {
        let directory = tempfile::Builder::new().prefix(&format!("outbox-{name}-")).tempdir()?;
        // A terminating server may still be writing there, hence the second attempt.
        let script = r#"sleep 1; rm -rf -- "$1"; sleep 5; rm -rf -- "$1""#;
        Ok(Self { _watchdog: Watchdog::spawn(script, directory.path())?, directory })
    }

    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.path().join(name)
    }

    /// Writes a file and returns its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.join(name);
        fs::write(&path, content)?;
        Ok(path)
    }
}

/// A child in a process group of its own, with its output in a file. Dropping it terminates it.
pub struct Process {
    child: Child,
    log: PathBuf,
    termination_signal: Signal,
    watchdog: Option<Watchdog>,
}

impl Process {
    /// `termination_signal` is sent on drop, or when this process exits.
    pub fn spawn(command: &mut Command, log: PathBuf, termination_signal: Signal) -> Result<Self> {
        let file = fs::File::options().create(true).append(true).open(&log)?;
        command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file).process_group(0);
        let child = command.spawn().with_context(|| format!("starting {:?}", command.get_program()))?;
        let mut process = Self { child, log, termination_signal, watchdog: None };
        let script = format!(r#"kill -{} "-$1""#, termination_signal as i32);
        process.watchdog = Some(Watchdog::spawn(&script, process.pid().to_string())?);
        Ok(process)
    }

    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    /// Its standard output and error so far.
    pub fn read_log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// The end of the log, for error messages.
    pub fn read_log_tail(&self) -> String {
        let log = self.read_log();
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(30)..].join("\n")
    }

    /// The exit status, if it has exited.
    pub fn try_wait(&mut self) -> Result<Option<ExitStatus>> {
        let status = self.child.try_wait()?;
        if status.is_some() {
            // The id is free for reuse now, so nothing may signal it any more.
            self.watchdog = None;
        }
        Ok(status)
    }

    pub fn send_signal(&mut self, signal: Signal) -> Result<()> {
        if self.try_wait()?.is_none() {
            kill(Pid::from_raw(self.pid()), signal)?;
        }
        Ok(())
    }

    pub fn wait_for_exit(&mut self, timeout: Duration) -> Result<ExitStatus> {
        wait_until_blocking("a process to exit", timeout, || Ok(self.try_wait()?.is_some()))
            .with_context(|| self.read_log_tail())?;
        Ok(self.child.wait()?)
    }

    /// Sends a signal and waits for the exit.
    pub fn stop_with_signal(&mut self, signal: Signal) -> Result<ExitStatus> {
        self.send_signal(signal)?;
        self.wait_for_exit(SERVER_TIMEOUT)
    }

    /// Waits for `is_ready`, and fails with the end of the log if the process exits first.
    pub fn wait_for_readiness(&mut self, name: &str, mut is_ready: impl FnMut() -> bool) -> Result<()> {
        let result = wait_until_blocking(name, SERVER_TIMEOUT, || match self.try_wait()? {
            Some(status) => bail!("{name} exited with {status}"),
            None => Ok(is_ready()),
        });
        result.map(drop).with_context(|| format!("{name} did not start:\n{}", self.read_log_tail()))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Ok(None) = self.try_wait() {
            let _ = killpg(Pid::from_raw(self.pid()), self.termination_signal);
            let _ = self.child.wait();
        }
    }
}

/// Runs a command to completion and returns its stdout. An error includes stdout and stderr.
pub fn run_command(command: &mut Command) -> Result<String> {
    let program = command.get_program().to_string_lossy().into_owned();
    let output = command.stdin(Stdio::null()).output().with_context(|| format!("starting {program}"))?;
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program} exited with {}:\n{stdout}{stderr}", output.status);
    Ok(stdout.into_owned())
}

/// A loopback port that nothing listens on. It lies below the ephemeral range, so that no outgoing
/// connection takes it while its server restarts.
pub fn find_free_port() -> Result<u16> {
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| AtomicU32::new(rand::random::<u16>().into()));
    (0..1000)
        .map(|_| (10_000 + NEXT.fetch_add(1, Ordering::Relaxed) % 22_000) as u16)
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .context("no free loopback port")
}

pub(crate) fn is_listening(port: u16) -> bool {
    TcpStream::connect(("127.0.0.1", port)).is_ok()
}
