//! The memory options of XLA's plugin for GPUs.

use super::ffi::Setting;

/// The share of a card that the plugin's allocator may grow to. The rest is for CUDA's libraries and for
/// compiled code.
const DEFAULT_SHARE: f32 = 0.9;

/// Has the allocator take memory as it is needed, unless the user says otherwise. Left to itself it takes
/// most of every card as it loads. Returns the share of each card that it may take, if that is known.
pub fn complete_options(options: &mut Vec<(String, Setting)>) -> Option<f32> {
    let position = |options: &[(String, _)], name| options.iter().position(|it| it.0 == name);
    if position(options, "preallocate").is_none() {
        options.push(("preallocate".to_owned(), false.into()));
    }
    let has_policy = position(options, "memory_fraction_policy").is_some();
    let Some(at) = position(options, "memory_fraction") else {
        options.extend((!has_policy).then(|| ("memory_fraction".to_owned(), DEFAULT_SHARE.into())));
        return (!has_policy).then_some(DEFAULT_SHARE);
    };
    let share = match options[at].1 {
        Setting::Int(whole) => whole as f32,
        Setting::Float(share) => share,
        _ => return None,
    };
    options[at].1 = share.into();
    (!has_policy && share > 0.0).then_some(share)
}
