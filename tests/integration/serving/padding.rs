//! Batches of unequal lengths, and of allowed sizes. All is in virtual time.

use std::time::Duration;

use futures::future::join_all;
use tensorcast::builder::Value;
use tensorcast::testkit::Simulation;
use tensorcast::{Batching, Code, Function, Runtime, Tensor};

use super::batching::{batched, occupy, runs};
use super::{send, values};
use crate::functions::unary;
use crate::support::*;

async fn tokens(runtime: &Runtime, batching: Batching) -> tensorcast::Result<Function> {
    runtime.load(fixture("models/shop")).await?.signature("tokens")?.batched(batching).await
}

/// Calls with the ids from 1 to `length` in each row, and checks the results.
async fn check(function: &Function, rows: usize, length: i32) {
    let shape = [rows, length as usize];
    let ids = Tensor::from_vec(shape, Vec::from_iter(1..=length).repeat(rows)).unwrap();
    let mask = Tensor::from_vec(shape, vec![1; ids.len()]).unwrap();
    let outputs = function.call([("ids", ids), ("mask", mask)]).await.unwrap();
    assert_eq!(outputs["total"], Tensor::from(vec![length * (length + 1) / 2; rows]));
    let products = Vec::from_iter((1..=length).flat_map(|a| (1..=length).map(move |b| a * b)));
    assert_eq!(
        outputs["pairs"],
        Tensor::from_vec([rows, shape[1], shape[1]], products.repeat(rows)).unwrap()
    );
}

#[test]
fn calls_of_like_lengths_share_a_run_and_get_their_own_lengths_back() {
    Simulation::new().run_seeds(0..2, async |sim, runtime| {
        let function =
            tokens(&runtime, Batching::up_to(16).pad("ids", 9).pad("mask", 0)).await.unwrap();
        let _busy = occupy(&sim, &runtime).await;
        let calls = [(1, 4), (2, 7), (1, 1), (1, 40), (3, 33), (1, 6)];
        let round = || join_all(calls.map(|(rows, length)| check(&function, rows, length)));
        // Each of these rounds proves one length.
        for _ in 0..2 {
            round().await;
            sim.sleep(Duration::from_secs(1)).await;
        }
        let before = runs(&sim);
        round().await;
        assert_eq!(runs(&sim) - before, 2);
    });
}

#[test]
fn padding_that_would_change_a_result_is_refused() {
    Simulation::new().run(async |_, runtime| {
        let up_to = || Batching::up_to(8);
        for (batching, code, mention) in [
            (
                up_to().pad("ids", 9).pad("mask", 2),
                Code::FailedPrecondition,
                "changes the output \"total\"",
            ),
            (up_to().pad("ids", 0), Code::InvalidArgument, "pad every input"),
            (up_to().pad("idz", 0), Code::InvalidArgument, "no input \"idz\""),
            (up_to().pad("ids", 0.5), Code::InvalidArgument, "pad value of \"ids\""),
        ] {
            assert_fails(tokens(&runtime, batching).await, code, &[mention]);
        }
    });
}

#[test]
fn a_batch_is_filled_to_an_allowed_size() {
    Simulation::new().run(async |sim, runtime| {
        let rows = unary(&runtime, |f, x| {
            let size: Value<i32> = f.op("Size", x).output();
            let (size, ones): (Value<i64>, Value<i64>) =
                (f.cast(size), f.op("OnesLike", x).output());
            f.mul(ones, size)
        });
        let batching = Batching::up_to(8).allowed_sizes([4, 2]);
        let rows =
            rows.await.unwrap().batched(batching.clone().assume_independent_rows()).await.unwrap();
        for (given, run) in [(1, 2), (2, 2), (3, 4), (5, 8), (9, 9)] {
            assert_eq!(values(send(&rows, &vec![0; given]).await), vec![run; given]);
        }

        let (look_up, _busy) = (batched(&runtime, batching).await, occupy(&sim, &runtime).await);
        let mut results = join_all([1, 2, 100].map(|x| send(&look_up, &[x]))).await;
        assert_fails(results.pop().unwrap(), Code::InvalidArgument, &["100"]);
        assert_eq!(Vec::from_iter(results.into_iter().map(values)), [[10], [20]]);
    });
}
