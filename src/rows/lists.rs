//! Tensor lists, which recurrent layers and `map_fn` fill and read one item at a time.

use std::rc::Rc;

use super::fact::{Fact, Filling, Form, Space};
use crate::graph::{ListRule, Node};
use crate::tensor::DType;

/// Each item is followed by itself, so a longer list is not.
const MAX_ITEMS: usize = 1 << 14;

type Items = Vec<Option<Rc<Fact>>>;

fn list(items: Items) -> Rc<Fact> {
    Fact::new(DType::Variant, &[], Form::List(items), Space::default())
}

pub fn entry_list(filling: Filling, space: Space) -> Rc<Fact> {
    Fact::new(DType::Variant, &[], Form::EntryList(filling), space)
}

/// A list of that length, whose items are not followed.
pub fn blank(length: usize) -> Option<Rc<Fact>> {
    (length <= MAX_ITEMS).then(|| list(vec![None; length]))
}

fn items(list: &Fact) -> Option<&Items> {
    if let Form::List(items) = &list.form { Some(items) } else { None }
}

fn number(fact: &Fact) -> Option<usize> {
    fact.integer()?.try_into().ok()
}

/// The result of an op on lists, or `None` if it cannot be followed.
pub fn follow(rule: ListRule, node: &Node, inputs: &[Rc<Fact>]) -> Option<Rc<Fact>> {
    match (rule, inputs) {
        (ListRule::Reserve, [_, length]) => match length.as_count() {
            Some(space) => Some(entry_list(Filling::Unset, space)),
            None => blank(number(length)?),
        },
        (ListRule::FromTensor, [whole, _]) if let Some(space) = whole.entries() => {
            Some(entry_list(Filling::ByEntry, space))
        }
        (ListRule::FromTensor, [whole, _]) if whole.is_data() => {
            let length = *whole.shape.first().filter(|&&length| length <= MAX_ITEMS)?;
            let form = match whole.axis() {
                Some(axis) => Form::Rows(axis.checked_sub(1)?),
                None => Form::Shared,
            };
            let item = Fact::new(whole.dtype, &whole.shape[1..], form, whole.space);
            Some(list(vec![Some(item); length]))
        }
        (ListRule::GetItem, [from, index, _]) => items(from)?.get(number(index)?)?.clone(),
        (ListRule::SetItem, [into, index, item]) if item.is_data() => {
            let mut items = items(into)?.clone();
            *items.get_mut(number(index)?)? = Some(item.clone());
            Some(list(items))
        }
        (ListRule::Stack, [from, item_shape]) if matches!(from.form, Form::EntryList(_)) => {
            stack_entries(node, from, item_shape)
        }
        (ListRule::Stack, [from, _]) => {
            let (items, first) = (items(from)?, items(from)?.first()?.as_ref()?);
            let is_alike = |item: &Rc<Fact>| {
                (&item.shape, item.axis(), item.space) == (&first.shape, first.axis(), first.space)
            };
            let form = first.axis().map_or(Form::Shared, |axis| Form::Rows(axis + 1));
            let shape = [&[items.len()], &first.shape[..]].concat();
            let is_whole = items.iter().all(|item| item.as_ref().is_some_and(is_alike));
            is_whole.then(|| Fact::new(first.dtype, &shape, form, first.space))
        }
        _ => None,
    }
}

/// The items' shape may depend on their data, so the graph must declare it. The kernel checks it.
fn stack_entries(node: &Node, list: &Fact, item_shape: &Fact) -> Option<Rc<Fact>> {
    let is_filled = matches!(list.form, Form::EntryList(Filling::ByEntry));
    let takes_any_length = node.attrs.get("num_elements").unwrap_or(-1i64) < 0;
    let sizes = item_shape.constant().filter(|sizes| sizes.rank() == 1)?.integers().ok()?;
    let shape = [1].into_iter().chain(sizes).map(|size| usize::try_from(size).ok());
    let (dtype, shape) =
        (node.attrs.get("element_dtype").ok()?, shape.collect::<Option<Vec<_>>>()?);
    (is_filled && takes_any_length).then(|| Fact::new(dtype, &shape, Form::Rows(0), list.space))
}
