//! Variables, tables and assertions.

mod variable;

use super::base::{ANY, Outputs, Registry, kernel_with_outputs};
use crate::error::ensure;
use crate::tensor::{DType, Tensor};

pub fn register(ops: &mut Registry) {
    ops.begin_family("State");

    variable::register(ops);
    ops.add("Assert", 1..=ANY, |setup| {
        let shown = usize::try_from(setup.get_or("summarize", 3i64)?).unwrap_or(usize::MAX);
        let describe = move |data: &Tensor| match data.dtype() {
            DType::String if data.rank() == 0 => {
                String::from_utf8_lossy(&data.words::<Vec<u8>>()[0]).into_owned()
            }
            _ if data.len() <= shown => data.to_string(),
            _ => format!("{}...", data.view(0, &[shown]).unwrap_or_default()),
        };
        kernel_with_outputs(move |args, _| {
            ensure!(args[0].len() == 1, "the condition must be a scalar");
            let holds = args[0].as_slice::<bool>()?[0];
            ensure!(
                holds,
                "assertion failed: {}",
                args.iter().skip(1).map(describe).collect::<Vec<_>>().join(" ")
            );
            Ok(Outputs::new())
        })
    })
    .outputs(&[])
    .with_effects();
}
