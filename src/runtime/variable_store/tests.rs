//! A device while a write holds one of its variables.

use std::sync::{Arc, Barrier};
use std::time::Duration;

use futures::executor::block_on;

use crate::backend::{KernelContext, OpDef};
use crate::builder::{FunctionBuilder, Variable};
use crate::error::Code;
use crate::kernels::update;
use crate::runtime::{Call, Runtime};
use crate::tensor::Tensor;

#[test]
fn a_device_answers_a_read_and_a_deadline_while_a_write_holds_its_variable() {
    let barrier = Arc::new(Barrier::new(2));
    let in_kernel = barrier.clone();
    // It writes as an optimizer's step does, and stops in the middle.
    let double = move |context: &KernelContext, inputs: &[Tensor]| {
        update(
            context.inner,
            &[&inputs[0]],
            |_| Ok((usize::MAX, ())),
            |(), values| {
                values[0].words_mut::<i64>()[0] *= 2;
                in_kernel.wait();
                in_kernel.wait();
                Ok(Vec::new())
            },
        )
    };
    let op = OpDef::new("Double").outputs::<&str>([]).stateful();
    let builder = Runtime::builder().threads(2).op(op).kernel_with_context("CPU", "Double", double);
    let runtime = block_on(builder.start()).unwrap();
    let library = runtime.new_library();
    let define = |name: &str, write: fn(&mut FunctionBuilder, Variable<i64>)| {
        let mut f = FunctionBuilder::new(name);
        let variable = f.variable("v", Tensor::scalar(20i64));
        write(&mut f, variable);
        let value = f.read(variable);
        f.output("value", value);
        library.add(f.finish().unwrap()).unwrap();
        let function = block_on(library.instantiate(name).into_future()).unwrap();
        move || function.call_positional::<Tensor>([])
    };
    let increment = define("increment", |f, variable| {
        let one = f.scalar(1);
        f.assign_add(variable, one);
    });
    let double = define("double", |f, variable| _ = f.op("Double", variable).in_order().finish());
    let read = define("read", |_, _| {});
    let value = |call: Call| block_on(call).unwrap()["value"].integer().unwrap();
    assert_eq!(value(increment()), 21);

    let (sender, doubled) = crossbeam_channel::bounded(1);
    double().on_done(move |outputs| sender.send(outputs.map(drop)).unwrap());
    barrier.wait();
    assert_eq!(value(read()), 21);
    let late = block_on(increment().timeout(Duration::from_millis(5)));
    assert_eq!(late.unwrap_err().code(), Code::DeadlineExceeded);
    assert_eq!(value(read()), 21);
    // The late call must have left before the variable is free.
    let device = runtime.devices().lookup("CPU:0").unwrap();
    while device.status().in_flight > 1 {
        std::thread::yield_now();
    }
    barrier.wait();
    doubled.recv().unwrap().unwrap();
    assert_eq!(value(read()), 42);
}
