//! Automatic placement, for a function that is being compiled.

use crate::device::Device;
use crate::error::Result;
use crate::graph::Graph;
use crate::place::{Placement, Placer, Policy};
use crate::plan::{Cluster, DeviceContents, Predictor, Workload};
use crate::runtime::interface::Interface;
use crate::runtime::replicas::{Replica, Survey};
use crate::runtime::variable_store::VariableStore;
use crate::tensor::Tensor;

pub struct Automatic(Workload);

/// What a review knows, for automatic placement.
pub struct Outlook {
    pub cluster: Cluster,
    /// The last placement, whose weights are still on those of its devices that are left.
    pub held: Option<Placement>,
}

impl Automatic {
    /// `None` if the function is placed by the rules alone. This may block.
    pub fn of(
        variable_store: &VariableStore,
        (graph, fuses): (&Graph, bool),
        policy: &Policy,
        interface: &Interface,
        examples: &[(String, Tensor)],
    ) -> Result<Option<Self>> {
        if !variable_store.devices.hardware.places_automatically || policy.is_single_device {
            return Ok(None);
        }
        Ok(Some(Self(variable_store.workload(graph, fuses, interface.sample(examples)?.0))))
    }

    /// There is one replica. It is kept unless the search finds a better placement.
    pub fn survey(
        &self,
        (placer, graph): (Placer, &Graph),
        outlook: &Outlook,
        current: &[Replica],
        skipped: Vec<Device>,
    ) -> Result<Survey> {
        let target = placer.targets(graph)?[0].clone();
        let mut survey = Survey { kept: Vec::new(), next: None, can_grow: false, skipped };
        if survey.skipped.contains(&target) {
            return Ok(Survey { kept: current.to_vec(), ..survey });
        }
        // A device that is only expected back has no description, and needs none to be waited for.
        let assignment = match Predictor::new(placer, graph, &self.0, &outlook.cluster) {
            Ok(predictor) => {
                let held = outlook.held.as_ref().map(Placement::assignment);
                predictor.place_automatically(&target, DeviceContents::Live(held))?
            }
            Err(_) => placer.place(graph, &target)?,
        };
        let is_same = |replica: &&Replica| *replica.executable.placement.assignment() == assignment;
        survey.kept.extend(current.iter().find(is_same).cloned());
        survey.next = survey.kept.is_empty().then_some((target, assignment));
        Ok(survey)
    }
}
