//! The flags that reach workers.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Args;
use tensorcast::{Code, Credentials, Result, Runtime};
use tokio::time::sleep;

const REDIAL: Duration = Duration::from_millis(100);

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
    /// Wait this long for the workers that are down; serve then starts without them, and dials on
    #[arg(long, value_name = "TIME", default_value = "0s", value_parser = humantime::parse_duration)]
    wait_for_workers: Duration,
}

impl RemoteOptions {
    pub fn credentials(&self) -> Result<Credentials> {
        let credentials = match &self.token_file {
            Some(path) => Credentials::new().token_file(path)?,
            None => Credentials::from_environment()?,
        };
        self.tls_ca.iter().try_fold(credentials, Credentials::trust)
    }

    pub async fn connect(&self, runtime: &Runtime, can_do_without: bool) -> Result<()> {
        let start = Instant::now();
        for address in &self.connect {
            loop {
                let connect = runtime
                    .connect(address)
                    .credentials(self.credentials()?)
                    .patience(self.patience);
                let is_last_try = start.elapsed() >= self.wait_for_workers;
                match if is_last_try && can_do_without { connect.keep_dialling() } else { connect }
                    .await
                {
                    Err(error) if error.code() == Code::Unavailable && !is_last_try => {
                        sleep(REDIAL).await
                    }
                    outcome => break outcome.map(drop)?,
                }
            }
        }
        Ok(())
    }
}
