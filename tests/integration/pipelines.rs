//! tf.data inside a SavedModel, on the model of `make_pipelines.py`. The ops have cases of their own.

use tensorcast::{Code, Model, Optimizer, Result, Tensor};

use crate::support::{assert_fails, fixture, runtime, scalar};

async fn call(model: &Model, name: &str, n: i64) -> Result<i64> {
    Ok(scalar(&model.signature(name)?.call([("n", Tensor::scalar(n))]).await?["y"]))
}

#[tokio::test]
async fn pipelines_fill_tables_and_use_them_with_variables() {
    let runtime = runtime().await;
    for optimizer in [Optimizer::all(), Optimizer::none()] {
        let model = runtime.load(fixture("models/pipelines")).optimizer(optimizer).await.unwrap();
        let lines = Tensor::from_strings([3], ["two one what", "", "three"]).unwrap();
        let found = model.signature("score").unwrap().call([("lines", lines)]).await.unwrap();
        let weights = vec![10i64, 1, 1000, 0, 0, 0, 100, 0, 0];
        assert_eq!(found["y"], Tensor::from_vec([3, 3], weights).unwrap());
        assert_eq!(call(&model, "squares", 100).await.unwrap(), 99 * 100 * 199 / 6);
        assert_eq!(call(&model, "searches", 9).await.unwrap(), 1 + 2);
        // Each call has an iterator of its own.
        for _ in 0..2 {
            assert_eq!(call(&model, "second", 5).await.unwrap(), 1);
        }
    }
}

#[tokio::test]
async fn reading_past_the_end_or_without_end_is_an_error() {
    let runtime = runtime().await;
    let model = runtime.load(fixture("models/pipelines")).await.unwrap();
    let code = Code::InvalidArgument;
    assert_fails(call(&model, "second", 1).await, code, &["IteratorGetNext", "no more elements"]);
    assert_fails(call(&model, "endless", 2).await, code, &["ReduceDataset", "infinite"]);
    assert_eq!(call(&model, "endless", 0).await.unwrap(), 0);
    let search = model.signature("searches").unwrap().call([("n", Tensor::scalar(2i64))]);
    let late = search.timeout(std::time::Duration::from_millis(20)).await;
    assert_fails(late, Code::DeadlineExceeded, &[]);
}

#[tokio::test]
async fn what_cannot_be_a_loop_is_refused_by_name_as_the_model_loads() {
    let runtime = runtime().await;
    let model = runtime.load(fixture("models/pipelines")).await.unwrap();
    for (name, reason) in [
        ("shuffled", "ShuffleDataset"),
        ("from_file", "TextLineDataset"),
        ("file_cache", "a cache in a file"),
        ("random_cache", "a cache after a function that draws"),
        ("replaced", "a loop cannot replace a dataset"),
    ] {
        assert_fails(model.signature(name), Code::Unimplemented, &[reason]);
    }
}
