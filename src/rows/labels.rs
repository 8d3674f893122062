//! The ops that line up the axes of several inputs, each written as a sum over labelled axes.

use std::rc::Rc;

use super::fact::Fact;
use crate::graph::Node;

#[derive(Clone, Copy, PartialEq)]
enum Label {
    Named(char),
    /// One of the axes that broadcast, counted from the last.
    Broadcast(usize),
}

/// The result's axis with the rows, if all inputs have them under one label that the result keeps.
/// Any other axis with that label must be of size 1 and broadcast.
fn row_axis(inputs: &[Rc<Fact>], operands: &[Vec<Label>], result: &[Label]) -> Option<usize> {
    let inputs = || inputs.iter().zip(operands);
    let (label, size) = inputs()
        .find_map(|(input, labels)| input.axis().map(|axis| (labels[axis], input.shape[axis])))?;
    let lines_up = |(input, labels): (&Rc<Fact>, &Vec<Label>)| {
        let mut axes = labels.iter().zip(&input.shape).enumerate();
        axes.all(|(axis, (&own, &own_size))| match input.axis() == Some(axis) {
            true => (own, own_size) == (label, size),
            false => own != label || (own_size == 1 && matches!(label, Label::Broadcast(_))),
        })
    };
    result.iter().position(|&it| it == label).filter(|_| inputs().all(lines_up))
}

/// Spells out a term such as `...ij` for a tensor of that rank.
fn spell(term: &str, rank: usize) -> Option<Vec<Label>> {
    let (before, after) = term.split_once("...").unwrap_or((term, ""));
    let count = rank.checked_sub(before.len() + after.len())?;
    let (before, after) = (before.chars().map(Label::Named), after.chars().map(Label::Named));
    Some(before.chain((0..count).rev().map(Label::Broadcast)).chain(after).collect())
}

pub fn einsum(equation: &str, inputs: &[Rc<Fact>], rank: usize) -> Option<usize> {
    let equation = equation.replace(' ', "");
    let (operands, result) = equation.split_once("->")?;
    let operands = operands.split(',').zip(inputs).map(|(term, input)| spell(term, input.rank()));
    row_axis(inputs, &operands.collect::<Option<Vec<_>>>()?, &spell(result, rank)?)
}

pub fn elementwise(inputs: &[Rc<Fact>], rank: usize) -> Option<usize> {
    einsum(&(vec!["..."; inputs.len()].join(",") + "->..."), inputs, rank)
}

pub fn matrix_product(node: &Node, inputs: &[Rc<Fact>], rank: usize) -> Option<usize> {
    let is_set = |names: [&str; 2]| names.iter().any(|name| node.attrs.get(name).unwrap_or(false));
    let left = if is_set(["transpose_a", "adj_x"]) { "ki" } else { "ik" };
    let right = if is_set(["transpose_b", "adj_y"]) { "jk" } else { "kj" };
    einsum(&format!("...{left},...{right}->...ij"), inputs, rank)
}
