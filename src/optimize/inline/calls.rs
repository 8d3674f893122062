//! Imports the functions that nodes name: in the place of a call, or as a node's bodies.

use super::constraints::InheritedPlacement;
use super::scope::{Imported, Scope};
use super::{Inliner, MAX_DEPTH, MAX_NODES};
use crate::error::{Result, bail, ensure, error};
use crate::graph::{Attr, Flow, FunctionRef, Graph, Node, NodeId, Port, Ports};
use crate::kernels::is_unsupported_writer;
use crate::optimize::legacy::has_dataflow_control;
use crate::proto::{AttrKind, FunctionDef, NodeDef, OpDef};

/// One use of a function.
struct CallSite<'a> {
    function: &'a FunctionRef,
    arguments: &'a [Port],
    after: Vec<NodeId>,
    inherited: InheritedPlacement,
}

impl<'a> Inliner<'a> {
    /// Returns the function that a node calls, if the node is a call.
    pub(super) fn callee(&self, def: &NodeDef, node: &Node) -> Result<Option<FunctionRef>> {
        Ok(match def.op.as_str() {
            name if self.library.contains(name) => {
                Some(FunctionRef { name: name.to_owned(), attrs: node.attrs.clone() })
            }
            // Each call is a batch by itself, unless the runtime batches the whole function.
            "PartitionedCall" | "StatefulPartitionedCall" | "BatchFunction" => {
                Some(node.attrs.get::<&FunctionRef>("f")?.clone())
            }
            _ => None,
        })
    }

    /// Imports a call, whose inputs are those of `node`.
    pub(super) fn add_call(
        &mut self,
        graph: &mut Graph,
        scope: &Scope,
        def: &NodeDef,
        function: &FunctionRef,
        node: Node,
    ) -> Result<Imported> {
        let (arguments, after, inherited) =
            (&node.inputs, node.after, scope.constraints.inside(def));
        let may_inline = self.inlines
            && !scope.has_dataflow_control
            && !has_dataflow_control(&self.library.get(&function.name)?.node_def);
        self.call(graph, CallSite { function, arguments, after, inherited }, may_inline)
    }

    /// Gives a loop or a branch its functions.
    pub(super) fn add_bodies(
        &mut self,
        node: &mut Node,
        flow: Flow,
        inherited: &InheritedPlacement,
    ) -> Result<()> {
        let functions: Vec<&FunctionRef> = match flow {
            Flow::While => vec![node.attrs.get("cond")?, node.attrs.get("body")?],
            Flow::If => vec![node.attrs.get("then_branch")?, node.attrs.get("else_branch")?],
            Flow::Case | Flow::Call => node.attrs.get("branches")?,
        };
        let arguments = node
            .inputs
            .len()
            .checked_sub(flow.first_argument())
            .ok_or_else(|| error!(InvalidArgument, "it has no inputs"))?;
        for function in functions {
            let mut body = Graph::default();
            let parameters: Ports = (0..arguments).map(|_| body.add_parameter("")).collect();
            self.fill(&mut body, function, &parameters, inherited.clone())?;
            node.bodies.push(body);
        }
        let counts: Vec<_> = node.bodies.iter().map(|body| body.results.len()).collect();
        node.outputs = match (flow, &counts[..]) {
            (Flow::While, &[1, count]) if count == arguments => count,
            (Flow::If | Flow::Case, [count, rest @ ..])
                if rest.iter().all(|other| other == count) =>
            {
                *count
            }
            _ => {
                bail!(InvalidArgument, "its functions return {counts:?} values, which do not match")
            }
        };
        node.has_effects = node.bodies.iter().any(Graph::has_effects);
        Ok(())
    }

    /// Gives an op of a tf.data pipeline the function that an attribute names.
    pub(super) fn add_function(
        &mut self,
        node: &mut Node,
        attr: &str,
        inherited: InheritedPlacement,
    ) -> Result<()> {
        let (function, mut body) = (node.attrs.get::<&FunctionRef>(attr)?, Graph::default());
        let arguments = &self.library.signature(&function.name)?.input_arg;
        let parameters: Ports = arguments.iter().map(|_| body.add_parameter("")).collect();
        self.fill(&mut body, function, &parameters, inherited)?;
        node.bodies.push(body);
        Ok(())
    }

    /// Makes a function the whole of a graph.
    pub(super) fn fill(
        &mut self,
        graph: &mut Graph,
        function: &FunctionRef,
        arguments: &[Port],
        inherited: InheritedPlacement,
    ) -> Result<()> {
        let call = CallSite { function, arguments, after: Vec::new(), inherited };
        graph.results = self.call(graph, call, true)?.call_results.unwrap_or_default();
        Ok(())
    }

    fn call(&mut self, graph: &mut Graph, call: CallSite, may_inline: bool) -> Result<Imported> {
        let (name, outer) =
            (&call.function.name, self.active.iter().position(|active| active == call.function));
        // This error is never seen: it makes the import begin again.
        ensure!(outer.is_none() || !self.recursive.insert(name.clone()), "{name:?} is recursive");
        let is_recursive = self.recursive.contains(name);
        if may_inline && !is_recursive {
            return self.expand(graph, call);
        }
        let mut node = Node {
            after: call.after,
            constraint: call.inherited.constraint(),
            ..Node::new(name, "PartitionedCall", call.arguments)
        };
        if is_recursive {
            node.attrs.set("_callee", Attr::Int(outer.unwrap_or(self.active.len()) as i64));
        }
        if outer.is_some() {
            let outputs = self.signature(name, call.arguments.len())?.output_arg.len();
            (node.op, node.outputs, node.has_effects) = (Node::RECURSE.to_owned(), outputs, true);
        } else {
            let mut body = Graph::default();
            let arguments: &Ports =
                &call.arguments.iter().map(|_| body.add_parameter("")).collect();
            let call = CallSite { arguments, after: Vec::new(), ..call };
            body.results = self.expand(&mut body, call)?.call_results.unwrap_or_default();
            (node.outputs, node.has_effects) = (body.results.len(), body.has_effects());
            node.bodies.push(body);
        }
        let (outputs, node) = (0..node.outputs, graph.add(node));
        Ok(Imported {
            node,
            call_results: Some(outputs.map(|index| Port { node, index }).collect()),
        })
    }

    fn signature(&self, name: &str, arguments: usize) -> Result<&'a OpDef> {
        let signature = self.library.signature(name)?;
        let expected = signature.input_arg.len();
        ensure!(
            expected == arguments,
            "function {name:?} takes {expected} arguments, not {arguments}"
        );
        Ok(signature)
    }

    /// Adds the nodes of a function's body.
    fn expand(&mut self, graph: &mut Graph, call: CallSite) -> Result<Imported> {
        let CallSite { function, arguments, after, inherited } = call;
        let (name, def) = (&function.name, self.library.get(&function.name)?);
        ensure!(
            self.active.len() < MAX_DEPTH,
            Unimplemented,
            "function {name:?} is nested more than {MAX_DEPTH} deep"
        );
        self.looked_at += 1 + def.node_def.len() + arguments.len();
        ensure!(
            self.looked_at <= 8 * MAX_NODES,
            ResourceExhausted,
            "the graph has far more than {MAX_NODES} nodes and arguments once calls are inlined"
        );
        // An error ends the whole import, so only success has to undo the push.
        self.active.push(function.clone());
        let must_compile = def.attr.get("_XlaMustCompile").and_then(|attr| attr.value.as_ref());
        let was_under_xla = self.is_under_xla;
        self.is_under_xla |= must_compile == Some(&AttrKind::Bool(true));
        let OpDef { input_arg: inputs, output_arg: outputs, .. } =
            self.signature(name, arguments.len())?;
        let mut scope = Scope::new(
            &def.node_def,
            Some(name.as_str().into()),
            &function.attrs,
            inherited,
            &mut self.groups,
        )?;
        scope.given.extend(
            inputs.iter().zip(arguments).map(|(arg, &port)| ((arg.name.as_str(), 0), port)),
        );
        scope.entry = (!after.is_empty()).then(|| graph.add(Node::join(name, after)));
        let mut results = Vec::new();
        for output in outputs {
            let source = def.ret.get(&output.name).ok_or_else(|| {
                error!(InvalidArgument, "function {name:?} does not return {:?}", output.name)
            })?;
            results.push(self.value(graph, &mut scope, source)?);
        }
        let mut finished = self.import_effects(graph, &mut scope, def)?;
        self.active.pop();
        self.is_under_xla = was_under_xla;
        // Such a function is a graph of its own, and a node cannot wait for one inside a loop.
        finished.retain(|_| !scope.has_dataflow_control);
        Ok(Imported { node: graph.add(Node::join(name, finished)), call_results: Some(results) })
    }

    /// Imports what a function does besides computing its results, and returns the nodes that a
    /// caller has to wait for.
    fn import_effects<'s>(
        &mut self,
        graph: &mut Graph,
        scope: &mut Scope<'s>,
        def: &'s FunctionDef,
    ) -> Result<Vec<NodeId>> {
        let mut finished: Vec<NodeId> = scope.entry.into_iter().collect();
        for target in def.control_ret.values() {
            let node = self.completion(graph, scope, target)?;
            graph.targets.extend(node);
            finished.extend(node);
        }
        for node in &def.node_def {
            let may_have_effects = matches!(
                node.op.as_str(),
                "StatefulPartitionedCall" | "BatchFunction" | "While" | "If" | "Case"
            ) || self.library.contains(&node.op);
            let op = self.ops.get(&node.op);
            // An op that writes state and that we have no kernel for must be reported, not pruned.
            let is_unknown_writer = op.is_none() && is_unsupported_writer(&node.op);
            if may_have_effects || is_unknown_writer || op.is_some_and(|op| op.has_effects) {
                let node = self.completion(graph, scope, &node.name)?;
                graph.targets.extend(node.filter(|_| is_unknown_writer));
                finished.extend(node);
            }
        }
        Ok(finished)
    }
}
