//! `tensorcast serve` in another process, under load from this one. Every reply is checked.
//!
//! ```sh
//! cargo bench --bench server                         # the first two
//! cargo bench --bench server -- overhead
//! cargo bench --bench server -- rollout
//! cargo bench --bench server -- padding MODEL        # a folder that make_token_models.py wrote
//! cargo bench --bench server -- overload [SECONDS]   # 600 by default
//! ```

mod client;
mod overhead;
mod overload;
mod padding;
mod rollout;
mod shop;
mod wire;

use tensorcast::bench::Report;
use tensorcast::{Code, Error};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

fn ensure(is_right: bool, reply: impl std::fmt::Debug) -> tensorcast::Result<()> {
    is_right
        .then_some(())
        .ok_or_else(|| Error::new(Code::Internal, format!("a wrong reply: {reply:?}")))
}

/// Fails if any call did.
fn ensure_no_failure(report: Report) -> Result<Report> {
    let failure = report.failures().next().map(|(error, _)| error.clone());
    failure.map_or(Ok(report), |error| Err(error.into()))
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result {
    let arguments = Vec::from_iter(std::env::args().skip(1).filter(|it| it != "--bench"));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        [] => {
            overhead::run().await?;
            rollout::run().await
        }
        ["overhead"] => overhead::run().await,
        ["echo"] => overhead::echo(),
        ["rollout"] => rollout::run().await,
        ["padding", model] => padding::run(model).await,
        ["overload"] => overload::run(600).await,
        ["overload", seconds] => overload::run(seconds.parse()?).await,
        _ => Err("expected overhead, rollout, padding MODEL or overload [SECONDS]".into()),
    }
}
