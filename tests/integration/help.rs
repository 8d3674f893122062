//! The command line is a promise to scripts, so any change to its help has to be made on purpose.

use std::fs;

use crate::cli::Shell;
use crate::support::in_project;

/// With `UPDATE_DOCS=1` in the environment, this writes the page.
#[test]
fn the_help_is_as_it_was_committed() {
    let (shell, path) = (Shell::new(), in_project("docs/reference/help.txt"));
    let page = |line: String| format!("$ tensorcast {line}\n{}\n", shell.run(&line, 0));
    let overview = page("--help".to_owned());
    let commands = overview.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands = commands.map_while(|line| line.split_whitespace().next());
    let pages = commands.filter(|&name| name != "help").map(|name| page(format!("{name} --help")));
    let help = overview.clone() + &String::from_iter(pages);
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return fs::write(path, help).unwrap();
    }
    let committed = fs::read_to_string(path).unwrap();
    let changed = help.lines().zip(committed.lines()).find(|(now, before)| now != before);
    assert!(help == committed, "the help has changed ({changed:?}); UPDATE_DOCS=1 accepts that");
}

#[test]
fn completions_know_each_commands_flags() {
    let shell = Shell::new();
    for name in ["bash", "zsh", "fish"] {
        let script = shell.run(&format!("completions {name}"), 0);
        assert!(script.contains("log-placement") && script.contains("listen"), "{name}");
    }
    assert!(shell.run("completions cmd", 2).contains("powershell"));
}
