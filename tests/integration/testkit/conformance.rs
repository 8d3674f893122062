//! Every backend passes one suite, and a wrong one does not.

use std::sync::Arc;

use tensorcast::testkit::conformance::{self, Report, Verdict};
use tensorcast::testkit::{SimDevice, Simulation};
use tensorcast::{Runtime, Tensor};

use crate::devices::fake::{Fake, Point};

fn with_verdict(report: &Report, is_it: fn(&Verdict) -> bool) -> Vec<&str> {
    report.verdicts().filter(|(_, verdict)| is_it(verdict)).map(|(name, _)| name).collect()
}

#[tokio::test]
async fn the_cpu_and_pluggable_devices_conform() {
    let builder = Runtime::builder()
        .cpus(2)
        .factory(Fake::new("NPU"))
        .factory(Fake::new("DSP").only(&["MatMul"]));
    let runtime = builder.start().await.unwrap();
    for (device, passes) in [("CPU:0", 12), ("CPU:1", 12), ("NPU:0", 12), ("DSP:0", 1)] {
        let report = conformance::run(&runtime, device).await.unwrap();
        assert!(
            report.passed()
                && with_verdict(&report, |verdict| *verdict == Verdict::Passed).len() == passes,
            "{device}:\n{report}"
        );
    }
}

#[test]
fn simulated_devices_conform() {
    let name = "/job:worker/replica:0/task:2/device:GPU:0";
    Simulation::new().device(SimDevice::new(name).speed(0.1)).run(async |_, runtime| {
        let report = conformance::run(&runtime, name).await.unwrap();
        assert!(report.verdicts().all(|(_, verdict)| *verdict == Verdict::Passed), "{report}");
    });
}

#[tokio::test]
async fn a_backend_that_is_wrong_or_cannot_restart_fails() {
    let (npu, ones) =
        (Fake::new("NPU"), Arc::new(Tensor::from_vec([1, 2], vec![1.0f32; 2]).unwrap()));
    let builder = Runtime::builder()
        .factory(npu.clone())
        .kernel("NPU", "Relu", move |_| Ok(vec![Tensor::clone(&ones)]));
    let runtime = builder.start().await.unwrap();
    npu.at(Point::Create, || Err(tensorcast::Error::fatal("only once")));
    let report = conformance::run(&runtime, "NPU:0").await.unwrap();
    assert!(!report.passed());
    assert_eq!(
        with_verdict(&report, |verdict| matches!(verdict, Verdict::Failed(_))),
        ["matrices", "restart"]
    );
}
