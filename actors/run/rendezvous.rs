//! Where a run's tensors meet the parts that receive them. Whichever comes first waits here.

use std::collections::VecDeque;

use super::Run;
use super::part::Part;
use crate::tensor::Tensor;

/// What a part gets when it asks for a tensor.
pub enum Receipt {
    Arrived(Box<Part>, Tensor),
    Parked,
}

impl Run {
    /// Takes a tensor for a part, or else keeps the part until one comes.
    pub fn receive(&self, part: Box<Part>, channel: usize) -> Receipt {
        let mut progress = self.progress.lock();
        if progress.failure.is_some() {
            drop(progress);
            return Receipt::Parked;
        }
        let seat = &mut progress.seats[part.seat];
        if let Some(tensor) = seat.inbox.get_mut(channel).and_then(VecDeque::pop_front) {
            return Receipt::Arrived(part, tensor);
        }
        seat.parked = Some((channel, part));
        Receipt::Parked
    }

    /// Hands over a tensor that has reached its device. Returns the part if it was waiting for it.
    pub fn deliver(&self, to: usize, channel: usize, tensor: Tensor) -> Receipt {
        let mut progress = self.progress.lock();
        if progress.failure.is_none()
            && let Some(seat) = progress.seats.get_mut(to)
        {
            if let Some((_, part)) = seat.parked.take_if(|(awaited, _)| *awaited == channel) {
                return Receipt::Arrived(part, tensor);
            }
            let channels = self.plan.instances[to].script.wake_channel() + 1;
            seat.inbox.resize_with(channels, VecDeque::new);
            seat.inbox[channel].push_back(tensor);
        }
        Receipt::Parked
    }
}
