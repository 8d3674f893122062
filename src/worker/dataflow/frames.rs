//! Where a run's values wait: a frame for each loop that is running, and in it a place for each turn.

use std::collections::{BTreeMap, HashMap, VecDeque};

use slab::Slab;

use super::{Action, Dataflow, Entry, Vertex};
use crate::error::{Result, error};
use crate::kernels::combine_hashes;
use crate::tensor::Tensor;
use crate::worker::rendezvous::{Moment, Value};

/// A frame, and one of its turns.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Place(usize, u64);

/// A vertex whose inputs have all come.
pub struct Ready {
    pub vertex: usize,
    pub place: Place,
    pub inputs: Vec<Value>,
    /// It is on a branch that was not taken.
    pub is_dead: bool,
}

/// What a vertex gave. Outputs that are missing are dead.
#[derive(Clone)]
pub struct Fired {
    pub vertex: usize,
    pub outputs: Vec<Value>,
    pub is_dead: bool,
}

#[derive(Default)]
struct Waiting {
    inputs: Vec<Value>,
    arrived: usize,
    is_dead: bool,
    /// For a `Merge`: the vertices that it waits for which have run, and whether it has.
    waited: usize,
    has_run: bool,
}

#[derive(Default)]
struct Turn {
    waiting: HashMap<usize, Waiting>,
    /// The vertices that are ready or running in it, and the loops that are.
    unfinished: usize,
}

#[derive(Default)]
struct Frame {
    /// The same on every task, so that it can be part of a tensor's key.
    id: u64,
    /// Where it was entered, and the hash of its name.
    origin: Option<(Place, u64)>,
    enters_left: usize,
    parallel_turns: u64,
    turns: BTreeMap<u64, Turn>,
    constants: Vec<Fired>,
    /// For a turn that must wait until an earlier one has ended.
    held_back: Vec<Fired>,
    /// An `Exit` is dead on every turn but the last. It is dead outside only if it never lived.
    exits: BTreeMap<usize, bool>,
}

pub struct Frames<'a> {
    graph: &'a Dataflow,
    frames: Slab<Frame>,
    entered: HashMap<(Place, u64), usize>,
    pub ready: VecDeque<Ready>,
}

impl<'a> Frames<'a> {
    pub fn new(graph: &'a Dataflow) -> Self {
        let mut frames =
            Self { graph, frames: Slab::new(), entered: HashMap::new(), ready: VecDeque::new() };
        let root = Place(frames.frames.insert(Frame::default()), 0);
        let sources = graph
            .vertices
            .iter()
            .enumerate()
            .filter(|(_, vertex)| vertex.inputs + vertex.waits == 0);
        sources.for_each(|(vertex, _)| frames.make_ready(vertex, root, Vec::new(), false));
        frames
    }

    pub fn moment(&self, Place(frame, turn): Place) -> Moment {
        (self.frames[frame].id, turn)
    }

    fn turn(&mut self, Place(frame, turn): Place) -> &mut Turn {
        self.frames[frame].turns.entry(turn).or_default()
    }

    fn make_ready(&mut self, vertex: usize, place: Place, inputs: Vec<Value>, is_dead: bool) {
        self.turn(place).unfinished += 1;
        self.ready.push_back(Ready { vertex, place, inputs, is_dead });
    }

    /// Hands on what a vertex gave, and ends the turns and loops that this completes.
    pub fn finish(&mut self, place: Place, fired: Fired) -> Result<()> {
        let vertex = &self.graph.vertices[fired.vertex];
        let outside = || error!(InvalidArgument, "node {:?} is not inside a loop", vertex.name);
        match vertex.action {
            Action::Enter(entry) => self.enter(place, entry, fired)?,
            Action::Exit => {
                let frame = &mut self.frames[place.0];
                let (outer, _) = frame.origin.ok_or_else(outside)?;
                *frame.exits.entry(fired.vertex).or_default() |= !fired.is_dead;
                if !fired.is_dead {
                    self.deliver(outer, &fired);
                }
            }
            Action::NextIteration if fired.is_dead => {}
            Action::NextIteration => {
                self.frames[place.0].origin.ok_or_else(outside)?;
                self.continue_in(Place(place.0, place.1 + 1), fired);
            }
            _ => self.deliver(place, &fired),
        }
        self.turn(place).unfinished -= 1;
        self.settle(place.0);
        Ok(())
    }

    fn enter(&mut self, place: Place, entry: Entry, fired: Fired) -> Result<()> {
        let origin = (place, entry.frame);
        if !self.entered.contains_key(&origin) {
            let (outer, turn) = self.moment(place);
            let frame = self.frames.insert(Frame {
                id: combine_hashes(outer, combine_hashes(turn, entry.frame)),
                origin: Some(origin),
                enters_left: self.graph.enters[&entry.frame],
                parallel_turns: entry.parallel_turns,
                turns: BTreeMap::from([(0, Turn::default())]),
                ..Frame::default()
            });
            self.entered.insert(origin, frame);
            self.turn(place).unfinished += 1;
        }
        let frame = self.entered[&origin];
        let Frame { enters_left, turns, constants, .. } = &mut self.frames[frame];
        *enters_left = enters_left
            .checked_sub(1)
            .ok_or_else(|| error!(InvalidArgument, "a loop is entered twice"))?;
        let turns = if entry.is_constant { turns.keys().copied().collect() } else { vec![0] };
        constants.extend(entry.is_constant.then(|| fired.clone()));
        turns.into_iter().for_each(|turn| self.deliver(Place(frame, turn), &fired));
        self.settle(frame);
        Ok(())
    }

    fn continue_in(&mut self, place: Place, fired: Fired) {
        let frame = &mut self.frames[place.0];
        if !frame.turns.contains_key(&place.1) {
            if frame.turns.len() as u64 >= frame.parallel_turns {
                return frame.held_back.push(fired);
            }
            frame.turns.insert(place.1, Turn::default());
            frame.constants.clone().iter().for_each(|constant| self.deliver(place, constant));
        }
        self.deliver(place, &fired);
    }

    /// Ends a loop's turns, oldest first, once nothing more can come to them.
    fn settle(&mut self, mut id: usize) {
        while let Frame { origin: Some(origin), enters_left: 0, turns, held_back, exits, .. } =
            &mut self.frames[id]
        {
            let (origin, last) = (*origin, turns.keys().next_back().copied());
            if let Some(oldest) = turns.first_entry() {
                if oldest.get().unfinished > 0 {
                    return;
                }
                oldest.remove();
                let next = Place(id, last.unwrap_or(0) + 1);
                std::mem::take(held_back)
                    .into_iter()
                    .for_each(|fired| self.continue_in(next, fired));
                continue;
            }
            let dead = Vec::from_iter(
                exits.iter().filter(|(_, has_lived)| !**has_lived).map(|(&vertex, _)| vertex),
            );
            dead.into_iter().for_each(|vertex| {
                self.deliver(origin.0, &Fired { vertex, outputs: Vec::new(), is_dead: true })
            });
            self.frames.remove(id);
            self.entered.remove(&origin);
            self.turn(origin.0).unfinished -= 1;
            id = origin.0.0;
        }
    }

    fn deliver(&mut self, place: Place, fired: &Fired) {
        let source = &self.graph.vertices[fired.vertex];
        for reader in &source.readers {
            let value: Option<Tensor> = fired.outputs.get(reader.output).cloned().flatten();
            self.arrive(place, reader.vertex, |waiting, vertex| {
                let is_merge = matches!(vertex.action, Action::Merge);
                // The other input of a loop's `Merge` will never come if the loop is dead.
                let ends_merge =
                    is_merge && value.is_none() && matches!(source.action, Action::Enter(_));
                waiting.arrived += if ends_merge { vertex.inputs } else { 1 };
                waiting.is_dead |= value.is_none();
                let has_chosen = is_merge && waiting.inputs.iter().any(Option::is_some);
                if !waiting.has_run && !has_chosen {
                    waiting.inputs[reader.input] = value;
                }
            });
        }
        for &follower in &source.followers {
            self.arrive(place, follower, |waiting, _| {
                waiting.waited += 1;
                waiting.is_dead |= fired.is_dead;
            });
        }
    }

    fn arrive(&mut self, place: Place, id: usize, note: impl FnOnce(&mut Waiting, &Vertex)) {
        let (vertex, turn) = (&self.graph.vertices[id], self.turn(place));
        let waiting = turn
            .waiting
            .entry(id)
            .or_insert_with(|| Waiting { inputs: vec![None; vertex.inputs], ..Waiting::default() });
        note(waiting, vertex);
        let is_merge = matches!(vertex.action, Action::Merge);
        let has_live_input = is_merge && waiting.inputs.iter().any(Option::is_some);
        if waiting.has_run
            || waiting.waited < vertex.waits
            || !(has_live_input || waiting.arrived >= vertex.inputs)
        {
            return;
        }
        let (inputs, is_dead) = (
            std::mem::take(&mut waiting.inputs),
            if is_merge { !has_live_input } else { waiting.is_dead },
        );
        waiting.has_run = true;
        self.make_ready(id, place, inputs, is_dead);
    }
}
