//! Tensor lists, which recurrent layers fill and read one step at a time.

use std::rc::Rc;

use super::fact::{Fact, Form};
use crate::graph::Node;
use crate::tensor::DType;

/// Each item is followed by itself, so a longer list is not.
const MAX_ITEMS: usize = 1 << 14;

type Items = Vec<Option<Rc<Fact>>>;

fn list(items: Items) -> Rc<Fact> {
    Fact::shaped(DType::Variant, Default::default()).in_form(Form::List(items))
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
    let is_plain = |fact: &Fact| fact.is_tensor() && !fact.counts_rows();
    match (node.op.as_str(), inputs) {
        ("TensorListReserve", [_, length]) => blank(number(length)?),
        ("TensorListFromTensor", [whole, _]) if is_plain(whole) && whole.axis() != Some(0) => {
            let length = *whole.shapes[0].first().filter(|&&length| length <= MAX_ITEMS)?;
            let item = Fact::shaped(whole.dtype, whole.shapes.clone().map(|it| it[1..].to_vec()));
            Some(list(vec![Some(item); length]))
        }
        ("TensorListGetItem", [from, index, _]) => items(from)?.get(number(index)?)?.clone(),
        ("TensorListSetItem", [into, index, item]) if is_plain(item) => {
            let mut items = items(into)?.clone();
            *items.get_mut(number(index)?)? = Some(item.clone());
            Some(list(items))
        }
        ("TensorListStack", [from, _]) => {
            let (items, first) = (items(from)?, items(from)?.first()?.as_ref()?);
            let is_alike = |item: &Rc<Fact>| item.shapes == first.shapes;
            let shapes = first.shapes.clone().map(|shape| [vec![items.len()], shape].concat());
            let is_whole = items.iter().all(|item| item.as_ref().is_some_and(is_alike));
            is_whole.then(|| Fact::shaped(first.dtype, shapes))
        }
        _ => None,
    }
}
