//! What is reported through the `metrics` facade.

use std::time::Duration;

use futures::future::join_all;
use metrics_exporter_prometheus::PrometheusBuilder;
use tensorcast::testkit::{Point, Simulation};
use tensorcast::{Batching, Code, Error, Tensor};

use super::{send, write_model};
use crate::functions::begin;

#[test]
#[ignore = "installs the process's recorder, so the next test runs it alone"]
fn record() {
    let handle = PrometheusBuilder::new().install_recorder().unwrap();
    let total = |name: &str, labels: &[&str]| -> f64 {
        let (page, name) = (handle.render(), format!("tensorcast_{name}{{"));
        let lines = page.lines().filter(|line| line.starts_with(&name));
        let lines = lines.filter(|line| labels.iter().all(|label| line.contains(label)));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    };
    let folder = tempfile::tempdir().unwrap();
    let path = write_model(&folder.path().join("m.pbtxt"), "FloorDiv", "int64_val: 2");
    let simulation = Simulation::new().device("NPU:0");
    simulation.run(async |sim, runtime| {
        let model = runtime.load(&path).name("a \"model\"").await.unwrap();
        let function = model.default_signature().unwrap();
        let ours = [r#"model="a \"model\"""#, r#"signature="serving_default""#, "NPU:0"];

        let hold = sim.hold(Point::Start, "NPU:0");
        let batched = function.batched(Batching::up_to(4)).await.unwrap();
        let calls = [1, 2, 3, 4, 5].map(|x| begin(send(&batched, &[x])));
        sim.sleep(Duration::from_secs(1)).await;
        assert_eq!(total("calls_in_progress", &ours[..2]), 5.0);
        hold.release();
        join_all(calls).await;
        assert_eq!(total("calls_total", &ours), 5.0);
        assert_eq!(["batch_rows_count", "batch_rows_sum"].map(|it| total(it, &ours)), [2.0, 5.0]);
        assert_eq!(total("queue_seconds_sum", &ours).round(), 5.0);
        assert!((1e-6..1e-3).contains(&total("compute_seconds_sum", &ours)));

        sim.fail_run("NPU:0", 1, Error::new(Code::Aborted, "a drill"));
        send(&function, &[1]).await.unwrap_err();
        function.call([("x", Tensor::scalar(1f32))]).await.unwrap_err();
        assert_eq!(total("errors_total", &[r#"code="ABORTED""#, "NPU:0"]), 1.0);
        assert_eq!(total("errors_total", &[r#"code="INVALID_ARGUMENT""#, r#"device="none""#]), 1.0);

        sim.fail_run("NPU:0", 1, Error::fatal("a drill"));
        send(&function, &[1]).await.unwrap();
        let _held = runtime.devices().put("CPU:0", Tensor::from(vec![0u8; 4096])).await.unwrap();
        sim.sleep(Duration::from_secs(2)).await;
        assert_eq!(total("retries_total", &ours), 1.0);
        assert_eq!(total("device_restarts_total", &["NPU:0"]), 1.0);
        assert!(total("device_memory_bytes", &["CPU:0"]) >= 4096.0);
        assert_eq!(["calls_total", "calls_in_progress"].map(|it| total(it, &[])), [8.0, 0.0]);
    });
    assert_eq!(total("device_memory_bytes", &[]), 0.0);
}

#[test]
fn calls_errors_times_batches_retries_restarts_and_memory_are_reported() {
    crate::support::run_alone("serving::metrics::record", ("RUST_TEST_THREADS", "1"));
}
