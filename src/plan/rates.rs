//! How long work takes on a device: a sum of amounts, each at its own rate.

use std::time::Duration;

use super::DeviceProperties;
use super::workload::Work;
use crate::device::CPU;
use crate::error::{Result, ensure};
use crate::kernels::Loop;

/// For each kind of loop, the cost of one unit of its work, counted in the operations of a large
/// matrix multiplication.
pub type Efficiency = [f64; Loop::COUNT];

/// The efficiencies that calibration finds with AVX2.
const USUAL_EFFICIENCY: Efficiency = [1.0, 1.3, 1.8, 4.0, 20.0];
/// Handing a loop to other cores and waiting for them takes about as long as this many empty ops.
const OPS_PER_SPLIT: f64 = 5.0;

const ASSUMED_FLOPS: f64 = 32e9;
const ASSUMED_BANDWIDTH: f64 = 16e9;
const USUAL_OP_OVERHEAD: Duration = Duration::from_nanos(250);
const USUAL_LAUNCH_OVERHEAD: Duration = Duration::from_micros(2);

/// One amount for each kind of loop, then the ops, the bytes from the cache and the bytes from
/// memory.
type Terms = [f64; Loop::COUNT + 3];

#[derive(Clone, Debug)]
pub struct Rates {
    /// The seconds that one unit of each term takes.
    prices: Terms,
    cores: f64,
    cache: f64,
    /// The launch overhead in seconds.
    pub launch: f64,
}

/// The measured time of a function in whose work one term dominates.
pub struct Measurement {
    /// The index of the dominant term.
    pub term: usize,
    pub works: Vec<Work>,
    pub seconds: f64,
}

impl DeviceProperties {
    /// As in TensorFlow, a CPU core does a vector of fused multiply-adds twice a cycle, and any
    /// other core does one multiply-add a cycle.
    fn known_flops(&self) -> Option<f64> {
        let per_cycle = if self.device_type == CPU { 32.0 } else { 2.0 };
        self.flops.or_else(|| Some(f64::from(self.cores?) * self.frequency? * per_cycle))
    }

    pub(super) fn flops_or_assumed(&self) -> f64 {
        self.known_flops().unwrap_or(ASSUMED_FLOPS)
    }

    /// Describes a device of the test kit, which does a unit of work in a nanosecond at a speed of
    /// 1.
    pub(crate) fn simulated(device_type: &str, speed: f64) -> Self {
        let time = |seconds: f64| Duration::try_from_secs_f64(seconds / speed).unwrap_or_default();
        let rate = |rate: f64| (rate * speed).clamp(1.0, f64::MAX);
        Self {
            flops: Some(rate(ASSUMED_FLOPS)),
            bandwidth: Some(rate(ASSUMED_BANDWIDTH)),
            op_overhead: Some(time(50e-9)),
            launch_overhead: Some(time(2e-6)),
            efficiency: Some([1.0, 1.0, 1.0, 9.0, 44.0]),
            ..Self::new(device_type)
        }
    }

    #[cfg(feature = "testkit")]
    pub(crate) fn simulated_speed(&self) -> f64 {
        self.flops_or_assumed() / ASSUMED_FLOPS
    }

    /// Lists the figures that a prediction has to assume for this device.
    pub(super) fn assumptions(&self) -> impl Iterator<Item = String> {
        let flops = format!("no arithmetic rate, so {} GFLOP/s is assumed", ASSUMED_FLOPS / 1e9);
        let bandwidth = format!("no bandwidth, so {} GB/s is assumed", ASSUMED_BANDWIDTH / 1e9);
        let flops = self.known_flops().is_none().then_some(flops);
        flops.into_iter().chain(self.bandwidth.is_none().then_some(bandwidth))
    }

    pub(super) fn check(&self) -> Result<()> {
        for (name, rate) in [
            ("cores", self.cores.map(f64::from)),
            ("frequency", self.frequency),
            ("flops", self.flops),
            ("bandwidth", self.bandwidth),
            ("cache_bandwidth", self.cache_bandwidth),
        ] {
            let rate = rate.unwrap_or(1.0);
            let is_usable = rate >= 1.0 && rate.is_finite();
            ensure!(is_usable, "its {name} must be a finite number from 1 up, not {rate}");
        }
        Ok(())
    }
}

impl Rates {
    pub const OPS: usize = Loop::COUNT;
    pub const CACHE: usize = Loop::COUNT + 1;
    pub const MEMORY: usize = Loop::COUNT + 2;

    pub fn of(device: &DeviceProperties) -> Self {
        let (flops, mut prices) = (device.flops_or_assumed(), Terms::default());
        let efficiency = device.efficiency.unwrap_or(USUAL_EFFICIENCY);
        prices[..Loop::COUNT].copy_from_slice(&efficiency.map(|operations| operations / flops));
        let bandwidth = device.bandwidth.unwrap_or(ASSUMED_BANDWIDTH);
        prices[Self::OPS] = device.op_overhead.unwrap_or(USUAL_OP_OVERHEAD).as_secs_f64();
        prices[Self::CACHE] = device.cache_bandwidth.unwrap_or(bandwidth).recip();
        prices[Self::MEMORY] = bandwidth.recip();
        Self {
            prices,
            cores: device.cores.filter(|_| device.device_type == CPU).map_or(1.0, f64::from),
            cache: device.cache.unwrap_or(0) as f64,
            launch: device.launch_overhead.unwrap_or(USUAL_LAUNCH_OVERHEAD).as_secs_f64(),
        }
    }

    /// Work that stays on one core leaves the others idle, unless other calls are there to use them.
    fn terms(&self, work: &Work, is_alone: bool) -> Terms {
        let (tally, mut terms) = (&work.tally, Terms::default());
        let slowness = if is_alone { self.cores } else { 1.0 };
        for (kind, term) in terms[..Loop::COUNT].iter_mut().enumerate() {
            *term = tally.whole[kind] * slowness + tally.split[kind];
        }
        terms[Self::OPS] = match is_alone {
            true if self.cores > 1.0 => work.runs + OPS_PER_SPLIT * tally.splits,
            true => work.runs,
            false => work.runs / self.cores,
        };
        let values = (work.value_bytes, work.value_bytes / work.runs.max(1.0));
        for (bytes, between_uses) in [values, (work.weight_bytes, work.reach)] {
            // The share that is still cached falls as the data outgrow the cache.
            let cached = (2.0 - 2.0 * between_uses / self.cache.max(1.0)).clamp(0.0, 1.0);
            // One core has its share of the caches, but can draw much of the memory's bandwidth.
            terms[Self::CACHE] += bytes * cached * if tally.splits > 0.0 { 1.0 } else { slowness };
            terms[Self::MEMORY] += bytes * (1.0 - cached);
        }
        terms
    }

    fn price(&self, terms: &Terms) -> f64 {
        terms.iter().zip(&self.prices).map(|(amount, price)| amount * price).sum()
    }

    /// Returns the time of some work in a call that has the device to itself.
    pub fn seconds(&self, work: &Work) -> f64 {
        self.price(&self.terms(work, true))
    }

    /// Returns the time that some work takes up on a device that is kept full.
    pub fn seconds_when_full(&self, work: &Work) -> f64 {
        self.price(&self.terms(work, false))
    }

    /// Sets a device's rates so that they explain some measurements.
    pub fn fit(device: &mut DeviceProperties, probes: &[Measurement]) {
        let mut rates = Self::of(device);
        let totals = probes.iter().map(|Measurement { works, .. }| {
            let each = works.iter().map(|work| rates.terms(work, true));
            each.fold(Terms::default(), |sum, terms| std::array::from_fn(|at| sum[at] + terms[at]))
        });
        let totals: Vec<_> = totals.collect();
        for (&Measurement { term, seconds, .. }, terms) in
            probes.iter().zip(&totals).cycle().take(50 * totals.len())
        {
            if terms[term] > 0.0 {
                let others = rates.price(terms) - rates.prices[term] * terms[term];
                // Noise must not make any work free.
                rates.prices[term] = (seconds - others).max(0.2 * seconds) / terms[term];
            }
        }
        let prices = rates.prices;
        device.flops = Some(prices[Loop::Gemm as usize].recip());
        device.efficiency =
            Some(std::array::from_fn(|kind| prices[kind] / prices[Loop::Gemm as usize]));
        device.op_overhead = Some(Duration::from_secs_f64(prices[Self::OPS]));
        device.cache_bandwidth = Some(prices[Self::CACHE].recip());
        let has_memory_rate = probes.iter().any(|probe| probe.term == Self::MEMORY);
        device.bandwidth = has_memory_rate.then(|| prices[Self::MEMORY].recip());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fitting_recovers_the_rates_that_made_the_measurements() {
        let known = DeviceProperties::new(CPU).with_cores(4).with_cache(1 << 20);
        let truth = (known.clone().with_flops(2e11).with_bandwidth(3e10))
            .with_cache_bandwidth(9e10)
            .with_op_overhead(Duration::from_nanos(400));
        let probe = |term, runs, flops, weight_bytes, reach| {
            let mut work = Work { runs, weight_bytes, reach, ..Work::default() };
            (work.tally.split[Loop::Gemm as usize], work.tally.splits) = (flops, 1.0);
            Measurement { term, works: vec![work], seconds: Rates::of(&truth).seconds(&work) }
        };
        let probes = [
            probe(Rates::OPS, 1000.0, 1e3, 1e3, 1e3),
            probe(Loop::Gemm as usize, 4.0, 1e8, 1e6, 1e5),
            probe(Rates::CACHE, 8.0, 4e6, 8e6, 1e5),
            probe(Rates::MEMORY, 8.0, 1.6e7, 3.2e7, 3.2e7),
        ];
        let mut fitted = known;
        Rates::fit(&mut fitted, &probes);
        for (got, want) in
            [(fitted.flops, 2e11), (fitted.bandwidth, 3e10), (fitted.cache_bandwidth, 9e10)]
        {
            assert!((got.unwrap() / want - 1.0).abs() < 1e-6, "{fitted:?}");
        }
        assert_eq!(fitted.op_overhead, truth.op_overhead);
    }
}
