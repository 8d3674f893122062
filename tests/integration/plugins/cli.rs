//! The flags for plugins.

use serde_json::json;

use super::toy_path;
use crate::cli::Shell;

fn shell() -> Shell {
    let shell = Shell::new();
    shell.write("toy.so", std::fs::read(toy_path()).unwrap());
    shell
}

#[test]
fn a_plugins_devices_are_listed_with_their_options_and_limits() {
    let options = ["a=1", "b=0.5", "c=true", "d=[1,2]", "e=bfc", "f=\"7\""]
        .map(|it| format!("--plugin-option TOY:{it}"));
    let line = format!(
        "devices --json --plugin TOY=toy.so --plugin-memory-limit 4KiB {}",
        options.join(" ")
    );
    let report = shell().json(&line);
    assert_eq!(
        report["physical"][2]["details"]["platform_version"],
        "a=1 b=0.5 c=true d=[1, 2] e=\"bfc\" f=\"7\""
    );
    let last = &report["devices"][2];
    assert_eq!(
        [&last["name"], &last["memory_limit"]],
        [&json!("/job:localhost/replica:0/task:0/device:TOY:1"), &json!(4096)]
    );
}

#[test]
fn wrong_flags_and_files_say_what_is_wrong() {
    let shell = shell();
    for (flags, status, mention) in [
        ("--plugin toy.so", 2, "a device type"),
        ("--plugin TOY=toy.so --plugin-option a=1", 2, "a device type"),
        ("--plugin TOY=toy.so --plugin-option GPU:a=1", 2, "\"GPU\""),
        ("--plugin TOY=none.so", 1, "none.so"),
        ("--plugin TOY=toy.so --plugin TOY=toy.so", 1, "type TOY"),
        ("--plugin TOY=toy.so --plugin-option TOY:fail=1", 1, "driver is missing"),
        ("--plugin TOY=toy.so --plugin-memory-limit 1GiB", 1, "do not fit"),
    ] {
        let message = shell.run(&format!("devices {flags}"), status);
        assert!(message.contains(mention), "{flags}: {message}");
    }
}
