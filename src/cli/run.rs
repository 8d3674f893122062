//! `tensorcast run`.

use clap::Args;
use tensorcast::{Result, Tensor};

use crate::files::OutputFile;
use crate::json;
use crate::options::{CallOptions, RuntimeOptions};

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    call: CallOptions,
    /// Write the results to this .npz, .npy or .json file instead of printing them
    #[arg(long, value_name = "FILE", value_parser = OutputFile::parse)]
    outputs: Option<OutputFile>,
    /// Print the results in full, as JSON
    #[arg(long, conflicts_with = "outputs")]
    json: bool,
    #[command(flatten)]
    runtime: RuntimeOptions,
}

impl Run {
    pub async fn execute(self) -> Result<String> {
        let runtime = self.runtime.start().await?;
        let outputs = self.call.prepare(&runtime).await?.call().await?;
        let show = |(name, tensor): (&str, &Tensor)| {
            format!("{}: {} {:?}\n{tensor}\n", name.escape_debug(), tensor.dtype(), tensor.shape())
        };
        match self.outputs {
            Some(file) => file.write(&outputs).map(|()| String::new()),
            None if self.json => Ok(format!("{}\n", json::from_outputs(&outputs)?)),
            None => Ok(outputs.iter().map(show).collect()),
        }
    }
}
