//! An image file, after one byte that picks the op and four that are a crop window.
#![no_main]

use std::sync::LazyLock;

use futures::executor::block_on;
use tensorcast::builder::FunctionBuilder;
use tensorcast::{Code, Function, Runtime, Tensor};

const CHOICES: u8 = 64;

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    block_on(Runtime::builder().threads(1).memory_limit(8 << 20).start()).unwrap()
});

static DECODERS: LazyLock<Vec<Function>> = LazyLock::new(|| (0..CHOICES).map(decoder).collect());

/// Zero is `DecodeImage`. The bits of any other choice are a JPEG op and its attributes.
fn decoder(choice: u8) -> Function {
    let (mut f, has) = (FunctionBuilder::new("decode"), |bit: u8| choice >> bit & 1 == 1);
    let (file, window) = (f.input::<Vec<u8>>("file"), f.input::<i32>("window"));
    let op = match choice {
        0 => f.op("DecodeImage", file),
        _ => if has(1) {
            f.op("DecodeAndCropJpeg", (file, window))
        } else {
            f.op("DecodeJpeg", file)
        }
        .attr("try_recover_truncated", has(0))
        .attr("acceptable_fraction", 0.0f32)
        .attr("dct_method", if has(2) { "INTEGER_ACCURATE" } else { "" })
        .attr("fancy_upscaling", !has(2))
        .attr("channels", i64::from(has(3)))
        .attr("ratio", 1i64 << (choice >> 4)),
    };
    let image = op.output::<u8>();
    f.output("image", image);
    let library = RUNTIME.new_library();
    library.add(f.finish().unwrap()).unwrap();
    block_on(async { library.instantiate("decode").await }).unwrap()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some((&[choice, window @ ..], file)) = input.split_first_chunk::<5>() {
        let inputs = [Tensor::scalar(file.to_vec()), Tensor::from(window.map(i32::from).to_vec())];
        let call = DECODERS[usize::from(choice % CHOICES)].call_positional(inputs);
        if let Err(error) = block_on(call) {
            assert_ne!(error.code(), Code::Internal, "{error}");
        }
    }
});
