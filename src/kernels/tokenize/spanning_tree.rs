//! `MaxSpanningTree`: the best head for each word of a sentence, by Chu, Liu and Edmonds's method.

use smallvec::smallvec;

use crate::error::{Error, Result, bail, ensure, error};
use crate::kernels::base::{Context, Kernel, Registry, Setup, dims, kernel_with_outputs, sizes};
use crate::tensor::{DType, convert};

pub fn register(ops: &mut Registry) {
    ops.add("MaxSpanningTree", 2, build).outputs(&["max_scores", "argmax_sources"]);
}

fn build(setup: &Setup) -> Result<Kernel> {
    let is_forest = setup.get_or("forest", false)?;
    kernel_with_outputs(move |args, cx| {
        let ([graphs], [rows, side, columns]) = (dims(&args[0])?, dims(&args[1])?);
        ensure!((rows, columns) == (graphs, side), "the scores must be a square for each graph");
        let dtype = args[1].dtype();
        // Scores are rounded as their own dtype's would be, since that decides near ties.
        let round: fn(f64) -> f64 = match dtype {
            DType::F32 => |score| (score as f32).into(),
            DType::F64 | DType::I32 => |score| score,
            _ => bail!(InvalidArgument, "the scores cannot be {dtype}"),
        };
        let _room = cx.reserve(args[1].len() * size_of::<f64>())?;
        let (scores, counts) = (args[1].cast(DType::F64)?, sizes(&args[0])?);
        let (mut totals, mut heads) = (Vec::new(), cx.allocate(DType::I32, &[graphs, side])?);
        for (graph, &nodes) in counts.iter().enumerate() {
            ensure!(
                (1..=side).contains(&nodes),
                "graph {graph} has {nodes} nodes, not 1 to {side}"
            );
            let score =
                |to: usize, from: usize| scores.words::<f64>()[(graph * side + to) * side + from];
            let _arcs = cx.reserve(2 * nodes * (nodes + 1) * size_of::<Option<Arc>>())?;
            let found = Digraph::new(cx, nodes, score, is_forest, round)?.best_heads(cx)?;
            let roots = found.iter().enumerate().filter(|(node, head)| node == *head).count();
            if roots > 1 && !is_forest {
                return Err(infeasible());
            }
            totals.push(
                found.iter().enumerate().fold(0.0, |sum, (to, &from)| round(sum + score(to, from))),
            );
            let padded = found.into_iter().map(|head| head as i32).chain(std::iter::repeat(-1));
            heads.words_mut()[graph * side..][..side]
                .iter_mut()
                .zip(padded)
                .for_each(|(to, head)| *to = head);
        }
        let mut best = cx.allocate(dtype, &[graphs])?;
        convert(&totals.into(), &mut best)?;
        Ok(smallvec![best, heads])
    })
}

fn infeasible() -> Error {
    error!(FailedPrecondition, "the finite scores of a graph make no spanning tree")
}

/// An arc between two of the given nodes. One from a node to itself makes it a root.
#[derive(Clone, Copy)]
struct Arc {
    from: usize,
    to: usize,
    score: f64,
}

/// The given nodes, and after them one for each cycle that has been contracted.
struct Digraph {
    /// For each node, its arc as a root and then its best arc from each given node.
    incoming: Vec<Vec<Option<Arc>>>,
    round: fn(f64) -> f64,
}

impl Digraph {
    fn new(
        cx: &Context,
        nodes: usize,
        score: impl Fn(usize, usize) -> f64,
        is_forest: bool,
        round: fn(f64) -> f64,
    ) -> Result<Self> {
        cx.spend(4 * nodes * nodes)?;
        let arc = |to, from| {
            Some(Arc { from, to, score: score(to, from) }).filter(|it| it.score.is_finite())
        };
        let arcs_to = |to| {
            let others = (0..nodes).map(|from| arc(to, from).filter(|_| from != to));
            Vec::from_iter([arc(to, to)].into_iter().chain(others))
        };
        let mut incoming = Vec::from_iter((0..nodes).map(arcs_to));
        if !is_forest {
            // A second root must cost more than any choice of the other arcs can gain.
            let scores = || incoming.iter().flatten().flatten().map(|arc| arc.score);
            let spread =
                round(scores().fold(f64::MIN, f64::max) - scores().fold(f64::MAX, f64::min));
            let penalty = round(1.0 + round((nodes + 1) as f64 * spread));
            incoming
                .iter_mut()
                .flat_map(|arcs| &mut arcs[0])
                .for_each(|root| root.score = round(root.score - penalty));
        }
        Ok(Self { incoming, round })
    }

    fn best_heads(mut self, cx: &Context) -> Result<Vec<usize>> {
        let nodes = self.incoming.len();
        // `outermost` is the node that each given node is now part of.
        let (mut chosen, mut outermost) = (Vec::<Arc>::new(), Vec::from_iter(0..nodes));
        let mut part_of = vec![usize::MAX; 2 * nodes];
        while let Some(arcs) = self.incoming.get(chosen.len()) {
            cx.spend(16 * nodes)?;
            // Of equal arcs, tensorflow-text takes the last.
            let best = arcs
                .iter()
                .flatten()
                .reduce(|best, arc| if arc.score >= best.score { arc } else { best });
            let node = chosen.len();
            chosen.push(*best.ok_or_else(infeasible)?);
            let head = |node: &usize| {
                chosen.get(*node).filter(|it| it.from != it.to).map(|it| outermost[it.from])
            };
            let mut path = Vec::from_iter(std::iter::successors(head(&node), |at| {
                head(at).filter(|_| *at != node)
            }));
            if path.pop() != Some(node) {
                continue;
            }
            let (cycle, contracted) = ([&[node], &path[..]].concat(), self.incoming.len());
            cycle.iter().for_each(|&member| part_of[member] = contracted);
            outermost
                .iter_mut()
                .filter(|it| part_of[**it] == contracted)
                .for_each(|it| *it = contracted);
            let is_outside = |arc: &Arc| arc.from == arc.to || outermost[arc.from] != contracted;
            let merged = self.merge(&cycle, &chosen, is_outside);
            self.incoming.push(merged);
        }
        // The arc into a cycle takes the place of the arc of each member that it passes.
        let (mut heads, mut is_replaced) = (vec![0; nodes], vec![false; chosen.len()]);
        for (node, arc) in chosen.iter().enumerate().rev() {
            if !is_replaced[node] {
                heads[arc.to] = arc.from;
                let members = std::iter::successors(Some(arc.to), |&at| {
                    Some(part_of[at]).filter(|_| at != node)
                });
                members.for_each(|member| is_replaced[member] = true);
            }
        }
        Ok(heads)
    }

    /// The arcs into a cycle, each scored by what it gains over the arc that it would replace.
    fn merge(
        &self,
        cycle: &[usize],
        chosen: &[Arc],
        is_outside: impl Fn(&Arc) -> bool,
    ) -> Vec<Option<Arc>> {
        let mut merged = vec![None::<Arc>; self.incoming[0].len()];
        for &member in cycle {
            for (best, arc) in merged.iter_mut().zip(&self.incoming[member]) {
                let Some(arc) = arc.filter(&is_outside) else { continue };
                let score = (self.round)(arc.score - chosen[member].score);
                if best.is_none_or(|best| best.score < score) {
                    *best = Some(Arc { score, ..arc });
                }
            }
        }
        merged
    }
}
