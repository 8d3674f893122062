//! The promises, as checks on what happened.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tensorcast::device::DeviceName;
use tensorcast::testkit::{Event, Kind};
use tensorcast::{Code, Error};

use super::functions::{LIVE_TALLY, Shape, Spec, Write};
use super::history::{History, Record};
use super::scenario::{Call, Ending, Fault, Scenario};
use super::tallies::{self, Verdict, require};

pub fn check(scenario: &Scenario, history: &History) -> Verdict {
    let History { log, flow, .. } = history;
    let starts: Vec<_> = flow.iter().filter(|event| event.kind == Kind::Called).collect();
    require!(
        starts.len() == log.records.len(),
        "{} calls made {} runs",
        log.records.len(),
        starts.len()
    );
    for (record, start) in log.records.iter().zip(starts) {
        let call = &scenario.calls[record.call];
        let events = flow.iter().filter(|event| event.run == start.run).collect();
        let case = Case {
            scenario,
            history,
            record,
            call,
            spec: &scenario.functions[call.function],
            events,
        };
        case.check().map_err(|violation| {
            format!("call {:08x} {violation}", start.run.unwrap_or(0) >> 96)
        })?;
    }
    tallies::check(scenario, history)?;
    check_devices(scenario, flow)?;
    log.complaints.first().cloned().map_or(Ok(()), Err)
}

/// No device passes its capacity, runs after it has gone, or crashes without a fault to explain it.
fn check_devices(scenario: &Scenario, flow: &[Event]) -> Verdict {
    let (mut running, mut serving) = (BTreeMap::<_, BTreeSet<_>>::new(), BTreeSet::new());
    let can_crash = |fault: &Fault| {
        matches!(
            fault,
            Fault::Crash(_)
                | Fault::CrashHome(..)
                | Fault::Unplug(..)
                | Fault::Freeze(..)
                | Fault::Cut(..)
                | Fault::FailRun { is_fatal: true, .. }
        )
    };
    for (event, device) in flow.iter().filter_map(|event| Some((event, event.device.as_ref()?))) {
        let runs = running.entry(device).or_default();
        match event.kind {
            Kind::Joined | Kind::Restarted => drop(serving.insert(device)),
            Kind::Crashed | Kind::Removed => drop(serving.remove(device)),
            Kind::PartitionStarted => drop(runs.insert(event.run)),
            Kind::PartitionEnded => drop(runs.remove(&event.run)),
            _ => {}
        }
        let is_bug = event.error.as_ref().is_some_and(|error| error.message().contains("panicked"));
        require!(
            !is_bug && (event.kind != Kind::Crashed || scenario.has_fault(can_crash)),
            "nothing explains: {event}"
        );
        require!(runs.len() <= scenario.max_in_flight, "too many runs at once: {event}");
        require!(
            runs.is_empty() || serving.contains(device),
            "a device that has gone has runs: {event}"
        );
    }
    Ok(())
}

struct Case<'a> {
    scenario: &'a Scenario,
    history: &'a History,
    record: &'a Record,
    call: &'a Call,
    spec: &'a Spec,
    /// Those of its run. The first is its start.
    events: Vec<&'a Event>,
}

impl Case<'_> {
    fn of_kind(&self, kind: Kind) -> Vec<&Event> {
        self.events.iter().copied().filter(|event| event.kind == kind).collect()
    }

    fn check(&self) -> Verdict {
        let (outcomes, may_be_dropped) =
            (&self.record.outcomes[..], matches!(self.call.ending, Ending::DroppedAfter(_)));
        let [done] = self.of_kind(Kind::Done)[..] else {
            return Err(format!("ended {} times", self.of_kind(Kind::Done).len()));
        };
        require!(
            outcomes.len() == 1 || (outcomes.is_empty() && may_be_dropped),
            "was answered {} times",
            outcomes.len()
        );

        let took = done.at - self.events[0].at;
        require!(self.call.timeout.is_none_or(|timeout| took <= timeout), "outlived its deadline");
        let given_up =
            if let Ending::CancelledAfter(time) | Ending::DroppedAfter(time) = self.call.ending {
                Some(time)
            } else {
                None
            };
        require!(may_be_dropped || given_up.is_none_or(|time| took <= time), "outlived its token");
        // A journaled run that has begun on one device goes on to the others.
        let is_journaled = self.scenario.recovers && self.spec.write().is_some();
        let steps = self
            .events
            .iter()
            .filter(|it| matches!(it.kind, Kind::Admitted | Kind::PartitionStarted));
        let steps = Vec::from_iter(steps);
        let is_start = |pair: &&[&&Event]| {
            pair[1].kind == Kind::PartitionStarted
                && (pair[0].kind == Kind::Admitted || !is_journaled)
        };
        let last_start =
            steps.windows(2).rfind(is_start).map(|pair| pair[1].at - self.events[0].at);
        require!(
            [self.call.timeout, given_up, Some(took)]
                .iter()
                .flatten()
                .all(|&end| last_start <= Some(end)),
            "started when nobody was waiting for it"
        );
        require!(
            self.of_kind(Kind::Retried).len() <= self.scenario.retries(),
            "was retried too often"
        );
        for error in &self.record.handle_errors {
            require!(self.excuses_handle(error), "lost a handle for no good reason: {error}");
        }

        match outcomes.first() {
            Some((_, Err(error))) => {
                require!(self.excuses(error, done, given_up), "failed for no good reason: {error}")
            }
            Some((_, Ok(answer))) => {
                let is_right = answer.y.is_none_or(|y| y == self.spec.answer(self.call.x));
                require!(
                    is_right && self.spec.shape != Shape::Endless,
                    "gave the wrong result {answer:?}"
                );
                let swapped =
                    self.history.log.swaps.iter().filter(|(ended, _)| *ended < self.record.began);
                let oldest =
                    swapped.map(|(_, version)| *version).max().filter(|_| answer.version.is_some());
                require!(answer.version >= oldest, "ran on a version that had been swapped out");
            }
            None => {}
        }
        Ok(())
    }

    fn excuses_handle(&self, error: &Error) -> bool {
        let had_fault = |is_it| self.scenario.has_fault(is_it);
        // Results that depend on state are copied once the call has ended, which a crash may precede.
        let cannot_be_repeated =
            matches!(self.spec.shape, Shape::Reader(_) | Shape::Writer(_, Write::Unreplayable));
        self.history.flow.count(Kind::Crashed) > 0
            && match error.code() {
                Code::DataLoss => !self.scenario.recovers || cannot_be_repeated,
                Code::Aborted => {
                    had_fault(|it| matches!(it, Fault::FailOp(..) | Fault::FailRun { .. }))
                }
                Code::ResourceExhausted => had_fault(|it| matches!(it, Fault::FillMemory(..))),
                Code::Unavailable if error.message().contains("no retry is left") => true,
                Code::Unavailable => {
                    self.lacked_a_device(
                        self.history.flow.iter().rfind(|it| it.kind == Kind::Fault).unwrap(),
                    ) || self.history.flow.count(Kind::Crashed) >= 3
                }
                _ => false,
            }
    }

    fn excuses(&self, error: &Error, done: &Event, given_up: Option<Duration>) -> bool {
        let (start, flow) = (self.events[0].at, &self.history.flow);
        let had_fault = |is_it: fn(&Fault) -> bool| {
            self.scenario
                .faults
                .iter()
                .any(|(at, fault)| self.history.start + *at <= done.at && is_it(fault))
        };
        let crashes = |from| {
            flow.iter()
                .filter(|event| event.kind == Kind::Crashed && (from..=done.at).contains(&event.at))
                .count()
        };
        let is_never_retried = self
            .spec
            .write()
            .is_some_and(|it| !self.scenario.recovers || it == Write::Unreplayable);
        match error.code() {
            Code::DeadlineExceeded => self.call.timeout == Some(done.at - start),
            Code::Cancelled => given_up == Some(done.at - start),
            Code::Aborted => {
                had_fault(|fault| matches!(fault, Fault::FailOp(..) | Fault::FailRun { .. }))
            }
            Code::ResourceExhausted if error.message().contains("memory limit") => {
                had_fault(|fault| matches!(fault, Fault::FillMemory(..)))
            }
            Code::ResourceExhausted if error.message().contains("would take about") => {
                self.seemed_too_late(done)
            }
            Code::ResourceExhausted => self.was_crowded(done),
            Code::DataLoss => {
                let may_lose_handle = self.call.via_handles.is_some() && !self.scenario.recovers;
                let may_lose_tally =
                    self.spec.tally().is_some_and(|it| !self.scenario.protects(it));
                (may_lose_handle || may_lose_tally) && crashes(Duration::ZERO) > 0
            }
            Code::Unavailable if self.lacked_a_device(done) => true,
            Code::Unavailable => {
                let retries = self.of_kind(Kind::Retried);
                let errors = retries.iter().filter_map(|retry| retry.error.as_ref()).chain([error]);
                let lost_links =
                    errors.filter(|error| error.message().contains("has been cut")).count();
                let has_no_retry_left =
                    is_never_retried || retries.len() == self.scenario.retries();
                // Three crashes while it is compiled are put down to the function.
                let was_blamed = !error.message().contains("retr")
                    && crashes(start) > 0
                    && crashes(Duration::ZERO) >= 3;
                was_blamed || (has_no_retry_left && crashes(start) + lost_links > retries.len())
            }
            _ => false,
        }
    }

    /// Whether the function's other calls with deadlines gave grounds to refuse this one at once:
    /// one was ahead of it, and enough had ended to show that its time might not do.
    fn seemed_too_late(&self, done: &Event) -> bool {
        // The runtime expects no more than four times the usual wait, and allows half as much again.
        const CAUTION: u32 = 6;
        const MIN_SAMPLES: usize = 8;
        let History { log, flow, .. } = self.history;
        let earlier = || flow.iter().take_while(|event| !std::ptr::eq(*event, done));
        let starts = earlier().filter(|event| event.kind == Kind::Called);
        let peers = starts.zip(&log.records).filter(|(start, record)| {
            let call = &self.scenario.calls[record.call];
            // Every function of the live model is its one signature.
            let is_live =
                |function: usize| self.scenario.functions[function].tally() == Some(LIVE_TALLY);
            let is_same = call.function == self.call.function
                || [call.function, self.call.function].map(is_live) == [true; 2];
            start.run != done.run && is_same && call.timeout.is_some()
        });
        let times = Vec::from_iter(peers.map(|(start, _)| {
            let end = earlier().find(|event| event.kind == Kind::Done && event.run == start.run);
            end.map(|end| end.at - start.at)
        }));
        let longest = times.iter().flatten().max().copied().unwrap_or_default();
        done.at == self.events[0].at
            && times.contains(&None)
            && times.iter().flatten().count() >= MIN_SAMPLES
            && self.call.timeout.is_some_and(|timeout| timeout <= CAUTION * longest)
    }

    /// Whether enough other calls were under way to fill a device.
    fn was_crowded(&self, done: &Event) -> bool {
        let flow = &self.history.flow;
        let before = || {
            flow.iter()
                .take_while(|event| !std::ptr::eq(*event, done))
                .filter(|event| event.run != done.run)
        };
        let mut open: BTreeSet<_> =
            before().filter(|event| event.kind == Kind::Called).map(|event| event.run).collect();
        before()
            .filter(|event| event.kind == Kind::Done)
            .for_each(|event| _ = open.remove(&event.run));
        // One that has been answered may still hold its place.
        open.extend(
            flow.iter()
                .skip(before().count())
                .filter(|event| {
                    event.kind == Kind::PartitionEnded
                        && before().any(|earlier| earlier.run == event.run)
                })
                .map(|event| event.run),
        );
        // One that is journaled by value holds it until its values have been copied.
        let is_being_copied = |event: &&Event| {
            let function = event
                .function
                .as_ref()
                .and_then(|name| name.strip_prefix('f')?.parse::<usize>().ok());
            event.kind == Kind::PartitionEnded
                && done.at - event.at <= self.scenario.compile_time
                && function.is_some_and(|it| {
                    self.scenario.functions[it].write() == Some(Write::StirByValue)
                })
        };
        open.extend(before().filter(is_being_copied).map(|event| event.run));
        let room = self.scenario.max_in_flight
            + if self.call.waits && self.call.timeout.is_none() {
                self.scenario.max_queued
            } else {
                0
            };
        // A batcher has a queue of its own, behind one full batch.
        let waiting_room = if self.call.waits { self.scenario.max_queued } else { 0 };
        open.len() >= room
            || matches!(self.spec.shape, Shape::Batched(rows) if open.len() >= rows.max(waiting_room))
    }

    /// Whether at some time in the call, no listed device could have run one of its nodes.
    fn lacked_a_device(&self, done: &Event) -> bool {
        // Where a variable may go was settled by the first function to use it, which may be any of these.
        let users = self.spec.tally().into_iter().flat_map(|tally| self.scenario.users(tally));
        let need = |spec: &Spec, name: &str| {
            let name: DeviceName = name.parse().unwrap();
            if spec.is_soft { name.address_space() } else { name }
        };
        let mut needs: Vec<_> =
            self.spec.route.iter().chain([&""]).map(|name| need(self.spec, name)).collect();
        for first in users.clone() {
            needs.extend(users.clone().flat_map(Spec::homes).map(|home| need(first, home)));
        }
        if self.spec.write() == Some(Write::Unreplayable) {
            needs.push("/device:CPU".parse().unwrap());
        }
        let is_able = |device: &&&DeviceName| {
            !self.scenario.npus_are_limited || device.device_type() == Some("CPU")
        };
        let (mut listed, mut has_begun) = (BTreeSet::new(), false);
        for event in self.history.flow.iter().take_while(|event| !std::ptr::eq(*event, done)) {
            has_begun |= event.run == done.run;
            match (event.kind, &event.device) {
                (Kind::Joined, Some(device)) => drop(listed.insert(device)),
                (Kind::Removed | Kind::GivenUp, Some(device)) => drop(listed.remove(device)),
                _ => {}
            }
            if has_begun
                && needs
                    .iter()
                    .any(|need| !listed.iter().filter(is_able).any(|device| need.matches(device)))
            {
                return true;
            }
        }
        false
    }
}
