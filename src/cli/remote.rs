//! The flags that reach workers.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use tensorcast::{Credentials, Result, Runtime};

#[derive(Args)]
#[command(next_help_heading = "Workers")]
pub struct RemoteOptions {
    /// A worker, repeatable; they become /job:worker/replica:0/task:0, task:1, ...
    #[arg(long, value_name = "HOST:PORT")]
    connect: Vec<String>,
    /// The file with the token that clients and workers share [default: $TENSORCAST_TOKEN, if set]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Reach workers over TLS, and trust these certificates (PEM)
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// Give a worker up once it has been silent this long
    #[arg(long, value_name = "TIME", default_value = "4s", value_parser = humantime::parse_duration)]
    patience: Duration,
}

impl RemoteOptions {
    pub fn credentials(&self) -> Result<Credentials> {
        let credentials = match &self.token_file {
            Some(path) => Credentials::new().token_file(path)?,
            None => Credentials::from_environment()?,
        };
        self.tls_ca.iter().try_fold(credentials, Credentials::trust)
    }

    pub async fn connect(&self, runtime: &Runtime) -> Result<()> {
        for address in &self.connect {
            runtime
                .connect(address)
                .credentials(self.credentials()?)
                .patience(self.patience)
                .await?;
        }
        Ok(())
    }
}
