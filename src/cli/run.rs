//! `tensorcast run`.

use std::io::Write;
use std::path::PathBuf;

use clap::Args;
use tensorcast::{Placement, Result, Tensor, json};

use crate::choice::CallOptions;
use crate::expect::ExpectOptions;
use crate::files::{OutputFile, print, write_reply, write_text};
use crate::options::RuntimeOptions;
use crate::trace;

#[derive(Args)]
pub struct RunCommand {
    #[command(flatten)]
    call: CallOptions,
    /// Write the results to this .npz, .npy or .json file instead of printing them
    #[arg(long, value_name = "FILE", value_parser = OutputFile::parse)]
    outputs: Option<OutputFile>,
    /// Print the results in full, as JSON
    #[arg(long, conflicts_with = "outputs")]
    json: bool,
    #[command(flatten)]
    expect: ExpectOptions,
    /// After the call, save the variables as a checkpoint with this prefix
    #[arg(long, value_name = "PREFIX")]
    save_checkpoint: Option<PathBuf>,
    /// Write to this file, as JSON, how many nodes of each op each device runs
    #[arg(long, value_name = "FILE")]
    log_placement: Option<PathBuf>,
    /// Write a Chrome trace of the call to this file, for Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    #[command(flatten)]
    runtime: RuntimeOptions,
}

fn op_counts(placement: &Placement) -> serde_json::Value {
    let devices = placement.op_counts().into_iter();
    devices
        .map(|(device, counts)| (device.to_string(), serde_json::Value::from_iter(counts)))
        .collect()
}

impl RunCommand {
    pub async fn execute(self) -> Result<String> {
        let runtime = self.runtime.start().await?;
        let request = self.call.prepare(&runtime, self.runtime.auto_place).await?;
        let expected = self.expect.read(request.function.info())?;
        if let Some(path) = &self.log_placement {
            let counts = op_counts(&request.function.placement().await?);
            write_text(path, &format!("{counts}\n"))?;
        }
        let outputs = match &self.trace {
            Some(path) => trace::call_and_write(&request, path).await?,
            None => request.call().await?,
        };
        runtime.save_state().await?;
        if let Some(prefix) = self.save_checkpoint {
            request.variables.save(prefix).await?;
        }
        if let Some(expected) = expected {
            self.outputs.iter().try_for_each(|file| file.write(&outputs))?;
            let (report, failure) = self.expect.compare(&outputs, &expected)?;
            print(|stdout| stdout.write_all(report.as_bytes()))?;
            return failure.map_or(Ok(String::new()), Err);
        }
        let show = |(name, tensor): (&str, &Tensor)| {
            format!("{}: {} {:?}\n{tensor}\n", name.escape_debug(), tensor.dtype(), tensor.shape())
        };
        match self.outputs {
            Some(file) => file.write(&outputs).map(|()| String::new()),
            None if self.json => {
                let reply = json::Reply::new(outputs.iter())?;
                print(|stdout| write_reply(stdout, &reply)).map(|()| String::new())
            }
            None => Ok(outputs.iter().map(show).collect()),
        }
    }
}
