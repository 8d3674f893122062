//! Places and compiles a graph for the devices as they are. Each copy of it is a replica.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::automatic::{Automatic, Outlook};
use super::scene::Scene;
use super::state::{State, Whereabouts};
use crate::actors::{Fleet, Plan};
use crate::backend::Partition;
use crate::device::{Device, DeviceName, DeviceState};
use crate::error::{Code, Error, Result};
use crate::graph::{Attr, Graph, Node, Signature};
use crate::optimize::Usage;
use crate::partition::{Part, Segment, partition};
use crate::place::{Assignment, Placement, Placer, Policy};
use crate::tensor::Tensor;

/// A graph with more bytes of constants than this is made again for each replica, since keeping it
/// would keep its weights twice.
const MAX_KEPT_BYTES: usize = 1 << 20;
/// Its outline still has constants up to this size, since the placer looks at sizes and strides.
const MAX_OUTLINED_BYTES: usize = 256;
/// After this many crashes in a row while it was compiled for one target, a graph is taken for the
/// cause. Only a call with nowhere else to go then has it compiled there, and fails if that does.
const MAX_CRASHES: u32 = 3;

/// Makes the graph again, with its weights. It may block.
pub type Recipe = Box<dyn Fn() -> Result<Graph> + Send + Sync>;

#[derive(Clone)]
pub struct Replica {
    pub plan: Arc<Plan>,
    pub target: Device,
}

#[derive(Default)]
pub struct Replicas {
    /// That of the devices they were last checked against.
    pub epoch: u64,
    pub list: Vec<Replica>,
    /// Some target has no replica yet.
    pub can_grow: bool,
    /// Targets that failed to compile it in this epoch, or that would change nothing.
    passed_over: Vec<Device>,
    crashes: BTreeMap<DeviceName, u32>,
}

/// The replicas that are still placed as they should be, and one to add.
pub struct Survey {
    pub kept: Vec<Replica>,
    pub next: Option<(Device, Assignment)>,
    pub can_grow: bool,
    pub passed_over: Vec<Device>,
}

pub struct Compiler {
    pub state: Arc<State>,
    pub policy: Policy,
    pub fuses: bool,
    automatic: Option<Automatic>,
    /// The graph, without its weights if there is a recipe.
    outline: Arc<Graph>,
    recipe: Option<Recipe>,
    usage: Usage,
    has_hidden_state: bool,
    /// It has a random op whose sequence a new kernel would begin again.
    is_seeded: bool,
    /// No node asks for anything, so a replica that is all on its target has no better placement.
    is_indifferent: bool,
}

impl Compiler {
    /// This may block.
    pub fn new(
        state: Arc<State>,
        graph: &Graph,
        recipe: Recipe,
        policy: Policy,
        fuses: bool,
        automatic: Option<Automatic>,
    ) -> Self {
        state.declare(graph, &policy, false);
        let (mut outline, mut bytes) = (graph.clone(), 0);
        graph.visit(&mut |_, node| bytes += node.value().map_or(0, Tensor::footprint));
        let recipe = (bytes > MAX_KEPT_BYTES).then_some(recipe);
        outline.visit_mut(&mut |node| {
            if recipe.is_some()
                && node.value().is_some_and(|value| value.footprint() > MAX_OUTLINED_BYTES)
            {
                node.attrs.set("value", Attr::Tensor(Tensor::default()));
            }
        });
        let ops = &state.devices.machine.ops;
        let hides_state = |node: &Node| match ops.get(&node.op) {
            Some(op) => op.has_hidden_state,
            None => Signature::of(&node.op).is_some_and(|op| op.is_stateful),
        };
        Self {
            usage: Usage::of(graph),
            has_hidden_state: graph.any(&hides_state),
            is_seeded: graph.any(&|node| ops.get(&node.op).is_some_and(|op| op.is_seeded(node))),
            is_indifferent: !graph.any(&|node| node.wish != Default::default()),
            outline: Arc::new(outline),
            state,
            policy,
            fuses,
            automatic,
            recipe,
        }
    }

    /// For a graph whose arguments may be resources, which the runtime does not follow.
    #[cfg(feature = "remote")]
    pub fn with_hidden_state(self) -> Self {
        Self { has_hidden_state: true, ..self }
    }

    /// With its weights. This may block.
    pub fn graph(&self) -> Result<Graph> {
        self.recipe.as_ref().map_or_else(|| Ok(Graph::clone(&self.outline)), |recipe| recipe())
    }

    fn kernels_remember(&self) -> bool {
        self.has_hidden_state || self.is_seeded
    }

    pub fn fleet(&self) -> &Fleet {
        &self.state.devices.fleet
    }

    /// Brings replicas up to date, and adds one if there is none or if they are busy. It waits for
    /// a restart or a drain only if there is none. `graph` is given the first time.
    pub async fn review(
        self: &Arc<Self>,
        old: Arc<Replicas>,
        is_busy: bool,
        mut graph: Option<Graph>,
    ) -> (Replicas, Result<()>) {
        let is_first = graph.is_some();
        let mut new = Replicas { crashes: old.crashes.clone(), ..Replicas::default() };
        let usable = || {
            Vec::from_iter(old.list.iter().filter(|replica| replica.plan.load().is_some()).cloned())
        };
        if old.epoch == self.fleet().epoch() && !usable().is_empty() {
            new.passed_over = old.passed_over.clone();
        }
        let mut refusal = None;
        let failure = loop {
            let (compiler, current, mut passed_over) =
                (self.clone(), usable(), new.passed_over.clone());
            let scene = Scene::of(&self.state.devices);
            new.epoch = scene.epoch;
            let is_suspect = |device: &&Device| {
                !current.is_empty() && new.crashes.get(device.name()) >= Some(&MAX_CRASHES)
            };
            passed_over.extend(scene.serving.iter().filter(is_suspect).cloned());
            // Kernels that remember must not start afresh while their device may yet serve on.
            let may_resume = |replica: &Replica| {
                replica.plan.placement.devices().iter().all(|device| device.check().is_ok())
            };
            let waits =
                self.kernels_remember() && current.is_empty() && old.list.iter().any(may_resume);
            let mut outlook = None;
            if self.automatic.is_some() {
                let cluster = self.state.devices.describe(&scene.serving, false).await;
                let held = old.list.first().map(|replica| replica.plan.placement.clone());
                outlook = Some(Outlook { cluster, held });
            }
            let surveyed = self.fleet().blocking(move || {
                if waits {
                    Ok(None)
                } else {
                    compiler.survey(&scene, &current, passed_over, is_busy, outlook)
                }
            });
            let (survey, whereabouts) = match surveyed.await {
                Ok(Some(surveyed)) => surveyed,
                Ok(None) if !usable().is_empty() => break None,
                Ok(None) => match self.fleet().change_after(new.epoch).await {
                    Ok(()) => continue,
                    Err(error) => break Some(error),
                },
                // It could be placed before, so it can be again when a device joins.
                Err(error) if error.code() == Code::InvalidArgument && !is_first => {
                    break Some(Error::new(Code::Unavailable, error.message()));
                }
                Err(error) => break Some(error),
            };
            (new.list, new.passed_over) = (survey.kept, survey.passed_over);
            new.can_grow = survey.can_grow;
            let Some((target, assignment)) = survey.next else {
                break refusal;
            };
            let devices = assignment.devices.clone();
            match self.compile(graph.take(), assignment, whereabouts).await {
                Ok(None) => {}
                Ok(Some(plan)) => {
                    new.crashes.remove(target.name());
                    new.list.push(Replica { plan: Arc::new(plan), target });
                    break None;
                }
                Err(error)
                    if devices.iter().any(|device| device.state() == DeviceState::Crashed) =>
                {
                    let crashes = new.crashes.entry(target.name().clone()).or_default();
                    *crashes += 1;
                    // A graph that has never compiled gets no second chance to take a device down.
                    if is_first || *crashes >= MAX_CRASHES {
                        break Some(error);
                    }
                }
                Err(_) if !devices.iter().all(Device::is_serving) => {}
                Err(error) => {
                    tracing::warn!(%error, target = %target.name(), "a function cannot be compiled there");
                    new.passed_over.push(target);
                    refusal.get_or_insert(error);
                }
            }
        };
        if new.list.is_empty() {
            new.list = usable();
        }
        let outcome = failure.filter(|_| new.list.is_empty()).map_or(Ok(()), Err);
        (new, outcome)
    }

    /// `None` means that nothing can be placed until the devices have changed.
    fn survey(
        &self,
        scene: &Scene,
        current: &[Replica],
        passed_over: Vec<Device>,
        is_busy: bool,
        outlook: Option<Outlook>,
    ) -> Result<Option<(Survey, Whereabouts)>> {
        let Some(whereabouts) = self.state.settle(&self.usage.used, scene)? else {
            return Ok(None);
        };
        let may_move = !self.kernels_remember() || current.is_empty();
        let survey = |placer: Placer| match self.automatic.as_ref().zip(outlook.as_ref()) {
            Some((automatic, outlook)) if may_move => {
                automatic.survey((placer, &self.outline), outlook, current, passed_over.clone())
            }
            _ => self.survey_with(placer, current, passed_over.clone(), is_busy),
        };
        Ok(scene
            .solve(&self.policy, &whereabouts.homes, survey)?
            .map(|survey| (survey, whereabouts)))
    }

    fn survey_with(
        &self,
        placer: Placer,
        current: &[Replica],
        mut passed_over: Vec<Device>,
        is_busy: bool,
    ) -> Result<Survey> {
        if self.kernels_remember() && !current.is_empty() {
            return Ok(Survey { kept: current.to_vec(), next: None, can_grow: false, passed_over });
        }
        let mut targets = placer.targets(&self.outline)?;
        let spreads = self.usage.used.is_empty() && !self.kernels_remember();
        // One that is not spread goes to its state if it can.
        targets.sort_by_key(|&target| !placer.variables.values().any(|home| home == target));
        let wanted: HashSet<_> = targets.iter().map(|target| target.info().incarnation()).collect();
        let is_current = |replica: &&Replica| {
            let assignment = replica.plan.placement.assignment();
            let is_best = self.is_indifferent && assignment.devices == [replica.target.clone()];
            wanted.contains(&replica.target.info().incarnation())
                && (is_best
                    || placer
                        .place(&self.outline, &replica.target)
                        .is_ok_and(|now| now == *assignment))
        };
        let kept: Vec<_> = current.iter().filter(is_current).cloned().collect();
        let settled: HashSet<_> = kept
            .iter()
            .map(|replica| &replica.target)
            .chain(&passed_over)
            .map(|target| target.info().incarnation())
            .collect();
        targets.retain(|target| !settled.contains(&target.info().incarnation()));
        let (mut targets, mut next) = (targets.into_iter(), None);
        while next.is_none()
            && (kept.is_empty() || (is_busy && spreads))
            && let Some(target) = targets.next()
        {
            let assignment = placer.place(&self.outline, target)?;
            if kept.iter().any(|replica| *replica.plan.placement.assignment() == assignment) {
                passed_over.push(target.clone());
            } else {
                next = Some((target.clone(), assignment));
            }
        }
        Ok(Survey { kept, next, can_grow: spreads && targets.len() > 0, passed_over })
    }

    /// `None` means that a device went before it was asked.
    async fn compile(
        self: &Arc<Self>,
        graph: Option<Graph>,
        assignment: Assignment,
        Whereabouts { stays, .. }: Whereabouts,
    ) -> Result<Option<Plan>> {
        let placement = Placement::new(self.outline.clone(), assignment);
        let (compiler, placed) = (self.clone(), placement.clone());
        let cut =
            move || Ok(partition(graph.map_or_else(|| compiler.graph(), Ok)?, placed.assignment()));
        let (mut instances, model, fuses) = (Vec::new(), self.state.id, self.fuses);
        for (Part { script, segments }, device) in
            self.fleet().blocking(cut).await?.into_iter().zip(placement.devices())
        {
            let Some(actor) = self.fleet().actor_of(device) else { return Ok(None) };
            let segments = segments.into_iter().map(|Segment { graph, on_host }| Partition {
                graph,
                model,
                fuses,
                on_host,
            });
            let Some(instance) = actor.compile(script, segments.collect()).await? else {
                return Ok(None);
            };
            instances.push(instance);
        }
        let writes =
            self.usage.written.iter().filter_map(|name| stays.get(name).cloned()).collect();
        let is_pure = self.usage.written.is_empty() && !self.has_hidden_state;
        Ok(Some(Plan {
            placement,
            instances,
            writes,
            uses: stays.into_values().collect(),
            is_pure,
        }))
    }
}
