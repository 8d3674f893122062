//! Tables from text files, which must be among the model's assets.

use std::io::{BufRead, BufReader, Read};

use super::cells::Cell;
use super::table::Table;
use crate::error::{Error, Result, bail, ensure, error};
use crate::files::Assets;
use crate::graph::Node;
use crate::kernels::base::{Context, Setup};
use crate::tensor::{DType, Tensor};

const LINE_NUMBER: i64 = -1;
const WHOLE_LINE: i64 = -2;
const MAX_LINE: usize = 16 << 20;

pub struct Vocabulary {
    /// An opaque tensor that holds the [`Assets`].
    assets: Tensor,
    /// Where the key and the value are in a line.
    columns: [i64; 2],
    lines: Option<usize>,
    delimiter: u8,
    first_number: i64,
}

impl Vocabulary {
    pub fn new(setup: &Setup) -> Result<Self> {
        let Ok(assets) = setup.get::<&Tensor>(Node::ASSETS) else {
            bail!(Unimplemented, "only a loaded model can read files")
        };
        let columns: [i64; 2] = [setup.get("key_index")?, setup.get("value_index")?];
        ensure!(
            columns.iter().all(|&column| column >= WHOLE_LINE),
            "there are no columns {columns:?}"
        );
        let &[delimiter] = setup.get_or("delimiter", "\t")?.as_bytes() else {
            bail!(InvalidArgument, "the delimiter must be one byte")
        };
        let lines = usize::try_from(setup.get_or("vocab_size", -1i64)?).ok();
        Ok(Self {
            assets: assets.clone(),
            columns,
            lines,
            delimiter,
            first_number: setup.get_or("offset", 0)?,
        })
    }

    pub fn read_into(&self, table: &mut Table, name: &Tensor, cx: &Context) -> Result<()> {
        let [name] = name.as_slice::<Vec<u8>>()? else {
            bail!(InvalidArgument, "expected one file name")
        };
        ensure!(!table.is_mutable, "only a HashTable can be filled from a file");
        let assets = self.assets.opaque::<Assets>();
        let file = assets.ok_or_else(|| error!(Internal, "the node has no assets"))?.get(name)?;
        // Even a small file may be slow to arrive.
        cx.may_block()?;
        cx.spend(file.len as usize)?;
        file.read_at(0, file.len, |reader| self.read_lines(BufReader::new(reader), table, cx))
    }

    fn read_lines(&self, mut reader: impl BufRead, table: &mut Table, cx: &Context) -> Result<()> {
        let (mut line, mut count) = (Vec::new(), 0);
        while Some(count) != self.lines {
            line.clear();
            (&mut reader)
                .take(MAX_LINE as u64)
                .read_until(b'\n', &mut line)
                .map_err(Error::from_io)?;
            ensure!(line.len() < MAX_LINE, "line {} is longer than the limit of 16 MiB", count + 1);
            line.retain(|&byte| byte != b'\r');
            if line.is_empty() {
                break;
            }
            self.add(line.strip_suffix(b"\n").unwrap_or(&line), count, table, cx)
                .map_err(|error| error.within(format_args!("line {}", count + 1)))?;
            count += 1;
        }
        ensure!(count > 0 || self.lines == Some(0), "the file is empty; export the model again");
        let expected = self.lines.unwrap_or(count);
        ensure!(count == expected, "it has {count} lines, but the model expects {expected}");
        Ok(())
    }

    fn add(&self, line: &[u8], number: usize, table: &mut Table, cx: &Context) -> Result<()> {
        ensure!(!line.is_empty(), "it is empty");
        let cell = |column: i64, dtype: DType| match column {
            LINE_NUMBER => {
                ensure!(dtype == DType::I64, "a line number is int64, not {dtype}");
                Ok(Cell::from_slice(&self.first_number.wrapping_add(number as i64).to_le_bytes()))
            }
            WHOLE_LINE => parse(line, dtype),
            _ => {
                let field = line.split(|&byte| byte == self.delimiter).nth(column as usize);
                parse(
                    field.ok_or_else(|| error!(InvalidArgument, "it has no column {column}"))?,
                    dtype,
                )
            }
        };
        let (key, value) =
            (cell(self.columns[0], table.key_dtype)?, cell(self.columns[1], table.value_dtype)?);
        table.insert_cells(&key, &[&value], &|bytes| cx.reserve(bytes))
    }
}

fn parse(field: &[u8], dtype: DType) -> Result<Cell> {
    let text = str::from_utf8(field).unwrap_or_default().trim_ascii();
    let cell = match dtype {
        DType::String => Some(field.into()),
        DType::I32 => text.parse().ok().map(|value: i32| Cell::from_slice(&value.to_le_bytes())),
        DType::I64 => text.parse().ok().map(|value: i64| Cell::from_slice(&value.to_le_bytes())),
        DType::F32 => text.parse().ok().map(|value: f32| Cell::from_slice(&value.to_le_bytes())),
        DType::F64 => text.parse().ok().map(|value: f64| Cell::from_slice(&value.to_le_bytes())),
        _ => None,
    };
    cell.ok_or_else(|| {
        error!(
            InvalidArgument,
            "\"{:.40}\" is not a value of dtype {dtype}",
            field.escape_ascii().to_string()
        )
    })
}
