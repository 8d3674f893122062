//! Replays the cases that `make_ops.py` ran in TensorFlow.

use std::collections::HashMap;

use tensorcast::plan::{Cluster, DeviceProperties};
use tensorcast::{Code, Model, Optimizer, Outputs, Result, Runtime, Tensor};

use crate::support::{compare, fixture, run_alone, runtime};

struct Case {
    name: String,
    inputs: Vec<String>,
    outputs: Vec<String>,
    wanted: Vec<String>,
    /// `None` if TensorFlow refuses the inputs.
    atol: Option<f64>,
}

/// Those of every family, or of the ones that `OP_FAMILIES` lists.
fn cases() -> HashMap<String, Vec<Case>> {
    let (mut families, wanted) = (HashMap::<_, Vec<_>>::new(), std::env::var("OP_FAMILIES").ok());
    let files = std::fs::read_dir(fixture("ops")).unwrap().map(|file| file.unwrap().path());
    for file in files.filter(|file| file.extension().unwrap() == "txt") {
        let family = file.file_stem().unwrap().to_str().unwrap();
        if wanted.as_ref().is_none_or(|wanted| wanted.split(',').any(|wanted| wanted == family)) {
            families.insert(
                family.to_owned(),
                std::fs::read_to_string(&file).unwrap().lines().map(case).collect(),
            );
        }
    }
    families
}

fn case(line: &str) -> Case {
    let [name, inputs, outputs, atol] = line.split(' ').collect::<Vec<_>>()[..] else {
        panic!("{line}")
    };
    let names = |kind, count: &str| {
        (0..count.parse().unwrap()).map(|n: usize| format!("{name}/{kind}{n}")).collect()
    };
    let atol = atol.parse().ok();
    let wanted = if atol.is_some() { names("want", outputs) } else { Vec::new() };
    Case {
        name: name.to_owned(),
        inputs: names("in", inputs),
        outputs: names("out", outputs),
        wanted,
        atol,
    }
}

/// Runs some cases as one graph, feeding the first `fed` inputs of each. The rest are constants.
async fn run(model: &Model, cases: &[&Case], fed: usize, constants: &Outputs) -> Result<Outputs> {
    let feeds: Vec<_> = cases.iter().flat_map(|case| case.inputs.iter().take(fed)).collect();
    let function =
        model.subgraph(feeds.clone(), cases.iter().flat_map(|case| &case.outputs)).await?;
    function.call(feeds.into_iter().map(|name| (name, constants[name].clone()))).await
}

async fn failures(model: &Model, cases: &[Case]) -> Vec<String> {
    let stored = cases.iter().flat_map(|case| case.inputs.iter().chain(&case.wanted));
    let constants = model.subgraph([""; 0], stored).await.unwrap().call::<&str>([]).await.unwrap();
    let (valid, invalid): (Vec<_>, Vec<_>) = cases.iter().partition(|case| case.atol.is_some());
    let mut failures = Vec::new();
    // All fed tests the kernels, one fed tests packing and fusion, and none fed tests folding.
    for fed in [usize::MAX, 1, 0] {
        let together = run(model, &valid, fed, &constants).await;
        for case in &valid {
            let outputs = match &together {
                Ok(outputs) => Ok(outputs.clone()),
                Err(_) => run(model, &[case], fed, &constants).await,
            };
            let check = |outputs: Outputs| {
                let pairs = case.outputs.iter().zip(&case.wanted);
                let mut pairs = pairs
                    .map(|(got, want)| -> (&Tensor, &Tensor) { (&outputs[got], &constants[want]) });
                pairs.try_for_each(|(got, want)| compare(got, want, case.atol.unwrap()))
            };
            if let Err(problem) = outputs.map_err(|error| error.to_string()).and_then(check) {
                failures.push(format!(
                    "{} with {} fed: {problem}",
                    case.name,
                    fed.min(case.inputs.len())
                ));
            }
        }
        for case in &invalid {
            match run(model, &[case], fed, &constants).await {
                Err(error) if error.code() == Code::InvalidArgument => {}
                other => {
                    failures.push(format!("{} should be an invalid argument: {other:?}", case.name))
                }
            }
        }
    }
    failures
}

/// Every case that goes wrong on these devices.
pub async fn replay_on(runtime: &Runtime, devices: &str) -> Vec<String> {
    let mut all = Vec::new();
    for (family, cases) in cases() {
        let load = runtime.load(fixture(&format!("ops/{family}.pb"))).device(devices);
        // The answers are those of each op's own kernel.
        let model =
            load.optimizer(Optimizer::all().arithmetic(false)).no_signatures().await.unwrap();
        all.extend(
            failures(&model, &cases).await.into_iter().map(|failure| format!("{family} {failure}")),
        );
    }
    all
}

#[tokio::test]
#[ignore = "run once for each instruction set by the next test"]
async fn replay() {
    let all = replay_on(&runtime().await, "").await;
    assert!(all.is_empty(), "{} failures:\n{}", all.len(), all.join("\n"));
}

/// No op has a rule for its shapes, so this is what shows that rehearsing its kernel finds them.
#[tokio::test]
async fn a_plan_has_tensorflows_shapes_or_says_that_it_may_not() {
    let (runtime, cluster) =
        (runtime().await, Cluster::new().device("CPU:0", DeviceProperties::new("CPU")));
    let (mut wrong, mut doubted, mut total) = (Vec::new(), 0, 0);
    for (family, mut cases) in cases() {
        cases.retain(|case| case.atol.is_some());
        let model =
            runtime.load(fixture(&format!("ops/{family}.pb"))).no_signatures().await.unwrap();
        let stored = cases.iter().flat_map(|case| case.inputs.iter().chain(&case.wanted));
        let constants =
            model.subgraph([""; 0], stored).await.unwrap().call::<&str>([]).await.unwrap();
        let feeds: Vec<_> = cases.iter().flat_map(|case| case.inputs.iter().take(1)).collect();
        let function = model.subgraph(feeds.clone(), cases.iter().flat_map(|case| &case.outputs));
        let inputs = feeds.into_iter().map(|name| (name, constants[name].clone()));
        let plan =
            function.await.unwrap().plan().inputs(inputs).cluster(cluster.clone()).await.unwrap();
        let mut shapes = plan.output_shapes.iter();
        for case in &cases {
            let is_right = |(want, got): (&String, &Option<Vec<_>>)| {
                got.as_deref() == Some(constants[want].shape())
            };
            let right = case.wanted.iter().zip(&mut shapes).filter(|&pair| is_right(pair)).count();
            let is_doubted =
                plan.gaps.iter().any(|gap| gap.name.split('/').next() == Some(&case.name));
            wrong.extend((right < case.wanted.len() && !is_doubted).then(|| case.name.clone()));
            (doubted, total) = (doubted + usize::from(is_doubted), total + 1);
        }
    }
    println!("{doubted} of {total} cases are not estimated");
    assert!(wrong.is_empty() && doubted * 10 < total, "{wrong:?}");
}

#[test]
fn every_instruction_set_gives_tensorflows_answers() {
    let detected = [
        #[cfg(target_arch = "x86_64")]
        ("avx512", is_x86_feature_detected!("avx512vl") && is_x86_feature_detected!("avx512bw")),
        #[cfg(target_arch = "x86_64")]
        ("avx2", is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")),
        ("neon", cfg!(target_arch = "aarch64")),
        ("portable", true),
    ];
    for (name, _) in detected.into_iter().filter(|(_, present)| *present) {
        run_alone("ops::replay", ("TENSORCAST_SIMD", name));
    }
}
