//! A batch that has left: one run for all its calls, and smaller ones if that fails.

use std::sync::Arc;
use std::task::{Wake, Waker};

use super::Desk;
use super::class::{self, Class};
use crate::actors::admission::Patience;
use crate::actors::done::{Answer, Ticket};
use crate::actors::request::{KeepAlive, Request};
use crate::device::Argument;
use crate::error::{Code, Error, Result};
use crate::rows::Layout;
use crate::tensor::Tensor;

/// More than this takes too long to copy on an actor's thread.
const MAX_INLINE_BYTES: usize = 1 << 20;

pub struct Member {
    pub request: Request,
    rows: usize,
}

impl Member {
    pub fn new(mut request: Request, rows: usize) -> Self {
        // It has been accepted, so no gate may refuse it.
        request.patience = Patience::Assured;
        request.ticket().on_cancel(Waker::noop());
        Self { request, rows }
    }

    fn tensor(&self, input: usize) -> &Tensor {
        self.request.arguments[input].tensor().expect("a call with a handle has no class")
    }
}

pub struct Batch {
    pub desk: Arc<Desk>,
    pub class: Class,
    /// Without one, the calls run one by one.
    pub layout: Option<Arc<Layout>>,
    pub members: Vec<Member>,
    pub keep_alive: KeepAlive,
}

/// Each call holds this until it is given up, and the batch is cancelled when none does.
struct Interest {
    _batch: Ticket,
}

impl Wake for Interest {
    fn wake(self: Arc<Self>) {}
}

/// The second half of a batch, which leaves when the first has ended and freed its memory.
struct SecondHalf(Option<Batch>);

impl Drop for SecondHalf {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Batch::depart);
    }
}

impl Batch {
    pub fn depart(mut self) {
        let has_ended = |member: &mut Member| member.request.ticket().check().is_err();
        self.members.extract_if(.., has_ended).for_each(|member| member.request.reroute());
        if self.members.len() < 2 || self.layout.is_none() {
            return self.disperse(None);
        }
        let host = self.desk.fleet.spawner.host.clone();
        self.members.iter_mut().for_each(|member| member.request.set_alarm(&host));
        let tensors = self.members.iter().flat_map(|member| &member.request.arguments);
        let bytes: usize = tensors.filter_map(Argument::tensor).map(Tensor::footprint).sum();
        if bytes <= MAX_INLINE_BYTES {
            return self.run();
        }
        host.spawn_blocking(move || self.run());
    }

    /// Runs each call by itself, just as if there were no batching.
    fn disperse(self, crash: Option<&Error>) {
        for Member { mut request, rows } in self.members {
            request.keep_alive = Some(self.keep_alive.clone());
            request.ticket().meter().inspect(|meter| meter.count_as_batch(rows));
            match crash {
                Some(crash) => request.retry(crash.clone()),
                None => request.reroute(),
            }
        }
    }

    fn run(self) {
        let rows = self.members.iter().map(|member| member.rows).sum();
        let join = |(input, &has_rows): (usize, &bool)| {
            let parts = Vec::from_iter(self.members.iter().map(|member| member.tensor(input)));
            let tensor = if has_rows { class::join(&parts, rows)? } else { parts[0].clone() };
            Ok(Argument::Tensor(tensor))
        };
        let Ok(arguments) = self.class.has_rows.iter().enumerate().map(join).collect::<Result<_>>()
        else {
            return self.disperse(None);
        };
        let tickets = Vec::from_iter(self.members.iter().map(|member| member.request.ticket()));
        let spans = Vec::from_iter(self.members.iter().map(|member| member.request.span.clone()));
        let (desk, meter) = (self.desk.clone(), tickets[0].meter().map(|it| it.of_batch(rows)));
        let shared = meter.clone();
        let land = Box::new(move |result| {
            for (member, batch) in self.members.iter().zip(shared.iter().cycle()) {
                member.request.ticket().meter().inspect(|own| own.share_fate_of(batch));
            }
            self.land(result);
        });
        // It has no deadline of its own: it stops when the last of its calls has given up.
        let router = desk.destination.clone();
        let batch =
            spans[0].in_scope(|| desk.fleet.batch(&desk.name, arguments, land, router, meter));
        spans[1..].iter().for_each(|span| _ = batch.span.follows_from(span));
        let interest = Waker::from(Arc::new(Interest { _batch: batch.ticket().cancel_on_drop() }));
        for ticket in tickets {
            ticket.on_cancel(&interest);
            if ticket.is_cancelled() {
                ticket.on_cancel(Waker::noop());
            }
        }
        drop(interest);
        batch.reroute();
    }

    fn land(mut self, result: Result<Answer>) {
        let Answer { results, placement } = match result {
            Ok(answer) => answer,
            // Halving would let a call that crashes devices crash them over and over.
            Err(error) if error.is_fatal() => {
                return self.disperse(Some(&Error::new(Code::Unavailable, error.message())));
            }
            Err(error) if matches!(error.code(), Code::Unavailable | Code::Cancelled) => {
                return self.disperse(None);
            }
            Err(_) => {
                let members = self.members.split_off(self.members.len() / 2);
                let (desk, class, layout) =
                    (self.desk.clone(), self.class.clone(), self.layout.clone());
                let second = Self { desk, class, layout, members, keep_alive: self.keep_alive };
                return Self { keep_alive: Arc::new(SecondHalf(Some(second))), ..self }.depart();
            }
        };
        let mut columns = match self.part(&results) {
            Ok(columns) => Vec::from_iter(columns.into_iter().map(Vec::into_iter)),
            Err(error) => {
                tracing::warn!(function = self.desk.name, %error, "a batch's calls run one by one");
                return self.disperse(None);
            }
        };
        drop((results, self.keep_alive));
        for Member { request, .. } in self.members {
            let results = columns.iter_mut().filter_map(Iterator::next).map(Argument::Tensor);
            request.finish(Ok(Answer { results: results.collect(), placement: placement.clone() }));
        }
    }

    /// For each output, each call's part of it.
    fn part(&self, results: &[Argument]) -> Result<Vec<Vec<Tensor>>> {
        let shares = self.layout.iter().flat_map(|layout| layout.iter());
        let part = |(whole, share): (&Tensor, &Option<usize>)| match share {
            Some(share) => class::part(whole, self.members.iter().map(|it| it.rows * share)),
            None => Ok(vec![whole.clone(); self.members.len()]),
        };
        results.iter().filter_map(Argument::tensor).zip(shares).map(part).collect()
    }
}
