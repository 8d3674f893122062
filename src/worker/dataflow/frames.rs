//! Where a run's values wait: each running loop has a frame, which holds the state of each
//! iteration.

use std::collections::{BTreeMap, HashMap, VecDeque};

use slab::Slab;

use super::{Dataflow, EnterAttrs, Vertex, VertexKind};
use crate::error::{Result, error};
use crate::kernels::combine_hashes;
use crate::tensor::Tensor;
use crate::worker::rendezvous::{FrameAndIter, Value};

/// One iteration of one frame.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct IterationId {
    /// The frame's index in [`Frames`].
    frame: usize,
    iteration: u64,
}

/// A vertex whose inputs have all come.
pub struct Ready {
    pub vertex: usize,
    pub at: IterationId,
    pub inputs: Vec<Value>,
    /// Whether the vertex is on a branch that was not taken.
    pub is_dead: bool,
}

/// The outputs of a vertex that has run. Missing outputs are dead.
#[derive(Clone)]
pub struct Completed {
    pub vertex: usize,
    pub outputs: Vec<Value>,
    pub is_dead: bool,
}

#[derive(Default)]
struct PendingInputs {
    inputs: Vec<Value>,
    arrived: usize,
    is_dead: bool,
    /// How many of the vertex's control inputs have run.
    controls_arrived: usize,
    has_run: bool,
}

#[derive(Default)]
struct IterationState {
    waiting: HashMap<usize, PendingInputs>,
    /// The number of vertices that are ready or running in this iteration, plus its running inner
    /// loops.
    unfinished: usize,
}

#[derive(Default)]
struct FrameState {
    /// The id is the same on every task, so that it can be part of a tensor's key.
    id: u64,
    /// The iteration in which the loop was entered, and the hash of the loop's name.
    origin: Option<(IterationId, u64)>,
    enters_left: usize,
    parallel_iterations: u64,
    iterations: BTreeMap<u64, IterationState>,
    constants: Vec<Completed>,
    /// The inputs of an iteration that must wait until an earlier iteration has ended.
    held_back: Vec<Completed>,
    /// Whether each `Exit` has been live. An `Exit` is dead in every iteration but the last, and is
    /// dead outside the loop only if it was never live.
    exits: BTreeMap<usize, bool>,
}

pub struct Frames<'a> {
    graph: &'a Dataflow,
    frames: Slab<FrameState>,
    entered: HashMap<(IterationId, u64), usize>,
    pub ready: VecDeque<Ready>,
}

impl<'a> Frames<'a> {
    pub fn new(graph: &'a Dataflow) -> Self {
        let mut frames =
            Self { graph, frames: Slab::new(), entered: HashMap::new(), ready: VecDeque::new() };
        let root = IterationId { frame: frames.frames.insert(FrameState::default()), iteration: 0 };
        let sources = graph
            .vertices
            .iter()
            .enumerate()
            .filter(|(_, vertex)| vertex.inputs + vertex.control_inputs == 0);
        sources.for_each(|(vertex, _)| frames.make_ready(vertex, root, Vec::new(), false));
        frames
    }

    pub fn frame_iter(&self, IterationId { frame, iteration }: IterationId) -> FrameAndIter {
        FrameAndIter { frame_id: self.frames[frame].id, iteration }
    }

    fn iteration(&mut self, IterationId { frame, iteration }: IterationId) -> &mut IterationState {
        self.frames[frame].iterations.entry(iteration).or_default()
    }

    fn make_ready(&mut self, vertex: usize, at: IterationId, inputs: Vec<Value>, is_dead: bool) {
        self.iteration(at).unfinished += 1;
        self.ready.push_back(Ready { vertex, at, inputs, is_dead });
    }

    /// Delivers a vertex's outputs, and ends the iterations and loops that are then complete.
    pub fn finish(&mut self, at: IterationId, completed: Completed) -> Result<()> {
        let vertex = &self.graph.vertices[completed.vertex];
        let outside = || error!(InvalidArgument, "node {:?} is not inside a loop", vertex.name);
        match vertex.kind {
            VertexKind::Enter(entry) => self.enter(at, entry, completed)?,
            VertexKind::Exit => {
                let frame = &mut self.frames[at.frame];
                let (outer, _) = frame.origin.ok_or_else(outside)?;
                *frame.exits.entry(completed.vertex).or_default() |= !completed.is_dead;
                if !completed.is_dead {
                    self.deliver(outer, &completed);
                }
            }
            VertexKind::NextIteration if completed.is_dead => {}
            VertexKind::NextIteration => {
                self.frames[at.frame].origin.ok_or_else(outside)?;
                self.continue_in(
                    IterationId { frame: at.frame, iteration: at.iteration + 1 },
                    completed,
                );
            }
            _ => self.deliver(at, &completed),
        }
        self.iteration(at).unfinished -= 1;
        self.settle(at.frame);
        Ok(())
    }

    fn enter(&mut self, at: IterationId, entry: EnterAttrs, completed: Completed) -> Result<()> {
        let origin = (at, entry.frame);
        if !self.entered.contains_key(&origin) {
            let FrameAndIter { frame_id: outer, iteration } = self.frame_iter(at);
            let frame = self.frames.insert(FrameState {
                id: combine_hashes(outer, combine_hashes(iteration, entry.frame)),
                origin: Some(origin),
                enters_left: self.graph.enters[&entry.frame],
                parallel_iterations: entry.parallel_iterations,
                iterations: BTreeMap::from([(0, IterationState::default())]),
                ..FrameState::default()
            });
            self.entered.insert(origin, frame);
            self.iteration(at).unfinished += 1;
        }
        let frame = self.entered[&origin];
        let FrameState { enters_left, iterations, constants, .. } = &mut self.frames[frame];
        *enters_left = enters_left
            .checked_sub(1)
            .ok_or_else(|| error!(InvalidArgument, "a loop is entered twice"))?;
        let iterations =
            if entry.is_constant { iterations.keys().copied().collect() } else { vec![0] };
        constants.extend(entry.is_constant.then(|| completed.clone()));
        iterations
            .into_iter()
            .for_each(|iteration| self.deliver(IterationId { frame, iteration }, &completed));
        self.settle(frame);
        Ok(())
    }

    fn continue_in(&mut self, at: IterationId, completed: Completed) {
        let frame = &mut self.frames[at.frame];
        if !frame.iterations.contains_key(&at.iteration) {
            if frame.iterations.len() as u64 >= frame.parallel_iterations {
                return frame.held_back.push(completed);
            }
            frame.iterations.insert(at.iteration, IterationState::default());
            frame.constants.clone().iter().for_each(|constant| self.deliver(at, constant));
        }
        self.deliver(at, &completed);
    }

    /// Ends a loop's iterations, oldest first, once nothing more can come to them.
    fn settle(&mut self, mut id: usize) {
        while let FrameState {
            origin: Some(origin),
            enters_left: 0,
            iterations,
            held_back,
            exits,
            ..
        } = &mut self.frames[id]
        {
            let (origin, last) = (*origin, iterations.keys().next_back().copied());
            if let Some(oldest) = iterations.first_entry() {
                if oldest.get().unfinished > 0 {
                    return;
                }
                oldest.remove();
                let next = IterationId { frame: id, iteration: last.unwrap_or(0) + 1 };
                std::mem::take(held_back)
                    .into_iter()
                    .for_each(|completed| self.continue_in(next, completed));
                continue;
            }
            let dead = Vec::from_iter(
                exits.iter().filter(|(_, has_lived)| !**has_lived).map(|(&vertex, _)| vertex),
            );
            dead.into_iter().for_each(|vertex| {
                self.deliver(origin.0, &Completed { vertex, outputs: Vec::new(), is_dead: true })
            });
            self.frames.remove(id);
            self.entered.remove(&origin);
            self.iteration(origin.0).unfinished -= 1;
            id = origin.0.frame;
        }
    }

    fn deliver(&mut self, at: IterationId, completed: &Completed) {
        let source = &self.graph.vertices[completed.vertex];
        for edge in &source.out_edges {
            let value: Option<Tensor> = completed.outputs.get(edge.output).cloned().flatten();
            self.arrive(at, edge.vertex, |waiting, vertex| {
                let is_merge = matches!(vertex.kind, VertexKind::Merge);
                // The other input of a loop's `Merge` will never come if the loop is dead.
                let ends_merge =
                    is_merge && value.is_none() && matches!(source.kind, VertexKind::Enter(_));
                waiting.arrived += if ends_merge { vertex.inputs } else { 1 };
                waiting.is_dead |= value.is_none();
                let has_chosen = is_merge && waiting.inputs.iter().any(Option::is_some);
                if !waiting.has_run && !has_chosen {
                    waiting.inputs[edge.input] = value;
                }
            });
        }
        for &successor in &source.control_successors {
            self.arrive(at, successor, |waiting, _| {
                waiting.controls_arrived += 1;
                waiting.is_dead |= completed.is_dead;
            });
        }
    }

    fn arrive(
        &mut self,
        at: IterationId,
        id: usize,
        note: impl FnOnce(&mut PendingInputs, &Vertex),
    ) {
        let (vertex, iteration) = (&self.graph.vertices[id], self.iteration(at));
        let waiting = iteration.waiting.entry(id).or_insert_with(|| PendingInputs {
            inputs: vec![None; vertex.inputs],
            ..PendingInputs::default()
        });
        note(waiting, vertex);
        let is_merge = matches!(vertex.kind, VertexKind::Merge);
        let has_live_input = is_merge && waiting.inputs.iter().any(Option::is_some);
        if waiting.has_run
            || waiting.controls_arrived < vertex.control_inputs
            || !(has_live_input || waiting.arrived >= vertex.inputs)
        {
            return;
        }
        let (inputs, is_dead) = (
            std::mem::take(&mut waiting.inputs),
            if is_merge { !has_live_input } else { waiting.is_dead },
        );
        waiting.has_run = true;
        self.make_ready(id, at, inputs, is_dead);
    }
}
