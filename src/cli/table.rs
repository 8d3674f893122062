//! Tables and amounts, for people to read.

use std::time::Duration;

use tensorcast::device::DeviceName;

/// Rows of text under a heading for each column. A heading that starts with `>` marks a column of
/// numbers.
pub struct Table {
    pub title: String,
    pub headings: &'static [&'static str],
    pub rows: Vec<Vec<String>>,
}

impl Table {
    /// Returns an empty string if the table has no rows.
    pub fn to_text(&self) -> String {
        let headings = self.headings.iter().map(|heading| heading.trim_start_matches('>').into());
        let rows = self.rows.iter().map(|row| row.iter().map(|cell| printable(cell)).collect());
        let lines: Vec<Vec<String>> = [headings.collect()].into_iter().chain(rows).collect();
        let width = |column: usize| lines.iter().map(|it| it[column].chars().count()).max();
        let widths: Vec<_> = (0..self.headings.len()).filter_map(width).collect();
        let line = |cells: &Vec<String>| {
            let cells = cells.iter().zip(&widths).zip(self.headings);
            let cells = cells.map(|((cell, &width), heading)| match heading.starts_with('>') {
                true => format!("  {cell:>width$}"),
                false => format!("  {cell:<width$}"),
            });
            format!("{}\n", String::from_iter(cells).trim_end())
        };
        match self.rows.is_empty() {
            true => String::new(),
            false => format!("\n{}\n{}", self.title, String::from_iter(lines.iter().map(line))),
        }
    }
}

/// Escapes control characters, so that a model's text cannot steer the terminal.
pub fn printable(text: &str) -> String {
    let each = |c: char| if c.is_control() { c.escape_debug().to_string() } else { c.into() };
    text.chars().map(each).collect()
}

/// Shortens a text but keeps its end, where the names of nodes differ.
pub fn shortened(text: &str, limit: usize) -> String {
    match text.chars().count().checked_sub(limit) {
        Some(excess @ 1..) => std::iter::once('…').chain(text.chars().skip(excess + 1)).collect(),
        _ => text.to_owned(),
    }
}

/// Returns a device's name, without the task if the device is in this process.
pub fn short_name(name: &DeviceName) -> String {
    let local = name.local_aliases().filter(|_| DeviceName::localhost().matches(name));
    local.map_or_else(|| name.to_string(), |[_, short]| short)
}

/// Formats a value to three digits, in the largest unit that leaves at least 1.
fn scaled(value: f64, step: f64, units: &[&str]) -> String {
    let (mut value, mut unit) = (value, 0);
    while value >= 999.5 && unit + 1 < units.len() {
        (value, unit) = (value / step, unit + 1);
    }
    let is_whole = unit == 0 && value.fract() == 0.0;
    let decimals =
        if is_whole { 0 } else { usize::from(value < 99.95) + usize::from(value < 9.995) };
    format!("{value:.decimals$}{}", units[unit])
}

pub fn time(time: Duration) -> String {
    scaled(time.as_nanos() as f64, 1e3, &[" ns", " µs", " ms", " s"])
}

pub fn bytes(bytes: f64) -> String {
    scaled(bytes.round(), 1024.0, &[" B", " KiB", " MiB", " GiB", " TiB", " PiB"])
}

/// Formats a value with a decimal prefix before a unit such as `FLOP`.
pub fn amount(value: f64, unit: &str) -> String {
    scaled(value, 1e3, &[" ", " k", " M", " G", " T", " P"]) + unit
}

pub fn count(value: f64) -> String {
    if value >= 100.0 || value.fract() == 0.0 {
        format!("{value:.0}")
    } else {
        format!("{value:.2}")
    }
}

pub fn percent(part: Duration, whole: Duration) -> String {
    format!("{:.1}%", 100.0 * part.as_secs_f64() / whole.as_secs_f64().max(1e-12))
}

pub fn microseconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}
