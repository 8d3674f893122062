//! Automatic placement: annealing on the virtual schedule, from the best of some plain placements.
//!
//! The search is seeded and counts its steps, so the same problem always gets the same placement.

mod moves;

use fastrand::Rng;

use super::schedule::Problem;
use super::workload::Weight;
use crate::place::PlacementChoices;
use moves::MoveUnits;

/// The number of tasks that a search may schedule in all. `TRIES` bounds the number of placements
/// that this allows.
const EFFORT: usize = 1_500_000;
const TRIES: [usize; 2] = [20, 6000];
const ROUNDS: usize = 4;
/// At the start of a round, a placement that is this much slower may still be accepted.
const TEMPERATURE: f64 = 0.15;
/// How many devices are tried, beyond those that the model needs to fit.
const DEVICES_TRIED: usize = 16;
/// Predictions are rough, so using one more device, or changing the placement, must promise this
/// much gain.
const WORTHWHILE: f64 = 0.01;
/// The penalty for each segment. A cut costs more than is predicted, in cold caches and in threads
/// that must be woken.
const PER_SEGMENT: f64 = 0.002;
/// A device that is fuller than this leaves little room for a second call.
const COMFORTABLE: f64 = 0.85;

pub struct Search<'a> {
    pub problem: &'a Problem<'a>,
    /// The bytes that each device has free, if it has a limit.
    pub free_bytes: Vec<Option<u64>>,
    /// Whether a device holds a weight already, so that the weight needs no free memory.
    pub has: &'a dyn Fn(&Weight, usize) -> bool,
}

/// Scores are compared field by field, and less is better.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Score {
    /// The bytes that do not fit.
    excess_bytes: u64,
    /// The latency in seconds, with its penalties.
    cost: f64,
}

impl Score {
    fn times(self, factor: f64) -> Self {
        Self { cost: self.cost * factor, ..self }
    }
}

impl Search<'_> {
    /// Returns the best placement found. The `current` placement is kept unless another is clearly
    /// better.
    pub fn best(&self, choices: &PlacementChoices, current: Option<Vec<usize>>) -> Vec<usize> {
        let units = MoveUnits::of(self.problem.workload, choices);
        if units.0.iter().all(|unit| unit.candidates.len() < 2) {
            return choices.default.clone();
        }
        let incumbent = current.unwrap_or_else(|| choices.default.clone());
        let (mut best, devices) = self.best_start(&units, &choices.default);
        let tries =
            (EFFORT / choices.default.len()).clamp(TRIES[0], TRIES[1]).min(300 * units.0.len())
                / ROUNDS;
        let (mut rng, mut candidate) = (Rng::with_seed(0), Vec::new());
        for _ in 0..ROUNDS {
            let mut walker = best.clone();
            for step in 0..tries {
                candidate.clone_from(&walker.1);
                for _ in 0..rng.usize(1..=2) {
                    units.perturb(&mut candidate, &devices, &mut rng);
                }
                if candidate == walker.1 {
                    continue;
                }
                // With many units a move changes little, so the temperature is lower.
                let temperature = TEMPERATURE
                    * (1.0 - step as f64 / tries as f64)
                    * (10.0 / units.0.len() as f64).min(1.0);
                let score = self.score(&candidate);
                if score <= walker.0.times(1.0 + temperature * rng.f64()) {
                    walker.0 = score;
                    std::mem::swap(&mut walker.1, &mut candidate);
                    if score < best.0 {
                        best.clone_from(&walker);
                    }
                }
            }
        }
        if best.0.times(1.0 + WORTHWHILE) < self.score(&incumbent) { best.1 } else { incumbent }
    }

    /// Returns the best of some plain placements, and the devices that are worth trying.
    fn best_start(
        &self,
        units: &MoveUnits,
        default: &[usize],
    ) -> ((Score, Vec<usize>), Vec<usize>) {
        let mut devices = Vec::from_iter(0..self.problem.hardware.count());
        devices.retain(|device| units.0.iter().any(|unit| unit.candidates.contains(device)));
        let speed = |&device: &usize| self.problem.hardware.properties[device].flops_or_assumed();
        devices.sort_by(|a, b| speed(b).total_cmp(&speed(a)));

        let mut best = (self.score(default), default.to_vec());
        let mut offer = |sharers: &[usize]| {
            let placed = self.in_ranges(units, default, sharers);
            let score = self.score(&placed);
            if score < best.0 {
                best = (score, placed);
            }
            score.excess_bytes == 0
        };
        // The fastest devices are tried, and also the one that the caller reaches soonest and the
        // one with the most free memory.
        let mut tried = devices[..devices.len().min(DEVICES_TRIED)].to_vec();
        tried.extend(devices.iter().find(|&&device| self.problem.hardware.is_callers(device)));
        tried.extend(
            devices.iter().max_by_key(|&&device| self.free_bytes[device].unwrap_or(u64::MAX)),
        );
        tried.iter().for_each(|&device| _ = offer(&[device]));
        let needed = (1..=devices.len()).find(|&count| offer(&devices[..count]));
        tried
            .extend(&devices[..needed.map_or(devices.len(), |count| devices.len().min(count + 1))]);
        tried.sort_unstable();
        tried.dedup();
        (best, tried)
    }

    /// Gives each device a consecutive range of the function, with weights in proportion to the
    /// device's free memory.
    fn in_ranges(&self, units: &MoveUnits, default: &[usize], devices: &[usize]) -> Vec<usize> {
        let (mut placed, mut bytes) = (default.to_vec(), vec![0.0; default.len()]);
        for weight in &self.problem.workload.weights {
            weight.readers.first().inspect(|&&reader| bytes[reader] += weight.bytes as f64);
        }
        let total: f64 = bytes.iter().sum();
        let free_bytes = |&device: &usize| {
            self.free_bytes[device].map_or(2.0 * total, |free_bytes| free_bytes as f64)
        };
        let fullness = total / devices.iter().map(free_bytes).sum::<f64>().max(1.0);
        let (mut filling, mut given, mut due) = (0, 0.0, fullness * free_bytes(&devices[0]));
        for (number, unit) in units.0.iter().enumerate() {
            let own: f64 = unit.tasks.iter().map(|&task| bytes[task]).sum();
            while given + own / 2.0 > due && filling + 1 < devices.len() {
                filling += 1;
                due += fullness * free_bytes(&devices[filling]);
            }
            given += own;
            units.put(number, devices[filling], &mut placed);
        }
        placed
    }

    fn score(&self, placed: &[usize]) -> Score {
        let schedule = self.problem.schedule(placed);
        let mut used = Vec::from_iter(schedule.segments.iter().map(|segment| segment.device));
        used.sort_unstable();
        used.dedup();
        let (mut excess, mut penalty) = (0, 1.0 + WORTHWHILE * used.len() as f64);
        penalty += PER_SEGMENT * schedule.segments.len() as f64;
        if used.iter().any(|&device| self.free_bytes[device].is_some()) {
            let (weights, values) = (schedule.weights(self.has), schedule.values());
            for (device, free_bytes) in
                used.iter().filter_map(|&it| Some((it, self.free_bytes[it]?)))
            {
                let needed = weights[device].saturating_add(values[device]);
                excess = needed.saturating_sub(free_bytes).saturating_add(excess);
                penalty += 0.3 * (needed as f64 / free_bytes.max(1) as f64 - COMFORTABLE).max(0.0);
            }
        }
        Score { excess_bytes: excess, cost: schedule.end.time * penalty }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::indexed_cluster::IndexedCluster;
    use super::super::workload::{Task, Workload};
    use super::super::{Cluster, DeviceProperties, Link};
    use super::*;
    use crate::device::{Device, DeviceInfo};
    use crate::graph::Port;

    fn random_workload(rng: &mut Rng, count: usize) -> Workload {
        let mut workload = Workload::default();
        for id in 0..count {
            let mut task = Task { outputs: [1 << rng.u32(8..20)].into(), ..Task::default() };
            let sources = (0..rng.usize(..=id.min(2))).map(|_| Port::first(rng.usize(..id)));
            task.inputs = sources.collect();
            (task.kept, task.work.runs) = (task.outputs[0], 1.0);
            task.work.tally.split[0] = 1e6 * f64::from(rng.u32(1..100));
            workload.weights.push(Weight {
                bytes: rng.u64(..4 << 20),
                readers: vec![id],
                is_variable: false,
            });
            workload.tasks.push(task);
        }
        (workload.top.tasks, workload.top.runs) = ((0..count).collect(), 1.0);
        workload.top.results.push(Port::first(count - 1));
        workload
    }

    fn random_hardware(rng: &mut Rng) -> IndexedCluster {
        let (names, mut cluster) = (["CPU:0", "GPU:0", "GPU:1"], Cluster::new());
        for (name, other) in names.into_iter().zip(["GPU:0", "GPU:1", "CPU:0"]) {
            let device =
                DeviceProperties::new(&name[..3]).with_flops(1e10 * f64::from(rng.u32(2..12)));
            let link = Link::with_latency(Duration::from_micros(rng.u64(..200)));
            cluster = cluster.device(name, device).link(
                name,
                other,
                link.with_bandwidth(1 << rng.u32(28..34)),
            );
        }
        let names = cluster.resolve().unwrap().into_keys();
        let devices: Vec<_> =
            names.map(|name| Device::new(DeviceInfo::new(name).unwrap())).collect();
        IndexedCluster::new(&cluster, &devices).unwrap()
    }

    #[test]
    fn it_comes_within_a_tenth_of_exhaustive_search_on_small_random_graphs() {
        for seed in 0..40 {
            let mut rng = Rng::with_seed(seed);
            let count = rng.usize(4..=8);
            let (workload, hardware) =
                (random_workload(&mut rng, count), random_hardware(&mut rng));
            let problem = Problem::new(&workload, &hardware);
            // In half of the cases memory binds, and in some a node is tied to a device.
            let free_bytes = vec![
                None,
                Some(6 << 20).filter(|_| seed % 2 == 0),
                Some(8 << 20).filter(|_| seed % 2 == 0),
            ];
            let mut candidates = vec![[0, 1, 2].into(); count];
            candidates[rng.usize(..count)] = [0, 1, 2][..rng.usize(1..=3)].into();
            let choices = PlacementChoices {
                groups: (0..count).collect(),
                candidates,
                default: vec![0; count],
            };
            let search = Search { problem: &problem, free_bytes, has: &|_, _| false };
            let time = |placed: &Vec<usize>| {
                let is_allowed =
                    placed.iter().zip(&choices.candidates).all(|(it, all)| all.contains(it));
                (is_allowed && search.score(placed).excess_bytes == 0)
                    .then(|| problem.schedule(placed).end.time)
            };
            let digits =
                |number: usize| (0..count as u32).map(|at| number / 3usize.pow(at) % 3).collect();
            let all = (0..3usize.pow(count as u32)).filter_map(|number| time(&digits(number)));
            let (best, found) = (all.fold(f64::MAX, f64::min), time(&search.best(&choices, None)));
            assert!(
                found.is_some_and(|found| found <= 1.1 * best),
                "seed {seed}: {found:?}, {best}"
            );
        }
    }
}
