//! A binary GraphDef or SavedModel, loaded and then called with zeros.
#![no_main]

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use futures::executor::block_on;
use tensorcast::{Result, Runtime, Tensor, TensorSpec};
use tensorcast_fuzz::{in_fuzz, scratch};

/// An input's first byte picks the variables and assets of one of these, or else a frozen graph.
const MODELS: [&str; 5] = ["classic", "learner", "sharded", "split", "toolbox"];

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    block_on(Runtime::builder().cpus(2).threads(1).memory_limit(64 << 20).start()).unwrap()
});

/// Where to write the graph, for each value of the first byte.
static FILES: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let root = scratch();
    let beside_its_files = |model: &str| {
        std::fs::create_dir(root.join(model)).unwrap();
        for part in ["variables", "assets"].map(|part| format!("{model}/{part}")) {
            let original = in_fuzz(&format!("../tests/fixtures/models/{part}"));
            std::os::unix::fs::symlink(original, root.join(part)).unwrap();
        }
        root.join(model).join("saved_model.pb")
    };
    MODELS.map(beside_its_files).into_iter().chain([root.join("graph.pb")]).collect()
});

fn zeros(spec: &TensorSpec) -> Option<Tensor> {
    let dims = spec.shape().dims().unwrap_or(&[None]).iter();
    Tensor::zeros(spec.dtype()?, Vec::from_iter(dims.map(|dim| dim.unwrap_or(2).min(16)))).ok()
}

async fn run(runtime: &Runtime, path: &Path) -> Result<()> {
    let model = runtime.load(path).await?;
    for info in model.info().signatures() {
        if let Ok(function) = model.signature(info.name()) {
            let call = function.call_positional(info.inputs().iter().map_while(zeros));
            let _ = call.timeout(Duration::from_millis(200)).await;
        }
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some((&choice, graph)) = input.split_first() {
        let file = &FILES[usize::from(choice).min(MODELS.len())];
        std::fs::write(file, graph).unwrap();
        let _ = block_on(run(&RUNTIME, file));
    }
});
