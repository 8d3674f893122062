//! The loop of `map_fn`, whose iteration `i` reads item `i` of some lists and writes item `i` of others.
//!
//! An iteration sees only its own row, so whatever it does with that row needs no rule.

use std::rc::Rc;

use super::fact::{Fact, Filling, Form, Space};
use super::lists::entry_list;
use crate::graph::{Graph, ListRule, Node, Port, RowRule};

/// What a value is within one iteration.
#[derive(Clone, Copy, PartialEq)]
enum IterationRole {
    /// The value depends on nothing but shared values and the iteration's own items.
    Local,
    /// The value is the number of the iteration.
    Counter,
    NextCounter,
    /// The value is the number of entries.
    Limit,
    /// The value is true while the counter is below the limit.
    InRange,
    InputList,
    /// The value is the output list that is this loop variable, before the iteration has written it.
    OutputList(usize),
    Written(usize),
}

/// The results of a `While` that maps over the entries of a space, or `None` for any other loop.
/// `is_repeatable` tells whether a node gives the same result whenever it has the same inputs.
pub fn follow(
    node: &Node,
    inputs: &[Rc<Fact>],
    is_repeatable: &dyn Fn(&Node) -> bool,
) -> Option<Vec<Rc<Fact>>> {
    let space = inputs.iter().find(|input| matches!(input.form, Form::EntryList(_)))?.space;
    let [condition, body] = &node.bodies[..] else { return None };
    let roles = inputs.iter().enumerate().map(|(at, input)| role_at_entry(body, at, input, space));
    let roles = roles.collect::<Option<Vec<_>>>()?;
    (result_roles(condition, &roles, is_repeatable)? == [IterationRole::InRange]).then_some(())?;
    let results = result_roles(body, &roles, is_repeatable)?;
    let output = |((&before, after), input): ((&IterationRole, IterationRole), &Rc<Fact>)| match (
        before, after,
    ) {
        (IterationRole::Counter, IterationRole::NextCounter) => {
            Fact::count(input.dtype, &[], space)
        }
        (IterationRole::OutputList(list), IterationRole::Written(same)) if list == same => {
            Some(entry_list(Filling::ByEntry, space))
        }
        (IterationRole::Local | IterationRole::Limit | IterationRole::InputList, _) => {
            Some(input.clone())
        }
        _ => None,
    };
    roles.iter().zip(results).zip(inputs).map(output).collect()
}

fn role_at_entry(
    body: &Graph,
    variable: usize,
    input: &Fact,
    space: Space,
) -> Option<IterationRole> {
    let is_ours = input.space == space;
    match (&input.form, body.passes_through(variable)) {
        (Form::Shared, true) => Some(IterationRole::Local),
        (Form::Shared, false) if input.rank() == 0 && input.integer()? == 0 => {
            Some(IterationRole::Counter)
        }
        (Form::Sizes(_), true) if input.rank() == 0 && input.as_count()? == space => {
            Some(IterationRole::Limit)
        }
        (Form::EntryList(Filling::ByEntry), true) if is_ours => Some(IterationRole::InputList),
        (Form::EntryList(_), false) if is_ours => Some(IterationRole::OutputList(variable)),
        _ => None,
    }
}

/// `None` if any node uses a counter, the limit or a list in another way than `map_fn` does.
fn result_roles(
    graph: &Graph,
    parameters: &[IterationRole],
    is_repeatable: &dyn Fn(&Node) -> bool,
) -> Option<Vec<IterationRole>> {
    use IterationRole::*;
    let mut roles = vec![Vec::new(); graph.nodes.len()];
    for (&node, &role) in graph.parameters.iter().zip(parameters) {
        roles[node] = vec![role];
    }
    let role_of =
        |roles: &[Vec<IterationRole>], port: &Port| roles[port.node].get(port.index).copied();
    let is_one = |port: &Port| {
        let value = graph.constant(graph.source(*port)).filter(|value| value.rank() == 0);
        value.is_some_and(|value| value.integer().is_ok_and(|it| it == 1))
    };
    for (id, node) in graph.nodes.iter().enumerate().filter(|(_, it)| it.op != Node::PARAMETER) {
        let inputs = node.inputs.iter().map(|port| role_of(&roles, port));
        let inputs = inputs.collect::<Option<Vec<_>>>()?;
        let is_local = inputs.iter().all(|&role| role == Local);
        roles[id] = match (node.op.as_str(), node.traits.rows, &inputs[..]) {
            _ if node.traits.forwards_inputs => inputs,
            _ if is_local => {
                let varies = |node: &Node| !is_repeatable(node);
                (!varies(node) && !node.bodies.iter().any(|body| body.any(&varies)))
                    .then_some(())?;
                vec![Local; node.outputs]
            }
            (_, Some(RowRule::List(ListRule::GetItem)), [InputList, Counter, Local]) => vec![Local],
            (_, Some(RowRule::List(ListRule::SetItem)), &[OutputList(list), Counter, Local]) => {
                vec![Written(list)]
            }
            ("Add" | "AddV2", _, [Counter, Local] | [Local, Counter])
                if node.inputs.iter().any(is_one) =>
            {
                vec![NextCounter]
            }
            ("Less", _, [Counter, Limit]) | ("LogicalAnd", _, [InRange, InRange]) => vec![InRange],
            _ => return None,
        };
    }
    graph.results.iter().map(|port| role_of(&roles, port)).collect()
}
