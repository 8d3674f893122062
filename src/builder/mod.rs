//! Writing functions in Rust.
//!
//! ```
//! use tensorcast::builder::FunctionBuilder;
//! use tensorcast::{Runtime, Tensor};
//!
//! let mut f = FunctionBuilder::new("triangle");
//! let (n, zero, one) = (f.input::<i64>("n"), f.scalar(0), f.scalar(1));
//! let (_, sum) = f.while_loop(
//!     (zero, zero),
//!     |f, (i, _)| f.less(i, n),
//!     |f, (i, sum)| (f.add(i, one), f.on("CPU:1", |f| f.add(sum, i))),
//! );
//! f.output("sum", sum);
//!
//! # futures::executor::block_on(async {
//! let runtime = Runtime::builder().cpus(2).start().await?;
//! let library = runtime.new_library();
//! library.add(f.finish()?)?;
//! let triangle = library.instantiate("triangle").await?;
//! let outputs = triangle.call([("n", Tensor::scalar(5i64))]).await?;
//! assert_eq!(outputs["sum"], Tensor::scalar(10i64));
//! # Ok::<(), tensorcast::Error>(())
//! # }).unwrap();
//! ```

mod attribute;
mod flow;
mod function;
mod op;
mod shorthands;
mod value;

pub use attribute::Attribute;
pub use function::{Definition, FunctionBuilder};
pub use op::{OpBuilder, Operation};
pub use value::{Value, Values, Variable};
