//! The record of a simulation's messages, and assertions on it.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use crate::device::DeviceName;
use crate::error::{Code, Error};

/// How many events the failure of an assertion prints.
const EVENTS_SHOWN: usize = 200;

/// What an [`Event`] is. It converts into a [`Pattern`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// A call has begun.
    Called,
    /// The call has joined the batch that is its event's [`batch`](Event::batch).
    Batched,
    /// A batch has begun. The events of its run have the batch's id, and it has no `Done` of its own.
    BatchStarted,
    /// The runtime is making an earlier call again, for a variable or a handle that a crash took. The
    /// events of that run have an id of their own, and it has no `Done`.
    Replayed,
    /// The call has found a device full, and asks for a place in its queue.
    Queued,
    /// Every device that the call needs has admitted it.
    Admitted,
    /// A device has begun its part.
    PartitionStarted,
    /// A device has sent another a tensor, or an empty one for a control edge.
    TensorSent,
    /// A device's part is over, whether or not it had started.
    PartitionEnded,
    /// The call will run again, after a crash.
    Retried,
    /// The call's callback is called.
    Done,
    /// A device was added.
    Joined,
    /// A device's removal has begun.
    Draining,
    /// A device's removal has failed.
    Resumed,
    /// A device was removed.
    Removed,
    /// A device crashed, or could not be restarted.
    Crashed,
    /// A device's new incarnation is serving.
    Restarted,
    /// A device has used up its restart budget.
    GivenUp,
    /// A live model has begun to serve the event's version.
    Swapped,
    /// A model's variables have been copied off their devices.
    Snapshot,
    /// The host has replayed a model's journal on its snapshot, to shorten the journal.
    Compacted,
    /// A model's variables are being brought back.
    Recovering,
    /// A recovery has ended, with an error if it has to be tried again.
    Recovered,
    /// A model's state has been written to the folder in which it persists, or that has failed.
    Saved,
    /// The test has caused a fault, or ended one.
    Fault,
}

/// One entry of a [`Flow`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Event {
    /// Virtual time since the simulation began.
    pub at: Duration,
    /// What happened.
    pub kind: Kind,
    /// The call's id, which is that of its `run` span.
    pub run: Option<u128>,
    /// The batch that the call has joined.
    pub batch: Option<u128>,
    /// The model's [name](crate::Load::name). A library that belongs to no model is `library`.
    pub model: Option<Arc<str>>,
    /// The model's [version](crate::Load::version), if it has one.
    pub version: Option<u64>,
    /// The name of the call's function.
    pub function: Option<Arc<str>>,
    /// The device on which the event happened. A fault may be for a pattern of devices.
    pub device: Option<DeviceName>,
    /// Where a tensor was sent.
    pub to: Option<DeviceName>,
    /// The size of the tensor that was sent.
    pub bytes: Option<usize>,
    /// Why a call failed or was retried, or why a device crashed.
    pub error: Option<Error>,
    pub(super) note: String,
}

impl Event {
    pub(super) fn new(at: Duration, kind: Kind) -> Self {
        let (run, batch, model, version, function, device, to, bytes, error, note) =
            Default::default();
        Self { at, kind, run, batch, model, version, function, device, to, bytes, error, note }
    }
}

/// Leaves the task out of the names of this process's devices.
fn shorten(text: impl fmt::Display) -> String {
    text.to_string().replace("/job:localhost/replica:0/task:0/device:", "")
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { at, kind, run, batch, model, version, function, device, to, bytes, error, note } =
            self;
        write!(f, "{:>5}.{:09}  {:<16}", at.as_secs(), at.subsec_nanos(), format!("{kind:?}"))?;
        let details = [
            run.map(|run| format!("{:08x}", run >> 96)),
            model.as_ref().map(|model| model.escape_debug().to_string()),
            version.map(|version| format!("v{version}")),
            function.as_ref().map(|function| format!("{function:?}")),
            batch.map(|batch| format!("into {:08x}", batch >> 96)),
            device.as_ref().map(shorten),
            to.as_ref().zip(*bytes).map(|(to, bytes)| format!("-> {}, {bytes} bytes", shorten(to))),
            Some(note.clone()).filter(|note| !note.is_empty()),
            error.as_ref().map(|error| shorten(error).replace(char::is_control, " ")),
        ];
        details.iter().flatten().try_for_each(|detail| write!(f, " {detail}"))
    }
}

/// Picks out events: `Kind::Done.of("rank").failing(Code::Unavailable)`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Pattern {
    kind: Kind,
    device: Option<DeviceName>,
    function: Option<String>,
    model: Option<String>,
    version: Option<u64>,
    /// `Some(None)` is success.
    outcome: Option<Option<Code>>,
}

/// A pattern of devices. A local name such as `NPU:0` is one of this process.
#[track_caller]
pub(super) fn devices_named(text: &str) -> DeviceName {
    let local = DeviceName::parse_local(text).map(|name| name.or(&DeviceName::localhost()));
    match local.or_else(|_| DeviceName::parse_full(text)) {
        Ok(name) => name,
        Err(error) => panic!("{}", error.message()),
    }
}

impl From<Kind> for Pattern {
    fn from(kind: Kind) -> Self {
        Self { kind, device: None, function: None, model: None, version: None, outcome: None }
    }
}

macro_rules! refinements {
    ($($(#[$doc:meta])+ $name:ident($($argument:ident: $type:ty)?) { $field:ident: $value:expr })+) => {
        impl Pattern {$(
            $(#[$doc])+
            #[track_caller]
            pub fn $name(self, $($argument: $type)?) -> Self {
                Self { $field: Some($value), ..self }
            }
        )+}

        impl Kind {$(
            $(#[$doc])+
            #[track_caller]
            pub fn $name(self, $($argument: $type)?) -> Pattern {
                Pattern::from(self).$name($($argument)?)
            }
        )+}
    };
}

refinements! {
    /// Matches only events on these devices. Panics if `devices` is not a device name or pattern.
    on(devices: &str) { device: devices_named(devices) }
    /// Matches only the events of calls of this function or signature.
    of(function: &str) { function: function.to_owned() }
    /// Matches only the events of the model with this [name](crate::Load::name).
    of_model(model: &str) { model: model.to_owned() }
    /// Matches only the events of a model that has this [version](crate::Load::version).
    of_version(version: u64) { version: version }
    /// Matches only events with an error of this code.
    failing(code: Code) { outcome: Some(code) }
    /// Matches only events without an error.
    succeeding() { outcome: None }
}

impl Pattern {
    /// Whether the pattern matches the event.
    pub fn matches(&self, event: &Event) -> bool {
        let is_on = |devices: &DeviceName| {
            event.device.as_ref().is_some_and(|device| devices.matches(device))
        };
        event.kind == self.kind
            && self.device.as_ref().is_none_or(is_on)
            && self
                .function
                .as_deref()
                .is_none_or(|function| event.function.as_deref() == Some(function))
            && self.model.as_deref().is_none_or(|model| event.model.as_deref() == Some(model))
            && self.version.is_none_or(|version| event.version == Some(version))
            && self.outcome.is_none_or(|outcome| outcome == event.error.as_ref().map(Error::code))
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.kind)?;
        let details = [
            self.function.as_ref().map(|function| format!("of {function:?}")),
            self.model.as_ref().map(|model| format!("of model {model:?}")),
            self.version.map(|version| format!("of version {version}")),
            self.device.as_ref().map(|device| format!("on {}", shorten(device))),
            self.outcome.map(|outcome| {
                outcome.map_or("succeeding".to_owned(), |code| format!("failing {code}"))
            }),
        ];
        details.iter().flatten().try_for_each(|detail| write!(f, " {detail}"))
    }
}

/// What has happened in a simulation, in order. It is a slice of [`Event`]s, and prints as a line
/// for each.
#[derive(Clone)]
pub struct Flow(pub(super) Vec<Event>);

impl Flow {
    /// How many events match.
    pub fn count(&self, pattern: impl Into<Pattern>) -> usize {
        let pattern = pattern.into();
        self.iter().filter(|event| pattern.matches(event)).count()
    }

    /// Panics, and prints the flow, unless exactly that many events match.
    #[track_caller]
    pub fn assert_count(&self, pattern: impl Into<Pattern>, expected: usize) {
        let pattern = pattern.into();
        let found = self.count(pattern.clone());
        assert!(
            found == expected,
            "expected {expected} of `{pattern}`, but there are {found}:\n{}",
            self.excerpt(|_, event| pattern.matches(event))
        );
    }

    /// Panics, and prints the flow, unless it has events that match these patterns in this order.
    /// Others may come between them.
    #[track_caller]
    pub fn assert_order<P: Into<Pattern>>(&self, patterns: impl IntoIterator<Item = P>) {
        let (mut events, mut found) = (self.iter().enumerate(), Vec::new());
        for pattern in patterns.into_iter().map(Into::<Pattern>::into) {
            let Some((position, _)) = events.find(|(_, event)| pattern.matches(event)) else {
                let place = if found.is_empty() { "at all" } else { "after the marked events" };
                panic!(
                    "expected `{pattern}`, but there is none {place}:\n{}",
                    self.excerpt(|position, _| found.contains(&position))
                );
            };
            found.push(position);
        }
    }

    /// Prints the marked events and the latest of the others.
    pub(super) fn excerpt(&self, is_marked: impl Fn(usize, &Event) -> bool) -> String {
        let (first, mut marks) = (self.len().saturating_sub(EVENTS_SHOWN), 0);
        let mut text = if first > 0 {
            format!("  ({first} earlier events are left out, unless marked)\n")
        } else {
            String::new()
        };
        for (position, event) in self.iter().enumerate() {
            let is_marked = is_marked(position, event);
            marks += usize::from(is_marked);
            if position >= first || (is_marked && marks <= EVENTS_SHOWN) {
                text += &format!("{}{event}\n", if is_marked { '>' } else { ' ' });
            }
        }
        text
    }
}

impl Deref for Flow {
    type Target = [Event];

    fn deref(&self) -> &[Event] {
        &self.0
    }
}

impl fmt::Display for Flow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.iter().try_for_each(|event| writeln!(f, "{event}"))
    }
}

impl fmt::Debug for Flow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
