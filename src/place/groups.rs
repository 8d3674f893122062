//! The colocation groups: the sets of nodes that must share a device, and what each set requires of
//! the device.

use std::collections::{BTreeMap, BTreeSet};

use smallvec::SmallVec;

use super::flat::Flat;
use super::{Placer, kinds_of};
use crate::device::{Device, DeviceName, Merge};
use crate::error::{Error, Result, error};
use crate::graph::Node;

/// How many members of a group an error describes.
const MEMBERS_SHOWN: usize = 8;

/// What a node or a group needs of its device.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Requirements<'a> {
    pub request: DeviceName,
    /// A device that is settled already, whatever is requested.
    pub pinned: Option<usize>,
    /// Some member can never be sent to a worker.
    pub stays_on_client: bool,
    /// The types that have kernels for every member, each with the highest of their priorities.
    kernels: SmallVec<[(&'a str, i32); 2]>,
}

impl Requirements<'_> {
    /// The priority of the device's kernels, or `None` if the device lacks a kernel for some
    /// member.
    pub fn priority_on(&self, device: &Device) -> Option<i32> {
        self.priority(device.info().kind())
    }

    fn priority(&self, device_type: &str) -> Option<i32> {
        self.kernels.iter().find(|(known, _)| *known == device_type).map(|&(_, priority)| priority)
    }
}

/// Why two nodes are to share a device.
#[derive(Clone, Copy, PartialEq)]
enum ColocationReason {
    /// The first node uses the second node's variable, and gives up a request that conflicts.
    Resource,
    Colocation,
}

/// A union-find over the entries of a [`Flat`].
pub struct Groups<'a> {
    placer: &'a Placer<'a>,
    flat: &'a Flat<'a>,
    parents: Vec<usize>,
    /// Each node's own requirements, which error messages quote.
    own: Vec<Requirements<'a>>,
    /// The requirements of each group of more than one node, by the group's root.
    united: BTreeMap<usize, Requirements<'a>>,
}

impl<'a> Groups<'a> {
    pub fn of(placer: &'a Placer<'a>, flat: &'a Flat<'a>, target: usize) -> Result<Self> {
        let parents = (0..flat.entries.len()).collect();
        let mut groups = Self { placer, flat, parents, own: Vec::new(), united: BTreeMap::new() };
        let types = kinds_of(placer.devices);
        let nodes = flat.entries.iter().map(|entry| entry.node);
        let named = nodes
            .flat_map(|node| node.constraint.groups.iter().filter(|group| group.name == node.name));
        let headed: BTreeSet<_> = named.map(|group| group.id).collect();
        // A recursive function runs whole on the device of its outermost call.
        let mut recursions = Vec::<(usize, usize)>::new();
        for (id, entry) in flat.entries.iter().enumerate() {
            let around = recursions
                .last()
                .map(|&(_, call)| call)
                .filter(|&call| flat.entries[call].inside.contains(&id));
            recursions.extend(around.or(entry.node.callee().map(|_| id)).map(|call| (id, call)));
            let mut own = groups.fixed_requirements(entry.node, &types, target)?;
            if own.pinned.is_none() && around.is_none() {
                own.request = groups
                    .request(entry.node, &headed)
                    .map_err(|error| cannot_place(entry.node, error))?;
            }
            groups.own.push(own);
        }
        for (&parameter, name) in flat.parameters.iter().zip(&placer.policy.inputs) {
            if let Some(name) = name {
                groups.own[parameter].pinned = Some(placer.find(name)?);
            }
        }
        for &(user, handle) in flat.resource_edges.iter().chain(&recursions) {
            groups.unite(user, handle, ColocationReason::Resource)?;
        }
        let mut firsts = BTreeMap::new();
        for (id, entry) in flat.entries.iter().enumerate() {
            for group in &entry.node.constraint.groups {
                groups.unite(
                    id,
                    *firsts.entry(group.id).or_insert(id),
                    ColocationReason::Colocation,
                )?;
            }
        }
        Ok(groups)
    }

    /// A node's kernels, and the device that it has to be on if there is one.
    fn fixed_requirements(
        &self,
        node: &Node,
        types: &[&'a str],
        target: usize,
    ) -> Result<Requirements<'a>> {
        let placer = self.placer;
        let support = |&device_type: &&'a str| {
            Some((device_type, placer.support(node, device_type)?.priority))
        };
        let home = node.variable().and_then(|name| placer.variables.get(&name));
        let home = home.map(|home| placer.index_of(home)).transpose()?;
        let pinned = home.or(placer.policy.is_single_device.then_some(target));
        Ok(Requirements {
            request: DeviceName::default(),
            pinned,
            stays_on_client: node.stays_on_client(),
            kernels: types.iter().filter_map(support).collect(),
        })
    }

    /// A node also takes on the request of a group whose own node has been optimized away.
    fn request(&self, node: &Node, headed: &BTreeSet<usize>) -> Result<DeviceName> {
        let mut request = self.placer.policy.request(node.constraint.device.as_deref())?;
        for group in node.constraint.groups.iter().filter(|group| !headed.contains(&group.id)) {
            let wanted = self.placer.policy.request(group.device.as_deref())?;
            match self.merge(&request, &wanted) {
                Ok(merged) => request = merged,
                Err(_) if self.placer.policy.is_soft => {}
                Err(error) => {
                    return Err(error.within(format_args!("it is colocated with {:?}", group.name)));
                }
            }
        }
        Ok(request)
    }

    fn merge(&self, left: &DeviceName, right: &DeviceName) -> Result<DeviceName> {
        left.merge(right, if self.placer.policy.is_soft { Merge::Soft } else { Merge::Strict })
    }

    pub fn root(&mut self, mut id: usize) -> usize {
        while self.parents[id] != id {
            self.parents[id] = self.parents[self.parents[id]];
            id = self.parents[id];
        }
        id
    }

    pub fn requirements(&self, root: usize) -> &Requirements<'a> {
        self.united.get(&root).unwrap_or(&self.own[root])
    }

    /// A node's own requirements, or `None` if the node is in a group with others.
    pub fn own_requirements(&self, id: usize) -> Option<&Requirements<'a>> {
        (self.parents[id] == id && !self.united.contains_key(&id)).then(|| &self.own[id])
    }

    /// Whether a node asks for a device, or is given one.
    pub fn is_constrained(&self, id: usize) -> bool {
        self.own[id].pinned.is_some() || self.own[id].request != DeviceName::default()
    }

    fn unite(&mut self, first: usize, second: usize, link: ColocationReason) -> Result<()> {
        let roots = [self.root(first), self.root(second)];
        if roots[0] == roots[1] {
            return Ok(());
        }
        // Only a node's own request gives way, not that of another variable which it uses.
        let yields = link == ColocationReason::Resource && !self.united.contains_key(&roots[0]);
        match self.combine(self.requirements(roots[0]), self.requirements(roots[1]), yields) {
            Ok(requirements) => {
                self.parents[roots[0]] = roots[1];
                self.united.remove(&roots[0]);
                self.united.insert(roots[1], requirements);
                Ok(())
            }
            Err(_) if link == ColocationReason::Colocation && self.placer.policy.is_soft => Ok(()),
            Err(conflict) => Err(self.explain(&roots, conflict)),
        }
    }

    fn combine(
        &self,
        first: &Requirements<'a>,
        second: &Requirements<'a>,
        yields: bool,
    ) -> Result<Requirements<'a>, &'static str> {
        const REQUESTS: &str = "they ask for different devices";
        if first.pinned.zip(second.pinned).is_some_and(|(first, second)| first != second) {
            return Err("they are tied to different devices");
        }
        let both = |&(device_type, priority): &(&'a str, i32)| {
            Some((device_type, second.priority(device_type)?.max(priority)))
        };
        let request = match yields {
            true if !first.request.is_compatible_with(&second.request) => second.request.clone(),
            _ => self.merge(&first.request, &second.request).map_err(|_| REQUESTS)?,
        };
        let mut requirements = Requirements {
            request,
            pinned: first.pinned.or(second.pinned),
            stays_on_client: first.stays_on_client || second.stays_on_client,
            kernels: first.kernels.iter().filter_map(both).collect(),
        };
        if let Some(device) = requirements.pinned.map(|device| &self.placer.devices[device]) {
            if !std::mem::take(&mut requirements.request).matches(device.name())
                && !yields
                && !self.placer.policy.is_soft
            {
                return Err(REQUESTS);
            }
            requirements.priority_on(device).ok_or("their device lacks a kernel")?;
        }
        if requirements.kernels.is_empty() {
            Err("no type of device has kernels for all of them")
        } else {
            Ok(requirements)
        }
    }

    /// Says why no device can take a group.
    pub fn explain_dead_end(&mut self, root: usize) -> Error {
        let (requirements, policy) = (self.requirements(root), self.placer.policy);
        let has_kernels = |device: &&Device| requirements.priority_on(device).is_some();
        let mut able = self.placer.devices.iter().filter(has_kernels);
        let task = requirements.request.address_space().or(&policy.pattern.address_space());
        let cause = if requirements.kernels.is_empty() {
            "no device that is serving has a kernel".to_owned()
        } else if requirements.pinned.is_some() {
            "the device lacks a kernel".to_owned()
        } else if !policy.is_soft && able.any(|device| task.matches(device.name())) {
            format!(
                "no device that matches {:?} can run it, and soft placement is off",
                requirements.request
            )
        } else {
            format!("no device in {task:?} can run it")
        };
        self.explain(&[root], &cause)
    }

    fn explain(&mut self, roots: &[usize], cause: &str) -> Error {
        let mut members: Vec<_> =
            (0..self.parents.len()).filter(|&id| roots.contains(&self.root(id))).collect();
        let types = kinds_of(self.placer.devices).len();
        members.sort_by_key(|&id| !self.is_constrained(id) && self.own[id].kernels.len() == types);
        let describe = |&id: &usize| {
            let (Requirements { request, pinned, kernels, .. }, node) =
                (&self.own[id], self.flat.entries[id].node);
            let mut text = node.describe();
            if let Some(device) = pinned {
                text += &format!(", which is on {}", self.placer.devices[*device].name());
            } else if *request != DeviceName::default() {
                text += &format!(", which asks for {request:?}");
            }
            if kernels.len() < types && !kernels.is_empty() {
                let types: Vec<_> = kernels.iter().map(|&(device_type, _)| device_type).collect();
                text += &format!(", with a kernel only on {}", types.join(" and "));
            }
            text
        };
        let shown: Vec<_> = members.iter().take(MEMBERS_SHOWN).map(describe).collect();
        let (shown, devices) = (shown.join("; "), self.placer.names());
        match members.len() {
            1 => error!(InvalidArgument, "cannot place {shown}: {cause}; {devices}"),
            count => error!(
                InvalidArgument,
                "cannot place {count} nodes that must share a device: {cause}; they include {shown}; {devices}"
            ),
        }
    }
}

fn cannot_place(node: &Node, error: Error) -> Error {
    error.within(format_args!("cannot place {}", node.describe()))
}
