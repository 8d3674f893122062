//! Seeded properties of names and of the dynamic manager.

use std::collections::BTreeMap;

use fastrand::Rng;
use tensorcast::device::{Device, DeviceManager, DeviceName, DeviceSelector, Merge};
use tensorcast::{Code, Runtime};

use super::fake::{Fake, Point};

fn pick<'a>(rng: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[rng.usize(..choices.len())]
}

/// Components in any order, repeated, wild and in legacy spellings. An id always has a type,
/// since printing drops one that has none.
fn random_name(rng: &mut Rng) -> DeviceName {
    let component = |_| {
        let number = pick(rng, &["0", "1", "007", "2147483647", "*"]);
        let word = pick(rng, &["a", "worker_2", "GPU", "gpu", "CPU"]);
        match rng.u8(..7) {
            0 => format!("/job:{word}"),
            1 => format!("/replica:{number}"),
            2 => format!("/task:{number}"),
            3 => format!("/device:{word}:{number}"),
            4 => format!("/device:{word}"),
            5 => format!("/{}:{number}", pick(rng, &["cpu", "CPU", "gpu", "GPU"])),
            _ => pick(rng, &["/job:*", "/device:*"]).to_owned(),
        }
    };
    (0..8).map(component).collect::<String>().parse().unwrap()
}

#[test]
fn names_survive_printing_and_merge_as_patterns_intersect() {
    let mut rng = Rng::with_seed(3);
    for _ in 0..5000 {
        let (a, b) = (random_name(&mut rng), random_name(&mut rng));
        assert_eq!(a.to_string().parse::<DeviceName>().unwrap(), a);
        for alias in a.local_aliases().into_iter().flatten() {
            assert_eq!(alias.parse().ok(), a.local_name());
        }
        let merged = a.merge(&b, Merge::Strict).ok();
        assert_eq!(merged, b.merge(&a, Merge::Strict).ok());
        assert_eq!(merged.is_some(), a.is_compatible_with(&b));
        assert!(merged.is_none_or(|merged| a.matches(&merged) && b.matches(&merged)));
    }
}

#[test]
fn any_text_parses_or_is_an_invalid_argument() {
    let mut rng = Rng::with_seed(4);
    for _ in 0..20_000 {
        let pieces = [
            "/",
            ":",
            "*",
            "job",
            "device",
            "task",
            "gpu",
            "0",
            "+1",
            "-1",
            " ",
            "é",
            "99999999999",
        ];
        let text: String = (0..rng.u8(..7)).map(|_| pick(&mut rng, &pieces)).collect();
        match text.parse::<DeviceName>() {
            Ok(_) => assert!(!text.contains(['+', '-', ' ', 'é']), "{text}"),
            Err(error) => assert_eq!(error.code(), Code::InvalidArgument),
        }
    }
}

#[tokio::test]
async fn adds_and_removes_match_a_simple_model() {
    const HOST: &str = "/job:localhost/replica:0/task:0/device:CPU:0";
    for seed in 0..10 {
        let (mut rng, broken) = (Rng::with_seed(seed), Fake::new("BROKEN"));
        broken.at(Point::Create, || Err(tensorcast::Error::fatal("no driver")));
        let runtime = Runtime::builder().threads(1).start().await.unwrap();
        let (devices, good) = (runtime.devices(), Fake::new("NPU"));
        assert!(devices.register(broken).unwrap() && devices.register(good.clone()).unwrap());

        // By full name, with the step that added it. `ever` also keeps the stale references.
        let mut model = BTreeMap::from([(HOST.to_owned(), (0, devices.host_cpu().unwrap()))]);
        let mut ever: Vec<Device> = devices.list();
        let by_alias = |model: &BTreeMap<String, (usize, Device)>, alias: &str| {
            model
                .iter()
                .filter(|(name, _)| name.ends_with(alias))
                .map(|(_, entry)| entry.clone())
                .max_by_key(|(order, _)| *order)
                .map(|(_, device)| device)
        };
        for _ in 0..150 {
            let name = |rng: &mut Rng| {
                let device_type = pick(
                    rng,
                    &["CPU", "CPU", "CPU", "NPU", "NPU", "NPU", "NPU", "BROKEN", "UNKNOWN"],
                );
                format!(
                    "/job:localhost/replica:0/task:{}/device:{device_type}:{}",
                    rng.u8(..2),
                    rng.u8(..3)
                )
            };
            let (size, epoch) = (rng.usize(..4), devices.snapshot().epoch());
            let changed = if rng.bool() {
                let names: Vec<_> = (0..size).map(|_| name(&mut rng)).collect();
                let is_new = |(index, name): (usize, &String)| {
                    !model.contains_key(name)
                        && !names[..index].contains(name)
                        && name.contains("PU:")
                };
                let (expected, added) =
                    (names.iter().enumerate().all(is_new), devices.add_all(&names).await);
                assert_eq!(added.is_ok(), expected, "seed {seed}: adding {names:?}");
                for (name, device) in names.into_iter().zip(added.into_iter().flatten()) {
                    ever.push(device.clone());
                    model.insert(name, (ever.len(), device));
                }
                expected
            } else {
                let mut selector = |_| -> (DeviceSelector, Option<Device>) {
                    let device = &ever[ever.len() - 1 - rng.usize(..ever.len().min(8))];
                    let alias = [
                        device.name().to_string(),
                        device.name().local_aliases().unwrap()[1].clone(),
                    ];
                    match alias.get(rng.usize(..3)) {
                        Some(alias) => (alias.into(), by_alias(&model, alias)),
                        None => (
                            device.into(),
                            model
                                .values()
                                .map(|(_, live)| live)
                                .find(|live| *live == device)
                                .cloned(),
                        ),
                    }
                };
                let (selectors, targets): (Vec<_>, Vec<_>) = (0..size).map(&mut selector).unzip();
                let can_go = |(index, target): (usize, &Option<Device>)| {
                    target.as_ref().is_some_and(|device| device.name().to_string() != HOST)
                        && !targets[..index].contains(target)
                };
                let expected = targets.iter().enumerate().all(can_go);
                assert_eq!(
                    devices.remove_all(selectors).await.is_ok(),
                    expected,
                    "seed {seed}: removing {targets:?}"
                );
                model.retain(|_, (_, device)| {
                    !(expected && targets.contains(&Some(device.clone())))
                });
                expected
            };

            let live: Vec<_> = model.values().map(|(_, device)| device.clone()).collect();
            assert_eq!(devices.list(), live, "seed {seed}");
            assert_eq!(devices.snapshot().epoch() > epoch, changed && size > 0);
            assert_eq!(devices.count_of_type("NPU"), good.live_backends());
            for device in ever.iter().rev().take(12) {
                let [_, short] = device.name().local_aliases().unwrap();
                assert_eq!(devices.lookup(&short).ok(), by_alias(&model, &short));
                assert_eq!(
                    [devices.contains(device.info().incarnation()), device.check().is_ok()],
                    [live.contains(device); 2]
                );
            }
        }
    }
}
