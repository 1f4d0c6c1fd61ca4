use crate::process::{TempDirectory, run_command};
use anyhow::Result;
use std::path::PathBuf;
use std::process::Command;

/// A temporary certificate authority, and a server certificate from it for `localhost` and 127.0.0.1, as PEM files.
pub struct Certificates {
    directory: TempDirectory,
}

impl Certificates {
    pub fn generate() -> Result<Self> {
        let directory = TempDirectory::new("tls")?;
        directory.write("extensions", "subjectAltName=DNS:localhost,IP:127.0.0.1\nextendedKeyUsage=serverAuth\n")?;
        for arguments in [
            "req -x509 -newkey rsa:2048 -nodes -days 7 -subj /CN=outbox-test-ca -keyout ca.key -out ca.pem",
            "req -newkey rsa:2048 -nodes -subj /CN=localhost -keyout server.key -out server.csr",
            "x509 -req -in server.csr -CA ca.pem -CAkey ca.key -CAcreateserial -days 7 -extfile extensions -out server.pem",
        ] {
            run_command(Command::new("openssl").args(arguments.split(' ')).current_dir(directory.path()))?;
        }
        Ok(Self { directory })
    }

    /// The certificate for clients to trust.
    pub fn ca_path(&self) -> PathBuf {
        self.directory.join("ca.pem")
    }

    pub fn certificate_path(&self) -> PathBuf {
        self.directory.join("server.pem")
    }

    pub fn key_path(&self) -> PathBuf {
        self.directory.join("server.key")
    }

    /// The key and the certificate in one file, which is how the servers take them.
    pub(super) fn read_identity_pem(&self) -> Result<Vec<u8>> {
        Ok([std::fs::read(self.key_path())?, std::fs::read(self.certificate_path())?].concat())
    }
}
