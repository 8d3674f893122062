//! The placer: which device runs each node, by TensorFlow's rules.

mod choices;
mod clusters;
mod flat;
mod groups;
mod placement;

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

pub use choices::PlacementChoices;
use flat::Flat;
pub use flat::variable_users;
use groups::Groups;
pub use placement::{Assignment, NodeAssignment, PlacedNode, Placement};

use crate::device::{Device, DeviceName};
use crate::error::{Result, choices, ensure, error};
use crate::graph::{Flow, Graph, Node};

/// How a type of device runs a node.
#[derive(Clone, Copy, Default)]
pub struct Support {
    pub priority: i32,
    /// The host runs the node on the device's behalf, apart from the backend's own nodes.
    pub on_host: bool,
}

/// Says whether and how a kind of device runs a node.
pub type Kernels<'a> = dyn Fn(&Node, &str) -> Option<Support> + 'a;

/// What a user asks of a function's placement.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Policy {
    /// Where nodes that name no device run.
    pub pattern: DeviceName,
    pub is_soft: bool,
    /// Every node runs on the target, whatever it asks for.
    pub is_single_device: bool,
    /// The graph is a model's, and may name the task that it was exported on.
    pub is_exported: bool,
    /// The devices that the user named for the parameters and for the results. Each list is empty
    /// or complete.
    pub inputs: Vec<Option<DeviceName>>,
    pub outputs: Vec<Option<DeviceName>>,
}

impl Default for Policy {
    fn default() -> Self {
        let (pattern, inputs, outputs) = Default::default();
        Self {
            pattern,
            is_soft: true,
            is_single_device: false,
            is_exported: false,
            inputs,
            outputs,
        }
    }
}

impl Policy {
    /// Reads a node's request. Python writes its own task onto tables, variables and optimizers,
    /// unasked, and that must not keep them from the job that the user has named.
    fn request(&self, device: Option<&str>) -> Result<DeviceName> {
        let request = DeviceName::parse_full(device.unwrap_or_default())?;
        let is_incidental = self.is_exported
            && self.pattern.job().is_some_and(|job| job != "localhost")
            && request.address_space() == DeviceName::localhost();
        Ok(if is_incidental { request.local_name().unwrap_or_default() } else { request })
    }
}

#[derive(Clone, Copy)]
pub struct Placer<'a> {
    /// The devices that can take nodes, the best first.
    pub devices: &'a [Device],
    pub kernels: &'a Kernels<'a>,
    pub policy: &'a Policy,
    /// The device of each variable that has been placed.
    pub variables: &'a BTreeMap<String, Device>,
}

impl<'a> Placer<'a> {
    /// The devices that calls may spread over: those that match the pattern, and have the best
    /// type that can run any of the graph. There is at least one.
    pub fn targets(&self, graph: &Graph) -> Result<Vec<&'a Device>> {
        let mut targets = self.matching_the_pattern();
        let pattern = &self.policy.pattern;
        ensure!(
            !targets.is_empty(),
            "no device that matches {pattern:?} is serving; {}",
            self.names()
        );
        let mut useful = kinds_of(targets.iter().copied());
        useful.retain(|kind| self.is_useful(kind, graph));
        let is_useful = |device: &Device| useful.contains(&device.info().kind());
        let best =
            targets.iter().copied().find(|device| is_useful(device)).unwrap_or(targets[0]).info();
        // Workers' devices of that type share the calls, though their kind is another.
        targets.retain(|device| {
            device.info().device_type() == best.device_type()
                && (device.info().kind() == best.kind() || is_useful(device))
        });
        Ok(targets)
    }

    /// The devices that match the policy's pattern. If none does, soft placement takes all the
    /// devices of the pattern's task.
    fn matching_the_pattern(&self) -> Vec<&'a Device> {
        let matching = |pattern: &DeviceName| {
            Vec::from_iter(self.devices.iter().filter(|device| pattern.matches(device.name())))
        };
        match matching(&self.policy.pattern) {
            none if none.is_empty() && self.policy.is_soft => {
                matching(&self.policy.pattern.address_space())
            }
            devices => devices,
        }
    }

    /// Whether a kind of device can run some of a graph's work, or all of the work if the policy
    /// requires that.
    fn is_useful(&self, kind: &str, graph: &Graph) -> bool {
        let runs = |node: &Node| (self.kernels)(node, kind).is_some();
        let is_work = |node: &Node| !node.is_plumbing() && node.bodies.is_empty();
        match self.policy.is_single_device {
            true => !graph.any(&|node| is_work(node) && !runs(node)),
            false => graph.any(&|node| is_work(node) && runs(node)),
        }
    }

    pub fn place(&self, graph: &Graph, target: &Device) -> Result<Assignment> {
        self.place_with(graph, target, |_, _, _| {})
    }

    /// Places the graph. `revise` may change the device that the rules have given each entry.
    fn place_with(
        &self,
        graph: &Graph,
        target: &Device,
        revise: impl FnOnce(&mut Groups, usize, &mut Vec<usize>),
    ) -> Result<Assignment> {
        let (flat, target) = (Flat::of(graph), self.index_of(target)?);
        let mut groups = Groups::of(self, &flat, target)?;
        let mut placed = self.choose(&flat, &mut groups, target)?;
        self.gather_clusters((graph, &flat), &mut groups, target, &mut placed);
        revise(&mut groups, target, &mut placed);
        flat.settle_the_rest(&mut placed, target, |entry| groups.is_constrained(entry));
        let output = |name: &Option<_>| name.as_ref().map(|name| self.find(name)).transpose();
        let outputs = self.policy.outputs.iter().map(output).collect::<Result<Vec<_>>>()?;
        Ok(Assignment::new(self, graph, &placed, &outputs, target))
    }

    /// Chooses a device for each group. The first member to be placed decides for all.
    fn choose(&self, flat: &Flat, groups: &mut Groups, target: usize) -> Result<Vec<usize>> {
        let (mut placed, mut chosen) = (Vec::new(), HashMap::new());
        let mut known = HashMap::new();
        for (id, entry) in flat.entries.iter().enumerate() {
            let root = groups.root(id);
            if let Some(&device) = chosen.get(&root) {
                placed.push(device);
                continue;
            }
            let requirements = groups.requirements(root);
            if !known.contains_key(requirements) {
                known.insert(requirements.clone(), self.candidates(requirements, target));
            }
            let candidates: &Vec<usize> = &known[requirements];
            let Some(&best) = candidates.first() else { return Err(groups.explain_dead_end(root)) };
            // Running these nodes beside their input is cheaper than moving the input.
            let follows = entry.node.traits.reads_only_shapes || entry.node.traits.forwards_inputs;
            let source =
                entry.inputs.first().filter(|&&input| follows && !flat.entries[input].is_free());
            let beside =
                source.map(|&input| placed[input]).filter(|device| candidates.contains(device));
            placed.push(*chosen.entry(root).or_insert(beside.unwrap_or(best)));
        }
        Ok(placed)
    }

    /// The devices that can take a group, the best first.
    fn candidates(&self, requirements: &groups::Requirements, target: usize) -> Vec<usize> {
        if let Some(device) = requirements.pinned {
            return requirements
                .priority_on(&self.devices[device])
                .map(|_| device)
                .into_iter()
                .collect();
        }
        let matching = |request: DeviceName| -> Vec<usize> {
            // A node never leaves the job that the user named, unless it names another itself.
            let pattern = request.or(&self.policy.pattern.address_space());
            let pattern = if request.job().is_some() { &request } else { &pattern };
            let fits = |device: &Device| {
                pattern.matches(device.name()) && requirements.priority_on(device).is_some()
            };
            (0..self.devices.len()).filter(|&index| fits(&self.devices[index])).collect()
        };
        let mut candidates = matching(requirements.request.clone());
        if candidates.is_empty() && self.policy.is_soft {
            candidates = matching(requirements.request.address_space());
            // One tokenizer or print must not keep a whole model off the workers.
            let names_no_job = requirements.request.job().is_none();
            if candidates.is_empty() && requirements.stays_on_client && names_no_job {
                candidates = matching(DeviceName::localhost());
            }
        }
        let task = self.devices[target].name().address_space();
        candidates.sort_by_key(|&index| {
            let device = &self.devices[index];
            (
                index != target,
                !task.matches(device.name()),
                Reverse(requirements.priority_on(device)),
            )
        });
        candidates
    }

    fn index_of(&self, device: &Device) -> Result<usize> {
        let index = self.devices.iter().position(|known| known == device);
        index.ok_or_else(|| error!(InvalidArgument, "{} is not serving", device.name()))
    }

    /// The device of an argument or a result. Soft placement never changes it.
    fn find(&self, name: &DeviceName) -> Result<usize> {
        self.devices.iter().position(|device| device.name() == name).ok_or_else(|| {
            error!(
                InvalidArgument,
                "the input or output device {name} is not serving; {}",
                self.names()
            )
        })
    }

    fn names(&self) -> String {
        let names = choices(self.devices.iter().map(|device| device.info().full_name()));
        format!("the devices are {names}")
    }

    /// What a node needs of a device. The runtime can run loops, branches and calls itself, except
    /// for recursive ones.
    fn support(&self, node: &Node, device_type: &str) -> Option<Support> {
        if node.is_plumbing() || (Flow::of(&node.op).is_some() && node.callee().is_none()) {
            return Some(Support::default());
        }
        (self.kernels)(node, device_type)
    }
}

/// The distinct kinds of the devices, in order.
fn kinds_of<'a>(devices: impl IntoIterator<Item = &'a Device>) -> Vec<&'a str> {
    let mut kinds = Vec::new();
    for kind in devices.into_iter().map(|device| device.info().kind()) {
        if !kinds.contains(&kind) {
            kinds.push(kind);
        }
    }
    kinds
}
