//! The one error type, and TensorFlow's canonical status codes.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

/// A result whose error defaults to [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The kind of an [`Error`]: TensorFlow's canonical status codes, which are also gRPC's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Code {
    /// The caller gave up, or the runtime was dropped.
    Cancelled = 1,
    /// A failure that fits no other code.
    Unknown = 2,
    /// The inputs, options or model are wrong, whatever the state of the runtime.
    InvalidArgument = 3,
    /// The call ran out of time.
    DeadlineExceeded = 4,
    /// A file, signature or tensor does not exist.
    NotFound = 5,
    /// What was to be created exists already.
    AlreadyExists = 6,
    /// The operating system refused access.
    PermissionDenied = 7,
    /// There is not enough memory, or too many calls are waiting.
    ResourceExhausted = 8,
    /// Some state, such as a variable, is not ready for the operation.
    FailedPrecondition = 9,
    /// The run was abandoned part of the way through.
    Aborted = 10,
    /// A value lies outside its valid range.
    OutOfRange = 11,
    /// The model needs an op, attribute, dtype or format that is not supported.
    Unimplemented = 12,
    /// A bug in tensorcast, or a kernel that panicked.
    Internal = 13,
    /// The device or runtime takes no calls at present.
    Unavailable = 14,
    /// A file is truncated or corrupt.
    DataLoss = 15,
    /// Credentials are missing or wrong.
    Unauthenticated = 16,
}

impl Code {
    /// Returns the code that has this number in gRPC and in PJRT.
    #[cfg(any(feature = "remote", feature = "pjrt"))]
    pub(crate) fn from_number(number: i32) -> Self {
        use Code::*;
        let codes = [
            Cancelled,
            InvalidArgument,
            DeadlineExceeded,
            NotFound,
            AlreadyExists,
            PermissionDenied,
            ResourceExhausted,
            FailedPrecondition,
            Aborted,
            OutOfRange,
            Unimplemented,
            Internal,
            Unavailable,
            DataLoss,
            Unauthenticated,
        ];
        codes.into_iter().find(|&code| code as i32 == number).unwrap_or(Unknown)
    }

    /// The HTTP status that gRPC gateways give this code, such as 400, 429, 503 or 504.
    pub fn http_status(self) -> u16 {
        match self {
            Self::InvalidArgument | Self::FailedPrecondition | Self::OutOfRange => 400,
            Self::Unauthenticated => 401,
            Self::PermissionDenied => 403,
            Self::NotFound => 404,
            Self::AlreadyExists | Self::Aborted => 409,
            Self::ResourceExhausted => 429,
            Self::Cancelled => 499,
            Self::Unknown | Self::Internal | Self::DataLoss => 500,
            Self::Unimplemented => 501,
            Self::Unavailable => 503,
            Self::DeadlineExceeded => 504,
        }
    }

    /// The canonical spelling, such as `INVALID_ARGUMENT`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cancelled => "CANCELLED",
            Self::Unknown => "UNKNOWN",
            Self::InvalidArgument => "INVALID_ARGUMENT",
            Self::DeadlineExceeded => "DEADLINE_EXCEEDED",
            Self::NotFound => "NOT_FOUND",
            Self::AlreadyExists => "ALREADY_EXISTS",
            Self::PermissionDenied => "PERMISSION_DENIED",
            Self::ResourceExhausted => "RESOURCE_EXHAUSTED",
            Self::FailedPrecondition => "FAILED_PRECONDITION",
            Self::Aborted => "ABORTED",
            Self::OutOfRange => "OUT_OF_RANGE",
            Self::Unimplemented => "UNIMPLEMENTED",
            Self::Internal => "INTERNAL",
            Self::Unavailable => "UNAVAILABLE",
            Self::DataLoss => "DATA_LOSS",
            Self::Unauthenticated => "UNAUTHENTICATED",
        }
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A failure: a [`Code`] to match on, and a message for people.
#[derive(Clone)]
pub struct Error(Arc<Details>);

struct Details {
    code: Code,
    message: String,
    scope: FailureScope,
    reason: Reason,
}

/// What a service may tell its client of an error.
#[derive(Clone, Copy)]
enum Reason {
    /// This many bytes at the end of the message.
    Tail(usize),
    Fixed(&'static str),
    Overload,
}

impl Reason {
    /// Messages with other codes may name files, devices or workers.
    fn of(code: Code, message: &str) -> Self {
        use Code::*;
        Self::Fixed(match code {
            InvalidArgument | OutOfRange | FailedPrecondition | Unimplemented => {
                return Self::Tail(message.len());
            }
            Cancelled => "the call was cancelled",
            DeadlineExceeded => "the deadline has passed",
            NotFound => "something that the call needs was not found",
            AlreadyExists => "something that the call would create exists already",
            PermissionDenied => "the call may not read what it asks for",
            ResourceExhausted => "there is not enough memory for the call",
            Aborted => "the call was abandoned",
            Unavailable => "the model cannot be run at present",
            DataLoss => "some of the model's data has been lost",
            Unknown | Internal | Unauthenticated => "the call failed for an internal reason",
        })
    }
}

/// What has failed: the run alone, a link, a whole device, or a variable.
#[derive(Clone, Copy, PartialEq)]
enum FailureScope {
    Run,
    /// The connection to a device has failed, so the same run may succeed if it is tried again.
    Link,
    Device,
    /// A variable has to be recovered, after which the same thing may succeed.
    Variable,
}

impl Error {
    /// Makes an error.
    #[cold]
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self::with_scope(code, message.into(), FailureScope::Run)
    }

    fn with_scope(code: Code, message: String, scope: FailureScope) -> Self {
        Self(Arc::new(Details { code, reason: Reason::of(code, &message), message, scope }))
    }

    /// Makes the error with which a [backend](crate::backend) says that its device is unusable.
    /// Such an error ends the device's incarnation, and the supervisor restarts it.
    pub fn fatal(message: impl Into<String>) -> Self {
        Self::with_scope(Code::Unavailable, message.into(), FailureScope::Device)
    }

    pub(crate) fn is_fatal(&self) -> bool {
        self.0.scope == FailureScope::Device
    }

    pub(crate) fn interruption(message: String) -> Self {
        Self::with_scope(Code::Unavailable, message, FailureScope::Link)
    }

    pub(crate) fn is_interruption(&self) -> bool {
        matches!(self.0.scope, FailureScope::Link)
    }

    pub(crate) fn recovery_needed() -> Self {
        let message = "a variable was lost again each time that it had been recovered";
        Self::with_scope(Code::Unavailable, message.to_owned(), FailureScope::Variable)
    }

    pub(crate) fn needs_recovery(&self) -> bool {
        self.0.scope == FailureScope::Variable
    }

    /// The kind of failure.
    pub fn code(&self) -> Code {
        self.0.code
    }

    /// What went wrong and where. The wording may change between releases.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// Why a call or a load failed, in words for a service's client: what was wrong with the
    /// request, or else only the kind of failure. It has at most 500 bytes, and names no file and
    /// no device.
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// # let runtime = tensorcast::Runtime::builder().start().await?;
    /// let error = runtime.load("/models/absent").await.unwrap_err();
    /// assert!(error.message().contains("/models/absent"));
    /// assert_eq!(error.reason(), "the model cannot be loaded");
    /// # Ok::<(), tensorcast::Error>(())
    /// # }).unwrap();
    /// ```
    pub fn reason(&self) -> &str {
        const MAX_BYTES: usize = 500;
        let tail = match self.0.reason {
            Reason::Tail(len) => &self.0.message[self.0.message.len() - len..],
            Reason::Fixed(reason) => return reason,
            Reason::Overload => return "too many calls are waiting; retry later",
        };
        // A worker's error comes as one text, in which the cause follows the device.
        let device = ["/job:", "/device:"].iter().filter_map(|mark| tail.rfind(mark)).max();
        let cause = device.map_or(Some(tail), |at| Some(tail[at..].split_once(": ")?.1));
        let cause = cause.unwrap_or("the model cannot take the call");
        &cause[..cause.floor_char_boundary(MAX_BYTES)]
    }

    /// Whether the call was shed because others were ahead of it, so that the same call may succeed
    /// later. Any other [`Code::ResourceExhausted`] is for a lack of memory or a limit on size.
    pub fn is_overload(&self) -> bool {
        matches!(self.0.reason, Reason::Overload)
    }

    fn explained_by(self, reason: Reason) -> Self {
        Self(Arc::new(Details { message: self.0.message.clone(), reason, ..*self.0 }))
    }

    pub(crate) fn into_overload(self) -> Self {
        self.explained_by(Reason::Overload)
    }

    pub(crate) fn with_reason(self, reason: &'static str) -> Self {
        self.explained_by(Reason::Fixed(reason))
    }

    /// Makes the whole message the reason, for a message that was written for clients.
    pub(crate) fn disclosed(self) -> Self {
        let len = self.message().len();
        self.explained_by(Reason::Tail(len))
    }

    /// Like [`within`](Self::within), for a part of the request, which the reason names too.
    #[cold]
    pub(crate) fn about(self, part: impl fmt::Display) -> Self {
        match self.0.reason {
            Reason::Tail(len) if len == self.message().len() => self.within(part).disclosed(),
            _ => self.within(part),
        }
    }

    /// Puts the place of the failure in front of the message.
    #[cold]
    pub(crate) fn within(self, place: impl fmt::Display) -> Self {
        Self(Arc::new(Details { message: format!("{place}: {}", self.message()), ..*self.0 }))
    }

    pub(crate) fn from_io(error: io::Error) -> Self {
        use io::ErrorKind as Kind;
        let code = match error.kind() {
            Kind::UnexpectedEof => return Self::new(Code::DataLoss, "the file is truncated"),
            Kind::NotFound | Kind::NotADirectory => Code::NotFound,
            Kind::PermissionDenied => Code::PermissionDenied,
            Kind::InvalidData => Code::DataLoss,
            Kind::InvalidInput | Kind::IsADirectory => Code::InvalidArgument,
            Kind::OutOfMemory | Kind::StorageFull => Code::ResourceExhausted,
            _ => Code::Unknown,
        };
        Self::new(code, error.to_string())
    }

    pub(crate) fn in_file(path: &Path, error: io::Error) -> Self {
        Self::from_io(error).within(path.display())
    }

    pub(crate) fn from_panic(payload: &(dyn std::any::Any + Send)) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| payload.downcast_ref::<&str>().copied());
        Self::new(Code::Internal, format!("panicked: {}", text.unwrap_or("no message")))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.code(), self.message())
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

/// Runs code that is not ours to trust, and turns a panic into an error.
pub(crate) fn catch_panic<T>(code: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(code)).map_err(|payload| Error::from_panic(&*payload))
}

/// Quotes the valid choices for an error message, cutting a long list short.
pub(crate) fn choices<S: AsRef<str>>(names: impl IntoIterator<Item = S>) -> String {
    const SHOWN: usize = 20;
    let mut names = names.into_iter();
    let shown: Vec<_> =
        names.by_ref().take(SHOWN).map(|name| format!("{:?}", name.as_ref())).collect();
    match (shown.len(), names.count()) {
        (0, _) => "none".to_owned(),
        (_, 0) => shown.join(", "),
        (_, more) => format!("{} and {more} more", shown.join(", ")),
    }
}

/// Makes an [`Error`] from a [`Code`] variant and a format string.
macro_rules! error {
    ($code:ident, $($message:tt)+) => {
        $crate::error::Error::new($crate::error::Code::$code, format!($($message)+))
    };
}

/// Returns early with an [`Error`].
macro_rules! bail {
    ($($error:tt)+) => { return Err($crate::error::error!($($error)+)) };
}

/// Returns early unless the condition holds. The code defaults to `InvalidArgument`.
macro_rules! ensure {
    ($condition:expr, $code:ident, $($message:tt)+) => {
        if !$condition {
            $crate::error::bail!($code, $($message)+);
        }
    };
    ($condition:expr, $($message:tt)+) => {
        $crate::error::ensure!($condition, InvalidArgument, $($message)+)
    };
}

pub(crate) use {bail, ensure, error};
