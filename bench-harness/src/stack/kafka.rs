use super::certificates::Certificates;
use super::install;
use super::settings::{Settings, format_properties};
use crate::broker::Broker;
use crate::process::{Process, Signal, TempDirectory, find_free_port, run_command};
use anyhow::{Result, ensure};
use std::process::Command;

#[derive(Default)]
pub struct KafkaOptions<'a> {
    /// Extra broker properties.
    pub settings: Settings,
    /// The port of a proxy, which [`Kafka::proxied_port`] then advertises as its own.
    pub advertised_port: Option<u16>,
    /// Opens [`Kafka::secure_port`]: SASL_SSL with PLAIN, SCRAM-SHA-256 and SCRAM-SHA-512.
    pub tls: Option<&'a Certificates>,
}

/// One KRaft broker that creates no topics by itself. Manage topics through [`Kafka::broker`].
pub struct Kafka {
    process: Option<Process>,
    directory: TempDirectory,
    pub port: u16,
    /// Where to point the proxy named in [`KafkaOptions::advertised_port`].
    pub proxied_port: u16,
    pub secure_port: u16,
}

fn build_kafka_command() -> Result<Command> {
    install::build_java_command("kafka", include_str!("../../../loadtest/stack/kafka.xml"))
}

impl Kafka {
    /// The SASL user.
    pub const USER: &str = "outbox";
    pub const PASSWORD: &str = "outbox-secret";

    pub fn new() -> Result<Self> {
        Self::with(KafkaOptions::default())
    }

    pub fn with(options: KafkaOptions) -> Result<Self> {
        let directory = TempDirectory::new("kafka")?;
        let mut kafka = Self {
            process: None,
            directory,
            port: find_free_port()?,
            proxied_port: find_free_port()?,
            secure_port: find_free_port()?,
        };
        let file = kafka.directory.write("server.properties", kafka.format_configuration(&options)?)?;
        let mut format = build_kafka_command()?;
        format
            .args([
                "-XX:TieredStopAtLevel=1",
                "kafka.tools.StorageTool",
                "format",
                "--standalone",
                "-t",
                "b3V0Ym94LXJlbGF5LWRldg",
                "-c",
            ])
            .arg(file);
        if options.tls.is_some() {
            for bits in [256, 512] {
                format.arg("--add-scram").arg(format!(
                    "SCRAM-SHA-{bits}=[name={},password={}]",
                    Self::USER,
                    Self::PASSWORD
                ));
            }
        }
        run_command(&mut format)?;
        kafka.start()?;
        Ok(kafka)
    }

    fn format_configuration(&self, options: &KafkaOptions) -> Result<String> {
        let controller = find_free_port()?;
        let mut listeners = vec![("PLAIN", self.port, self.port), ("CONTROLLER", controller, controller)];
        listeners.extend(options.advertised_port.map(|port| ("PROXIED", self.proxied_port, port)));
        let mut text = include_str!("../../../loadtest/stack/kafka.properties").to_owned();
        if let Some(certificates) = options.tls {
            listeners.push(("SECURE", self.secure_port, self.secure_port));
            let identity = self.directory.write("server.pem", certificates.read_identity_pem()?)?;
            text += &format!(
                "ssl.keystore.type=PEM\nssl.keystore.location={}\n\
                 listener.name.secure.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required user_{}=\"{}\";\n",
                identity.display(),
                Self::USER,
                Self::PASSWORD
            );
        }
        let (bound, advertised): (Vec<_>, Vec<_>) = listeners
            .iter()
            .map(|(name, bound, advertised)| {
                (format!("{name}://127.0.0.1:{bound}"), format!("{name}://127.0.0.1:{advertised}"))
            })
            .unzip();
        Ok(format!(
            "{text}log.dirs={}\nlisteners={}\nadvertised.listeners={}\ncontroller.quorum.bootstrap.servers=127.0.0.1:{controller}\n{}",
            self.directory.join("data").display(),
            bound.join(","),
            advertised.join(","),
            format_properties(&options.settings)
        ))
    }

    /// Starts it again, on the same ports, and waits until it serves.
    pub fn start(&mut self) -> Result<()> {
        ensure!(self.process.is_none(), "Kafka is already running");
        let log = self.directory.write("log", "")?;
        let mut command = build_kafka_command()?;
        command
            .args(["-Xms256m", "-Xmx1g", "-XX:+UseSerialGC", "kafka.Kafka"])
            .arg(self.directory.join("server.properties"));
        let mut process = Process::spawn(&mut command, log.clone(), Signal::SIGKILL)?;
        process.wait_for_readiness("Kafka", || {
            std::fs::read_to_string(&log).is_ok_and(|log| log.contains("Kafka Server started"))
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

    /// Sends a signal, such as SIGSTOP for a hung broker.
    pub fn send_signal(&mut self, signal: Signal) -> Result<()> {
        self.process.as_mut().map_or(Ok(()), |process| process.send_signal(signal))
    }

    pub fn bootstrap(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn broker(&self) -> Broker {
        Broker::Kafka(self.bootstrap())
    }
}
