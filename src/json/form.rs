//! The ways in which a request lays out its inputs, and the reading of each.

use super::examples;
use super::raw::RawJson;
use super::tensor::InputText;
use crate::error::{Error, Result, bail, choices, ensure};
use crate::runtime::{TensorSpec, input_position};
use crate::tensor::{DType, Tensor};

type Inputs = Vec<(String, Tensor)>;

pub enum RequestForm<'a> {
    /// The only input, by itself.
    Bare(RawJson<'a>),
    /// The members of the request itself, each an input.
    Plain(Vec<(&'a str, RawJson<'a>)>),
    /// An object of inputs by name.
    Columns(RawJson<'a>),
    /// An array of objects, each with one row of every input.
    Rows(RawJson<'a>),
    /// An array of objects of features, and an object of the features that all examples share.
    Examples { examples: RawJson<'a>, context: Option<RawJson<'a>> },
}

impl RequestForm<'_> {
    /// Returns the inputs' names, or `None` if the only input has no name.
    pub fn names(self) -> Result<Option<Vec<String>>> {
        let record = match self {
            Self::Bare(_) | Self::Examples { .. } => return Ok(None),
            Self::Plain(members) => {
                return Ok(Some(members.into_iter().map(|(name, _)| name.to_owned()).collect()));
            }
            Self::Columns(columns) => columns,
            Self::Rows(rows) => rows.first().unwrap_or(rows),
        };
        let mut names = Vec::new();
        record.members(|name, _| {
            names.push(name.into_owned());
            Ok(())
        })?;
        Ok(Some(names))
    }

    pub fn read(self, specs: &[TensorSpec]) -> Result<Inputs> {
        let mut table = ColumnSet::new(specs);
        match self {
            Self::Bare(value) if specs.is_empty() && value.is_empty_array() => Ok(Vec::new()),
            Self::Bare(value) => {
                let spec = only(specs, "there is one value without a name", "use a JSON object")?;
                Ok(vec![(spec.name().to_owned(), InputText::Whole(value).read(spec)?)])
            }
            Self::Plain(members) => {
                members.into_iter().try_for_each(|(name, value)| table.add(0, name, value))?;
                table.read(|column| InputText::Whole(column[0]))
            }
            Self::Columns(columns) => {
                columns.members(|name, value| table.add(0, &name, value))?;
                table.read(|column| InputText::Whole(column[0]))
            }
            Self::Rows(rows) => {
                let mut count = 0;
                rows.elements(|row| {
                    let locate = |error: Error| error.about(format_args!("instance {count}"));
                    table.add_row(count, row).map_err(locate)?;
                    count += 1;
                    Ok(())
                })?;
                table.read(|column| InputText::Rows(column))
            }
            Self::Examples { examples, context } => {
                let (fact, advice) = (r#""examples" make one input"#, r#"use "inputs""#);
                let spec = only(specs, fact, advice)?;
                ensure!(
                    spec.dtype().is_none_or(|dtype| dtype == DType::String),
                    r#""examples" are for an input of strings, not {spec}; use "instances""#
                );
                Ok(vec![(spec.name().to_owned(), examples::read(examples, context)?)])
            }
        }
    }
}

fn only<'s>(specs: &'s [TensorSpec], fact: &str, advice: &str) -> Result<&'s TensorSpec> {
    let [spec] = specs else {
        let names = choices(specs.iter().map(TensorSpec::name));
        bail!(InvalidArgument, "{fact}, but the inputs are {names}; {advice}")
    };
    Ok(spec)
}

/// The values that have been given for each input.
struct ColumnSet<'a> {
    specs: &'a [TensorSpec],
    /// One column of values for each spec.
    columns: Vec<Vec<RawJson<'a>>>,
    /// The columns in use, under the request's names and in the request's order.
    given: Vec<(String, usize)>,
}

impl<'a> ColumnSet<'a> {
    fn new(specs: &'a [TensorSpec]) -> Self {
        Self { specs, columns: vec![Vec::new(); specs.len()], given: Vec::new() }
    }

    fn add(&mut self, row: usize, name: &str, value: RawJson<'a>) -> Result<()> {
        let index = input_position(self.specs, name)?;
        let column = &mut self.columns[index];
        ensure!(column.len() <= row, "input {name:?} is given twice");
        ensure!(column.len() == row, "only some of the instances have {name:?}");
        column.push(value);
        if row == 0 {
            self.given.push((name.to_owned(), index));
        }
        Ok(())
    }

    fn add_row(&mut self, row: usize, values: RawJson<'a>) -> Result<()> {
        values.members(|name, value| self.add(row, &name, value))?;
        match self.given.iter().find(|(_, index)| self.columns[*index].len() == row) {
            Some((name, _)) => bail!(InvalidArgument, "only some of the instances have {name:?}"),
            None => Ok(()),
        }
    }

    fn read(self, source: impl for<'s> Fn(&'s [RawJson<'s>]) -> InputText<'s>) -> Result<Inputs> {
        let read = |(name, index): (String, usize)| {
            Ok((name, source(&self.columns[index]).read(&self.specs[index])?))
        };
        self.given.into_iter().map(read).collect()
    }
}
