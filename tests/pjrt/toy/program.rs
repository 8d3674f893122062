//! As much of StableHLO as the toy understands.

use std::collections::HashMap;

type Function = fn(f32, f32) -> f32;

/// Values are known by the numbers in their names.
#[derive(Default)]
pub struct Program {
    parameters: Vec<usize>,
    /// The result and the two operands of each.
    ops: Vec<(Function, Vec<usize>)>,
    pub results: Vec<usize>,
}

impl Program {
    /// The error is an op that it lacks.
    pub fn parse(module: &str) -> Result<Self, String> {
        let mut program = Self::default();
        for line in module.lines() {
            let number =
                |name: &str| name.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok();
            let values = line.split('%').skip(1).filter_map(number).collect();
            match line.split('"').nth(1) {
                None => program.parameters.extend(values),
                Some("stablehlo.add") => program.ops.push((|a, b| a + b, values)),
                Some("stablehlo.multiply") => program.ops.push((|a, b| a * b, values)),
                Some("func.return") => program.results = values,
                Some(other) => return Err(other.to_owned()),
            }
        }
        Ok(program)
    }

    pub fn run(&self, arguments: Vec<Vec<f32>>) -> Vec<Vec<f32>> {
        let mut values: HashMap<_, _> = self.parameters.iter().zip(arguments).collect();
        for (function, names) in &self.ops {
            let pairs = values[&names[1]].iter().zip(&values[&names[2]]);
            values.insert(&names[0], pairs.map(|(&a, &b)| function(a, b)).collect());
        }
        self.results.iter().map(|name| values[name].clone()).collect()
    }
}
