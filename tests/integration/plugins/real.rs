//! What needs a real compiler. `tests/pjrt/run` runs these.

use tensorcast::{Code, Precision};

use super::*;
use crate::functions::{apply, unary};
use crate::support::*;

#[cfg(feature = "testkit")]
#[tokio::test]
#[ignore = "needs a real plugin"]
async fn the_backend_conforms() {
    use tensorcast::testkit::conformance::{self, Verdict};
    let report = conformance::run(&start(load()).await.0, "XLA:0").await.unwrap();
    // Variables are kept by the CPU.
    let expected = |check| if check == "variables" { Verdict::Skipped } else { Verdict::Passed };
    assert!(report.verdicts().all(|(check, verdict)| *verdict == expected(check)), "{report}");
}

#[tokio::test]
#[ignore = "needs a real plugin"]
async fn every_op_gives_tensorflows_answers() {
    let (runtime, plugin) = start(load()).await;
    let failures = crate::ops::replay_on(&runtime, "XLA:0").await;
    println!("{:?}", plugin.stats());
    assert_eq!(plugin.stats().failed_compilations, 0);
    assert!(failures.is_empty(), "{} failures:\n{}", failures.len(), failures.join("\n"));
}

#[tokio::test]
#[ignore = "needs a real plugin"]
async fn a_keras_model_is_one_program() {
    let ((runtime, plugin), case) = (start(load()).await, arrays(fixture("models/layers.npz")));
    let model = runtime.load(fixture("models/layers")).device("XLA:0").await.unwrap();
    let outputs =
        model.signature("serve").unwrap().call([("image", case["image"].clone())]).await.unwrap();
    compare(&outputs["scores"], &case["scores"], 1e-6).unwrap();
    assert_eq!(crate::functions::devices_of(outputs.placement()), ["XLA:0"]);
    assert_eq!((plugin.stats().executions, plugin.stats().host_ops), (1, 0));
}

#[tokio::test]
#[ignore = "needs a real plugin"]
async fn the_precision_reaches_the_plugin() {
    let case = arrays(in_project("examples/digits/held_out.npz"));
    for (precision, mention) in [
        (Precision::Float32, "precision HIGHEST>"),
        (Precision::TensorFloat32, "precision HIGH>"),
        (Precision::Bfloat16, "xbf16>) ->"),
        (Precision::Int8, "xi8>"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let (runtime, plugin) = start(load().dump_programs(folder.path())).await;
        let load = runtime.load(in_project("examples/digits/model")).precision(precision);
        let classify = load.device("XLA:0").await.unwrap().default_signature().unwrap();
        let outputs = classify.call([("pixels", case["pixels"].clone())]).await.unwrap();
        let digits = outputs["digit"].as_slice::<i64>().unwrap();
        let right = digits.iter().zip(case["label"].as_slice::<i64>().unwrap());
        assert!(right.filter(|(digit, label)| digit == label).count() >= 353, "{precision}");
        let program = std::fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path();
        assert!(std::fs::read_to_string(program).unwrap().contains(mention), "{precision}");
        assert_eq!((plugin.stats().executions, plugin.stats().host_ops), (1, 0));
    }
}

#[tokio::test]
#[ignore = "needs a real plugin"]
async fn a_counted_loop_is_one_program_and_its_checks_hold() {
    let (runtime, plugin) = start(load()).await;
    // Adds up every `x`th of the numbers below 50, ten times.
    let sum = unary(&runtime, |f, x| {
        let (table, axis) = (f.constant::<i64>(Vec::from_iter(0..50i64).into()), f.scalar(0i32));
        let [zero, one, ten] = [0i64, 1, 10].map(|value| f.scalar(value));
        let turn = |f: &mut FunctionBuilder, (i, sum)| {
            let index = f.mul(i, x);
            let picked = f.op("GatherV2", (table, index, axis)).name("pick").output();
            (f.add(i, one), f.add(sum, picked))
        };
        f.while_loop((zero, zero), |f, (i, _)| f.less(i, ten), turn).1
    });
    let sum = sum.device("XLA:0").await.unwrap();
    assert_eq!([apply(&sum, 1).await.unwrap(), apply(&sum, 5).await.unwrap()], [45, 225]);
    assert_fails(apply(&sum, 6).await, Code::InvalidArgument, &["pick", "not in [0, 50)"]);
    let stats = plugin.stats();
    assert_eq!((stats.compilations, stats.executions, stats.host_ops), (1, 3, 0));
}

#[tokio::test]
#[ignore = "needs a real plugin"]
async fn a_size_among_the_inputs_is_compiled_for_and_a_loop_may_change_shapes() {
    let (runtime, plugin) = start(load()).await;
    let triangle = unary(&runtime, |f, x| {
        let (zero, one, axis) = (f.scalar(0i64), f.scalar(1i64), f.scalar(0i32));
        let end = f.add(x, one);
        let numbers = f.op("Range", (zero, end, one)).output::<i64>();
        f.op("Sum", (numbers, axis)).output()
    });
    let triangle = triangle.device("XLA:0").await.unwrap();
    for n in [20_000, 3, 20_000, 30_000] {
        assert_eq!(apply(&triangle, n).await.unwrap(), n * (n + 1) / 2);
    }
    assert_eq!(plugin.stats().host_ops, 0);

    let doubling = unary(&runtime, |f, x| {
        let [zero, one, three] = [0i64, 1, 3].map(|value| f.scalar(value));
        let (twice, axis) = (f.constant::<i32>(vec![2].into()), f.scalar(0i32));
        let start = f.op("Fill", (twice, x)).output::<i64>();
        let turn = |f: &mut FunctionBuilder, (i, all): (_, Value<i64>)| {
            (f.add(i, one), f.op("Tile", (all, twice)).output())
        };
        let all = f.while_loop((zero, start), |f, (i, _)| f.less(i, three), turn).1;
        f.op("Sum", (all, axis)).output()
    });
    assert_eq!(apply(&doubling.device("XLA:0").await.unwrap(), 5).await.unwrap(), 5 * 16);
}

#[cfg(feature = "stablehlo")]
#[tokio::test]
#[ignore = "needs a real plugin"]
async fn jax_exports_give_tensorflows_answers() {
    let (runtime, plugin) = start(load()).await;
    let failures = crate::jax::replay_on(&runtime, "XLA:0", tensorcast::Optimizer::all()).await;
    assert!(failures.is_empty(), "{} failures:\n{}", failures.len(), failures.join("\n"));
    assert!(plugin.stats().executions > 80 && plugin.stats().failed_compilations == 0);
}
