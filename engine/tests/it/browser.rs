//! Headless Chromium, driven over its DevTools pipe. It exits when the pipe closes.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use outbox_bench::process::{TempDirectory, run_command};
use outbox_bench::stack::install;
use outbox_bench::wait::wait_until_blocking;
use serde_json::{Value, json};

use crate::fixture::TIMEOUT;

const FLAGS: &str = "--headless --remote-debugging-pipe --disable-gpu --disable-quic --disable-dev-shm-usage \
                     --no-first-run --disable-background-networking --disable-component-update --disable-sync";

pub struct Browser {
    child: Child,
    responses: BufReader<ChildStdout>,
    session: Option<Value>,
    profile: TempDirectory,
}

/// Builds a command that starts the installed Chromium, or a downloaded one.
fn build_chromium_command() -> Result<Command> {
    let mut shell = Command::new("sh");
    // Chromium reads requests from file descriptor 3, and writes responses to 4.
    shell.args(["-c", r#"exec "$0" "$@" 3<&0 4>&1 1>&2"#]);
    let is_on_path = |name: &&str| run_command(Command::new("sh").args(["-c", r#"command -v "$0""#, name])).is_ok();
    if let Some(name) = ["google-chrome", "chromium", "chromium-browser"].into_iter().find(is_on_path) {
        shell.arg(name);
    } else {
        let root =
            install::unpack_debian_packages("chromium", None, &["chromium"]).context("put chromium on the PATH")?;
        let libraries = install::get_library_directory(&root);
        let path = std::env::join_paths([libraries.join("pulseaudio"), libraries])?;
        shell.arg(root.join("usr/lib/chromium/chromium")).env("LD_LIBRARY_PATH", path);
    }
    Ok(shell)
}

impl Browser {
    pub fn open(url: &str) -> Result<Self> {
        let root = run_command(Command::new("id").arg("-u"))?.trim() == "0";
        let profile = TempDirectory::new("browser")?;
        let mut child = build_chromium_command()?
            .args(FLAGS.split(' ').chain(root.then_some("--no-sandbox")))
            .arg(format!("--user-data-dir={}", profile.path().display()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(std::fs::File::create(profile.join("log"))?)
            .spawn()?;
        let responses = BufReader::new(child.stdout.take().context("no pipe")?);
        let mut browser = Self { child, responses, session: None, profile };
        let page = browser.call("Target.createTarget", json!({ "url": "about:blank" }))?;
        let attached =
            browser.call("Target.attachToTarget", json!({ "targetId": page["targetId"], "flatten": true }))?;
        browser.session = Some(attached["sessionId"].clone());
        browser.call("Page.navigate", json!({ "url": url }))?;
        Ok(browser)
    }

    pub fn call(&mut self, method: &str, parameters: Value) -> Result<Value> {
        let mut request = json!({ "id": 1, "method": method, "params": parameters });
        if let Some(session) = &self.session {
            request["sessionId"] = session.clone();
        }
        write!(self.child.stdin.as_mut().context("no pipe")?, "{request}\0")?;
        loop {
            let mut message = Vec::new();
            self.responses.read_until(0, &mut message)?;
            if message.pop().is_none() {
                bail!("Chromium exited:\n{}", std::fs::read_to_string(self.profile.join("log"))?);
            }
            let mut response: Value = serde_json::from_slice(&message)?;
            if response["id"] == 1 {
                ensure!(response["error"].is_null(), "{method}: {}", response["error"]);
                return Ok(response["result"].take());
            }
        }
    }

    /// The value of a JavaScript expression in the page. An exception is an error.
    pub fn evaluate(&mut self, expression: &str) -> Result<Value> {
        let mut response = self.call("Runtime.evaluate", json!({ "expression": expression, "returnByValue": true }))?;
        ensure!(response["exceptionDetails"].is_null(), "{}", response["result"]["description"]);
        Ok(response["result"]["value"].take())
    }

    /// Waits until a JavaScript expression is true.
    pub fn wait_until(&mut self, expression: &str) -> Result<()> {
        let predicate = || Ok(self.evaluate(expression).is_ok_and(|value| value == true));
        let wait_result = wait_until_blocking(expression, TIMEOUT, predicate);
        wait_result.map(drop).with_context(|| format!("page text: {:?}", self.evaluate("document.body.innerText")))
    }

    /// Waits until the element that matches `selector` contains `text`.
    pub fn wait_for_text(&mut self, selector: &str, text: &str) -> Result<()> {
        self.wait_until(&format!("document.querySelector({}).textContent.includes({})", json!(selector), json!(text)))
    }

    pub fn wait_for_count(&mut self, selector: &str, count: usize) -> Result<()> {
        self.wait_until(&format!("document.querySelectorAll({}).length === {count}", json!(selector)))
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // `wait` closes stdin first, which makes Chromium exit.
        let _ = self.child.wait();
    }
}
