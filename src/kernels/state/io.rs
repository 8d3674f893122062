//! Ops that reach outside the graph: printing, the clock, and the model's own assets.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{SystemTime, UNIX_EPOCH};

use crate::error::{Result, bail, ensure, error};
use crate::files::Assets;
use crate::graph::{Node, RowRule};
use crate::kernels::base::{ANY, Context, Outputs, Registry, kernel, kernel_with_outputs};
use crate::kernels::simd::Denormals;
use crate::tensor::{DType, Tensor};

pub fn register(ops: &mut Registry) {
    ops.add("Print", 1..=ANY, |setup| {
        let (name, message) = (setup.node.name.clone(), setup.get_or("message", "")?.to_owned());
        let shown = usize::try_from(setup.get_or("summarize", 3i64)?).unwrap_or(usize::MAX);
        let left = AtomicU64::new(setup.get_or("first_n", -1i64)?.try_into().unwrap_or(u64::MAX));
        kernel(move |args, cx| {
            let data = || args.iter().skip(1);
            cx.spend(data().map(|it| 100 * it.len().min(shown)).fold(0, usize::saturating_add))?;
            let count = |left: u64| left.checked_sub(1).filter(|_| !cx.is_dry_run());
            if left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, count).is_ok() {
                let text = || data().fold(message.clone(), |all, it| all + &excerpt(it, shown));
                print(cx, &name, &text);
            }
            Ok(args.take(0))
        })
    })
    .reads_state()
    .with_effects()
    .keeps_rows_apart(RowRule::Print);
    ops.add("PrintV2", 1, |setup| {
        let name = setup.node.name.clone();
        kernel_with_outputs(move |args, cx| {
            let text = only_string(&args[0])?;
            cx.spend(text.len())?;
            print(cx, &name, &|| String::from_utf8_lossy(text).into_owned());
            Ok(Outputs::new())
        })
    })
    // Every stream is the log, so that a model cannot write to a file.
    .hints(&["output_stream", "end"])
    .outputs(&[])
    .with_effects()
    .keeps_rows_apart(RowRule::Print);
    ops.add_plain("Timestamp", 0, |_, cx| {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        cx.collect(&[], [now.as_secs_f64()])
    })
    .nondeterministic();
    ops.add("ReadFile", 1, |setup| {
        let Ok(assets) = setup.get::<&Tensor>(Node::ASSETS).cloned() else {
            bail!(Unimplemented, "only a loaded model can read files")
        };
        kernel(move |args, cx| {
            let assets = assets.opaque::<Assets>();
            let assets = assets.ok_or_else(|| error!(Internal, "the node has no assets"))?;
            let file = assets.get(only_string(&args[0])?)?;
            // Even a small file may be slow to arrive, so it is never read in a handler.
            cx.may_block()?;
            cx.afford(file.len as usize)?;
            cx.collect(&[], [file.read_all()?])
        })
    })
    .reads_assets();
}

fn only_string(tensor: &Tensor) -> Result<&[u8]> {
    ensure!(tensor.rank() == 0, "expected one string, got {}", tensor.summary());
    Ok(&tensor.as_slice::<Vec<u8>>()?[0])
}

/// A string as it is, or the first `shown` elements of any other tensor.
pub fn excerpt(data: &Tensor, shown: usize) -> String {
    match data.dtype() {
        DType::String if data.rank() == 0 => {
            String::from_utf8_lossy(&data.words::<Vec<u8>>()[0]).into_owned()
        }
        _ if data.len() <= shown => data.to_string(),
        _ => format!("{}...", data.view(0, &[shown]).unwrap_or_default()),
    }
}

fn print(cx: &Context, node: &str, text: &dyn Fn() -> String) {
    if !cx.is_dry_run() {
        // A subscriber is the user's code.
        let _denormals = Denormals::KEPT.enter();
        tracing::info!(target: "tensorcast::print", node, text = text());
    }
}
