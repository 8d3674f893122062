//! JAX exports, whose StableHLO modules are translated as they load.

use std::collections::{BTreeMap, HashMap};

use tensorcast::{Batching, Code, Function, Optimizer, Result, Runtime, Tensor};

use crate::support::*;

/// The inputs or the outputs of one call of a case.
fn part(all: &HashMap<String, Tensor>, prefix: &str, letter: char) -> BTreeMap<String, Tensor> {
    let own = all.iter().filter_map(|(key, value)| Some((key.strip_prefix(prefix)?, value)));
    own.filter(|(key, _)| key.starts_with(letter))
        .map(|(key, it)| (key.into(), it.clone()))
        .collect()
}

/// Makes each case's calls, which differ in their open sizes, and returns what went wrong.
pub async fn replay_on(runtime: &Runtime, devices: &str, optimizer: Optimizer) -> Vec<String> {
    let all = arrays(fixture("models/jax_cases.npz"));
    let load = runtime.load(fixture("models/jax_cases")).device(devices).optimizer(optimizer);
    let (model, mut failures) = (load.await.unwrap(), Vec::new());
    let names = Vec::from_iter(all.keys().filter_map(|key| key.strip_suffix(".is_batchable")));
    assert!(names.len() > 40);
    for (name, call) in names.into_iter().flat_map(|name| [(name, 0), (name, 1)]) {
        let prefix = format!("{name}.{call}.");
        match model.signature(name).unwrap().call(part(&all, &prefix, 'x')).await {
            Err(error) => failures.push(format!("{prefix} {error}")),
            Ok(outputs) => {
                failures.extend(part(&all, &prefix, 'y').iter().filter_map(|(key, want)| {
                    compare(&outputs[key.as_str()], want, 2e-5)
                        .err()
                        .map(|why| format!("{prefix}{key} {why}"))
                }))
            }
        }
    }
    failures
}

#[tokio::test]
async fn every_case_gives_tensorflows_answers() {
    for optimizer in [Optimizer::all(), Optimizer::none()] {
        let failures = replay_on(&runtime().await, "", optimizer).await;
        assert!(failures.is_empty(), "{} failures:\n{}", failures.len(), failures.join("\n"));
    }
}

#[tokio::test]
async fn the_cases_that_keep_their_rows_apart_are_proved_to() {
    let (runtime, all) = (runtime().await, arrays(fixture("models/jax_cases.npz")));
    let (model, mut failures) =
        (runtime.load(fixture("models/jax_cases")).await.unwrap(), Vec::new());
    let proved = all.iter().filter(|(_, flag)| **flag == Tensor::scalar(true));
    let names = proved.filter_map(|(key, _)| key.strip_suffix(".is_batchable"));
    for (name, is_batchable) in names.map(|name| (name, true)).chain([("across_rows", false)]) {
        let inputs = part(&all, &format!("{name}.1."), 'x');
        let outcome =
            async { model.signature(name)?.batched(Batching::up_to(8)).await?.call(inputs).await }
                .await;
        if outcome.is_ok() != is_batchable {
            failures.push(format!("{name}: {:?}", outcome.err()));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[tokio::test]
async fn a_scan_is_unrolled_over_layers_and_not_over_time() {
    let (runtime, all) = (runtime().await, arrays(fixture("models/jax_cases.npz")));
    for (name, is_loop) in [("layers", false), ("fixed_steps", true)] {
        let model = runtime.load(fixture("models/jax_cases")).signatures([name]).await.unwrap();
        let call = model.signature(name).unwrap().call(part(&all, &format!("{name}.0."), 'x'));
        let outputs = call.await.unwrap();
        assert_eq!(crate::functions::count_of(outputs.placement(), "While") > 0, is_loop, "{name}");
    }
}

async fn network(runtime: &Runtime, name: &str) -> Result<Function> {
    runtime.load(fixture("models/jax")).signatures([name]).await?.signature(name)
}

#[tokio::test]
async fn an_export_for_any_platform_runs() {
    let (runtime, case) = (runtime().await, arrays(fixture("models/jax.npz")));
    for name in ["static", "tpu_only", "polymorphic"] {
        let outputs =
            network(&runtime, name).await.unwrap().call([("x", case["x"].clone())]).await.unwrap();
        compare(&outputs["scores"], &case["scores"], 1e-6).unwrap();
        assert_eq!(outputs["best"], case["best"]);
    }
}

#[tokio::test]
async fn the_calls_of_another_platform_do_no_harm_beside_the_cpus() {
    let (runtime, case) = (runtime().await, arrays(fixture("models/jax.npz")));
    let function = network(&runtime, "cpu_or_cuda_call").await.unwrap();
    let outputs = function.call([("x", case["x"].clone())]).await.unwrap();
    compare(&outputs["scores"], &case["scores_after_calls"], 1e-5).unwrap();
}

#[tokio::test]
async fn inputs_of_other_shapes_are_refused() {
    let runtime = runtime().await;
    let call = async |name, shape: [usize; 2]| {
        let x = Tensor::zeros(tensorcast::DType::F32, shape)?;
        network(&runtime, name).await?.call([("x", x)]).await
    };
    // This signature takes any matrix, and its module only one shape.
    assert_fails(call("static", [1, 3]).await, Code::InvalidArgument, &["[2, 3]", "[1, 3]"]);
    let mentions = ["Expected value >= 1 for dimension variable 'rows'", "'rows' = 0 from"];
    assert_fails(call("polymorphic", [0, 3]).await, Code::InvalidArgument, &mentions);
}

#[tokio::test]
async fn a_variable_that_is_only_assigned_its_own_value_is_a_constant() {
    let model =
        runtime().await.load(fixture("models/jax")).signatures(["polymorphic"]).await.unwrap();
    assert_eq!(Vec::from_iter(model.info().variables().iter().map(|it| it.is_written())), [false]);
}

#[tokio::test]
async fn what_cannot_run_is_named() {
    let runtime = runtime().await;
    assert_fails(
        network(&runtime, "callback").await,
        Code::Unimplemented,
        &["a JAX export", "call_tf"],
    );
    let calls = ["cusolver_gesvdj_ffi", "cusolver_syevd_ffi", "only CUDA has"];
    assert_fails(network(&runtime, "cuda_call").await, Code::Unimplemented, &calls);
}
