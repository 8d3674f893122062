//! Runs the ops that read a model's bytes, for the target in `.fuzz/` and the tests of damage.

use std::sync::LazyLock;

use crate::error::Result;
use crate::graph::{Attr, Node, Port};
use crate::kernels::base::{Context, Registry};
use crate::kernels::simd::Simd;
use crate::pool::ComputePool;
use crate::tensor::{Arena, Memory, Tensor};

const OPS: [&str; 5] = [
    "FastBertNormalize",
    "FastWordpieceTokenizeWithOffsets",
    "PhraseTokenize",
    "TFText>FastWordpieceDetokenize",
    "TFText>PhraseDetokenize",
];

/// Runs the op that `choice` picks with this model, on the words of `text` and on the whole of it.
pub fn run_tokenizer(choice: u8, model: &[u8], text: &[u8]) -> Result<()> {
    static THREADS: LazyLock<Result<ComputePool>> = LazyLock::new(|| ComputePool::new(1));
    let (op, mut ops) = (OPS[usize::from(choice) % OPS.len()], Registry::default());
    super::register(&mut ops);
    let mut inputs = if op.ends_with("Detokenize") {
        let ids = Vec::from_iter(text.iter().map(|&byte| i32::from(byte % 8)));
        vec![ids.into(), vec![0, text.len() as i64].into()]
    } else {
        let texts = text.split(|&byte| byte == b' ').chain([text]).map(<[u8]>::to_vec);
        vec![Tensor::from(Vec::from_iter(texts))]
    };
    inputs.push(model.to_vec().into());
    let mut node = Node::new(op, op, &vec![Port::first(0); inputs.len()]);
    if op == "FastBertNormalize" {
        node.attrs.set("get_offsets", Attr::Bool(true));
    }
    let threads = THREADS.as_ref().map_err(Clone::clone)?;
    let mut arena = Arena::new(Memory::budget(64 << 20));
    let cx = Context::new(Simd::from_environment()?, threads.pool(), &mut arena);
    cx.call(&ops.find(op)?.build(&node, None)?, inputs).map(drop)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use prost::Message;

    use super::*;
    use crate::error::Code;
    use crate::graph::Attrs;
    use crate::proto::GraphDef;

    const TEXT: &[u8] = "Hello, unaffable abab ## ##a naïve it's a b a ß İ 😀\0!".as_bytes();

    /// The model of each op's first case, in the order of `OPS`.
    fn models() -> Vec<Vec<u8>> {
        let defs = ["text_normalizers", "text_wordpieces"].map(|family| {
            let path = format!("{}/tests/fixtures/ops/{family}.pb", env!("CARGO_MANIFEST_DIR"));
            GraphDef::decode(&std::fs::read(path).unwrap()[..]).unwrap()
        });
        let model = |op: &str| {
            let def = defs.iter().find(|def| def.node.iter().any(|node| node.op == op)).unwrap();
            let mut node = def.node.iter().find(|node| node.op == op).unwrap();
            // The model is the last input, and the default of a placeholder.
            while let Some(input) = node.input.last() {
                node = def.node.iter().find(|node| node.name == *input).unwrap();
            }
            let attrs = Attrs::decode(&node.attr, &Attrs::default());
            attrs.get::<&Tensor>("value").unwrap().as_slice::<u8>().unwrap().to_vec()
        };
        OPS.map(model).into()
    }

    #[test]
    fn a_model_that_is_cut_short_is_said_to_be_damaged() {
        for (choice, model) in (0..).zip(models()) {
            run_tokenizer(choice, &model, TEXT).unwrap();
            for len in [0, 3, 20, model.len() / 4] {
                let error = run_tokenizer(choice, &model[..len], TEXT).unwrap_err();
                assert_eq!(error.code(), Code::InvalidArgument);
                assert!(error.message().contains("model is damaged"), "{error}");
            }
        }
    }

    #[test]
    fn a_model_with_changed_bytes_never_makes_a_kernel_panic_or_loop() {
        let (mut rng, mut faults) = (fastrand::Rng::with_seed(1), BTreeSet::new());
        for (choice, model) in (0..).zip(models()) {
            for _ in 0..400 {
                let mut model = model.clone();
                let reach = rng.choice([100, model.len()]).unwrap();
                for _ in 0..1 << rng.u8(..7) {
                    let byte = rng.u8(..);
                    model[rng.usize(..reach)] = rng.choice([0, 1, 0xff, byte]).unwrap();
                }
                if let Err(error) = run_tokenizer(choice, &model, TEXT) {
                    assert!(
                        ![Code::Internal, Code::ResourceExhausted].contains(&error.code()),
                        "{error}"
                    );
                    faults.insert(error.message().to_owned());
                }
            }
        }
        for fault in ["leads out of its trie", "longer than its text", "outside its pool"] {
            assert!(faults.iter().any(|found| found.contains(fault)), "{fault}: {faults:?}");
        }
    }
}
