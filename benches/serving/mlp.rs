//! A model of four dense layers, with 16 MiB of weights that differ in each version. Its results
//! follow from arithmetic.

use std::fmt::Write;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use tensorcast::{Call, Code, Error, Function, Model, Outputs, Result, Runtime, Tensor};

const WIDTH: usize = 1024;
const LAYERS: u32 = 4;

/// It multiplies the mean of a row by `version`.
pub async fn load(runtime: &Runtime, version: u32) -> super::Result<Model> {
    let mut graph = format!(
        r#"node {{ name: "h0" op: "Placeholder" attr {{ key: "dtype" value {{ type: DT_FLOAT }} }}
            attr {{ key: "shape" value {{ shape {{ dim {{ size: -1 }} dim {{ size: {WIDTH} }} }} }} }} }}"#
    );
    // The product of these is `version`, and no two layers or versions have the same one.
    let version = f64::from(version);
    let [a, b, c] = [0.001, 0.002, 0.003].map(|offset| version + offset);
    for (layer, factor) in (1..=LAYERS).zip([a, b, c, version / (a * b * c)]) {
        let (before, weight) = (layer - 1, factor / WIDTH as f64);
        write!(
            graph,
            r#"node {{ name: "w{layer}" op: "Const" attr {{ key: "value" value {{ tensor {{ dtype: DT_FLOAT
                tensor_shape {{ dim {{ size: {WIDTH} }} dim {{ size: {WIDTH} }} }} float_val: {weight} }} }} }} }}
            node {{ name: "m{layer}" op: "MatMul" input: ["h{before}", "w{layer}"] }}
            node {{ name: "h{layer}" op: "Relu" input: "m{layer}" }}"#
        )?;
    }
    let file = tempfile::Builder::new().suffix(".pbtxt").tempfile()?;
    std::fs::write(&file, graph)?;
    Ok(runtime.load(&file).name("mlp").await?)
}

/// A call of one row that is unlike those of the calls around it, and that row's mean.
pub fn call(function: &Function) -> (Call, f32) {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    let mean = 1.03f32.powi((CALLS.fetch_add(1, Relaxed) % 499) as i32);
    let row = Tensor::from_vec([1, WIDTH], vec![mean; WIDTH]).expect("the sizes agree");
    (function.call_positional([row]), mean)
}

/// Fails unless one of these versions gives this result for that row.
pub fn check(outputs: &Outputs, mean: f32, versions: [u32; 2]) -> Result<()> {
    let version = outputs[0].as_slice::<f32>()?[WIDTH - 1] / mean;
    let is_near = |wanted: u32| (version / wanted as f32 - 1.0).abs() < 5e-4;
    match (versions[0]..=versions[1]).any(is_near) {
        true => Ok(()),
        false => Err(Error::new(
            Code::Internal,
            format!("a result fits version {version}, not {versions:?}"),
        )),
    }
}

/// A call of the first version.
pub fn checked_call(function: &Function) -> impl Future<Output = Result<()>> + use<> {
    let (call, mean) = call(function);
    async move { check(&call.await?, mean, [1, 1]) }
}
