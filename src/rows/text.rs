//! The ops of tensorflow-text, which divide strings into tokens and work within rows of tokens.

use super::fact::Space;
use super::ragged::Output::{self, *};
use super::ragged::{RaggedNode, require};
use crate::graph::TextRule;

impl RaggedNode<'_> {
    pub(super) fn text(&self, rule: TextRule, new: Space) -> Option<Vec<Output>> {
        let inputs = self.inputs;
        Some(match rule {
            TextRule::Tokenize { partition } => {
                self.shared_from(1)?;
                self.tokens(partition.into(), new)?
            }
            TextRule::TokenizeByRow => {
                self.shared_from(2)?;
                require(inputs[1].entries()? == self.vector(0)?)?;
                self.tokens(1, new)?
            }
            TextRule::TokenizeAsMarked => {
                let (splits, parents) = (inputs.len() - 1, self.vector(0)?);
                require((1..splits).all(|marks| self.ragged(splits, marks) == Some(parents)))?;
                self.tokens(1, new)?
            }
            TextRule::MapWithOffsets => {
                let parents = self.shared_from(1).and(self.vector(0))?;
                vec![Values(parents), Values(new), Splits { parents, space: new }]
            }
            TextRule::SourceOffsets => {
                require(self.ragged(2, 1)? == self.vector(0)?)?;
                vec![Values(self.vector(1)?)]
            }
            TextRule::GroupValues => {
                let (parents, members) = (self.ragged(1, 0)?, self.walker.new_space());
                let inner = Splits { parents: new, space: members };
                vec![
                    Values(members),
                    inner,
                    Values(new),
                    Values(new),
                    Splits { parents, space: new },
                ]
            }
            TextRule::Ngrams if inputs.len() == 1 => {
                vec![Values(inputs[0].entries().filter(|_| inputs[0].rank() > 1)?)]
            }
            TextRule::Ngrams => {
                let last = inputs.len() - 1;
                let splits = Splits { parents: self.ragged(last, 0)?, space: new };
                [Values(new)].into_iter().chain((1..last).map(Input)).chain([splits]).collect()
            }
            TextRule::Tag => {
                let parents = self.shared_from(2).and(self.vector(1))?;
                require(inputs[0].entries()? == parents && inputs[0].rank() == 3)?;
                vec![Values(new), Splits { parents, space: new }]
            }
            TextRule::Trim => self.trim()?,
            TextRule::ToPieces => {
                let is_one_row_each = !self.node.attrs.get("return_nbest").unwrap_or(false);
                let are_scalars = inputs[2..].iter().all(|setting| setting.rank() == 0);
                require(is_one_row_each && are_scalars && inputs[0].is_shared())?;
                let parents = self.shared_from(2).and(self.vector(1))?;
                let mut outputs = vec![Values(new); self.node.outputs];
                outputs[1] = Splits { parents, space: new };
                outputs
            }
            TextRule::FromPieces => {
                self.shared_from(3).and(require(inputs[0].is_shared()))?;
                vec![Values(self.ragged(2, 1)?)]
            }
            TextRule::EachPiece => {
                vec![Values(inputs[1].entries().filter(|_| inputs[0].is_shared())?)]
            }
        })
    }

    /// The outputs of a tokenizer of the first input, of which one says which tokens each row has.
    fn tokens(&self, partition: usize, space: Space) -> Option<Vec<Output>> {
        let (parents, mut outputs) = (self.vector(0)?, vec![Values(space); self.node.outputs]);
        let gives_lengths = match self.node.op.as_str() {
            "WordpieceTokenizeWithOffsets" => {
                self.node.attrs.get("output_row_partition_type").ok() != Some("row_splits")
            }
            op => op == "SentenceFragmentsV2",
        };
        outputs[partition] =
            if gives_lengths { Lengths { parents, space } } else { Splits { parents, space } };
        Some(outputs)
    }

    fn trim(&self) -> Option<Vec<Output>> {
        let count = self.inputs.len() / 2;
        let parents = self.ragged(1 + count, 1)?;
        require(self.inputs[0].is_shared())?;
        require((1..=count).all(|values| self.ragged(values + count, values) == Some(parents)))?;
        if self.node.outputs == count {
            return (1..=count).map(|values| self.vector(values).map(Values)).collect();
        }
        let spaces = Vec::from_iter((0..count).map(|_| self.walker.new_space()));
        let splits = spaces.iter().map(|&space| Splits { parents, space });
        Some(spaces.iter().copied().map(Values).chain(splits).collect())
    }
}
