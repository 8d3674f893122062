//! Checks that the history of each tally's writes is one that a single device could have given.

use tensorcast::Code;
use tensorcast::testkit::Kind;

use super::functions::{LIVE_TALLY, Spec};
use super::history::{History, Reading, Record, Reset, Tick};
use super::scenario::{Fault, Scenario};

pub type Verdict = Result<(), String>;

macro_rules! require {
    ($holds:expr, $($violation:tt)+) => {
        if !$holds {
            return Err(format!($($violation)+));
        }
    };
}
pub(super) use require;

/// A tally as a call or the test has seen it, some time between two ticks.
struct View<'a> {
    between: [Tick; 2],
    counts: &'a [i64],
    /// The call that saw it just after counting itself.
    writer: Option<usize>,
    /// The digest that was found, and the one that was left.
    digests: Option<[i64; 2]>,
}

impl View<'_> {
    fn includes(&self, other: &Self) -> bool {
        self.counts.iter().zip(other.counts).all(|(own, other)| own >= other)
    }
}

struct Tally<'a> {
    scenario: &'a Scenario,
    history: &'a History,
    number: usize,
}

pub fn check(scenario: &Scenario, history: &History) -> Verdict {
    (0..=LIVE_TALLY).try_for_each(|number| {
        let verdict = Tally { scenario, history, number }.check();
        verdict.map_err(|violation| format!("in tally {number}, {violation}"))
    })
}

impl<'a> Tally<'a> {
    fn spec(&self, call: usize) -> &'a Spec {
        &self.scenario.functions[self.scenario.calls[call].function]
    }

    fn records(&self) -> impl Iterator<Item = &'a Record> {
        self.history.log.records.iter().filter(|it| self.spec(it.call).tally() == Some(self.number))
    }

    fn writers(&self) -> impl Iterator<Item = &'a Record> {
        self.records().filter(|it| self.spec(it.call).write().is_some())
    }

    fn resets(&self) -> &'a [Reset] {
        if self.number == LIVE_TALLY { &[] } else { &self.history.log.resets }
    }

    /// How many resets may have happened between two ticks.
    fn resets_between(&self, from: Tick, to: Tick) -> usize {
        self.resets().iter().filter(|it| it.between[1] >= from && it.between[0] <= to).count()
    }

    fn check(&self) -> Verdict {
        let mut views = Vec::new();
        for record in self.records() {
            let Some((ended, answer)) = record.success().filter(|(_, it)| !it.tally.is_empty())
            else {
                continue;
            };
            let writer = self.spec(record.call).write().map(|_| record.call);
            views.push(View {
                between: [record.began, ended],
                counts: &answer.tally,
                writer,
                digests: answer.digests,
            });
        }
        for Reading { between, counts, digest, .. } in
            self.history.log.readings.iter().filter(|it| it.tally == self.number)
        {
            match counts {
                Ok(counts) => views.push(View {
                    between: *between,
                    counts,
                    writer: None,
                    digests: digest.map(|it| [it; 2]),
                }),
                Err(error) => require!(
                    error.code() == Code::DataLoss
                        && !self.scenario.protects(self.number)
                        && self.history.flow.count(Kind::Crashed) > 0,
                    "a read gives {error}"
                ),
            }
        }
        views.iter().try_for_each(|view| self.check_counts(view))?;
        if self.scenario.protects(self.number) {
            for first in views.iter().filter(|view| view.writer.is_some()) {
                views.iter().try_for_each(|second| self.check_order(first, second))?;
            }
        }
        Ok(())
    }

    /// No write is in the view twice or early, and none that had been answered or restored is missing.
    fn check_counts(&self, view: &View) -> Verdict {
        let [from, to] = view.between;
        let is_last =
            |it: &&Reset| it.between[1] < from && self.resets_between(it.between[0], to) == 1;
        let restored = self.resets().iter().filter(is_last).flat_map(|reset| &reset.restored);
        let restored = Vec::from_iter(restored.filter(|(tally, _)| *tally == self.number));
        for (call, &count) in view.counts.iter().enumerate() {
            let writer = self.writers().find(|it| it.call == call && it.began < to);
            let is_owed = writer.is_some_and(|writer| {
                let was_answered = writer.success().is_some_and(|(ended, _)| ended < from);
                (was_answered || view.writer == Some(call))
                    && self.resets_between(writer.began, to) == 0
            });
            let least =
                restored.iter().map(|(_, counts)| counts[call]).fold(is_owed.into(), i64::max);
            require!(
                (least..=writer.is_some().into()).contains(&count),
                "call {call} is counted {count} times between ticks {from} and {to}"
            );
        }
        Ok(())
    }

    /// Writers take turns, so all that one has seen stays, and the next goes on from what it has left.
    fn check_order(&self, first: &View, second: &View) -> Verdict {
        let (from, to) =
            (first.between[0].min(second.between[0]), first.between[1].max(second.between[1]));
        if std::ptr::eq(first, second) || self.resets_between(from, to) > 0 {
            return Ok(());
        }
        let (one, other) = (first.writer.expect("the first is a writer's"), second.writer);
        let is_later =
            first.between[1] < second.between[0] || (other.is_some() && second.counts[one] > 0);
        require!(!is_later || second.includes(first), "what call {one} saw is gone for {other:?}");
        require!(
            other.is_none_or(|other| (first.counts[other] > 0) != (second.counts[one] > 0)),
            "call {one} and {other:?} are in no order"
        );
        let stirs_between = |(call, (before, after)): (usize, (&i64, &i64))| {
            before != after
                && Some(call) != other
                && self.spec(call).write().is_some_and(|it| it.stirs())
        };
        let is_next =
            is_later && !first.counts.iter().zip(second.counts).enumerate().any(stirs_between);
        if let Some(([_, left], [found, _])) = first.digests.zip(second.digests) {
            require!(
                !is_next || left == found || self.may_be_partial(),
                "call {one} left the digest {left}, and {other:?} found {found}"
            );
        }
        Ok(())
    }

    /// Whether an op may have failed between a call's two writes.
    fn may_be_partial(&self) -> bool {
        let fails_ops = |fault: &Fault| {
            matches!(
                fault,
                Fault::FailOp(..) | Fault::FillMemory(..) | Fault::FailRun { is_fatal: false, .. }
            )
        };
        self.scenario.has_fault(fails_ops)
            && self.writers().any(|writer| writer.success().is_none())
    }
}
