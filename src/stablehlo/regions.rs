//! Decodes ops and their regions, and gives each value its place in the module.

use std::collections::HashMap;
use std::sync::Arc;

use super::container::{OpName, excerpt, section, since};
use super::cursor::{Cursor, damaged, entry};
use super::ir::{Attr, Attrs, Function, Module, Op, Region, ValueId};
use super::limits::{MAX_OPS, MAX_REGION_DEPTH};
use super::opset;
use super::reader::{Nesting, Reader};
use crate::error::{Result, ensure};

/// The bits that say which parts an op has.
mod has {
    pub const ATTRIBUTES: u8 = 0x01;
    pub const RESULTS: u8 = 0x02;
    pub const OPERANDS: u8 = 0x04;
    pub const SUCCESSORS: u8 = 0x08;
    pub const REGIONS: u8 = 0x10;
    pub const USE_LIST_ORDERS: u8 = 0x20;
    pub const PROPERTIES: u8 = 0x40;
}

/// The file is a block that holds the module, whose block holds the functions.
const LEVELS_ABOVE_FUNCTIONS: usize = 2;

/// What the ops with one name have in common.
struct OpKind {
    name: Arc<str>,
    /// The names of the properties in order, if the op is VHLO's.
    properties: Option<Vec<Arc<str>>>,
}

/// The values of one region. The file numbers them after all those of the regions around it.
#[derive(Default)]
struct Scope {
    first: usize,
    end: usize,
    defined: Vec<ValueId>,
}

struct OpReader<'a> {
    reader: Reader<'a>,
    module: Module,
    kinds: HashMap<usize, Arc<OpKind>>,
    /// The attributes of each combination of a name, a dictionary and properties.
    attrs: HashMap<(usize, Option<usize>, Option<usize>), Attrs>,
    /// The regions whose values the current one may use, from the outermost.
    scopes: Vec<Scope>,
    depth: usize,
    op_count: usize,
}

pub fn read_module(reader: Reader) -> Result<Module> {
    let mut cursor = reader.container.ops;
    let (module, kinds, attrs) = Default::default();
    let scopes = vec![Scope::default()];
    let mut reader = OpReader { reader, module, kinds, attrs, scopes, depth: 1, op_count: 0 };
    let body = match <[Op; 1]>::try_from(reader.block(&mut cursor)?.ops) {
        Ok([mut op]) if &*op.name == "builtin.module" => op.regions.pop(),
        _ => None,
    };
    for op in body.ok_or_else(|| damaged("it holds no module"))?.ops {
        ensure!(
            &*op.name != "func.func",
            Unimplemented,
            "the module is not a portable artifact of StableHLO; export it again with JAX 0.4.7 \
             or later"
        );
        if &*op.name == "func" {
            reader.add_function(op)?;
        }
    }
    Ok(reader.module)
}

impl OpReader<'_> {
    fn add_function(&mut self, mut op: Op) -> Result<()> {
        // A function with no body is only declared.
        let Some(body) = op.regions.pop() else { return Ok(()) };
        let name = op.attrs.text("sym_name").map_err(|_| damaged("a function has no name"))?;
        let listed = match op.attrs.get("arg_attrs") {
            Some(Attr::Array(listed)) => &listed[..],
            _ => &[],
        };
        self.reader.count::<Attrs>(listed.len())?;
        let attrs = |attr: &Attr| match attr {
            Attr::Dictionary(attrs) => attrs.clone(),
            _ => Attrs::default(),
        };
        let function = Function { body, argument_attrs: listed.iter().map(attrs).collect() };
        match self.module.functions.insert(name.to_owned(), function) {
            Some(_) => {
                Err(damaged(format!("two functions are named {}", excerpt(name.as_bytes()))))
            }
            None => Ok(()),
        }
    }

    fn version(&self) -> u64 {
        self.reader.container.version
    }

    /// Reads a region, unless it has no block.
    fn region(&mut self, cursor: &mut Cursor) -> Result<Option<Region>> {
        let blocks = cursor.index()?;
        if blocks == 0 {
            return Ok(None);
        }
        ensure!(blocks == 1, Unimplemented, "a region of the module has more than one block");
        ensure!(
            self.depth < MAX_REGION_DEPTH + LEVELS_ABOVE_FUNCTIONS,
            ResourceExhausted,
            "the StableHLO module nests regions deeper than the limit of {MAX_REGION_DEPTH}"
        );
        let first = self.scopes.last().map_or(0, |scope| scope.end);
        self.scopes.push(Scope { first, end: first + cursor.count()?, defined: Vec::new() });
        self.depth += 1;
        let mut region = self.block(cursor)?;
        if self.depth > LEVELS_ABOVE_FUNCTIONS {
            let is_return = |op: &Op| op.name.rsplit('.').next() == Some("return");
            let last = region.ops.pop().filter(|op| is_return(op) && op.results.is_empty());
            region.results = last.ok_or_else(|| damaged("a region has no return"))?.operands;
        }
        self.depth -= 1;
        self.scopes.pop();
        Ok(Some(region))
    }

    fn block(&mut self, cursor: &mut Cursor) -> Result<Region> {
        let (op_count, has_arguments) = cursor.flagged()?;
        let mut region = Region::default();
        if has_arguments {
            for _ in 0..cursor.count()? {
                let (ty, has_location) = match self.version() {
                    since::OPTIONAL_LOCATIONS.. => cursor.flagged()?,
                    _ => (cursor.index()?, true),
                };
                if has_location {
                    cursor.varint()?;
                }
                region.arguments.push(self.new_value(ty)?);
            }
            self.define(&region.arguments)?;
            if self.version() >= since::USE_LIST_ORDERS && cursor.byte()? != 0 {
                skip_use_list_orders(cursor, region.arguments.len())?;
            }
        }
        for _ in 0..op_count {
            region.ops.push(self.op(cursor)?);
        }
        Ok(region)
    }

    fn op(&mut self, cursor: &mut Cursor) -> Result<Op> {
        self.op_count += 1;
        ensure!(
            self.op_count <= MAX_OPS,
            ResourceExhausted,
            "the StableHLO module has more than the limit of {MAX_OPS} ops"
        );
        self.reader.count::<Op>(1)?;
        let (name, parts, _location) = (cursor.index()?, cursor.byte()?, cursor.varint()?);
        let kind = self.kind(name)?;
        let has = |part: u8| parts & part != 0;
        let dictionary = has(has::ATTRIBUTES).then(|| cursor.index()).transpose()?;
        let properties = has(has::PROPERTIES).then(|| cursor.index()).transpose()?;
        let attrs = match self.attrs.get(&(name, dictionary, properties)) {
            Some(attrs) => attrs.clone(),
            None => {
                let attrs = self.op_attrs(&kind, dictionary, properties)?;
                self.attrs.insert((name, dictionary, properties), attrs.clone());
                attrs
            }
        };

        let count = if has(has::RESULTS) { cursor.count()? } else { 0 };
        let results = (0..count).map(|_| self.new_value(cursor.index()?));
        let results = results.collect::<Result<Vec<_>>>()?;
        let count = if has(has::OPERANDS) { cursor.count()? } else { 0 };
        let operands =
            (0..self.reader.count::<ValueId>(count)?).map(|_| self.value(cursor.index()?));
        let operands = operands.collect::<Result<_>>()?;
        ensure!(!has(has::SUCCESSORS), Unimplemented, "{} jumps to another block", kind.name);
        if has(has::USE_LIST_ORDERS) {
            skip_use_list_orders(cursor, results.len())?;
        }
        let regions = if has(has::REGIONS) { self.regions(cursor)? } else { Vec::new() };
        // The results are defined last, so that the op's own regions cannot use them.
        self.define(&results)?;
        Ok(Op { name: kind.name.clone(), operands, results, attrs, regions })
    }

    fn regions(&mut self, cursor: &mut Cursor) -> Result<Vec<Region>> {
        let (count, is_isolated) = cursor.flagged()?;
        let mut contents;
        let cursor = if is_isolated && self.version() >= since::REGION_SECTIONS {
            let id;
            (id, contents) = cursor.section()?;
            if id != section::OPS {
                return Err(damaged("a region is in the wrong kind of section"));
            }
            &mut contents
        } else {
            cursor
        };
        let outer = is_isolated.then(|| std::mem::take(&mut self.scopes));
        let mut regions = Vec::new();
        for _ in 0..self.reader.count::<Region>(count)? {
            regions.extend(self.region(cursor)?);
        }
        if regions.len() != count && !regions.is_empty() {
            return Err(damaged("a region is empty"));
        }
        if let Some(outer) = outer {
            self.scopes = outer;
        }
        Ok(regions)
    }

    fn kind(&mut self, index: usize) -> Result<Arc<OpKind>> {
        if let Some(kind) = self.kinds.get(&index) {
            return Ok(kind.clone());
        }
        let container = self.reader.container;
        let OpName { dialect, name } = entry(&container.op_names, index)?;
        let (dialect, name) = (excerpt(dialect), excerpt(name));
        let kind = if dialect == "vhlo" {
            let unknown = || container.too_new(format_args!("the op {name}"));
            let (name, properties) = opset::find(&name).ok_or_else(unknown)?;
            let properties = properties.into_iter().map(Arc::from).collect();
            OpKind { name: name.into(), properties: Some(properties) }
        } else {
            OpKind { name: format!("{dialect}.{name}").into(), properties: None }
        };
        Ok(self.kinds.entry(index).or_insert(Arc::new(kind)).clone())
    }

    /// Joins an op's properties and its dictionary. Older bytecode has only the dictionary.
    fn op_attrs(
        &mut self,
        kind: &OpKind,
        dictionary: Option<usize>,
        properties: Option<usize>,
    ) -> Result<Attrs> {
        let mut attrs = Vec::new();
        if let (Some(names), Some(index)) = (&kind.properties, properties) {
            let mut cursor = *entry(&self.reader.container.properties, index)?;
            for name in names {
                let attr = self.reader.attribute(cursor.index()?, &mut Nesting::default())?;
                attrs.push((name.clone(), attr));
            }
            if !cursor.is_empty() {
                let what = format_args!("a further attribute of {}", kind.name);
                return Err(self.reader.container.too_new(what));
            }
        }
        if let Some(index) = dictionary {
            let Attr::Dictionary(more) = self.reader.attribute(index, &mut Nesting::default())?
            else {
                return Err(damaged("an op's attributes are not a dictionary"));
            };
            for (name, attr) in more.0.iter() {
                attrs.push((name.clone(), self.reader.counted(attr.clone())?));
            }
        }
        Ok(Attrs(attrs.into()))
    }

    fn new_value(&mut self, ty: usize) -> Result<ValueId> {
        // A value is in the module's types, in its scope, and in its op or block.
        self.reader.count::<[ValueId; 3]>(1)?;
        self.module.types.push(self.reader.ty(ty, &mut Nesting::default())?.ty);
        Ok(self.module.types.len() - 1)
    }

    fn define(&mut self, values: &[ValueId]) -> Result<()> {
        let is_in_function = self.depth > LEVELS_ABOVE_FUNCTIONS;
        match self.scopes.last_mut() {
            _ if values.is_empty() => {}
            Some(Scope { first, end, defined })
                if is_in_function && *first + defined.len() + values.len() <= *end =>
            {
                defined.extend(values);
            }
            _ => return Err(damaged("a region has more values than it may")),
        }
        Ok(())
    }

    fn value(&self, number: usize) -> Result<ValueId> {
        let scope = self.scopes.iter().rfind(|scope| scope.first <= number);
        let value = scope.and_then(|scope| scope.defined.get(number - scope.first));
        value.copied().ok_or_else(|| damaged("a value is used before it is defined"))
    }
}

/// Skips the order in which MLIR lists the uses of each of some values.
fn skip_use_list_orders(cursor: &mut Cursor, values: usize) -> Result<()> {
    for _ in 0..if values > 1 { cursor.count()? } else { 1 } {
        if values > 1 {
            cursor.varint()?;
        }
        for _ in 0..cursor.flagged()?.0 {
            cursor.varint()?;
        }
    }
    Ok(())
}
