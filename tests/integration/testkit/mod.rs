//! The test kit itself, and the runtime under it.

mod checkpoints;
mod conformance;
mod faults;
mod found;
mod kit;
mod lineage;
mod recovery;
mod services;
mod spreading;

/// The modules of `examples/simulate`.
#[path = "../../../examples/simulate"]
mod simulator {
    pub mod checks;
    pub mod functions;
    pub mod history;
    pub mod play;
    pub mod scenario;
    pub mod stage;
    pub mod tallies;
}

use std::time::Duration;

use simulator::scenario::Scenario;
use simulator::{checks, play};

const MS: Duration = Duration::from_millis(1);

#[test]
fn the_simulator_finds_no_violation() {
    // The last two are rare: a result is lost before its commit, and a call is refused as late.
    for scenario in (0..200).chain([62_214, 294_825]).map(Scenario::draw) {
        assert_eq!(
            checks::check(&scenario, &play::play(&scenario)),
            Ok(()),
            "seed {}",
            scenario.seed
        );
    }
}

fn flows() -> String {
    (0..20).map(|seed| play::play(&Scenario::draw(seed)).flow.to_string()).collect()
}

#[test]
#[ignore = "the next test runs it in other processes"]
fn write_flows() {
    std::fs::write(std::env::var("FLOW_FILE").unwrap(), flows()).unwrap();
}

#[test]
fn a_seed_gives_the_same_flow_in_another_process() {
    let file = tempfile::NamedTempFile::new().unwrap();
    crate::support::run_alone("testkit::write_flows", ("FLOW_FILE", file.path().to_str().unwrap()));
    let theirs = std::fs::read_to_string(file).unwrap();
    assert!(theirs.lines().count() > 1000 && theirs == flows());
}
