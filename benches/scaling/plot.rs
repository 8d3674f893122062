//! The curves as SVG: a column for each function, with throughput above p99, on logarithmic scales.

use crate::{Curve, Point};

const PANEL: [f64; 2] = [300.0, 220.0];
/// The room around a panel's axes: left, top, right and bottom.
const MARGINS: [f64; 4] = [62.0, 28.0, 14.0, 40.0];
const LEGEND_HEIGHT: f64 = 28.0;
const COLOURS: [&str; 7] =
    ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000"];

struct Measure {
    name: &'static str,
    of: fn(&Point) -> f64,
    label: fn(f64) -> String,
}

const MEASURES: [Measure; 2] = [
    Measure { name: "calls a second", of: |it| it.calls_per_second, label: |it| format!("{it}") },
    Measure {
        name: "p99",
        of: |it| it.p99.as_nanos() as f64,
        label: |it| format!("{:?}", std::time::Duration::from_nanos(it as u64)),
    },
];

fn text([x, y]: [f64; 2], anchor: &str, words: &str) -> String {
    format!("<text x='{x:.1}' y='{y:.1}' text-anchor='{anchor}'>{words}</text>\n")
}

fn path(points: impl IntoIterator<Item = [f64; 2]>, colour: &str, width: f64) -> String {
    let points = String::from_iter(points.into_iter().map(|[x, y]| format!("{x:.1},{y:.1} ")));
    format!("<polyline points='{points}' fill='none' stroke='{colour}' stroke-width='{width}'/>\n")
}

fn panel(callers: &[usize], curves: &[Curve], measure: &Measure) -> String {
    let [left, top, right, bottom] =
        [MARGINS[0], MARGINS[1], PANEL[0] - MARGINS[2], PANEL[1] - MARGINS[3]];
    let powers = || curves.iter().flat_map(|it| &it.points).map(|it| (measure.of)(it).log10());
    let lowest = powers().fold(f64::MAX, f64::min).floor();
    let highest = powers().fold(lowest + 1.0, f64::max).ceil();
    let x = |at: usize| left + (right - left) * at as f64 / (callers.len() - 1) as f64;
    let y = |power: f64| bottom - (bottom - top) * (power - lowest) / (highest - lowest);

    let title = format!("{}: {}", curves[0].function, measure.name);
    let mut svg = text([left, top - 10.0], "start", &title);
    for power in (lowest as i32..=highest as i32).map(f64::from) {
        svg += &path([[left, y(power)], [right, y(power)]], "#ddd", 1.0);
        svg += &text([left - 6.0, y(power) + 4.0], "end", &(measure.label)(10f64.powf(power)));
    }
    for (at, count) in callers.iter().enumerate() {
        svg += &text([x(at), bottom + 16.0], "middle", &count.to_string());
    }
    svg += &text([left.midpoint(right), bottom + 32.0], "middle", "callers");
    for (curve, colour) in curves.iter().zip(COLOURS.iter().cycle()) {
        let points = curve.points.iter().enumerate();
        svg += &path(points.map(|(at, it)| [x(at), y((measure.of)(it).log10())]), colour, 2.0);
    }
    svg
}

pub(crate) fn render(callers: &[usize], curves: &[Curve]) -> String {
    let columns = Vec::from_iter(curves.chunk_by(|a, b| a.function == b.function));
    let (width, height) = (PANEL[0] * columns.len() as f64, LEGEND_HEIGHT + 2.0 * PANEL[1]);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {height}' width='{width}' \
         font-family='sans-serif' font-size='11' fill='#222'>\n\
         <rect width='{width}' height='{height}' fill='#fff'/>\n"
    );
    let lines = columns.first().into_iter().copied().flatten().zip(COLOURS.iter().cycle());
    for (at, (curve, colour)) in lines.enumerate() {
        let (x, plural) = (MARGINS[0] + 90.0 * at as f64, if curve.threads > 1 { "s" } else { "" });
        svg += &path([[x, 14.0], [x + 18.0, 14.0]], colour, 2.0);
        svg += &text([x + 24.0, 18.0], "start", &format!("{} core{plural}", curve.threads));
    }
    for (column, curves) in columns.iter().enumerate() {
        for (row, measure) in MEASURES.iter().enumerate() {
            let (x, y) = (PANEL[0] * column as f64, LEGEND_HEIGHT + PANEL[1] * row as f64);
            let panel = panel(callers, curves, measure);
            svg += &format!("<g transform='translate({x} {y})'>\n{panel}</g>\n");
        }
    }
    svg + "</svg>\n"
}
