//! Device names and patterns.

use std::fmt;
use std::str::FromStr;

use super::CPU;
use crate::error::{Error, Result, bail, ensure, error};

/// A device's name, or a pattern for several: each of its five fields may be unset, and then
/// matches anything.
///
/// It parses TensorFlow's full form, legacy spellings included, and the local form `GPU:1`. It
/// prints in the canonical form. Names order field by field, with unset first and numbers by value.
///
/// ```
/// use tensorcast::device::{DeviceName, Merge};
///
/// let name: DeviceName = "/job:worker/replica:0/task:3/gpu:1".parse()?;
/// assert_eq!(name.to_string(), "/job:worker/replica:0/task:3/device:GPU:1");
///
/// let any_gpu: DeviceName = "/device:GPU:*".parse()?;
/// assert!(any_gpu.matches(&name));
/// let merged = any_gpu.merge(&"/task:3".parse()?, Merge::Strict)?;
/// assert_eq!(merged.to_string(), "/task:3/device:GPU:*");
/// # Ok::<(), tensorcast::Error>(())
/// ```
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DeviceName {
    job: Option<String>,
    replica: Option<u32>,
    task: Option<u32>,
    device_type: Option<String>,
    id: Option<u32>,
}

/// What [`DeviceName::merge`] does when the two names disagree on the type or the id. A conflict in
/// the job, replica or task is always an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Merge {
    /// Fails.
    Strict,
    /// Unsets the id, and the type too if that is what conflicts.
    Soft,
    /// Takes the other name's value.
    Override,
}

fn identifier(text: &str) -> Option<String> {
    let valid = text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    valid.then(|| text.to_owned())
}

/// TensorFlow keeps these in 32 signed bits.
fn number(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&number| number <= i32::MAX as u32 && !text.starts_with('+'))
}

/// `Some(None)` for the wildcard.
fn or_wildcard<T>(text: &str, parse: fn(&str) -> Option<T>) -> Option<Option<T>> {
    if text == "*" { Some(None) } else { parse(text).map(Some) }
}

fn conflict<T: PartialEq>(left: &Option<T>, right: &Option<T>) -> bool {
    left.is_some() && right.is_some() && left != right
}

impl DeviceName {
    /// A fully specified name.
    pub fn new(job: &str, replica: u32, task: u32, device_type: &str, id: u32) -> Result<Self> {
        let valid = identifier(job).and(identifier(device_type)).is_some();
        ensure!(
            valid,
            "job {job:?} and type {device_type:?} must each be a \
             letter, then letters, digits or underscores"
        );
        Self::parse_full(&format!(
            "/job:{job}/replica:{replica}/task:{task}/device:{device_type}:{id}"
        ))
    }

    /// The task of this process, `/job:localhost/replica:0/task:0`.
    pub fn localhost() -> Self {
        Self {
            job: Some("localhost".to_owned()),
            replica: Some(0),
            task: Some(0),
            ..Self::default()
        }
    }

    /// Parses only the full form, such as `/job:worker/device:GPU:*`, as graphs use it.
    pub fn parse_full(text: &str) -> Result<Self> {
        let mut name = Self::default();
        let parsed = match text {
            "" | "/" => Some(()),
            _ => text
                .strip_prefix('/')
                .and_then(|rest| rest.split('/').try_for_each(|component| name.set(component))),
        };
        parsed.map(|()| name).ok_or_else(|| {
            error!(
                InvalidArgument,
                "{text:?} is not a device name; write it like CPU:0, \
                 /device:GPU:* or /job:worker/task:1/device:CPU:0"
            )
        })
    }

    /// Parses only the local form, `TYPE:ID`.
    pub fn parse_local(text: &str) -> Result<Self> {
        match text.split_once(':').map(|(device_type, id)| (identifier(device_type), number(id))) {
            Some((device_type @ Some(_), id @ Some(_))) => {
                Ok(Self { device_type, id, ..Self::default() })
            }
            _ => bail!(InvalidArgument, "{text:?} is not a local device name, such as CPU:0"),
        }
    }

    fn set(&mut self, component: &str) -> Option<()> {
        match component.split_once(':')? {
            ("job", job) => self.job = or_wildcard(job, identifier)?,
            ("replica", replica) => self.replica = or_wildcard(replica, number)?,
            ("task", task) => self.task = or_wildcard(task, number)?,
            ("device", device) => {
                let (device_type, id) = device.split_once(':').unwrap_or((device, "*"));
                (self.device_type, self.id) =
                    (or_wildcard(device_type, identifier)?, or_wildcard(id, number)?);
            }
            (legacy @ ("cpu" | "CPU" | "gpu" | "GPU"), id) => {
                (self.device_type, self.id) =
                    (Some(legacy.to_uppercase()), or_wildcard(id, number)?);
            }
            _ => return None,
        }
        Some(())
    }

    /// The job, such as `worker`.
    pub fn job(&self) -> Option<&str> {
        self.job.as_deref()
    }

    /// The replica of the job.
    pub fn replica(&self) -> Option<u32> {
        self.replica
    }

    /// The task of the replica.
    pub fn task(&self) -> Option<u32> {
        self.task
    }

    /// The type, such as `CPU`. Case matters.
    pub fn device_type(&self) -> Option<&str> {
        self.device_type.as_deref()
    }

    /// The number among the task's devices of this type.
    pub fn id(&self) -> Option<u32> {
        self.id
    }

    /// Whether all five fields are set.
    pub fn is_fully_specified(&self) -> bool {
        self.task_name().is_some() && self.local_name().is_some()
    }

    /// Whether every field that this pattern sets has the same value in `name`.
    pub fn matches(&self, name: &Self) -> bool {
        fn admits<T: PartialEq>(pattern: &Option<T>, value: &Option<T>) -> bool {
            pattern.is_none() || pattern == value
        }
        admits(&self.job, &name.job)
            && admits(&self.replica, &name.replica)
            && admits(&self.task, &name.task)
            && admits(&self.device_type, &name.device_type)
            && admits(&self.id, &name.id)
    }

    /// Whether no field is set to different values in the two.
    pub fn is_compatible_with(&self, other: &Self) -> bool {
        self.matches(&other.or(self))
    }

    /// This name, with its unset fields taken from `fallback`.
    pub fn or(&self, fallback: &Self) -> Self {
        Self {
            job: self.job.clone().or_else(|| fallback.job.clone()),
            replica: self.replica.or(fallback.replica),
            task: self.task.or(fallback.task),
            device_type: self.device_type.clone().or_else(|| fallback.device_type.clone()),
            id: self.id.or(fallback.id),
        }
    }

    /// Completes this name from `base`, which must be fully specified.
    pub fn canonicalize(&self, base: &Self) -> Result<Self> {
        ensure!(base.is_fully_specified(), "the base {base:?} is not fully specified");
        Ok(self.or(base))
    }

    /// The union of the two names' fields.
    pub fn merge(&self, other: &Self, conflicts: Merge) -> Result<Self> {
        let (types_differ, ids_differ) =
            (conflict(&self.device_type, &other.device_type), conflict(&self.id, &other.id));
        let fields = [
            ("jobs", conflict(&self.job, &other.job)),
            ("replicas", conflict(&self.replica, &other.replica)),
            ("tasks", conflict(&self.task, &other.task)),
            ("types", types_differ && conflicts == Merge::Strict),
            ("ids", ids_differ && conflicts == Merge::Strict),
        ];
        if let Some((field, _)) = fields.iter().find(|(_, differ)| *differ) {
            bail!(InvalidArgument, "cannot merge {self:?} and {other:?}: their {field} differ");
        }
        let merged = other.or(self);
        Ok(match conflicts {
            Merge::Soft if types_differ => merged.address_space(),
            Merge::Soft if ids_differ => Self { id: None, ..merged },
            _ => merged,
        })
    }

    /// The job, replica and task alone.
    pub fn address_space(&self) -> Self {
        Self { device_type: None, id: None, ..self.clone() }
    }

    /// The address space, if all three of its fields are set.
    pub fn task_name(&self) -> Option<Self> {
        (self.job.is_some() && self.replica.is_some() && self.task.is_some())
            .then(|| self.address_space())
    }

    /// The type and id alone, if both are set. It prints as `/device:TYPE:ID`.
    pub fn local_name(&self) -> Option<Self> {
        Some(Self {
            device_type: Some(self.device_type.clone()?),
            id: Some(self.id?),
            ..Self::default()
        })
    }

    /// Whether the two are surely in one process: `Some(true)` if both name the same task in full,
    /// `Some(false)` if they disagree on the job, replica or task, and otherwise `None`.
    pub fn shares_address_space(&self, other: &Self) -> Option<bool> {
        if !self.address_space().is_compatible_with(other) {
            return Some(false);
        }
        self.task_name().and(other.task_name()).map(|_| true)
    }

    /// `CPU:0` of the same address space.
    pub fn host_cpu(&self) -> Self {
        Self { device_type: Some(CPU.to_owned()), id: Some(0), ..self.clone() }
    }

    /// The canonical and the legacy spelling of a fully specified name.
    pub fn full_aliases(&self) -> Option<[String; 2]> {
        Some([
            self.to_string(),
            format!("{}/{}:{}", self.task_name()?, self.device_type()?.to_lowercase(), self.id?),
        ])
    }

    /// `/device:TYPE:ID` and `TYPE:ID`, if the type and id are set.
    pub fn local_aliases(&self) -> Option<[String; 2]> {
        let short = format!("{}:{}", self.device_type()?, self.id?);
        Some([format!("/device:{short}"), short])
    }
}

/// Tries the full form, then the local form.
impl FromStr for DeviceName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse_local(text).or_else(|_| Self::parse_full(text))
    }
}

/// As in TensorFlow, an id without a type is left out.
impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let id = self.id.map_or_else(|| "*".to_owned(), |id| id.to_string());
        let components = [
            self.job.as_ref().map(|job| format!("/job:{job}")),
            self.replica.map(|replica| format!("/replica:{replica}")),
            self.task.map(|task| format!("/task:{task}")),
            self.device_type.as_ref().map(|device_type| format!("/device:{device_type}:{id}")),
        ];
        f.pad(&components.into_iter().flatten().collect::<String>())
    }
}

impl fmt::Debug for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.device_type, self.id) {
            (None, Some(id)) => write!(f, "\"{self}/device:*:{id}\""),
            _ => write!(f, "\"{self}\""),
        }
    }
}
