//! Forks of built-in kernels, which a run takes only once an earlier one has shown their worth.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use uuid::Uuid;

use crate::backend::{CustomKernels, Partition, Program, Turn};
use crate::cpu::execute::CpuProgram;
use crate::cpu::fork::Division;
use crate::cpu::{CpuBackend, CpuContext, lower};
use crate::device::{Device, DeviceInfo};
use crate::error::Result;
use crate::graph::{Attr, Graph, Node, Port};
use crate::kernels::Registry;
use crate::pool::ComputePool;
use crate::tensor::{Memory, Tensor};

fn random(shape: &[usize]) -> Tensor {
    let mut random = fastrand::Rng::with_seed(shape.iter().sum::<usize>() as u64);
    let values = (0..shape.iter().product()).map(|_| random.f32() - 0.5);
    Tensor::from_vec(shape, values.collect()).unwrap()
}

struct Writer(Registry, Graph);

impl Writer {
    fn op(&mut self, op: &str, inputs: &[Port], attrs: &[(&str, Attr)]) -> Port {
        let mut node = Node::new(op, op, inputs);
        attrs.iter().for_each(|(name, value)| node.attrs.set(name, value.clone()));
        self.0.resolve(&mut node);
        Port::first(self.1.add(node))
    }

    fn constant(&mut self, value: Tensor) -> Port {
        Port::first(self.1.add(Node::constant("c", value)))
    }

    fn dense(&mut self, x: Port, shape: [usize; 2]) -> Port {
        let [weights, bias] = [&shape[..], &shape[1..]].map(|shape| self.constant(random(shape)));
        let product = self.op("MatMul", &[x, weights], &[]);
        let biased = self.op("BiasAdd", &[product, bias], &[]);
        self.op("Tanh", &[biased], &[])
    }

    fn convolve(&mut self, op: &str, x: Port, shape: [usize; 4]) -> Port {
        let (filter, strides) = (self.constant(random(&shape)), vec![Attr::Int(1); 4]);
        let attrs =
            [("strides", Attr::List(strides)), ("padding", Attr::Bytes(b"SAME"[..].into()))];
        self.op(op, &[x, filter], &attrs)
    }
}

fn compile(threads: &ComputePool, write: fn(&mut Writer, Port) -> Port) -> Arc<CpuProgram> {
    let mut writer = Writer(Registry::builtin(), Graph::default());
    let x = writer.1.add_parameter("x");
    let y = write(&mut writer, x);
    writer.1.results.push(y);
    let (pool, budget) = (threads.pool().clone(), Memory::budget(u64::MAX));
    let cpu = Arc::new(CpuContext::new(pool, CustomKernels::default(), budget).unwrap());
    let name = "/job:a/replica:0/task:0/device:CPU:0".parse().unwrap();
    let backend = CpuBackend::new(cpu, Device::new(DeviceInfo::new(name).unwrap()));
    let partition = Partition { graph: writer.1, model: Uuid::nil(), fuses: true, on_host: false };
    Arc::new(lower::lower(&backend, partition).unwrap())
}

/// Runs to the end, pausing as often as it can if it `pauses`.
fn run(program: &Arc<CpuProgram>, x: &Tensor, pauses: bool) -> Result<Tensor> {
    let mut execution = program.clone().start(vec![x.clone()])?;
    loop {
        if let Some(mut results) = execution.advance(Turn::until(&|| pauses, None))? {
            return Ok(results.remove(0));
        }
    }
}

/// Checks that the graph learns to fork in this way, and that no bit changes.
fn assert_forks(division: Division, shapes: &[&[usize]], write: fn(&mut Writer, Port) -> Port) {
    let pools = [1, 16].map(|threads| ComputePool::new(threads).unwrap());
    let [alone, shared] = pools.each_ref().map(|threads| compile(threads, write));
    let forks = || shared.plan.forks.iter().filter(|fork| fork.division == division);
    assert!(alone.plan.forks.is_empty() && !forks().any(|it| it.is_worthwhile.load(Relaxed)));
    for x in shapes.iter().map(|shape| random(shape)) {
        let expected = run(&alone, &x, false).unwrap();
        for pauses in [false, false, true] {
            assert!(run(&shared, &x, pauses).unwrap().is_identical(&expected), "{:?}", x.shape());
        }
        assert!(forks().any(|fork| fork.is_worthwhile.load(Relaxed)), "{:?}", x.shape());
    }
}

fn layers(w: &mut Writer, x: Port) -> Port {
    let (hidden, last_axis) = (w.dense(x, [300, 40]), w.constant(Tensor::scalar(-1)));
    let mean = w.op("Mean", &[hidden, last_axis], &[("keep_dims", Attr::Bool(true))]);
    let centred = w.op("Sub", &[hidden, mean], &[]);
    let hidden = w.dense(centred, [40, 70]);
    let shares = w.op("Softmax", &[hidden], &[]);
    w.dense(shares, [70, 3])
}

#[test]
fn the_rows_of_a_batch_go_through_narrow_dense_layers_side_by_side() {
    assert_forks(Division::Rows, &[&[96, 300], &[101, 300], &[131, 300], &[397, 300]], layers);
}

#[test]
fn the_images_of_a_batch_go_through_narrow_convolutions_side_by_side() {
    assert_forks(Division::Images, &[&[5, 40, 40, 4], &[3, 64, 64, 4]], |w, x| {
        let x = w.convolve("DepthwiseConv2dNative", x, [3, 3, 4, 1]);
        w.convolve("Conv2D", x, [1, 1, 4, 8])
    });
}

#[test]
fn narrow_towers_run_side_by_side_however_their_nodes_are_interleaved() {
    assert_forks(Division::Branches, &[&[20, 300], &[64, 300]], |w, x| {
        let towers = [200, 190].map(|width| (w.dense(x, [300, width]), width));
        let towers = towers.map(|(hidden, width)| w.dense(hidden, [width, 16]));
        w.op("Mul", &towers, &[])
    });
}

#[test]
fn ops_that_fill_the_cores_are_not_forked() {
    let threads = ComputePool::new(2).unwrap();
    let program = compile(&threads, |w, x| {
        let towers = [400, 390].map(|width| w.dense(x, [300, width]));
        let last_axis = w.constant(Tensor::scalar(-1));
        w.op("ConcatV2", &[towers[0], towers[1], last_axis], &[])
    });
    run(&program, &random(&[64, 300]), false).unwrap();
    assert!(matches!(&program.plan.forks[..], [fork] if !fork.is_worthwhile.load(Relaxed)));
}

#[test]
fn a_batch_that_fails_in_parts_is_reported_whole() {
    let threads = ComputePool::new(16).unwrap();
    let program = compile(&threads, layers);
    run(&program, &random(&[96, 300]), false).unwrap();
    let error = run(&program, &random(&[96, 7]), false).unwrap_err();
    assert!(error.message().contains("[96, 7]"), "{error}");
}
