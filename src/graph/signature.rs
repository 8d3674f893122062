//! The arguments of TensorFlow's ops, those that we have no kernel for included.
//!
//! A worker needs every type spelled out, and each output called by its name. `signatures.txt` has a
//! line for each op that may be sent to one, such as `Shape(T)output:out_type=3`. A type is a
//! `DataType` number or an attribute with any default, `N*T` is `N` of one type, `[T]` is a list of
//! types, and a final `!` marks an op that has state.

use std::ops::Range;
use std::sync::LazyLock;

use super::{Attr, Attrs};
use crate::error::{Result, ensure, error};

/// Refuses a number of outputs that only a damaged file would ask for.
pub fn limit_outputs(count: usize) -> Result<usize> {
    const MAX_OUTPUTS: usize = 1 << 20;
    ensure!(count <= MAX_OUTPUTS, "{count} outputs are more than the limit of {MAX_OUTPUTS}");
    Ok(count)
}

/// The lines of `signatures.txt`, sorted by op.
static LINES: LazyLock<Vec<(&str, &str)>> = LazyLock::new(|| {
    include_str!("signatures.txt").lines().filter_map(|line| line.split_once('(')).collect()
});

#[derive(Clone, Copy)]
pub struct Signature {
    inputs: &'static str,
    outputs: &'static str,
    pub is_stateful: bool,
}

#[derive(Clone, Copy)]
enum Types {
    One(&'static str),
    /// A list of one type: the attribute that gives its length, then the type.
    Repeated(&'static str, &'static str),
    List(&'static str),
}

impl Types {
    fn parse(text: &'static str) -> Self {
        match (text.strip_prefix('['), text.split_once('*')) {
            (Some(list), _) => Self::List(list.trim_end_matches(']')),
            (_, Some((count, dtype))) => Self::Repeated(count, dtype),
            _ => Self::One(text),
        }
    }

    /// How many tensors the argument stands for, or `None` if the attribute that counts them is
    /// missing.
    fn count(self, attrs: &Attrs) -> Option<usize> {
        match self {
            Self::One(_) => Some(1),
            Self::Repeated(count, _) => attrs.get(count).ok(),
            Self::List(list) => attrs.get::<&[Attr]>(list).ok().map(<[_]>::len),
        }
    }
}

impl Signature {
    pub fn of(op: &str) -> Option<Self> {
        let (_, line) = LINES[LINES.binary_search_by_key(&op, |&(name, _)| name).ok()?];
        let (inputs, outputs) = line.trim_end_matches('!').split_once(')')?;
        Some(Self { inputs, outputs, is_stateful: line.ends_with('!') })
    }

    /// Whether this attribute gives the dtype of an input.
    pub fn has_type_attr(self, name: &str) -> bool {
        self.inputs.split(',').any(|input| input == name)
    }

    fn outputs(self) -> impl Iterator<Item = (&'static str, Types)> {
        let named = self.outputs.split(',').filter_map(|output| output.split_once(':'));
        named.map(|(name, types)| (name, Types::parse(types)))
    }

    pub fn output_count(self, attrs: &Attrs) -> Result<usize> {
        let counts = self.outputs().map(|(_, types)| types.count(attrs).unwrap_or(0));
        limit_outputs(counts.fold(0, usize::saturating_add))
    }

    /// The `DataType` that an attribute gives to an output, if one does.
    pub fn output_type(self, attrs: &Attrs, mut index: usize) -> Option<i32> {
        let (_, types) = self.outputs().find(|(_, types)| {
            let later = index.checked_sub(types.count(attrs).unwrap_or(0));
            later.inspect(|&later| index = later).is_none()
        })?;
        let attr = match types {
            Types::List(list) => attrs.get::<&[Attr]>(list).ok()?.get(index),
            Types::One(dtype) | Types::Repeated(_, dtype) => attrs.raw(dtype.split('=').next()?),
        };
        if let Attr::Type(number) = attr? { Some(*number) } else { None }
    }

    /// The flat indices of what a function body calls `node:name`.
    pub fn outputs_named(self, name: &str, attrs: &Attrs) -> Option<Range<usize>> {
        let mut end = 0;
        self.outputs().find_map(|(known, types)| {
            let start = end;
            end += types.count(attrs).unwrap_or(0);
            (known == name).then_some(start..end)
        })
    }

    /// Sets the attributes that describe the inputs, from the inputs' `DataType`s.
    pub fn describe_inputs(self, attrs: &mut Attrs, mut dtypes: &[i32]) -> Result<()> {
        let inputs = self.inputs.split(',').filter(|input| !input.is_empty()).map(Types::parse);
        let (counts, given) = (inputs.clone().map(|types| types.count(attrs)), dtypes.len());
        let counts: Vec<_> = counts.collect();
        let counted = counts.iter().flatten().copied().fold(0, usize::saturating_add);
        let uncounted = counts.iter().filter(|count| count.is_none()).count();
        let share = given.saturating_sub(counted) / uncounted.max(1);
        ensure!(
            counted.saturating_add(share * uncounted) == given,
            "it cannot take {given} inputs"
        );
        for (types, count) in inputs.zip(counts) {
            let own;
            (own, dtypes) = dtypes.split_at(count.unwrap_or(share));
            let dtype = match types {
                Types::One(dtype) => dtype,
                Types::Repeated(count, dtype) => {
                    attrs.set(count, Attr::Int(own.len() as i64));
                    dtype
                }
                Types::List(list) => {
                    attrs.set(list, Attr::List(own.iter().copied().map(Attr::Type).collect()));
                    continue;
                }
            };
            if let (Err(_), Some(&first)) = (dtype.parse::<i32>(), own.first()) {
                attrs.set(dtype, Attr::Type(first));
            }
        }
        Ok(())
    }

    /// For each output, the `name:index` by which a function body reads it, and its `DataType`.
    pub fn describe_outputs(self, attrs: &Attrs) -> Result<Vec<(String, i32)>> {
        let number = |name: &str, attr: Option<&Attr>| match attr {
            Some(Attr::Type(number)) => Ok(*number),
            _ => Err(error!(InvalidArgument, "attribute {name:?} must give a type")),
        };
        let mut outputs = Vec::with_capacity(self.output_count(attrs)?);
        for (name, types) in self.outputs() {
            for index in 0..types.count(attrs).unwrap_or(0) {
                let dtype = match types {
                    Types::List(list) => number(list, attrs.get::<&[Attr]>(list)?.get(index)),
                    Types::One(dtype) | Types::Repeated(_, dtype) => {
                        let (attr, default) = dtype.split_once('=').unwrap_or((dtype, dtype));
                        number(attr, attrs.raw(attr))
                            .or_else(|error| default.parse().or(Err(error)))
                    }
                };
                outputs.push((format!("{name}:{index}"), dtype?));
            }
        }
        Ok(outputs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_line_can_be_found() {
        assert!(LINES.iter().all(|(op, _)| Signature::of(op).is_some()));
    }

    #[test]
    fn ops_that_reach_outside_are_not_listed() {
        for op in ["ReadFile", "WriteFile", "SaveV2", "RestoreV2", "PyFunc", "PrintV2", "_Send"] {
            assert!(Signature::of(op).is_none(), "{op}");
        }
    }

    #[test]
    fn types_follow_from_the_inputs_and_the_defaults() {
        let (float, int32, int64) = (1, 3, 9);
        let mut attrs = Attrs::default();
        let concat = Signature::of("ConcatV2").unwrap();
        concat.describe_inputs(&mut attrs, &[float, float, float, int64]).unwrap();
        assert_eq!(
            (attrs.raw("N"), attrs.raw("Tidx")),
            (Some(&Attr::Int(3)), Some(&Attr::Type(int64)))
        );
        let outputs = Signature::of("Unique").unwrap().describe_outputs(&attrs).unwrap();
        assert_eq!(outputs, [("y:0".to_owned(), float), ("idx:0".to_owned(), int32)]);
        assert!(concat.describe_inputs(&mut attrs, &[float]).is_err());
    }
}
