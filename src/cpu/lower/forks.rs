//! Emits the steps that begin a fork and end its branches, and notes the slots that each branch uses.

use std::collections::HashSet;

use super::{Lowering, Reads, Values};
use crate::cpu::execute::Action;
use crate::cpu::fork::{Branch, Division, Fork};
use crate::cpu::regions::Region;
use crate::graph::{Graph, NodeId, Port};
use crate::kernels::Operand;

/// A fork whose nodes are being lowered.
pub struct OpenFork {
    index: usize,
    cuts: Vec<NodeId>,
    /// The branch that is being lowered.
    branch: usize,
    /// The values that each branch makes.
    made: Vec<Vec<Port>>,
    /// The values from before the fork that it reads.
    read: HashSet<Port>,
}

impl Values {
    /// The slot of a value, which is `None` for a constant and for a value that nothing reads.
    fn slot(&self, port: Port) -> Option<usize> {
        self.operands.get(&port)?.slot()
    }

    fn is_owned(&self, port: Port) -> bool {
        matches!(self.operands[&port], Operand::LastUse(_))
    }
}

impl Lowering<'_> {
    pub(super) fn begin_fork(
        &mut self,
        Region { division, cuts, is_promising }: Region,
        graph: &Graph,
        values: &Values,
    ) -> Option<OpenFork> {
        let (mut branches, mut made, mut read) = (Vec::new(), Vec::new(), HashSet::new());
        for ids in cuts.windows(2).map(|cut| cut[0]..cut[1]) {
            let nodes = || ids.clone().zip(&graph.nodes[ids.clone()]);
            let ports = nodes().flat_map(|(_, node)| &node.inputs).filter(|it| it.node < cuts[0]);
            let ports = HashSet::<Port>::from_iter(ports.copied());
            let inputs = ports.iter().filter_map(|&port| values.slot(port)).collect();
            branches.push(Branch { steps: 0..0, inputs, outputs: Vec::new() });
            let steps = nodes().filter(|(_, node)| !node.is_plumbing());
            let outputs =
                steps.flat_map(|(node, it)| (0..it.outputs).map(move |index| Port { node, index }));
            made.push(outputs.collect());
            read.extend(ports);
        }
        let batch = || graph.nodes[cuts[0]].inputs[0];
        let can_divide = match division {
            Division::Branches => true,
            Division::Rows => values.slot(batch()).is_some(),
            Division::Images => values.is_owned(batch()),
        };
        if !can_divide {
            return None;
        }
        let index = self.forks.len();
        branches[0].steps.start = 1 + self.push_marker(Action::Fork(index));
        let is_worthwhile = is_promising.into();
        self.forks.push(Fork { division, branches, dying: Vec::new(), is_worthwhile });
        Some(OpenFork { index, cuts, branch: 0, made, read })
    }

    /// Ends the branches that stop before this node, the innermost first.
    pub(super) fn end_branches(&mut self, open: &mut Vec<OpenFork>, at: NodeId, values: &Values) {
        while let Some(inner) = open.last_mut().filter(|it| it.cuts[it.branch + 1] == at) {
            let end = self.push_marker(Action::EndBranch(inner.index));
            let Fork { branches, dying, .. } = &mut self.forks[inner.index];
            let is_live = |port: &&Port| values.reads_left.get(port).is_some_and(|&left| left > 0);
            let outputs = inner.made[inner.branch].iter().filter(is_live);
            branches[inner.branch].outputs = outputs.filter_map(|&it| values.slot(it)).collect();
            branches[inner.branch].steps.end = end;
            inner.branch += 1;
            if let Some(next) = branches.get_mut(inner.branch) {
                next.steps.start = end + 1;
                return;
            }
            let dead = inner.read.iter().filter(|port| !is_live(port) && values.is_owned(**port));
            *dying = dead.filter_map(|&port| values.slot(port)).collect();
            open.pop();
        }
    }

    fn push_marker(&mut self, action: Action) -> usize {
        self.push(action, Reads::default(), Vec::new(), String::new())
    }
}
