//! The kernels against TensorFlow's definitions of their ops.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use prost::Message;

use super::{Bench, FIXTURES, Interpreter};
use crate::error::Code;
use crate::graph::{Attr, Attrs, Flow, Node, decode_dtype, encode_dtype};
use crate::kernels::Kernel;
use crate::proto::{ArgDef, AttrValue};
use crate::tensor::{DType, Tensor};

#[derive(Message)]
struct OpList {
    #[prost(message, repeated, tag = "1")]
    ops: Vec<Op>,
}

#[derive(Message)]
struct Op {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, repeated, tag = "2")]
    inputs: Vec<ArgDef>,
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

/// A kernel need not read the attributes that are types, since most only describe its inputs.
#[test]
fn a_type_that_only_an_attribute_gives_is_never_ignored() {
    let (bench, definitions) = (Bench::new(), definitions());
    let (tried, ignored) = (RefCell::new(BTreeSet::new()), RefCell::new(BTreeSet::new()));
    let try_another_type = |node: &Node, inputs: &[Tensor], output: &ArgDef| {
        let (op, attr) = (bench.ops.get(&node.op)?, &output.type_attr);
        let declared: DType = node.attrs.get(attr).ok()?;
        tried
            .borrow_mut()
            .insert((node.op.clone(), attr.clone(), encode_dtype(declared)))
            .then_some(())?;
        let dtype = if declared == DType::I64 { DType::I32 } else { DType::I64 };
        let mut node = node.clone();
        node.attrs.set(attr, Attr::Type(encode_dtype(dtype)));
        let outputs = bench.run(&op.build(&node, None).ok()?, inputs).ok()?;
        let outputs = &outputs[op.outputs_named(&output.name, &node)?];
        outputs.iter().any(|it| it.dtype() != dtype).then(|| format!("{}.{attr}", node.op))
    };
    let call = |node: &Node, kernel: &Kernel, inputs: &[Tensor]| {
        // A constant's `dtype` repeats that of its value.
        if let Some(def) = definitions.get(&node.op).filter(|_| node.value().is_none()) {
            let is_free =
                |it: &&ArgDef| def.inputs.iter().all(|input| input.type_attr != it.type_attr);
            let free = def.outputs.iter().filter(is_free);
            ignored.borrow_mut().extend(free.filter_map(|it| try_another_type(node, inputs, it)));
        }
        bench.run(kernel, inputs)
    };
    for graph in bench.families() {
        Interpreter::new(&bench, &call).run(&graph, Vec::new());
    }
    assert!(tried.borrow().len() > 100);
    assert_eq!(ignored.into_inner(), BTreeSet::new());
}

#[test]
fn a_dtype_that_a_kernel_lacks_is_refused_before_any_call() {
    let (bench, definitions) = (Bench::new(), definitions());
    let tried = RefCell::new(BTreeSet::new());
    let listed = std::fs::read_to_string(format!("{FIXTURES}/op_dtypes.txt")).unwrap();
    let tensorflow_runs = HashMap::<_, _>::from_iter(listed.lines().map(|line| {
        let words = Vec::from_iter(line.split(' '));
        let dtypes = words[2..].iter().filter_map(|it| decode_dtype(it.parse().unwrap()).ok());
        (
            (words[0], words[1]),
            Vec::from_iter(dtypes.filter(|it| it.size().is_some() || *it == DType::String)),
        )
    }));
    let late = RefCell::new(BTreeMap::<String, BTreeSet<String>>::new());
    let try_dtype = |node: &Node, inputs: &[Tensor], attr: &str, dtype: DType| {
        let (def, mut changed) = (definitions.get(&node.op)?, node.clone());
        let mut types = def.inputs.iter().flat_map(|input| {
            let count = match node.attrs.raw(&input.type_list_attr) {
                Some(Attr::List(types)) => types.len(),
                _ => node.attrs.get(&input.number_attr).unwrap_or(1),
            };
            std::iter::repeat_n(&input.type_attr, count)
        });
        let convert = |input: &Tensor| match types.next() {
            Some(name) if name == attr => {
                input.cast(dtype).or_else(|_| Tensor::zeros(dtype, input.shape())).ok()
            }
            _ => Some(input.clone()),
        };
        let inputs: Vec<_> = inputs.iter().map(convert).collect::<Option<_>>()?;
        changed.attrs.set(attr, Attr::Type(encode_dtype(dtype)));
        let kernel = bench.ops.get(&node.op)?.build(&changed, None).ok()?;
        bench.run(&kernel, &inputs).err().filter(|error| error.code() == Code::Unimplemented)
    };
    bench.for_each_call(|node, _, inputs| {
        if inputs.iter().any(|input| input.is_empty() || input.len() > 1000) {
            return;
        }
        for (attr, _) in node.attrs.iter().filter(|(_, attr)| matches!(attr, Attr::Type(_))) {
            if tried.borrow_mut().insert((node.op.clone(), attr.to_owned())) {
                let refused = tensorflow_runs
                    .get(&(&node.op[..], attr))
                    .into_iter()
                    .flatten()
                    .filter(|&&it| try_dtype(node, inputs, attr, it).is_some());
                for dtype in refused {
                    let key = format!("{}.{attr}", node.op);
                    late.borrow_mut().entry(key).or_default().insert(dtype.to_string());
                }
            }
        }
    });
    assert!(tried.borrow().len() > 500);
    assert_eq!(late.into_inner(), BTreeMap::new());
}
