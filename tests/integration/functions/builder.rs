//! Writing functions in Rust.

use tensorcast::builder::{Attribute, FunctionBuilder, Value};
use tensorcast::{Code, DType, Optimizer, Tensor};

use super::*;
use crate::support::*;

#[tokio::test]
async fn loops_and_branches_nest_and_use_values_from_around_them() {
    let runtime = runtime().await;
    let collatz = unary(&runtime, |f, x| {
        let [zero, one, two, three] = [0, 1, 2, 3].map(|value| f.scalar(value));
        let step = |f: &mut FunctionBuilder, (x, steps)| {
            let rest = f.op("FloorMod", (x, two)).output();
            let is_even = f.equal(rest, zero);
            let odd = |f: &mut FunctionBuilder| {
                let tripled = f.mul(x, three);
                f.add(tripled, one)
            };
            (f.cond(is_even, |f| f.op("FloorDiv", (x, two)).output(), odd), f.add(steps, one))
        };
        f.while_loop((x, zero), |f, (x, _)| f.less(one, x), step).1
    });
    let collatz = collatz.await.unwrap();
    for (start, steps) in [(1, 0), (6, 8), (27, 111)] {
        assert_eq!(apply(&collatz, start).await.unwrap(), steps);
    }
}

#[tokio::test]
async fn a_switch_takes_its_last_branch_for_any_other_index() {
    let runtime = runtime().await;
    let function = unary(&runtime, |f, x| {
        let index = f.cast(x);
        f.switch(index, 3, |f, branch| f.scalar(10 * branch as i64))
    });
    let function = function.await.unwrap();
    for (index, expected) in [(0, 0), (1, 10), (2, 20), (3, 20), (-1, 20)] {
        assert_eq!(apply(&function, index).await.unwrap(), expected);
    }
}

#[tokio::test]
async fn functions_can_call_themselves_and_each_other() {
    let runtime = cpus(2).start().await.unwrap();
    let library = runtime.new_library();
    let fibonacci = |other: &'static str| {
        move |f: &mut FunctionBuilder, n| {
            let [one, two] = [1, 2].map(|value| f.scalar(value));
            let is_small = f.less(n, two);
            let sum = |f: &mut FunctionBuilder| {
                let [a, b] = [(one, "fib"), (two, other)].map(|(back, callee)| {
                    let earlier = f.on("CPU:1", |f| f.sub(n, back));
                    f.call(callee, earlier).output()
                });
                f.add(a, b)
            };
            f.cond(is_small, |_| n, sum)
        }
    };
    drop(define(&library, "twin", fibonacci("fib")));
    drop(define(&library, "fib", fibonacci("twin")));
    for optimizer in [Optimizer::all(), Optimizer::none()] {
        let function = library.instantiate("fib").optimizer(optimizer).await.unwrap();
        assert_eq!(apply(&function, 20).await.unwrap(), 6765);
    }
    let bottomless = define(&library, "down", |f, x| f.call("down", x).output()).await.unwrap();
    assert_fails(apply(&bottomless, 0).await, Code::ResourceExhausted, &["10000 calls deep"]);
}

#[tokio::test]
async fn variables_are_used_in_the_order_written_and_can_be_passed() {
    let runtime = runtime().await;
    let library = runtime.new_library();
    drop(define(&library, "bump", counter));
    let function = define(&library, "f", |f, x| {
        let count = f.existing_variable("count");
        let before = f.read(count);
        f.call("bump", x).finish();
        let between = f.read(count);
        let (is_negative, other) = (f.less(x, before), f.variable("other", Tensor::scalar(0i64)));
        let chosen = f.cond(is_negative, |_| other, |_| count);
        f.assign(chosen, before);
        let after = f.read(count);
        f.op("Pack", [before, between, after]).output()
    });
    let function = function.await.unwrap();
    assert_eq!(call(&function, 5).await.unwrap()[0], vec![0i64, 5, 0].into());
    assert_eq!(call(&function, -2).await.unwrap()[0], vec![0i64, -2, -2].into());
}

#[tokio::test]
async fn attributes_reach_ops_through_calls_and_branches() {
    let runtime = runtime().await;
    let library = runtime.new_library();
    let mut f = FunctionBuilder::new("leaky");
    f.attr("slope");
    let (x, always) = (f.input::<f32>("x"), f.scalar(true));
    let leak = |f: &mut FunctionBuilder| {
        f.op("LeakyRelu", x).attr("alpha", Attribute::placeholder("slope")).output()
    };
    let y: Value<f32> = f.cond(always, leak, |_| x);
    f.output("y", y);
    library.add(f.finish().unwrap()).unwrap();

    let caller = define(&library, "caller", |f, x| {
        let x = f.cast::<_, f32>(x);
        let y = f.call("leaky", x).attr("slope", 0.5).output::<f32>();
        f.cast(y)
    });
    assert_eq!(apply(&caller.await.unwrap(), -8).await.unwrap(), -4);
    let direct = library.instantiate("leaky").attr("slope", 0.25).await.unwrap();
    assert_eq!(direct.info().inputs()[0].dtype(), Some(DType::F32));
    assert_eq!(
        direct.call([("x", Tensor::scalar(-8.0f32))]).await.unwrap()["y"],
        Tensor::scalar(-2.0f32)
    );
}

#[test]
fn the_first_mistake_is_reported_at_the_end() {
    type Mistake = fn(&mut FunctionBuilder);
    let mistakes: [(Mistake, &str); 7] = [
        (|f| _ = [f.input::<f32>("x"), f.input("x")], "two nodes or inputs"),
        (|f| _ = f.input::<f32>("a:b"), "not a name"),
        (|f| _ = f.constant::<f32>(Tensor::scalar(1)), "expected a float32"),
        (|f| f.on("cpu 1", |_| ()), "not a device name"),
        (|f| f.output("y", FunctionBuilder::new("other").scalar(1)), "outside the function"),
        (
            |f| {
                let (always, mut leaked) = (f.scalar(true), None);
                f.cond(always, |f| leaked = Some(f.scalar(1)), |_| ());
                f.output("y", leaked.unwrap());
            },
            "outside the function",
        ),
        (
            |f| {
                let always = f.scalar(true);
                f.cond(always, |f| _ = f.input::<f32>("late"), |_| ());
            },
            "inside a loop or branch",
        ),
    ];
    for (mistake, mention) in mistakes {
        let mut f = FunctionBuilder::new("faulty");
        mistake(&mut f);
        assert_fails(f.finish(), Code::InvalidArgument, &["\"faulty\"", mention]);
    }
}

#[tokio::test]
async fn an_assertion_in_a_branch_fires_though_nothing_reads_it() {
    let runtime = runtime().await;
    let function = unary(&runtime, |f, x| {
        let (always, never) = (f.equal(x, x), f.less(x, x));
        f.cond(always, |f| _ = f.op("Assert", never).finish(), |_| ());
        x
    });
    assert_fails(apply(&function.await.unwrap(), 1).await, Code::InvalidArgument, &["assertion"]);
}

#[tokio::test]
async fn a_write_after_a_call_waits_for_the_reads_in_it() {
    let runtime = cpus(2).start().await.unwrap();
    let library = runtime.new_library();
    drop(define(&library, "slow_read", |f, x| {
        let (always, v) = (f.on("CPU:1", |f| f.equal(x, x)), f.variable("v", Tensor::scalar(1i64)));
        f.cond(always, |f| f.read(v), |_| x)
    }));
    let function = define(&library, "f", |f, x| {
        let (before, v) = (f.call("slow_read", x).output(), f.existing_variable("v"));
        f.assign(v, x);
        before
    });
    assert_eq!(apply(&function.await.unwrap(), 9).await.unwrap(), 1);
}

#[tokio::test]
async fn an_empty_function_runs() {
    let runtime = runtime().await;
    let library = runtime.new_library();
    library.add(FunctionBuilder::new("empty").finish().unwrap()).unwrap();
    let outputs = library.instantiate("empty").await.unwrap().call::<&str>([]).await.unwrap();
    assert_eq!(outputs.iter().len(), 0);
}
