//! TensorFlow Serving's configuration files.

use std::time::Duration;

use tensorcast::repository::{BatchingParameters, ModelConfig, VersionPolicy};
use tensorcast::{Batching, Code};

use crate::support::*;

fn file(text: impl AsRef<[u8]>) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    file
}

#[test]
fn a_list_of_models_has_policies_and_labels() {
    let text = "\u{feff}# Ours.\r\nmodel_config_list: {\r
        config { name: 'a' base_path: '/m/a' model_platform: 'tensorflow' },\r
        config { name: 'b' base_path: 'file:///m/b' model_version_policy { all {} } }
        config { name: 'c' base_path: 'c' model_version_policy { latest { num_versions: 2 } } }
        config { name: 'd' base_path: 'd' model_version_policy { specific { versions: [4, 2] versions: 7 } }
                 version_labels { key: 'stable' value: 4 } version_labels { key: 'canary' value: 7 } } }";
    let specific = VersionPolicy::Specific(vec![4, 2, 7]);
    let expected = [
        ModelConfig::new("a", "/m/a"),
        ModelConfig::new("b", "/m/b").versions(VersionPolicy::All),
        ModelConfig::new("c", "c").versions(VersionPolicy::Latest(2)),
        ModelConfig::new("d", "d").versions(specific).label("stable", 4).label("canary", 7),
    ];
    assert_eq!(ModelConfig::read_list(file(text)).unwrap(), expected);
}

#[test]
fn a_mistake_or_a_field_that_cannot_be_honoured_is_named() {
    let model = |fields: &str| {
        format!("model_config_list {{ config {{ name: 'a'\n{fields} }} }}").into_bytes()
    };
    for (text, code, mention) in [
        (Vec::new(), Code::InvalidArgument, "no model_config_list"),
        (b"\xff\xfem\0".to_vec(), Code::InvalidArgument, "UTF-16"),
        (model("name: 'b'"), Code::InvalidArgument, "line 2: \"name\" is given twice"),
        (model("basepath: 'b'"), Code::InvalidArgument, "no field \"basepath\""),
        (model("model_version_policy { all {} latest {} }"), Code::InvalidArgument, "one of"),
        (model("version_labels { key: 'x' value: -1 }"), Code::InvalidArgument, "negative"),
        (model("logging_config { sampling_config {} }"), Code::Unimplemented, "logging_config"),
        (model("model_platform: 'other'"), Code::Unimplemented, "model_platform"),
        (model("model_version_policy {"), Code::DataLoss, "truncated"),
    ] {
        let file = file(text);
        assert_fails(
            ModelConfig::read_list(&file),
            code,
            &[mention, file.path().to_str().unwrap()],
        );
    }
}

#[test]
fn batching_parameters_give_sizes_a_delay_and_a_queue() {
    let text = "# Ours.\rmax_batch_size { value: 32 } batch_timeout_micros { value: 500 } num_batch_threads { value: 8 }
        max_enqueued_batches { value: 10 } allowed_batch_sizes: 8 allowed_batch_sizes: 32";
    let parameters = BatchingParameters::read(file(text)).unwrap();
    let batching = Batching::up_to(32).max_delay(Duration::from_micros(500)).allowed_sizes([8, 32]);
    assert_eq!((parameters.batching(), parameters.max_queued()), (batching, Some(320)));
    let none = BatchingParameters::read(file("max_batch_size { value: 0 }"));
    assert_fails(none, Code::InvalidArgument, &["max_batch_size is 0"]);
}
