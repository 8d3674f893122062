//! What is known of one device's hardware.

use std::time::Duration;

use super::rates::Efficiency;

/// A device as the cost model sees it. Only the type is needed: a plan lists what it has to assume.
///
/// ```
/// use tensorcast::plan::DeviceProperties;
///
/// let card = DeviceProperties::new("GPU").with_flops(19.5e12).with_memory(16 << 30);
/// assert_eq!((card.memory, card.bandwidth), (Some(16 << 30), None));
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct DeviceProperties {
    /// The type, such as `CPU` or `GPU`.
    pub device_type: String,
    /// The device's maker.
    pub vendor: Option<String>,
    /// The maker's name for the device.
    pub model: Option<String>,
    /// For a CPU, the number of threads that a kernel is split over.
    pub cores: Option<u32>,
    /// The clock rate in hertz. If [`flops`](Self::flops) is unset, the frequency and the cores
    /// give an estimate of it.
    pub frequency: Option<f64>,
    /// The bytes that the device can hold. `None` means no limit.
    pub memory: Option<u64>,
    /// The bytes a second to and from the device's memory.
    pub bandwidth: Option<f64>,
    /// The floating-point operations a second that the whole device achieves on a large matrix
    /// multiplication.
    pub flops: Option<f64>,
    /// The bytes of the device's largest cache.
    pub cache: Option<u64>,
    /// The bytes a second to and from the largest cache.
    pub cache_bandwidth: Option<f64>,
    /// The time of an op that has next to nothing to do.
    pub op_overhead: Option<Duration>,
    /// The time to start a device's share of a call, and to go on after each wait for another
    /// device.
    pub launch_overhead: Option<Duration>,
    /// Devices with the same processor name share one piece of hardware, as the CPU devices of one
    /// process do.
    pub processor: Option<String>,
    /// The relative cost of each kind of loop, which only calibration measures.
    pub(super) efficiency: Option<Efficiency>,
}

macro_rules! setters {
    ($($name:ident sets $field:ident to $type:ty;)+) => {$(
        #[doc = concat!("Sets [`", stringify!($field), "`](Self::", stringify!($field), ").")]
        pub fn $name(self, $field: $type) -> Self {
            Self { $field: Some($field.into()), ..self }
        }
    )+};
}

impl DeviceProperties {
    /// Returns a device of which only the type is known.
    pub fn new(device_type: &str) -> Self {
        Self { device_type: device_type.to_owned(), ..Self::default() }
    }

    setters! {
        with_vendor sets vendor to &str;
        with_model sets model to &str;
        with_cores sets cores to u32;
        with_frequency sets frequency to f64;
        with_memory sets memory to u64;
        with_bandwidth sets bandwidth to f64;
        with_flops sets flops to f64;
        with_cache sets cache to u64;
        with_cache_bandwidth sets cache_bandwidth to f64;
        with_op_overhead sets op_overhead to Duration;
        with_launch_overhead sets launch_overhead to Duration;
        with_processor sets processor to &str;
    }
}
