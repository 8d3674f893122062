//! The actor, which decides when a batch leaves.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use actix::{Actor, Addr, AsyncContext, Context, Handler};

use super::class::Class;
use super::joined::{Batch, Member};
use super::{Batcher, Desk, Evidence, Waiting};
use crate::actors::admission::Bell;
use crate::actors::host::{TaskGuard, one_way};
use crate::actors::request::Request;
use crate::error::Result;
use crate::rows::Layout;

/// Verdicts are forgotten when there are this many.
const MAX_VERDICTS: usize = 4096;
/// How late a timer may fire.
const TIMER_SLACK: Duration = Duration::from_millis(2);
const FOREVER: Duration = Duration::from_hours(24 * 365);

pub struct Join {
    pub request: Request,
    pub class: Class,
    pub waiting: Waiting,
    /// It has the address. Once none is left, actix stops the actor whatever is in its mailbox.
    pub _batcher: Arc<Batcher>,
}

#[derive(Clone, Copy)]
enum Notice {
    /// A device may have become idle.
    Room,
    Timer,
    /// A call of that group has been given up.
    Left(u64),
    Landed,
}

struct Verdict(Class, Result<Layout>);

one_way!(Join, Notice, Verdict);

struct NoticeOnWake(Addr<BatchActor>, Notice);

impl Wake for NoticeOnWake {
    fn wake(self: Arc<Self>) {
        self.0.do_send(self.1);
    }
}

/// Lives as long as anything of a batch is running.
struct InFlight(Addr<BatchActor>);

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.do_send(Notice::Landed);
    }
}

/// A batch that has not left.
struct Group {
    class: Class,
    members: Vec<(Request, Waiting)>,
    rows: usize,
    /// `None` once it takes no more calls.
    due: Option<Instant>,
    on_cancel: Waker,
}

pub struct BatchActor {
    desk: Arc<Desk>,
    evidence: Evidence,
    /// `None` is for calls that cannot be joined.
    verdicts: HashMap<Class, Option<Arc<Layout>>>,
    is_proving: bool,
    has_warned: bool,
    /// The oldest first.
    groups: BTreeMap<u64, Group>,
    /// The group that takes the next call of each class.
    open: HashMap<Class, u64>,
    groups_made: u64,
    in_flight: usize,
    timer: Option<(Instant, TaskGuard)>,
    bell: Bell,
}

impl Actor for BatchActor {
    type Context = Context<Self>;
}

impl BatchActor {
    pub(super) fn new(
        desk: Arc<Desk>,
        evidence: Evidence,
        proved: Option<(Class, Layout)>,
    ) -> Self {
        Self {
            desk,
            evidence,
            verdicts: proved.into_iter().map(|(class, it)| (class, Some(Arc::new(it)))).collect(),
            is_proving: false,
            has_warned: false,
            groups: BTreeMap::new(),
            open: HashMap::new(),
            groups_made: 0,
            in_flight: 0,
            timer: None,
            bell: Bell::default(),
        }
    }

    /// When a call that comes now stops waiting for others.
    fn due(&self, request: &Request) -> Instant {
        let now = self.desk.fleet.host.now();
        let spare = request.ticket().deadline().map_or(FOREVER, |deadline| {
            let left = deadline.saturating_duration_since(now);
            left.saturating_sub(self.desk.forecast.time_alone() + TIMER_SLACK) / 2
        });
        now + self.desk.options.max_delay.min(spare)
    }

    /// The group takes no more calls.
    fn close(&mut self, id: u64) {
        if let Some(group) = self.groups.get_mut(&id)
            && group.due.take().is_some()
        {
            self.open.remove(&group.class);
        }
    }

    /// More batches than this would only queue, and are better off growing here.
    fn may_launch(&self) -> bool {
        self.in_flight < self.desk.fleet.threads.max(2 * self.desk.destination.replicas().max(1))
    }

    /// Sends off the groups that should go, and arranges to hear when another should.
    fn dispatch(&mut self, context: &Context<Self>) {
        let (desk, mut next) = (self.desk.clone(), None);
        while self.may_launch()
            && let Some(&oldest) = self.groups.keys().next()
        {
            let now = desk.fleet.host.now();
            let is_ready = |(_, group): &(_, &Group)| group.due.is_none_or(|due| due <= now);
            let ready = self.groups.iter().find(is_ready).map(|(&id, _)| id);
            let is_idle = || {
                self.bell.register(&Arc::new(NoticeOnWake(context.address(), Notice::Room)).into());
                desk.destination.is_idle(&self.bell)
            };
            // A call in the mailbox can be had with no wait, and handling it leads back here.
            if ready.is_none() && desk.in_mail.load(SeqCst) > 0 {
                break;
            }
            let Some(id) = ready.or_else(|| is_idle().then_some(oldest)) else {
                next = self.groups.values().filter_map(|group| group.due).min();
                break;
            };
            self.launch(id, context);
        }
        if self.groups.is_empty() {
            // Both hold the actor's address, which would keep it alive.
            (self.timer, _) = (None, self.bell.take());
        }
        if let Some(due) = next.filter(|due| self.timer.as_ref().is_none_or(|(set, _)| due < set)) {
            let (host, address) = (desk.fleet.spawner.host.clone(), context.address());
            let ring = async move {
                host.sleep_until(due).await;
                address.do_send(Notice::Timer);
            };
            self.timer = Some((due, desk.fleet.spawner.host.spawn_guarded(ring)));
        }
    }

    fn launch(&mut self, id: u64, context: &Context<Self>) {
        self.close(id);
        let Some(Group { class, members, .. }) = self.groups.remove(&id) else { return };
        let members =
            members.into_iter().map(|(request, waiting)| Member::new(request, waiting.rows));
        let members = Vec::from_iter(members);
        let layout = self.layout(&class, &members, context);
        self.in_flight += 1;
        let keep_alive = Arc::new(InFlight(context.address()));
        Batch { desk: self.desk.clone(), class, layout, members, keep_alive }.depart();
    }

    /// Calls go one by one until there is a verdict. One that comes alone does not ask for it.
    fn layout(
        &mut self,
        class: &Class,
        members: &[Member],
        context: &Context<Self>,
    ) -> Option<Arc<Layout>> {
        let (prover, example) = match (&self.evidence, self.verdicts.get(class), members) {
            (Evidence::Assumed(layout), ..) => return Some(layout.clone()),
            (_, Some(verdict), _) => return verdict.clone(),
            (Evidence::Proof(prover), _, [first, _, ..]) if !self.is_proving => {
                (prover.clone(), &first.request)
            }
            _ => return None,
        };
        let tensors = example.arguments.iter().filter_map(|argument| argument.tensor().cloned());
        let arguments = Vec::from_iter(tensors.zip(class.has_rows.clone()));
        let (host, address, class) = (&self.desk.fleet.host, context.address(), class.clone());
        let verdict = host.blocking(move || prover(&arguments));
        host.spawn(async move { address.do_send(Verdict(class, verdict.await)) });
        self.is_proving = true;
        None
    }
}

impl Handler<Join> for BatchActor {
    type Result = ();

    fn handle(&mut self, Join { request, class, waiting, .. }: Join, context: &mut Context<Self>) {
        self.desk.in_mail.fetch_sub(1, SeqCst);
        if let Some(None) = self.verdicts.get(&class) {
            request.reroute();
            return self.dispatch(context);
        }
        let (max_rows, due) = (self.desk.options.max_rows, self.due(&request));
        let mut open = self.open.get(&class).copied();
        if let Some(full) = open.take_if(|id| self.groups[id].rows + waiting.rows > max_rows) {
            self.close(full);
        }
        let id = open.unwrap_or_else(|| {
            self.groups_made += 1;
            self.open.insert(class.clone(), self.groups_made);
            self.groups_made
        });
        let group = self.groups.entry(id).or_insert_with(|| Group {
            class,
            members: Vec::new(),
            rows: 0,
            due: Some(due),
            on_cancel: Arc::new(NoticeOnWake(context.address(), Notice::Left(id))).into(),
        });
        let ticket = request.ticket();
        ticket.on_cancel(&group.on_cancel);
        if ticket.is_cancelled() {
            group.on_cancel.wake_by_ref();
        }
        (group.rows, group.due) = (group.rows + waiting.rows, group.due.min(Some(due)));
        group.members.push((request, waiting));
        if group.rows == max_rows {
            self.close(id);
        }
        self.dispatch(context);
        if let Some((request, _)) = self.groups.get_mut(&id).and_then(|it| it.members.last_mut()) {
            request.set_alarm(&self.desk.fleet.spawner.host);
        }
    }
}

impl Handler<Notice> for BatchActor {
    type Result = ();

    fn handle(&mut self, notice: Notice, context: &mut Context<Self>) {
        match notice {
            Notice::Room => {}
            Notice::Timer => self.timer = None,
            Notice::Landed => self.in_flight -= 1,
            Notice::Left(id) => {
                let Some(group) = self.groups.get_mut(&id) else { return };
                group.members.retain(|(request, _)| !request.ticket().is_cancelled());
                group.rows = group.members.iter().map(|(_, waiting)| waiting.rows).sum();
                if group.members.is_empty() {
                    self.close(id);
                    self.groups.remove(&id);
                }
            }
        }
        self.dispatch(context);
    }
}

impl Handler<Verdict> for BatchActor {
    type Result = ();

    fn handle(&mut self, Verdict(class, verdict): Verdict, _: &mut Context<Self>) {
        if let Err(error) = &verdict
            && !std::mem::replace(&mut self.has_warned, true)
        {
            tracing::warn!(function = self.desk.name, %error, "some calls cannot be batched");
        }
        if self.verdicts.len() == MAX_VERDICTS {
            self.verdicts.clear();
        }
        self.verdicts.insert(class, verdict.ok().map(Arc::new));
        self.is_proving = false;
    }
}
