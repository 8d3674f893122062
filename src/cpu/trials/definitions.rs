//! The kernels against TensorFlow's definitions of their ops.

use std::collections::{BTreeMap, HashMap};

use prost::Message;

use super::{Bench, FIXTURES};
use crate::graph::{Attr, Attrs, Flow, Node};
use crate::proto::{ArgDef, AttrValue};

#[derive(Message)]
struct OpList {
    #[prost(message, repeated, tag = "1")]
    ops: Vec<Op>,
}

#[derive(Message)]
struct Op {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, repeated, tag = "3")]
    outputs: Vec<ArgDef>,
    #[prost(message, repeated, tag = "4")]
    defaults: Vec<Preset>,
}

#[derive(Message)]
struct Preset {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, required, tag = "3")]
    value: AttrValue,
}

fn definitions() -> HashMap<String, Op> {
    let bytes = std::fs::read(format!("{FIXTURES}/op_definitions.pb")).unwrap();
    OpList::decode(&bytes[..]).unwrap().ops.into_iter().map(|op| (op.name.clone(), op)).collect()
}

#[test]
fn outputs_have_the_names_that_function_bodies_use() {
    let (bench, definitions, mut wrong) = (Bench::new(), definitions(), Vec::new());
    for graph in bench.families() {
        graph.visit(&mut |_, node| {
            let Some((op, def)) = bench.ops.get(&node.op).zip(definitions.get(&node.op)) else {
                return;
            };
            let mut start = 0;
            for output in &def.outputs {
                let length = [&output.number_attr[..], &output.type_list_attr].concat();
                let end = start
                    + match node.attrs.raw(&length) {
                        Some(Attr::List(types)) => types.len(),
                        Some(_) => node.attrs.get(&length).unwrap(),
                        None => 1,
                    };
                if op.outputs_named(&output.name, node) != Some(start..end) {
                    wrong.push(format!("{}:{}", node.op, output.name));
                }
                start = end;
            }
        });
    }
    assert_eq!(wrong, [""; 0]);
}

#[test]
fn attributes_that_an_export_leaves_out_have_tensorflows_defaults() {
    let (bench, definitions) = (Bench::new(), definitions());
    let strip = |node: &mut Node| {
        let def = definitions.get(&node.op).filter(|_| Flow::of(&node.op).is_none());
        let defaults = def.iter().flat_map(|def| &def.defaults);
        let defaults = BTreeMap::from_iter(defaults.map(|a| (a.name.clone(), a.value.clone())));
        for (name, default) in Attrs::decode(&defaults, &Attrs::default()).iter() {
            if node.attrs.raw(name) == Some(default) {
                node.attrs.remove(name);
            }
        }
    };
    let changed = bench.changed_results(strip, &|_, kernel, inputs| bench.run(kernel, inputs));
    assert_eq!(changed, [""; 0]);
}
