//! Each optimization can be switched, and those that are not of arithmetic change no result.

use tensorcast::{Code, Optimizer};

use super::*;
use crate::support::*;

pub fn optimizer(switches: u8) -> Optimizer {
    let on = |bit: u8| switches >> bit & 1 == 1;
    Optimizer::none()
        .constant_folding(on(0))
        .common_subexpressions(on(1))
        .inlining(on(2))
        .fusion(on(3))
}

#[tokio::test]
async fn each_switch_changes_its_own_nodes() {
    let runtime = runtime().await;
    let library = runtime.new_library();
    drop(define(&library, "inner", |f, x| negate(f, "n", x)));
    drop(define(&library, "f", |f, x| {
        let [two, three] = [2, 3].map(|value| f.scalar(value));
        let one = f.sub(three, two);
        let [a, b] = [(); 2].map(|()| f.mul(x, x));
        let negated = f.call("inner", x).output();
        f.op("AddN", [one, a, b, negated]).output()
    }));
    for switches in 0..8 {
        let function = library.instantiate("f").optimizer(optimizer(switches)).await.unwrap();
        let outputs = call(&function, 5).await.unwrap();
        let counts = ["Sub", "Mul", "PartitionedCall"].map(|op| count_of(outputs.placement(), op));
        let is_off = |bit: u8| usize::from(switches >> bit & 1 == 0);
        assert_eq!((scalar(&outputs[0]), counts), (46, [is_off(0), 1 + is_off(1), is_off(2)]));
    }
}

#[tokio::test]
async fn fusion_shows_in_what_a_failure_names() {
    let runtime = runtime().await;
    for (fuses, op) in [(true, "(MatMul+Relu)"), (false, "(MatMul)")] {
        let function = unary(&runtime, |f, x| {
            let (x, weights) =
                (f.cast(x), f.constant::<f32>(Tensor::from_vec([8, 8], vec![1.0f32; 64]).unwrap()));
            let product = f.matmul(x, weights);
            let y = f.op("Relu", product).output::<f32>();
            f.cast(y)
        });
        let function = function.optimizer(Optimizer::all().fusion(fuses)).await.unwrap();
        assert_fails(apply(&function, 1).await, Code::InvalidArgument, &[op]);
    }
}

#[tokio::test]
async fn nodes_that_only_look_alike_are_not_merged() {
    let runtime = cpus(2).start().await.unwrap();
    let function = unary(&runtime, |f, x| {
        let x = f.cast::<_, f32>(x);
        let signs = [0.0f32, -0.0].map(|zero| {
            let zero = f.scalar(zero);
            f.op("RealDiv", (x, zero)).output::<f32>()
        });
        let slopes = [0.5, 0.25].map(|alpha| f.op("LeakyRelu", x).attr("alpha", alpha).output());
        let copies = ["CPU:0", "CPU:1"].map(|device| f.on(device, |f| f.op("Abs", x).output()));
        let all = f.op("Pack", [signs, slopes, copies]).output::<f32>();
        f.cast(all)
    });
    let outputs = call(&function.await.unwrap(), -8).await.unwrap();
    assert_eq!(outputs[0], vec![i64::MIN, i64::MAX, -4, -2, 8, 8].into());
    assert_eq!(count_of(outputs.placement(), "Abs"), 2);
}

#[tokio::test]
async fn models_give_tensorflows_results_with_any_switches() {
    let runtime = cpus(2).start().await.unwrap();
    for switches in 0..16 {
        for (name, inputs, output) in
            [("layers", "layers", "scores"), ("split", "split_inputs", "y")]
        {
            let model =
                runtime.load(fixture(&format!("models/{name}"))).optimizer(optimizer(switches));
            let function = model.await.unwrap().default_signature().unwrap();
            let [inputs, expected] =
                [inputs, name].map(|file| arrays(fixture(&format!("models/{file}.npz"))));
            let inputs = function.info().inputs().iter().map(|spec| inputs[spec.name()].clone());
            compare(
                &function.call_positional(inputs).await.unwrap()[output],
                &expected[output],
                1e-6,
            )
            .unwrap();
        }
    }
}
