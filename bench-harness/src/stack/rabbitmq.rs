use super::certificates::Certificates;
use super::install;
use super::settings::{Settings, format_properties};
use crate::broker::Broker;
use crate::process::{Process, Signal, TempDirectory, find_free_port, is_listening, run_command};
use anyhow::{Context, Result, ensure};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

#[derive(Default)]
pub struct RabbitMqOptions<'a> {
    /// Extra lines of `rabbitmq.conf`, such as `max_message_size`.
    pub settings: Settings,
    /// Opens [`RabbitMq::secure_port`].
    pub tls: Option<&'a Certificates>,
}

/// One RabbitMQ node with a port mapper of its own. The user is `guest`, and so is the password.
pub struct RabbitMq {
    process: Option<Process>,
    _port_mapper: Process,
    directory: TempDirectory,
    scripts: PathBuf,
    environment: Vec<(&'static str, OsString)>,
    pub port: u16,
    pub secure_port: u16,
}

/// The directories of RabbitMQ's own scripts and of Erlang. The wrappers that packages put on the
/// PATH would use the system's node and files.
fn find_installation() -> Result<(PathBuf, PathBuf)> {
    let find_debian_layout = |root: &Path| {
        let mut versions = install::list_directory(root.join("usr/lib/rabbitmq/lib")).into_iter();
        let scripts = versions.find(|version| version.join("sbin/rabbitmq-server").exists())?.join("sbin");
        Some((scripts, root.join("usr/lib/erlang")))
    };
    if let Some(found) = find_debian_layout(Path::new("/")) {
        return Ok(found);
    }
    if let Some(prefix) = install::install_conda_packages("rabbitmq", &["rabbitmq-server"])? {
        return Ok((prefix.join("lib/rabbitmq/sbin"), prefix.join("lib/erlang")));
    }
    let root = install::unpack_debian_packages("rabbitmq", None, &["rabbitmq-server"])
        .context("put micromamba on the PATH to get RabbitMQ")?;
    let (scripts, erlang) = find_debian_layout(&root).context("the RabbitMQ package holds no server")?;
    // Debian's launcher names the path where the package would have been installed.
    let launcher = erlang.join("bin/erl");
    let script = std::fs::read_to_string(&launcher)?;
    let unpacked = erlang.to_string_lossy();
    if !script.contains(&*unpacked) {
        std::fs::write(&launcher, script.replace("/usr/lib/erlang", &unpacked))?;
    }
    Ok((scripts, erlang))
}

impl RabbitMq {
    pub fn new() -> Result<Self> {
        Self::with(RabbitMqOptions::default())
    }

    pub fn with(options: RabbitMqOptions) -> Result<Self> {
        let (scripts, erlang) = find_installation()?;
        let directory = TempDirectory::new("rabbitmq")?;
        let (port, secure_port, mapper_port) = (find_free_port()?, find_free_port()?, find_free_port()?);
        let mut configuration = format!("listeners.tcp.1=127.0.0.1:{port}\nlog.console=true\nlog.file=false\n");
        if let Some(certificates) = options.tls {
            let identity = directory.write("server.pem", certificates.read_identity_pem()?)?;
            configuration += &format!(
                "listeners.ssl.1=127.0.0.1:{secure_port}\nssl_options.certfile={0}\nssl_options.keyfile={0}\nssl_options.verify=verify_none\n",
                identity.display()
            );
        }
        configuration += &format_properties(&options.settings);
        let loopback =
            "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1} +sbwt none +sbwtdcpu none +sbwtdio none";
        let path = format!("{}:{}", erlang.join("bin").display(), std::env::var("PATH").unwrap_or_default());
        let environment = vec![
            ("PATH", path.into()),
            ("HOME", directory.path().into()),
            ("LC_ALL", "C.UTF-8".into()),
            ("ERL_EPMD_PORT", mapper_port.to_string().into()),
            ("ERL_FLAGS", loopback.into()),
            ("RABBITMQ_NODENAME", format!("outbox{port}@localhost").into()),
            ("RABBITMQ_DIST_PORT", find_free_port()?.to_string().into()),
            ("RABBITMQ_CONFIG_FILE", directory.write("rabbitmq.conf", configuration)?.into()),
            ("RABBITMQ_CONF_ENV_FILE", directory.write("environment", "")?.into()),
            ("RABBITMQ_ADVANCED_CONFIG_FILE", directory.write("advanced.config", "[].")?.into()),
            ("RABBITMQ_ENABLED_PLUGINS_FILE", directory.write("plugins", "[].")?.into()),
            ("RABBITMQ_MNESIA_BASE", directory.join("data").into()),
            ("RABBITMQ_LOG_BASE", directory.join("logs").into()),
        ];
        let epmd =
            install::list_directory(&erlang).into_iter().map(|entry| entry.join("bin/epmd")).find(|path| path.exists());
        let mut mapper = Command::new(epmd.context("Erlang's epmd is missing")?);
        mapper.args(["-address", "127.0.0.1", "-port", &mapper_port.to_string()]);
        let mut mapper = Process::spawn(&mut mapper, directory.join("epmd.log"), Signal::SIGKILL)?;
        mapper.wait_for_readiness("epmd", || is_listening(mapper_port))?;
        let mut server =
            Self { process: None, _port_mapper: mapper, directory, scripts, environment, port, secure_port };
        server.start()?;
        Ok(server)
    }

    fn build_command(&self, script: &str) -> Command {
        let mut command = Command::new(self.scripts.join(script));
        command.envs(self.environment.iter().cloned()).current_dir(self.directory.path());
        command
    }

    /// Starts it again, on the same ports, and waits until it serves.
    pub fn start(&mut self) -> Result<()> {
        ensure!(self.process.is_none(), "RabbitMQ is already running");
        let log = self.directory.write("log", "")?;
        let mut process = Process::spawn(&mut self.build_command("rabbitmq-server"), log.clone(), Signal::SIGKILL)?;
        process.wait_for_readiness("RabbitMQ", || {
            std::fs::read_to_string(&log).is_ok_and(|log| log.contains("Server startup complete"))
        })?;
        self.process = Some(process);
        Ok(())
    }

    /// A clean shutdown.
    pub fn stop(&mut self) -> Result<()> {
        self.process.take().map_or(Ok(()), |mut process| process.stop_with_signal(Signal::SIGTERM).map(drop))
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Runs `rabbitmqctl` and returns its stdout.
    pub fn run_rabbitmqctl(&self, arguments: &[&str]) -> Result<String> {
        run_command(self.build_command("rabbitmqctl").args(arguments))
    }

    pub fn url(&self) -> String {
        format!("amqp://guest:guest@127.0.0.1:{}/%2f", self.port)
    }

    pub fn broker(&self) -> Broker {
        Broker::RabbitMq(self.url())
    }
}
