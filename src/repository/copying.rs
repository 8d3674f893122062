//! Tells when the copying of a version has ended, from how long its files have been still.

use std::time::{Duration, Instant};

use super::folder::Listing;

/// The wait for a version whose files can all be checked as they load.
const SETTLE_WITHOUT_ASSETS: Duration = Duration::from_secs(1);
/// No pause in a copy is taken to be longer than this many settle times.
const MAX_PAUSE: u32 = 12;

pub struct CopyProgress {
    pub listing: Listing,
    /// Whether the log has told of a file that is open for writing.
    pub is_held_open: bool,
    seen: Instant,
    /// How long the files had been as they are when they were last `seen`.
    still_for: Duration,
    longest_pause: Duration,
}

impl CopyProgress {
    /// `appeared` is when the version's folder came, if it was not there from the start. It bounds
    /// the files' age, which a file server with a slow clock would overstate.
    pub fn new(listing: Listing, appeared: Option<Instant>, now: Instant) -> Self {
        let still_for =
            listing.age().min(appeared.map_or(Duration::MAX, |appeared| now - appeared));
        Self { listing, is_held_open: false, seen: now, still_for, longest_pause: Duration::ZERO }
    }

    /// Returns whether the files have changed.
    pub fn observe(&mut self, listing: Listing, now: Instant) -> bool {
        let (has_changed, elapsed) = (listing != self.listing, now - self.seen);
        if has_changed {
            self.longest_pause = self.longest_pause.max(std::mem::take(&mut self.still_for));
        } else {
            self.still_for += elapsed;
        }
        (self.listing, self.seen) = (listing, now);
        has_changed
    }

    /// Forgets the pauses so far. The time for which a version is served is no pause in a copy.
    pub fn finish(&mut self) {
        (self.still_for, self.longest_pause) = Default::default();
    }

    pub fn has_settled(&self, settle_time: Duration) -> bool {
        let (least, most) = match self.listing.has_assets {
            true => (settle_time, settle_time.saturating_mul(MAX_PAUSE)),
            false => (settle_time.min(SETTLE_WITHOUT_ASSETS), settle_time),
        };
        self.still_for >= (2 * self.longest_pause).clamp(least, most)
    }

    /// Whether the files have been still for too long for more to come.
    pub fn has_ended(&self, settle_time: Duration) -> bool {
        self.still_for >= settle_time.saturating_mul(MAX_PAUSE)
    }
}
