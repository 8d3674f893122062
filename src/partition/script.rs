//! What one device does in a run.

use crate::graph::Flow;
use crate::kernels::Operand;

#[derive(Default)]
pub struct Script {
    /// The last step is the only [`ScriptStep::Return`].
    pub steps: Vec<ScriptStep>,
    pub slots: usize,
    /// The number of edges that lead to this device.
    pub channels: usize,
    pub arguments: Vec<ArgumentSlot>,
}

/// Puts one of the call's arguments in a slot, before the first step.
pub struct ArgumentSlot {
    pub argument: usize,
    pub slot: usize,
}

/// Jumps are counted from the step that makes them.
pub enum ScriptStep {
    RunSegment {
        segment: usize,
        inputs: Vec<Operand>,
        outputs: Vec<usize>,
        /// Whether some result is next needed by a device that can take it where it is made.
        stays: bool,
        /// Whether the host backend runs the segment on the device's behalf.
        on_host: bool,
    },
    /// A control edge sends an empty tensor.
    Send {
        value: Operand,
        to: usize,
        channel: usize,
    },
    Receive {
        channel: usize,
        slot: usize,
    },
    /// Moves all the inputs to the outputs at once.
    Assign {
        inputs: Vec<Operand>,
        outputs: Vec<usize>,
    },
    Jump(isize),
    /// Takes the jump that the value [selects](Flow::choose). `about` names the node.
    Branch {
        flow: Flow,
        selector: Operand,
        jumps: Vec<isize>,
        about: String,
    },
    Return(Vec<Operand>),
}

impl Script {
    /// The channel after those of the edges. It wakes the part when a worker or a plugin has
    /// answered.
    pub fn wake_channel(&self) -> usize {
        self.channels
    }

    pub(super) fn of_one_segment(parameters: usize, results: usize) -> Self {
        let taken = |count: usize| (0..count).map(Operand::LastUse).collect();
        let run = ScriptStep::RunSegment {
            segment: 0,
            inputs: taken(parameters),
            outputs: (0..results).collect(),
            stays: false,
            on_host: false,
        };
        Self {
            steps: vec![run, ScriptStep::Return(taken(results))],
            slots: parameters.max(results),
            channels: 0,
            arguments: (0..parameters)
                .map(|index| ArgumentSlot { argument: index, slot: index })
                .collect(),
        }
    }

    /// Marks the segments whose results can stay in the device's own store. `reaches` tells which
    /// other devices can take values from that store.
    pub(super) fn mark_staying_results(&mut self, reaches: impl Fn(usize) -> bool) {
        let mut may_stay = vec![false; self.slots];
        for step in &mut self.steps {
            if matches!(*step, ScriptStep::RunSegment { .. })
                || matches!(*step, ScriptStep::Send { to, .. } if reaches(to))
            {
                step.reads()
                    .iter()
                    .filter_map(Operand::slot)
                    .for_each(|slot| may_stay[slot] = true);
            }
        }
        for step in &mut self.steps {
            if let ScriptStep::RunSegment { outputs, stays, .. } = step {
                *stays = outputs.iter().any(|&slot| may_stay[slot]);
            }
        }
    }

    /// Whether values wait on the device between its steps.
    pub fn holds_values(&self) -> bool {
        self.steps.len() > 2
    }
}

impl ScriptStep {
    pub(super) fn reads(&mut self) -> &mut [Operand] {
        match self {
            Self::RunSegment { inputs, .. }
            | Self::Assign { inputs, .. }
            | Self::Return(inputs) => inputs,
            Self::Send { value, .. } | Self::Branch { selector: value, .. } => {
                std::slice::from_mut(value)
            }
            Self::Receive { .. } | Self::Jump(_) => &mut [],
        }
    }
}
