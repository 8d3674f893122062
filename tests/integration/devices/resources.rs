//! Containers of variables and tables.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tensorcast::device::DeviceManager;
use tensorcast::{Code, Tensor};

use crate::support::*;

type Table = Mutex<HashMap<String, i64>>;

#[tokio::test]
async fn resources_go_by_type_and_name_and_are_freed_with_their_device() {
    let runtime = runtime().await;
    let device = runtime.devices().add("CPU:1").await.unwrap();
    let resources = device.resources();
    let table = resources.lookup_or_create("", "vocabulary", Table::default).unwrap();
    assert!(Arc::ptr_eq(
        &table,
        &resources.lookup_or_create("localhost", "vocabulary", || unreachable!()).unwrap()
    ));
    resources.create("", "vocabulary", 7u8).unwrap();
    assert_fails(resources.lookup::<u16>("", "vocabulary"), Code::NotFound, &["u16", "vocabulary"]);

    runtime.devices().remove(&device).await.unwrap();
    assert_eq!(Arc::strong_count(&table), 1);
    assert_fails(resources.lookup::<Table>("", "vocabulary"), Code::Unavailable, &["removed"]);
    assert_fails(resources.create("", "late", ()), Code::Unavailable, &["removed"]);
}

#[tokio::test]
async fn a_models_variables_are_in_the_default_container() {
    let (runtime, model) = toolbox().await;
    let names = || runtime.devices().host_cpu().unwrap().resources().names("").unwrap();
    assert_eq!(names(), ["count", "table"]);
    runtime.devices().clear_containers(&[]);
    assert_fails(
        model.signature("count").unwrap().call::<&str>([]).await,
        Code::FailedPrecondition,
        &["\"count\" has no value"],
    );
    model.signature("set_row").unwrap().call([("row", Tensor::from(vec![1, 2]))]).await.unwrap();
    assert_eq!(names(), ["table"]);
}
