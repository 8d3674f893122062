//! Generates text with the model that `export.py` writes. Each prompt is a call of its own.
//!
//! ```sh
//! cargo run --release --example generate -- t5 "translate English to German: Good morning."
//! ```

use futures::future::try_join_all;
use tensorcast::{Runtime, Tensor};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let folder = arguments.next().ok_or("usage: generate MODEL PROMPT...")?;
    let runtime = Runtime::builder().start().await?;
    let generate = runtime.load(folder).await?.default_signature()?;

    let reply = async |prompt: String| {
        generate.call([("prompt", Tensor::from_strings([1], [prompt])?)]).await
    };
    for outputs in try_join_all(arguments.map(reply)).await? {
        println!("{}", String::from_utf8_lossy(&outputs["reply"].as_slice::<Vec<u8>>()?[0]));
    }
    Ok(())
}
