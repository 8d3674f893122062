//! Tensor lists, which recurrent layers fill and read one step at a time.

use std::rc::Rc;

use super::fact::{Fact, Form};
use crate::graph::Node;
use crate::tensor::DType;

/// Each item is followed by itself, so a longer list is not.
const MAX_ITEMS: usize = 1 << 14;

type Items = Vec<Option<Rc<Fact>>>;

fn list(items: Items) -> Rc<Fact> {
    Fact::new(DType::Variant, &[], Form::List(items))
}

/// A list of that length, whose items are not followed.
pub fn blank(length: usize) -> Option<Rc<Fact>> {
    (length <= MAX_ITEMS).then(|| list(vec![None; length]))
}

fn items(list: &Fact) -> Option<&Items> {
    if let Form::List(items) = &list.form { Some(items) } else { None }
}

fn number(fact: &Fact) -> Option<usize> {
    fact.constant()?.integer().ok()?.try_into().ok()
}

/// The result of an op on lists, or `None` if it cannot be followed.
pub fn follow(node: &Node, inputs: &[Rc<Fact>]) -> Option<Rc<Fact>> {
    match (node.op.as_str(), inputs) {
        ("TensorListReserve", [_, length]) => blank(number(length)?),
        ("TensorListFromTensor", [whole, _]) if whole.is_data() => {
            let length = *whole.shape.first().filter(|&&length| length <= MAX_ITEMS)?;
            let form = match whole.axis() {
                Some(axis) => Form::Rows(axis.checked_sub(1)?),
                None => Form::Shared,
            };
            let item = Fact::new(whole.dtype, &whole.shape[1..], form);
            Some(list(vec![Some(item); length]))
        }
        ("TensorListGetItem", [from, index, _]) => items(from)?.get(number(index)?)?.clone(),
        ("TensorListSetItem", [into, index, item]) if item.is_data() => {
            let mut items = items(into)?.clone();
            *items.get_mut(number(index)?)? = Some(item.clone());
            Some(list(items))
        }
        ("TensorListStack", [from, _]) => {
            let (items, first) = (items(from)?, items(from)?.first()?.as_ref()?);
            let is_alike =
                |item: &Rc<Fact>| (&item.shape, item.axis()) == (&first.shape, first.axis());
            let form = first.axis().map_or(Form::Shared, |axis| Form::Rows(axis + 1));
            let is_whole = items.iter().all(|item| item.as_ref().is_some_and(is_alike));
            is_whole
                .then(|| Fact::new(first.dtype, &[&[items.len()], &first.shape[..]].concat(), form))
        }
        _ => None,
    }
}
