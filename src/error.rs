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
}

/// What has failed: the run alone, a link, or a whole device.
#[derive(Clone, Copy, PartialEq)]
enum FailureScope {
    Run,
    /// The connection to a device has failed, so the same run may succeed if it is tried again.
    Link,
    Device,
}

impl Error {
    /// Makes an error.
    #[cold]
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self(Arc::new(Details { code, message: message.into(), scope: FailureScope::Run }))
    }

    /// Makes the error with which a [backend](crate::backend) says that its device is unusable.
    /// Such an error ends the device's incarnation, and the supervisor restarts it.
    pub fn fatal(message: impl Into<String>) -> Self {
        Self(Arc::new(Details {
            code: Code::Unavailable,
            message: message.into(),
            scope: FailureScope::Device,
        }))
    }

    pub(crate) fn is_fatal(&self) -> bool {
        self.0.scope == FailureScope::Device
    }

    pub(crate) fn interruption(message: String) -> Self {
        Self(Arc::new(Details { code: Code::Unavailable, message, scope: FailureScope::Link }))
    }

    pub(crate) fn is_interruption(&self) -> bool {
        matches!(self.0.scope, FailureScope::Link)
    }

    /// The kind of failure.
    pub fn code(&self) -> Code {
        self.0.code
    }

    /// What went wrong and where. The wording may change between releases.
    pub fn message(&self) -> &str {
        &self.0.message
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
