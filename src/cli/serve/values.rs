//! The values of flags, as `tensorflow_model_server` takes them.

use clap::Arg;
use clap::builder::BoolishValueParser;
use tensorcast::{Code, Error};

/// Makes a flag that is given as `--name`, `--name=true` or `--name=false`.
pub trait Switch {
    fn switch(self, default: &'static str) -> Self;
}

impl Switch for Arg {
    fn switch(self, default: &'static str) -> Self {
        self.action(clap::ArgAction::Set)
            .value_name("BOOL")
            .value_parser(BoolishValueParser::new())
            .hide_possible_values(true)
            .num_args(0..=1)
            .require_equals(true)
            .required(false)
            .default_value(default)
            .default_missing_value("true")
    }
}

/// An empty value is the same as none.
pub fn given(value: &Option<String>) -> Option<&str> {
    value.as_deref().filter(|value| !value.is_empty())
}

pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(Code::InvalidArgument, message)
}
