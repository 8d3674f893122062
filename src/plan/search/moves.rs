//! The pieces that a search moves between devices, and the ways in which it picks them.

use std::rc::Rc;

use fastrand::Rng;

use crate::place::PlacementChoices;
use crate::plan::workload::{Role, TaskId, Workload};

/// Tasks that move together: those that must share a device, and those that fuse.
pub struct MoveUnit {
    pub tasks: Vec<TaskId>,
    pub candidates: Rc<[usize]>,
    /// The units that this unit reads, and the units that read it.
    neighbours: [Vec<usize>; 2],
}

/// The units, in the order in which they begin to run.
pub struct MoveUnits(pub Vec<MoveUnit>);

/// A union-find over tasks, with the devices that each set can run on.
struct DisjointSets {
    parents: Vec<usize>,
    candidates: Vec<Rc<[usize]>>,
}

impl DisjointSets {
    fn root(&mut self, mut id: usize) -> usize {
        while self.parents[id] != id {
            self.parents[id] = self.parents[self.parents[id]];
            id = self.parents[id];
        }
        id
    }

    /// Puts two tasks in one set, unless no device could then run both.
    fn union(&mut self, one: TaskId, other: TaskId) {
        let (one, other) = (self.root(one), self.root(other));
        let (own, theirs) = (&self.candidates[one], &self.candidates[other]);
        let common = match Rc::ptr_eq(own, theirs) {
            true => own.clone(),
            false => own.iter().copied().filter(|device| theirs.contains(device)).collect(),
        };
        if !common.is_empty() {
            (self.parents[one], self.candidates[other]) = (other, common);
        }
    }
}

impl MoveUnits {
    pub fn of(workload: &Workload, choices: &PlacementChoices) -> Self {
        let tasks = &workload.tasks;
        let mut sets = DisjointSets {
            parents: choices.groups.clone(),
            candidates: choices.candidates.clone(),
        };
        let is_scheduled = |&id: &TaskId| tasks[id].is_scheduled();
        for (id, task) in tasks.iter().enumerate() {
            let partners = match task.role {
                // An absorbed task moves with its contraction, and with whatever lies between the
                // two.
                Role::Absorbed(contraction) => [
                    Some(contraction),
                    task.borrows
                        .map(|port| port.node)
                        .filter(|&it| it > contraction && contraction < id),
                ],
                Role::Plumbing => [task.sources().find(is_scheduled), None],
                _ => [task.inside.clone().find(is_scheduled), None],
            };
            partners
                .into_iter()
                .flatten()
                .filter(is_scheduled)
                .for_each(|other| sets.union(id, other));
        }
        let (mut units, mut numbers) = (Vec::<MoveUnit>::new(), vec![None; tasks.len()]);
        for id in (0..tasks.len()).filter(is_scheduled) {
            let root = sets.root(id);
            numbers[root].get_or_insert_with(|| {
                let (tasks, neighbours) = Default::default();
                units.push(MoveUnit {
                    tasks,
                    candidates: sets.candidates[root].clone(),
                    neighbours,
                });
                units.len() - 1
            });
        }
        let numbers: Vec<_> = (0..tasks.len()).map(|id| numbers[sets.root(id)]).collect();
        for (id, own) in numbers.iter().enumerate().filter_map(|(id, unit)| Some((id, (*unit)?))) {
            units[own].tasks.push(id);
            for source in
                tasks[id].sources().filter_map(|source| numbers[source]).filter(|&it| it != own)
            {
                units[own].neighbours[0].push(source);
                units[source].neighbours[1].push(own);
            }
        }
        Self(units)
    }

    pub fn device(&self, unit: usize, placed: &[usize]) -> usize {
        placed[self.0[unit].tasks[0]]
    }

    /// Moves a unit to a device, unless the unit cannot run there.
    pub fn put(&self, unit: usize, device: usize, placed: &mut [usize]) {
        if self.0[unit].candidates.contains(&device) {
            self.0[unit].tasks.iter().for_each(|&task| placed[task] = device);
        }
    }

    /// Makes one random change. `devices` are the devices worth trying.
    pub fn perturb(&self, placed: &mut [usize], devices: &[usize], rng: &mut Rng) {
        let (count, unit) = (self.0.len(), rng.usize(..self.0.len()));
        let (from, to) = (self.device(unit, placed), devices[rng.usize(..devices.len())]);
        // Small and large moves are about equally likely.
        let size = rng.usize(1..=count).min(1 << rng.u32(..=count.ilog2() + 1));
        let moved = match rng.u8(..8) {
            0 | 1 => vec![unit],
            2 => (unit..count.min(unit + size)).collect(),
            3 => {
                // This move pushes a boundary between two devices one way or the other.
                let cut = (unit.max(1)..count)
                    .find(|&it| self.device(it, placed) != self.device(it - 1, placed));
                let Some(cut) = cut else { return };
                let (range, beside) = match rng.bool() {
                    true => (cut..count.min(cut + size), cut - 1),
                    false => (cut.saturating_sub(size)..cut, cut),
                };
                let device = self.device(beside, placed);
                return range.for_each(|unit| self.put(unit, device, placed));
            }
            4 => {
                // Two devices trade all their work, or a range of it.
                for unit in if rng.bool() { 0..count } else { unit..count.min(unit + size + 1) } {
                    match self.device(unit, placed) {
                        device if device == from => self.put(unit, to, placed),
                        device if device == to => self.put(unit, from, placed),
                        _ => {}
                    }
                }
                return;
            }
            way => self.branch(unit, usize::from(way % 2), if way == 7 { size } else { count }),
        };
        moved.into_iter().for_each(|unit| self.put(unit, to, placed));
    }

    /// Returns a unit with the units that feed only it, or with the units that only it feeds.
    fn branch(&self, unit: usize, side: usize, limit: usize) -> Vec<usize> {
        let (mut branch, mut is_in, mut next) = (vec![unit], vec![false; self.0.len()], 0);
        is_in[unit] = true;
        while let Some(&member) = branch.get(next).filter(|_| branch.len() < limit) {
            for &other in &self.0[member].neighbours[side] {
                if !is_in[other] && self.0[other].neighbours[1 - side].iter().all(|&it| is_in[it]) {
                    is_in[other] = true;
                    branch.push(other);
                }
            }
            next += 1;
        }
        branch
    }
}
