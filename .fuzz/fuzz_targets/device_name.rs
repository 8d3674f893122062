//! Pairs of device names. One that parses must print as text that parses and prints the same.
#![no_main]

use tensorcast::device::{DeviceName, Merge};

fn parse(text: &str) -> Option<DeviceName> {
    let names = [DeviceName::parse_full(text), DeviceName::parse_local(text), text.parse()];
    for printed in names.iter().flatten().map(DeviceName::to_string) {
        assert_eq!(printed.parse::<DeviceName>().unwrap().to_string(), printed);
    }
    names.into_iter().flatten().next()
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (first, second) = text.split_once('\n').unwrap_or((text, ""));
    if let (Some(first), Some(second)) = (parse(first), parse(second)) {
        let merged = first.merge(&second, Merge::Strict);
        assert_eq!(merged.is_ok(), first.is_compatible_with(&second));
        let _ = (first.canonicalize(&second), first.host_cpu(), first.task_name());
        let _ = (first.full_aliases(), first.local_aliases());
    }
});
