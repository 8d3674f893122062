//! Lists and fetches the nodes inside a signature, by the names that traces and placements print.

use super::analysis::ModelSource;
use super::info::{NodeInfo, SignatureInfo, TensorSpec};
use super::interface::{Interface, position};
use crate::error::{Code, Error, Result, choices, ensure, error};
use crate::graph::{Graph, Node, Port, split_tensor_name};
use crate::kernels::Registry;
use crate::optimize::{Selected, select};
use crate::tensor::PartialShape;

/// Some of a signature's inputs, and any of its values.
#[derive(Clone)]
pub struct Selection {
    inputs: Vec<usize>,
    input_names: Vec<String>,
    results: Vec<Selected>,
}

impl Selection {
    pub fn apply(&self, ops: &Registry, graph: &mut Graph) -> Result<()> {
        select(ops, graph, &self.results)?;
        let kept = self.inputs.iter().map(|&input| graph.parameters[input]).collect();
        let all = std::mem::replace(&mut graph.parameters, kept);
        let live = graph.live_nodes();
        let unfed = all
            .iter()
            .zip(&self.input_names)
            .filter(|(id, _)| live[**id] && !graph.parameters.contains(id));
        let unfed = Vec::from_iter(unfed.map(|(_, name)| name));
        ensure!(unfed.is_empty(), "it needs the inputs {}; feed them too", choices(unfed));
        graph.prune();
        Ok(())
    }
}

impl Interface {
    /// The interface from some of a signature's inputs to any of its values. A feed is an input's name
    /// or that of its tensor. Returns `None` if one is neither.
    pub fn selecting(&self, feeds: &[String], fetches: &[String]) -> Option<Self> {
        let index_of = |feed: &String| {
            let is_fed = |tensor: &String| split_tensor_name(tensor) == split_tensor_name(feed);
            position(&self.info.inputs, feed).or_else(|| self.feeds.iter().position(is_fed))
        };
        let mut inputs = feeds.iter().map(index_of).collect::<Option<Vec<_>>>()?;
        let named =
            |spec: &TensorSpec, name: &String| TensorSpec { name: name.clone(), ..spec.clone() };
        let specs = inputs.iter().zip(feeds).map(|(&at, feed)| named(&self.info.inputs[at], feed));
        let (specs, mut selected) = (specs.collect(), self.clone());
        selected.defaults = inputs.iter().map(|&input| self.defaults[input].clone()).collect();
        // Of two names for one tensor, the graph reads the first.
        for &[first, alias] in &self.aliases {
            if !inputs.contains(&first) {
                inputs.iter_mut().filter(|it| **it == alias).take(1).for_each(|it| *it = first);
            }
        }
        if (1..inputs.len()).any(|at| inputs[..at].contains(&inputs[at])) {
            return None;
        }
        let any = TensorSpec { name: String::new(), dtype: None, shape: PartialShape::default() };
        let result = |name: &String| match self.info.outputs.iter().position(|it| it.name == *name)
        {
            Some(index) => (self.info.outputs[index].clone(), Selected::Result(index)),
            None => (named(&any, name), Selected::Tensor(name.clone())),
        };
        let (outputs, results) = fetches.iter().map(result).unzip();
        let input_names = self.info.inputs.iter().map(|input| input.name.clone()).collect();
        let (name, unsupported) = (self.info.name.clone(), Vec::new());
        selected.info = SignatureInfo { name, inputs: specs, outputs, unsupported };
        selected.aliases.clear();
        selected.selection = Some(Selection { inputs, input_names, results });
        Some(selected)
    }
}

impl ModelSource {
    pub fn nodes(&self, signature: &str) -> Result<Vec<NodeInfo>> {
        let (interface, imported) = self.import_signature(signature)?;
        let (graph, mut all) = (self.freeze(imported, self.optimizer)?, Vec::new());
        list(&graph, &|index| interface.info.inputs[index].name.clone(), None, &mut all);
        Ok(all)
    }

    /// Imports a signature as a function of some of its inputs, or of all.
    pub fn import_selection(
        &self,
        signature: &str,
        feeds: Option<&[String]>,
        fetches: &[String],
    ) -> Result<(Interface, Graph)> {
        let (whole, graph) = self.import_signature(signature)?;
        let all = Vec::from_iter(whole.info.inputs.iter().map(|input| input.name.clone()));
        let selected = whole.selecting(feeds.unwrap_or(&all), fetches);
        let unfit = || error!(Aborted, "the feeds are not inputs of {signature:?}");
        Ok((selected.ok_or_else(unfit)?, graph))
    }
}

/// Whether a fetch that fails among the top-level nodes may be of a node inside a signature.
pub fn may_be_inside(error: &Error) -> bool {
    error.code() == Code::NotFound || error.message().contains("is inside a loop")
}

fn list(
    graph: &Graph,
    parameter: &dyn Fn(usize) -> String,
    within: Option<&Node>,
    all: &mut Vec<NodeInfo>,
) {
    let tensor = |port: &Port| {
        let source = &graph.nodes[port.node];
        let is_source = |&id: &usize| id == port.node;
        match (source.op == Node::PARAMETER, port.index) {
            (true, _) => parameter(graph.parameters.iter().position(is_source).unwrap_or(0)),
            (_, 0) => source.name.clone(),
            (_, index) => format!("{}:{index}", source.name),
        }
    };
    for node in graph.nodes.iter().filter(|node| node.op != Node::PARAMETER) {
        all.push(NodeInfo {
            name: node.name.clone(),
            op: node.op.clone(),
            inputs: node.inputs.iter().map(tensor).collect(),
            outputs: node.outputs,
            within: within.map(|outer| outer.name.clone()),
        });
        node.bodies
            .iter()
            .for_each(|body| list(body, &|index| format!("#{index}"), Some(node), all));
    }
}
