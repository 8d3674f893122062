//! Describing a cluster, and the virtual placer.

use std::time::Duration;

use serde_json::{Value, json};
use tensorcast::Code;
use tensorcast::plan::{Cluster, DeviceProperties, Link, VirtualPlacer};

use crate::support::{assert_fails, fixture};

#[test]
fn device_cases_of_the_virtual_placer() {
    let file = std::fs::read(fixture("devices/virtual_placer.json")).unwrap();
    let file: Value = serde_json::from_slice(&file).unwrap();
    let items = |list: &Value| list.as_array().unwrap().clone();
    assert!(!items(&file["cases"]).is_empty());
    for case in items(&file["cases"]) {
        let add = |cluster: Cluster, device: &Value| {
            let [name, device_type] = ["name", "type"].map(|key| device[key].as_str().unwrap());
            cluster.device(name, DeviceProperties::new(device_type))
        };
        let devices = items(&case["devices"]);
        let clusters =
            [devices.iter().fold(Cluster::new(), add), devices.iter().rfold(Cluster::new(), add)];
        for query in items(&case["queries"]) {
            let request = query["node_device"].as_str().unwrap();
            let [answer, in_reverse] = clusters.each_ref().map(VirtualPlacer::new).map(|placer| {
                let device_type = &placer.properties(request).device_type;
                json!({ "device": placer.canonical_name(request), "type": device_type })
            });
            let right =
                query.get("expect_any_of").map_or_else(|| vec![query["expect"].clone()], items);
            assert!(right.contains(&answer), "{}: {request:?} gave {answer}", case["case"]);
            assert_eq!(answer, in_reverse, "{}: {request:?}", case["case"]);
        }
    }
}

#[test]
fn a_request_that_matches_nothing_can_be_told_from_the_default() {
    let cluster = Cluster::new().device("/gpu:0", DeviceProperties::new("GPU"));
    let placer = VirtualPlacer::new(&cluster);
    assert_eq!(placer.find("GPU:0"), Some(placer.default_device()));
    for request in ["", "/gpu:1", "/gpu:0/", "/job:worker/gpu:0", "/job:localhost"] {
        assert_eq!((placer.find(request), placer.canonical_name(request)), (None, "/gpu:0"));
    }
}

#[test]
fn a_file_says_what_rust_does() {
    let text = r#"
        [[device]]
        name = "/job:worker/device:GPU:1"
        type = "GPU"
        vendor = "Acme"
        model = "A1"
        cores = 6_912
        frequency = "1.5 GHz"
        memory = "16 GiB"
        bandwidth = "900 GB/s"
        flops = "19.5 TFLOP/s"
        cache = "40 MB"
        cache_bandwidth = "4 TB/s"
        op_overhead = "5 us"
        launch_overhead = "0.02 ms"
        processor = "board"

        [[link]]
        between = ["CPU:0", "/job:worker"]
        latency = "250 ns"
        bandwidth = "10 Gbit/s"
    "#;
    let card = (DeviceProperties::new("GPU").with_vendor("Acme").with_model("A1"))
        .with_cores(6912)
        .with_frequency(1.5e9)
        .with_memory(16 << 30)
        .with_bandwidth(900e9)
        .with_flops(19.5e12)
        .with_cache(40_000_000)
        .with_cache_bandwidth(4e12)
        .with_op_overhead(Duration::from_micros(5))
        .with_launch_overhead(Duration::from_micros(20))
        .with_processor("board");
    let link = Link::with_latency(Duration::from_nanos(250)).with_bandwidth(1_250_000_000);
    let cluster =
        Cluster::new().device("/job:worker/device:GPU:1", card).link("CPU:0", "/job:worker", link);
    for text in [text.to_owned(), format!("\u{feff}{}", text.replace('\n', "\r\n"))] {
        assert_eq!(text.parse::<Cluster>().unwrap(), cluster);
    }
}

#[test]
fn units_may_be_spelt_as_people_do() {
    let read = |key: &str, value: &str| {
        let cluster: Cluster =
            format!("[[device]]\nname = 'GPU:0'\n{key} = '{value}'").parse().ok()?;
        let (_, it) = cluster.devices().next()?;
        let time = it.op_overhead.map(|time| time.as_nanos() as f64);
        it.memory.map(|bytes| bytes as f64).or(it.bandwidth).or(it.flops).or(it.frequency).or(time)
    };
    for (key, spellings, value) in [
        (
            "memory",
            &["1.5GiB", " 1536 mib ", "1_610_612_736 B", "1.5\u{a0}GiB"][..],
            1.5 * 1024f64.powi(3),
        ),
        ("memory", &["16 GB", "16gb", "1.6e10 B", "16000 MB"], 16e9),
        ("bandwidth", &["2 GB/s", "2GBps", "2 GB / sec", "16 Gb/s", "16 Gbps", "16 gbit/s"], 2e9),
        ("flops", &["2 TFLOPS", "2 tflop/s", "2000 GFlops"], 2e12),
        ("frequency", &["2.5 GHz", "2500mhz"], 2.5e9),
        ("op_overhead", &["3 us", "3µs", "3 μs", "0.003 ms", "3000 ns"], 3000.0),
    ] {
        for spelling in spellings {
            assert_eq!(read(key, spelling), Some(value), "{spelling}");
        }
    }
    for (key, unclear) in [
        (
            "memory",
            &["16", "16 G", "1,5 GB", "-1 GB", "0 B", "1e999 B", "GB", "16 GB/s", "1 iB"][..],
        ),
        ("bandwidth", &["900 GB", "900 gb/s", "0 B/s"]),
        ("flops", &["2 TB/s", "2 TFLOP"]),
        ("op_overhead", &["3", "3 m", "1e30 s"]),
    ] {
        for spelling in unclear {
            assert_eq!(read(key, spelling), None, "{spelling}");
        }
    }
}

#[test]
fn a_mistake_is_reported_with_its_line_and_the_choices() {
    let start = "[[device]]\nname = \"GPU:0\"\n";
    for (rest, mentions) in [
        ("memroy = '1 GB'", &["line 3", "\"memroy\"", "\"memory\", \"bandwidth\""][..]),
        ("\nmemory = '16 GiG'", &["line 4", "'16 GiG'", "KiB, MiB, GiB"]),
        ("memory = 16", &["line 3", "\"16 GiB\""]),
        ("memory = 16 GiB", &["line 3", "quotes"]),
        ("memory =\u{a0}'1 GB'", &["line 3", "U+00A0"]),
        ("cores = 0", &["line 3", "whole number"]),
        ("type = 'CPU'", &["line 3", "\"GPU\""]),
        ("name = 'GPU:1'", &["line 3", "duplicate"]),
        ("[[devices]]", &["line 3", "\"devices\"", "\"device\", \"link\""]),
        ("[link]", &["line 3", "[[link]]"]),
        ("[[device]]\ncores = 1", &["line 3", "needs a name"]),
        ("[[device]]\nname = 'GPU'", &["line 4", "CPU:0"]),
        ("[[device]]\nname = 'gpu:1'", &["line 4", "as GPU"]),
        ("[[device]]\nname = '/gpu:0'", &["line 4", "already"]),
        ("[[link]]\nlatency = '1 s'", &["line 3", "between"]),
        ("[[link]]\nbetween = ['CPU:0']", &["line 4", "[\"CPU:0\", "]),
        ("[[link]]\nbetween = ['CPU:0', 'GPU:1']", &["line 4", "\"GPU:1\"", "are \"GPU:0\""]),
        ("[[link]]\nbetween = ['', '']\nspeed = 1", &["line 5", "\"latency\", \"bandwidth\""]),
    ] {
        assert_fails(format!("{start}{rest}").parse::<Cluster>(), Code::InvalidArgument, mentions);
    }
    assert_fails("".parse::<Cluster>(), Code::InvalidArgument, &["[[device]]"]);
    assert_fails(Cluster::read("nowhere.toml"), Code::NotFound, &["nowhere.toml"]);
}
