//! Quantized and float8 values at the edges of a graph, on the models of `make_pipelines.py`.

use tensorcast::{Code, Model, Tensor};

use crate::support::{assert_fails, fixture, runtime};

async fn weigh(model: &Model) -> Tensor {
    let x = Tensor::from(vec![1f32, 2.0, 3.0]);
    model.signature("weigh").unwrap().call([("x", x)]).await.unwrap()["y"].clone()
}

#[tokio::test]
async fn a_quantized_variable_is_read_set_and_saved_as_its_integers() {
    let (runtime, folder) = (runtime().await, tempfile::tempdir().unwrap());
    let load = || runtime.load(fixture("models/quantized"));
    assert_eq!(weigh(&load().await.unwrap()).await, vec![-2f32, 0.0, 3.0].into());

    let (model, prefix) =
        (load().constant_variables(false).await.unwrap(), folder.path().join("c"));
    assert_eq!(model.variables().get("levels").await.unwrap(), vec![-128i8, 0, 64].into());
    model.variables().set("levels", vec![64i8, -64, 0].into()).await.unwrap();
    model.variables().save(&prefix).await.unwrap();
    let restored = load().checkpoint(&prefix).await.unwrap();
    assert_eq!(weigh(&restored).await, vec![1f32, -2.0, 0.0].into());
}

#[tokio::test]
async fn no_caller_is_given_or_gives_the_integers_that_carry_another_dtype() {
    let runtime = runtime().await;
    let model = runtime.load(fixture("models/quantized")).await.unwrap();
    for (name, dtype) in [("returns", "quint8"), ("takes", "float8"), ("serializes", "float8")] {
        assert_fails(model.signature(name), Code::Unimplemented, &[dtype]);
    }
    let graph = runtime.load(fixture("models/float8.pb")).await.unwrap();
    for (feed, fetch) in [("x", "narrow"), ("x", "flat"), ("narrow", "wide"), ("flat", "wide")] {
        assert_fails(graph.subgraph([feed], [fetch]).await, Code::Unimplemented, &["float8"]);
    }
    let whole = graph.subgraph(["x"], ["wide"]).await.unwrap();
    let rounded = whole.call([("x", Tensor::from(vec![1.0625f32, 17.5, 460.0]))]).await.unwrap();
    assert_eq!(rounded["wide"], vec![1f32, 18.0, 448.0].into());
}
