//! Versions that come and go in a watched folder. The files are real, and the time is virtual.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::time::Duration;

use futures::future::{Either, select};
use tensorcast::repository::{ModelConfig, Repository, Version, VersionPolicy, VersionState};
use tensorcast::testkit::{Sim, Simulation};
use tensorcast::{Code, Runtime, Tensor};

use super::shop;
use crate::support::*;

const SECOND: Duration = Duration::from_secs(1);

fn simulate(test: impl AsyncFnOnce(Sim, Runtime, &Path) + Send) {
    let base = tempfile::tempdir().unwrap();
    let simulation = Simulation::new().unrecorded().time_limit(100_000 * SECOND);
    simulation.run(async |sim, runtime| test(sim, runtime, base.path()).await);
}

fn publish(base: &Path, version: u64) {
    for (name, bytes) in shop::files(version) {
        shop::append(&base.join(version.to_string()).join(name), &bytes);
    }
}

async fn start(runtime: &Runtime, config: ModelConfig) -> Repository {
    Repository::builder().model(config).start(runtime).await.unwrap()
}

/// Returns the version that answers, once its answer has been checked.
async fn answering(repository: &Repository, version: Version) -> u64 {
    let function = repository.get("shop", &version).unwrap().default_signature().unwrap();
    let good = Tensor::from_strings([1], [shop::LAST_GOOD]).unwrap();
    let outputs = function.call([("good", good)]).await.unwrap();
    let number = outputs.version().unwrap();
    assert_eq!(outputs["price"], Tensor::from(vec![number as f32 / 2.0]));
    number
}

fn available(repository: &Repository) -> Vec<u64> {
    let statuses = repository.status("shop").unwrap().into_iter();
    statuses.filter(|it| it.state == VersionState::Available).map(|it| it.version).collect()
}

#[test]
fn fifty_slow_copies_fail_no_call_and_none_is_served_in_part() {
    simulate(async |sim, runtime, base| {
        publish(base, 0);
        let repository = start(&runtime, ModelConfig::new("shop", base)).await;
        let (mut random, mut seen) = (fastrand::Rng::with_seed(1), BTreeSet::new());
        let mut call_for = async |time: Duration| {
            for _ in 0..4 {
                seen.insert(answering(&repository, Version::Latest).await);
                sim.sleep(time / 4).await;
            }
        };
        for version in 1..=50 {
            for (path, bytes) in shop::pieces(base, version, version == 23, &mut random) {
                shop::append(&path, &bytes);
                call_for(Duration::from_millis(random.u64(500..4500))).await;
            }
        }
        call_for(60 * SECOND).await;
        assert_eq!(seen, (0..=50).filter(|&version| version != 23).collect());
        assert!(repository.status("shop").unwrap().len() <= 17);
    });
}

#[test]
fn a_start_during_a_copy_serves_the_version_before() {
    simulate(async |sim, runtime, base| {
        publish(base, 1);
        publish(base, 2);
        let vocabulary = base.join("2").join(shop::VOCABULARY);
        fs::write(&vocabulary, "").unwrap();
        let copy = async {
            for _ in 0..100 {
                sim.sleep(SECOND).await;
                shop::append(&vocabulary, b"more");
            }
        };
        let started = start(&runtime, ModelConfig::new("shop", base));
        let Either::Left((repository, copy)) = select(Box::pin(started), Box::pin(copy)).await
        else {
            panic!("the start waited for the copy")
        };
        copy.await;
        assert_eq!(answering(&repository, Version::Latest).await, 1);
        assert_eq!(repository.status("shop").unwrap()[0].state, VersionState::Waiting);
    });
}

#[cfg(target_os = "linux")]
#[test]
fn a_copy_that_stalls_with_its_file_open_is_waited_for() {
    use std::io::Write;

    simulate(async |sim, runtime, base| {
        publish(base, 0);
        let repository = start(&runtime, ModelConfig::new("shop", base)).await;
        publish(base, 1);
        let mut vocabulary = fs::File::create(base.join("1").join(shop::VOCABULARY)).unwrap();
        writeln!(vocabulary, "first").unwrap();
        sim.sleep(70 * SECOND).await;
        assert_eq!(answering(&repository, Version::Latest).await, 0);
        writeln!(vocabulary, "{}", shop::LAST_GOOD).unwrap();
        drop(vocabulary);
        sim.sleep(70 * SECOND).await;
        assert_eq!(answering(&repository, Version::Latest).await, 1);
    });
}

#[test]
fn a_copy_that_stalls_inside_an_asset_that_it_has_closed_is_waited_for() {
    simulate(async |sim, runtime, base| {
        publish(base, 3);
        let repository = start(&runtime, ModelConfig::new("shop", base)).await;
        let cuts = [(4, 0, "empty"), (5, 20, "inside a line"), (6, 28, "the start of the last")];
        for (version, cut, why) in cuts {
            publish(base, version);
            let file = base.join(version.to_string()).join(shop::VOCABULARY);
            let whole = fs::read(&file).unwrap();
            fs::write(&file, &whole[..cut]).unwrap();
            sim.sleep(200 * SECOND).await;
            assert_eq!(answering(&repository, Version::Latest).await, version - 1);
            let status = repository.status("shop").unwrap().remove(0);
            assert_eq!(status.state, VersionState::Waiting);
            assert_fails(
                status.error.map_or(Ok(()), Err),
                Code::DataLoss,
                &[shop::VOCABULARY, why],
            );

            shop::append(&file, &whole[cut..]);
            sim.sleep(70 * SECOND).await;
            assert_eq!(answering(&repository, Version::Latest).await, version);
        }
    });
}

#[cfg(unix)]
#[test]
fn an_asset_that_only_seems_cut_short_is_served_once_its_folder_is_touched() {
    use std::os::unix::fs::MetadataExt;

    simulate(async |sim, runtime, base| {
        publish(base, 1);
        let repository = start(&runtime, ModelConfig::new("shop", base)).await;
        publish(base, 2);
        let (folder, file) = (base.join("2"), base.join("2").join(shop::VOCABULARY));
        fs::write(&file, fs::read_to_string(&file).unwrap().trim_end()).unwrap();
        sim.sleep(70 * SECOND).await;
        assert_eq!(answering(&repository, Version::Latest).await, 1);
        // The file system's clock is coarse.
        let changed =
            |path: &Path| path.metadata().map(|it| (it.ctime(), it.ctime_nsec())).unwrap();
        while changed(&folder) <= changed(&file) {
            fs::File::open(&folder).unwrap().set_modified(std::time::SystemTime::now()).unwrap();
        }
        sim.sleep(3 * SECOND).await;
        assert_eq!(answering(&repository, Version::Latest).await, 2);
    });
}

#[test]
fn a_bad_version_leaves_the_old_one_serving_until_it_is_mended() {
    simulate(async |sim, runtime, base| {
        publish(base, 1);
        let repository = start(&runtime, ModelConfig::new("shop", base)).await;
        let damages = [
            (shop::VOCABULARY, None, Code::NotFound),
            (shop::WARM_UP, Some("torn"), Code::DataLoss),
            (shop::WEIGHTS, Some(""), Code::DataLoss),
        ];
        for (version, (name, contents, code)) in (2..).zip(damages) {
            publish(base, version);
            let file = base.join(version.to_string()).join(name);
            let whole = fs::read(&file).unwrap();
            contents.map_or_else(|| fs::remove_file(&file), |it| fs::write(&file, it)).unwrap();
            sim.sleep(10 * SECOND).await;
            assert_eq!(answering(&repository, Version::Latest).await, version - 1);
            let error = repository.status("shop").unwrap()[0].error.clone().unwrap();
            assert!(!error.reason().contains(base.to_str().unwrap()), "{}", error.reason());
            assert_fails::<()>(Err(error), code, &[name]);

            fs::write(&file, whole).unwrap();
            sim.sleep(30 * SECOND).await;
            assert_eq!(answering(&repository, Version::Latest).await, version);
        }
    });
}

#[test]
fn a_warm_up_request_must_fit_but_signatures_may_change() {
    simulate(async |sim, runtime, base| {
        publish(base, 1);
        let repository = start(&runtime, ModelConfig::new("shop", base)).await;
        copy_folder(&fixture("models/toolbox"), &base.join("2"));
        copy_folder(&base.join("1/assets.extra"), &base.join("2/assets.extra"));
        sim.sleep(10 * SECOND).await;
        let error = repository.status("shop").unwrap()[0].error.clone().unwrap();
        assert_fails::<()>(
            Err(error),
            Code::InvalidArgument,
            &["warmup_requests: record 0", "\"good\""],
        );

        fs::remove_dir_all(base.join("2/assets.extra")).unwrap();
        sim.sleep(30 * SECOND).await;
        let count = repository.get("shop", &Version::Latest).unwrap().signature("count").unwrap();
        assert_eq!(scalar(&count.call::<&str>([]).await.unwrap()[0]), 10);
    });
}

#[test]
fn policies_and_labels_choose_the_versions() {
    simulate(async |sim, runtime, base| {
        (1..=4).for_each(|version| publish(base, version));
        let config = |policy| ModelConfig::new("shop", base).versions(policy);
        let repository = start(&runtime, config(VersionPolicy::Latest(2)).label("stable", 3)).await;
        let stable = || Version::Label("stable".to_owned());
        assert_eq!(
            (available(&repository), answering(&repository, stable()).await),
            (vec![4, 3], 3)
        );
        assert_fails(
            repository.get("shop", &Version::Number(1)),
            Code::NotFound,
            &["Specific(shop, 1)"],
        );

        // The label keeps its old version until the new one has come.
        repository
            .configure([config(VersionPolicy::Specific(vec![1, 5])).label("stable", 5)])
            .await
            .unwrap();
        sim.sleep(10 * SECOND).await;
        assert_eq!(
            (available(&repository), answering(&repository, stable()).await),
            (vec![3, 1], 3)
        );
        publish(base, 5);
        sim.sleep(10 * SECOND).await;
        assert_eq!(
            (available(&repository), answering(&repository, stable()).await),
            (vec![5, 1], 5)
        );

        let twice =
            repository.configure([config(VersionPolicy::All), config(VersionPolicy::All)]).await;
        assert_fails(twice, Code::InvalidArgument, &["twice"]);
        let absent = repository.configure([ModelConfig::new("other", base.join("absent"))]).await;
        assert_fails(absent, Code::NotFound, &["\"other\"", "absent"]);
        repository.configure([config(VersionPolicy::All)]).await.unwrap();
        sim.sleep(10 * SECOND).await;
        assert_eq!(available(&repository), [5, 4, 3, 2, 1]);
        repository.configure([]).await.unwrap();
        assert_fails(repository.get("shop", &Version::Latest), Code::NotFound, &["Latest(shop)"]);
    });
}

#[test]
fn removing_a_version_goes_back_and_only_an_empty_folder_unloads_all() {
    simulate(async |sim, runtime, root| {
        let base = &root.join("shop");
        (1..=2).for_each(|version| publish(base, version));
        let repository = start(&runtime, ModelConfig::new("shop", base)).await;
        fs::remove_dir_all(base.join("2")).unwrap();
        for _ in 0..20 {
            answering(&repository, Version::Latest).await;
            sim.sleep(SECOND / 2).await;
        }
        assert_eq!(available(&repository), [1]);

        fs::remove_dir_all(base).unwrap();
        sim.sleep(10 * SECOND).await;
        assert_eq!(answering(&repository, Version::Latest).await, 1);
        fs::create_dir(base).unwrap();
        sim.sleep(10 * SECOND).await;
        assert!(!repository.is_ready() && available(&repository).is_empty());
    });
}
