//! Optionals, in which a branch hands its values to its gradient. An optional is a list of its
//! components, empty if it has no value, so that it is added, zeroed and dropped as lists are.

use super::list::{List, list};
use crate::error::{Result, ensure};
use crate::kernels::base::{ANY, Args, Context, Registry, kernel_with_outputs};
use crate::tensor::{DType, PartialShape, Tensor};

pub fn register(ops: &mut Registry) {
    ops.add_plain("OptionalNone", 0, of_components);
    ops.add_plain("OptionalFromValue", 1..=ANY, of_components);
    ops.add_plain("OptionalHasValue", 1, |args, _| {
        Ok(Tensor::scalar(!list(&args[0])?.items.is_empty()))
    });
    ops.add("OptionalGetValue", 1, |setup| {
        let dtypes: Vec<DType> = setup.get("output_types")?;
        let shapes =
            Vec::from_iter(setup.get::<Vec<&PartialShape>>("output_shapes")?.into_iter().cloned());
        kernel_with_outputs(move |args, _| {
            let components = list(&args[0])?.items.iter().flatten();
            ensure!(components.clone().next().is_some(), "the optional has no value");
            let fits = components.clone().map(Tensor::dtype).eq(dtypes.iter().copied())
                && components.clone().zip(&shapes).all(|(x, shape)| shape.accepts(x.shape()));
            ensure!(fits, "the optional holds other dtypes or shapes than were declared");
            Ok(components.cloned().collect())
        })
    })
    .output_lists(&[("components", "output_types")]);
}

fn of_components(args: &mut Args, cx: &Context) -> Result<Tensor> {
    let mut optional = List::new(DType::Variant, &Tensor::scalar(-1))?;
    optional.items.resize(cx, args.len())?;
    optional.items.fill(cx, &mut |index| Ok(Some(args[index].clone())))?;
    Ok(optional.into_tensor())
}
