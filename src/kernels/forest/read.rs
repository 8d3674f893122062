//! Reads a forest from its files, and checks all that inference relies on.

use std::collections::HashMap;

use prost::Message;

use super::condition::Condition;
use super::features::{Feature, Layout};
use super::files::{Folder, damaged, ensure_sound, read_message, read_records};
use super::header::{Header, LeafKind, expected_depth};
use super::model::{Forest, Leaves, Link};
use super::proto::{self, DataSpec, ModelHeader, Split};
use super::trees::{Node, Trees};
use crate::error::{Result, ensure};
use crate::kernels::base::Context;
use crate::tensor::Reservation;

const MAX_FEATURES: usize = 1 << 20;
/// This also limits the terms of all the leaves.
const MAX_NODES: usize = 1 << 30;
/// The work of decoding a node, apart from that for its bytes.
const NODE_WORK: usize = 200;

impl Forest {
    /// The reservation covers the forest. YDF runs a forest on a slower engine if it `finds_leaves`,
    /// and that engine has other answers in some corners.
    pub(super) fn read(
        folder: &Folder,
        finds_leaves: bool,
        cx: &Context,
    ) -> Result<(Self, Reservation)> {
        let (model, _model_charge): (ModelHeader, _) = read_message(folder, "header.pb", cx)?;
        let (spec, _spec_charge): (DataSpec, _) = read_message(folder, "data_spec.pb", cx)?;
        let (header, inputs) = (Header::read(folder, &model, &spec, cx)?, &model.input_columns);
        ensure!(inputs.len() <= MAX_FEATURES, "it has more than the limit of 2^20 features");
        let (layout, features) = Layout::of(&spec, inputs)?;
        let names = header.columns.iter().map(|name| size_of_val(name) + name.len());
        let mut builder = Builder {
            charge: cx.reserve(names.sum::<usize>() + size_of_val(&inputs[..]))?,
            header,
            layout,
            features,
            trees: Trees::default(),
            leaves: Leaves { starts: vec![0], terms: Vec::new(), firsts: Vec::new() },
            place: Place::default(),
            open: Vec::new(),
            longest: 0,
            if_typical: Vec::new(),
            imputes_numbers: true,
            imputes_others: true,
            has_oblique: false,
        };
        let (shards, progress) = (builder.header.shards, cx.progress());
        for shard in 0..shards {
            folder(&format!("nodes-{shard:05}-of-{shards:05}"), &mut |_, file| {
                read_records(file, &mut |record| {
                    progress.advance(NODE_WORK + record.len())?;
                    builder.add(proto::Node::decode(record).map_err(damaged)?)
                })
            })?;
        }
        builder.finish(finds_leaves)
    }
}

/// Where a node is in its tree.
#[derive(Clone, Copy, Default)]
struct Place {
    depth: usize,
    /// The work of the conditions on the way from the root.
    work: usize,
    is_below_oblique: bool,
}

struct Builder {
    header: Header,
    layout: Layout,
    features: HashMap<i32, Feature>,
    trees: Trees,
    leaves: Leaves,
    charge: Reservation,
    /// The place of the next node.
    place: Place,
    /// The splits whose second child is still to come, each with its children's place.
    open: Vec<(usize, Place)>,
    /// The most work on the way to a leaf of this tree.
    longest: usize,
    /// For each node, its condition's value for its feature's typical value.
    if_typical: Vec<Option<bool>>,
    /// Whether missing values go the way of typical ones, at the numerical splits and at the others.
    /// YDF does not look below an oblique split.
    imputes_numbers: bool,
    imputes_others: bool,
    has_oblique: bool,
}

/// Makes room for one more element, and counts it.
fn make_room<T>(vector: &mut Vec<T>, charge: &Reservation) -> Result<()> {
    if vector.len() == vector.capacity() {
        ensure!(vector.len() < MAX_NODES, "it has more than the limit of 2^30 nodes or values");
        let more = (vector.len() / 4 + 16).min(MAX_NODES - vector.len());
        charge.grow((more * size_of::<T>()) as u64)?;
        vector.reserve_exact(more);
    }
    Ok(())
}

fn push<T>(vector: &mut Vec<T>, element: T, charge: &Reservation) -> Result<()> {
    make_room(vector, charge).map(|()| vector.push(element))
}

impl Builder {
    fn add(&mut self, node: proto::Node) -> Result<()> {
        let Self { trees, leaves, charge, .. } = self;
        if self.place.depth == 0 {
            let count = self.header.trees;
            ensure_sound!((trees.roots.len() as i64) < count, "it has more than its {count} trees");
            push(&mut trees.roots, trees.nodes.len() as u32, charge)?;
            push(&mut leaves.firsts, leaves.starts.len() as u32 - 1, charge)?;
        }
        make_room::<Node>(&mut trees.nodes, charge)?;
        match node.split {
            Some(split) => self.add_split(split),
            None => self.add_leaf(node),
        }
    }

    fn add_split(&mut self, split: Split) -> Result<()> {
        use proto::Condition::{AtLeast, AtLeastBin};
        let is_numerical = matches!(split.condition.kind, Some(AtLeast(_) | AtLeastBin(_)));
        let if_missing = split.if_missing;
        let (condition, if_typical) = Condition::new(split, &self.layout, &self.features)?;
        if if_typical == Some(!if_missing) && !self.place.is_below_oblique {
            *if is_numerical { &mut self.imputes_numbers } else { &mut self.imputes_others } =
                false;
        }
        let is_oblique = matches!(condition, Condition::Oblique { .. });
        self.has_oblique |= is_oblique;
        self.place = Place {
            depth: self.place.depth + 1,
            work: self.place.work + condition.work(),
            is_below_oblique: self.place.is_below_oblique || is_oblique,
        };
        push(&mut self.open, (self.trees.nodes.len(), self.place), &self.charge)?;
        push(&mut self.if_typical, if_typical, &self.charge)?;
        make_room(&mut self.trees.conditions, &self.charge)?;
        self.charge.grow(condition.footprint() as u64)?;
        self.trees.add_split(condition);
        Ok(())
    }

    fn add_leaf(&mut self, node: proto::Node) -> Result<()> {
        let terms_before = self.leaves.terms.len();
        self.add_terms(node)?;
        let Self { trees, leaves, charge, .. } = self;
        trees.add_leaf(leaves.starts.len() as u32 - 1);
        push(&mut leaves.starts, leaves.terms.len() as u32, charge)?;
        push(&mut self.if_typical, None, charge)?;
        self.longest = self.longest.max(self.place.work + 4 + leaves.terms.len() - terms_before);
        self.place = match self.open.pop() {
            Some((parent, place)) => {
                trees.nodes[parent].child = trees.nodes.len() as u32;
                place
            }
            None => {
                trees.work += std::mem::take(&mut self.longest);
                Place::default()
            }
        };
        Ok(())
    }

    fn add_terms(&mut self, leaf: proto::Node) -> Result<()> {
        let (width, trees) = (self.header.columns.len(), self.header.trees as f32);
        let mut add = |column: usize, term: f32| {
            push(&mut self.leaves.terms, (column as u32, term), &self.charge)
        };
        let empty = || damaged("a leaf has no value");
        match self.header.leaf_kind {
            LeafKind::Boosted { first } => {
                let turn = (self.trees.roots.len() - 1) % (width - first);
                add(first + turn, leaf.regressor.ok_or_else(empty)?.value)
            }
            LeafKind::Value => add(0, leaf.regressor.ok_or_else(empty)?.value / trees),
            LeafKind::Uplift => {
                let effects = leaf.uplift.ok_or_else(empty)?.effects;
                ensure!(effects.len() == 1, Unimplemented, "uplift needs exactly two treatments");
                add(0, effects[0] / trees)
            }
            LeafKind::Depth => {
                let further = expected_depth(leaf.examples.ok_or_else(empty)?.value);
                add(0, (self.place.depth as f32 + further) / trees)
            }
            LeafKind::Vote => match leaf.classifier.ok_or_else(empty)?.winner as usize {
                // A vote for a class outside the vocabulary counts for no column.
                0 => {
                    self.header.is_binary = false;
                    Ok(())
                }
                winner => {
                    ensure_sound!(winner <= width, "a leaf votes for a class that the label lacks");
                    add(winner - 1, 1.0 / trees)
                }
            },
            LeafKind::Distribution => {
                let proto::Distribution { counts, sum } =
                    leaf.classifier.ok_or_else(empty)?.distribution;
                ensure_sound!(counts.len() == width + 1, "a leaf does not count each class");
                let mut shares = counts[1..].iter().enumerate().filter(|(_, count)| **count != 0.0);
                shares
                    .try_for_each(|(at, count)| add(at, (count / (sum * f64::from(trees))) as f32))
            }
        }
    }

    fn finish(self, finds_leaves: bool) -> Result<(Forest, Reservation)> {
        let Self { header, mut layout, mut trees, leaves, charge, .. } = self;
        ensure_sound!(
            self.place.depth == 0 && trees.roots.len() as i64 == header.trees,
            "its nodes end before the last of its {} trees",
            header.trees
        );
        // YDF's fast engines replace missing values by typical ones if they find that the splits
        // agree, and then do so at the oblique splits and below them too.
        let is_fast =
            !finds_leaves && self.imputes_others && (self.imputes_numbers || !self.has_oblique);
        if is_fast && self.has_oblique {
            self.if_typical.iter().enumerate().for_each(|(node, &it)| trees.impute(node, it));
        }
        layout.is_nonzero_true = is_fast;
        charge.shrink(
            (self.if_typical.capacity() + self.open.capacity() * size_of::<(usize, Place)>())
                as u64,
        );
        let Header { columns, biases, is_binary, .. } = header;
        let skips_link = header.gives_logits && (is_fast || columns.len() == 1);
        let link = if skips_link { Link::Identity } else { header.link };
        Ok((Forest { layout, trees, leaves, columns, biases, link, is_binary }, charge))
    }
}
