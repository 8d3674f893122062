//! The ops of VHLO, each version of which has a fixed list of attributes.

use std::collections::HashMap;
use std::sync::LazyLock;

pub const NEWEST_VERSION: &str = "1.27";

/// Each entry names some ops and then, after a colon, their attributes in alphabetical order, which
/// is the order of their properties. A semicolon ends the entry.
const OPS: &str = include_str!("opset.txt");

/// Returns the name without its version, and the attributes, of an op such as `dot_general_v2`.
pub fn find(versioned: &str) -> Option<(&str, Vec<&'static str>)> {
    static TABLE: LazyLock<HashMap<&str, &str>> = LazyLock::new(|| {
        let entries = OPS.split(';').filter_map(|entry| entry.split_once(':'));
        let each =
            |(ops, attrs): (&'static str, _)| ops.split_whitespace().map(move |op| (op, attrs));
        entries.flat_map(each).collect()
    });
    Some((versioned.rsplit_once("_v")?.0, TABLE.get(versioned)?.split_whitespace().collect()))
}
