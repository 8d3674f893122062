//! Checks the inference ops on forests of `make_forests.py`, which only an init op could load.

use fastrand::Rng;

use super::Checker;
use crate::graph::{Attr, Graph, Node, Port};
use crate::kernels::forest_fixture;
use crate::tensor::Tensor;

pub fn check(checker: &mut Checker, rng: &mut Rng) {
    for op in ["SimpleMLInferenceOpWithHandle", "SimpleMLInferenceLeafIndexOpWithHandle"] {
        let mut graph = Graph::default();
        let mut inputs = Vec::from_iter((0..3).map(|_| graph.add_parameter("features")));
        let no_sets = [Vec::<i32>::new().into(), vec![0i64].into(), vec![0i64].into()];
        for value in no_sets.into_iter().chain([forest_fixture("regression")]) {
            inputs.push(Port::first(graph.add(Node::constant("constant", value))));
        }
        let mut node = Node::new("forest", op, &inputs);
        if op == "SimpleMLInferenceOpWithHandle" {
            node.attrs.set("dense_output_dim", Attr::Int(1));
            node.outputs = 2;
        }
        checker.cpu.ops.resolve(&mut node);
        graph.results = vec![Port::first(graph.add(node))];
        let mut features = |rows: usize| {
            let mut draw = |width| Vec::from_iter((0..rows * width).map(|_| rng.i32(-1..3)));
            let floats = |values: Vec<i32>| values.into_iter().map(|it| it as f32).collect();
            vec![
                Tensor::from_vec::<f32>([rows, 3], floats(draw(3))).unwrap(),
                Tensor::from_vec::<f32>([rows, 1], floats(draw(1))).unwrap(),
                Tensor::from_vec([rows, 2], draw(2)).unwrap(),
            ]
        };
        checker.check(&graph, &mut features).unwrap();
    }
}
