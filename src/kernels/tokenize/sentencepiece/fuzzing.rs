//! Runs the ops on a model's bytes, for the target in `.fuzz/` and the tests of damage.

use crate::error::Result;
use crate::graph::{Attr, Node, Port};
use crate::kernels::{Evaluator, Registry, Simd};
use crate::pool::ComputePool;
use crate::tensor::{Arena, Memory, Tensor};

/// Calls kernels one by one, with little memory.
pub struct SentencepieceOps {
    ops: Registry,
    threads: ComputePool,
}

impl SentencepieceOps {
    /// Starts a thread for the kernels.
    pub fn new() -> Result<Self> {
        let mut ops = Registry::default();
        super::register(&mut ops);
        Ok(Self { ops, threads: ComputePool::new(1)? })
    }

    pub(super) fn call(
        &self,
        op: &str,
        attrs: &[(&str, Attr)],
        inputs: &[&[Tensor]],
    ) -> Result<Vec<Tensor>> {
        let (inputs, arena) = (inputs.concat(), Arena::new(Memory::budget(64 << 20)));
        let mut node = Node::new(op, op, &vec![Port::first(0); inputs.len()]);
        attrs.iter().for_each(|(name, attr)| node.attrs.set(name, attr.clone()));
        Evaluator::new(&self.ops, Simd::from_environment()?, self.threads.pool(), arena)
            .evaluate(&node, inputs)
    }

    /// Takes the bytes as each of the three kinds of model, and tokenizes or detokenizes with them.
    pub fn try_all(&self, model: &[u8], text: &[u8]) -> Vec<Result<Vec<Tensor>>> {
        let flags = [false, false, true].map(Tensor::scalar);
        let settings =
            |size: i32| [vec![text.to_vec()].into(), Tensor::scalar(size), Tensor::scalar(0.5f32)];
        let ids = Vec::from_iter(text.iter().map(|&byte| i32::from(byte % 32)));
        let (ids, flat) =
            ([ids.into(), vec![0, text.len() as i64].into()], [model.to_vec().into()]);
        let mut results = vec![
            self.call("TFText>FastSentencepieceTokenize", &[], &[&flat, &settings(0), &flags]),
            self.call("TFText>FastSentencepieceDetokenize", &[], &[&flat, &ids]),
            self.call("SentencepieceOp", &[("model", Attr::Bytes(model.into()))], &[]),
        ];
        let Ok(handle) = results[2].clone() else { return results };
        let detokenize = |ids: &[Tensor]| {
            self.call("SentencepieceDetokenizeOp", &[], &[&handle, &ids[..2], &flags])
        };
        for (size, ranks) in [(0, false), (-1, false), (3, false), (1, true), (3, true)] {
            let (attrs, op) =
                ([("return_nbest", Attr::Bool(ranks))], "SentencepieceTokenizeWithOffsetsOp");
            let tokens = self.call(op, &attrs, &[&handle, &settings(size), &flags]);
            results.push(tokens.and_then(|tokens| detokenize(&tokens)));
        }
        results.push(detokenize(&ids));
        results
    }
}
