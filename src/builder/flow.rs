//! Loops and branches. Their bodies may use any value from around them.

use std::collections::BTreeMap;

use super::function::{Body, capture_name};
use super::op::StateOrder;
use super::value::{Source, Value, Values};
use super::{Attribute, FunctionBuilder};
use crate::proto::{AttrList, NameAttrList};
use crate::tensor::DType;

impl FunctionBuilder {
    /// Runs one of two branches.
    pub fn cond<V: Values>(
        &mut self,
        condition: Value<bool>,
        then: impl FnOnce(&mut Self) -> V,
        otherwise: impl FnOnce(&mut Self) -> V,
    ) -> V {
        let (results, then) = self.write_body(then);
        let (_, otherwise) = self.write_body(otherwise);
        let source = self.add_flow("If", vec![(condition.0, DType::Bool)], vec![then, otherwise]);
        outputs_like(&results, source)
    }

    /// Runs the one of `count` branches that `index` selects, or the last branch if `index` is out
    /// of range. `branch` is called with each number in turn, and at least once.
    pub fn switch<V: Values>(
        &mut self,
        index: Value<i32>,
        count: usize,
        mut branch: impl FnMut(&mut Self, usize) -> V,
    ) -> V {
        let (results, first) = self.write_body(|f| branch(f, 0));
        let rest = (1..count).map(|number| self.write_body(|f| branch(f, number)).1);
        let bodies = [first].into_iter().chain(rest).collect();
        outputs_like(&results, self.add_flow("Case", vec![(index.0, DType::I32)], bodies))
    }

    /// Replaces the values by what `body` makes of them, for as long as `condition` holds.
    pub fn while_loop<V: Values>(
        &mut self,
        initial: V,
        condition: impl FnOnce(&mut Self, V) -> Value<bool>,
        body: impl FnOnce(&mut Self, V) -> V,
    ) -> V {
        let inputs = initial.sources();
        let parameters = |f: &mut Self| {
            let mut dtypes = inputs.iter().map(|&(_, dtype)| dtype);
            initial.replace(&mut || {
                let dtype = dtypes.next().expect("there is one for each value");
                f.parameter(format!("carried.{}", f.nodes.len()), dtype)
            })
        };
        let (_, condition) = self.write_body(|f| {
            let values = parameters(f);
            condition(f, values)
        });
        let (_, body) = self.write_body(|f| {
            let values = parameters(f);
            body(f, values)
        });
        outputs_like(&initial, self.add_flow("While", inputs, vec![condition, body]))
    }

    fn write_body<V: Values>(&mut self, write: impl FnOnce(&mut Self) -> V) -> (V, Body) {
        self.bodies_begun += 1;
        self.bodies.push(Body::named(format!("{}.{}", self.definition.name, self.bodies_begun)));
        let results = write(self);
        for (index, (source, dtype)) in results.sources().into_iter().enumerate() {
            let value = self.input_name(source, dtype);
            self.body().give(&format!("result.{index}"), value, dtype);
        }
        (results, self.bodies.pop().expect("it was pushed above"))
    }

    fn add_flow(
        &mut self,
        op: &str,
        mut inputs: Vec<(Source, DType)>,
        mut bodies: Vec<Body>,
    ) -> Source {
        let captures: BTreeMap<_, _> =
            bodies.iter().flat_map(|body| body.captures.clone()).collect();
        for (&source, &dtype) in &captures {
            let name = capture_name(source);
            bodies.iter_mut().for_each(|body| body.take(&name, dtype));
            if op == "While" {
                bodies[1].give(&name, name.clone(), dtype);
            }
        }
        inputs.extend(captures);
        let order = match () {
            _ if bodies.iter().any(|body| body.last_write.is_some()) => StateOrder::Write,
            _ if bodies.iter().any(|body| !body.reads_since.is_empty()) => StateOrder::Read,
            _ => StateOrder::Free,
        };
        let functions = self.keep(bodies);
        let function = |index: usize| Attribute::function(functions[index].clone());
        // The stateless form is never used, since an op inside may have effects that only the
        // runtime knows of.
        let mut node = self.node(op, inputs).attr("_lower_using_switch_merge", true);
        node.order = order;
        let node = match op {
            "While" => node.attr("cond", function(0)).attr("body", function(1)),
            "If" => node.attr("then_branch", function(0)).attr("else_branch", function(1)),
            _ => node.attr(
                "branches",
                Attribute::list(AttrList { func: functions, ..AttrList::default() }),
            ),
        };
        node.finish().0
    }

    /// Turns bodies into functions, which are passed the attributes that have been declared.
    fn keep(&mut self, bodies: Vec<Body>) -> Vec<NameAttrList> {
        let declared = self.bodies[0].signature.attr.iter();
        let passed = declared.map(|attr| (attr.name.clone(), Attribute::placeholder(&attr.name)));
        let attr = Attribute::encode(passed.collect()).unwrap_or_default();
        let names = bodies
            .iter()
            .map(|body| NameAttrList { name: body.signature.name.clone(), attr: attr.clone() })
            .collect();
        self.definition.functions.extend(bodies.into_iter().map(Body::finish));
        names
    }
}

fn outputs_like<V: Values>(values: &V, node: Source) -> V {
    let mut count = 0;
    values.replace(&mut || {
        count += 1;
        Source { output: count - 1, ..node }
    })
}
