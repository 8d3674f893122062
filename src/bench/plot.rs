//! Latency against rate, as SVG.

use std::time::Duration;

use super::Report;

const LEFT: f64 = 72.0;
const RIGHT: f64 = 616.0;
const TOP: f64 = 56.0;
const BOTTOM: f64 = 340.0;
const GRID: &str = r##"stroke="#ddd""##;
const MARK: &str = r##"stroke="#555" stroke-dasharray="5 4""##;

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    let plain = |letter| match letter {
        '&' => "&amp;".to_owned(),
        '<' => "&lt;".to_owned(),
        '>' => "&gt;".to_owned(),
        '\0'..' ' | '\u{fffe}' | '\u{ffff}' => " ".to_owned(),
        other => other.to_string(),
    };
    let words = String::from_iter(words.chars().map(plain));
    format!("<text x=\"{x:.1}\" y=\"{y:.1}\" text-anchor=\"{anchor}\">{words}</text>\n")
}

fn line([x1, x2]: [f64; 2], [y1, y2]: [f64; 2], style: &str) -> String {
    format!("<path d=\"M{x1:.1} {y1:.1}L{x2:.1} {y2:.1}\" {style}/>\n")
}

/// Renders the plot, with latency on a logarithmic scale.
pub fn render(title: &str, reports: &[Report], target: Duration, best: Option<f64>) -> String {
    let rate = |report: &Report| report.rate().unwrap_or_default();
    let answered = || reports.iter().filter(|report| report.calls() > 0);
    let power = |time: Duration| (time.as_nanos().clamp(1, 10u128.pow(18)) as f64).log10();
    let times = answered().flat_map(|it| [it.latency(0.5), it.latency(0.99)]).chain([target]);
    let lowest = times.clone().min().map_or(0.0, power).floor();
    let highest = times.max().map_or(0.0, power).ceil().max(lowest + 1.0);
    let y = |power: f64| BOTTOM - (power - lowest) / (highest - lowest) * (BOTTOM - TOP);

    let fastest = reports.iter().map(rate).fold(1.0, f64::max);
    let unit = 10f64.powf((fastest / 8.0).log10().floor());
    let step = [1.0, 2.0, 5.0, 10.0].map(|it| it * unit).into_iter().find(|it| fastest / it <= 8.0);
    let step = step.unwrap_or(fastest);
    let ticks = (fastest / step).ceil();
    let x = |rate: f64| LEFT + rate / (ticks * step) * (RIGHT - LEFT);

    let mut svg = String::from(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 640 392\" width=\"640\" \
         font-family=\"sans-serif\" font-size=\"12\" fill=\"#222\">\n\
         <rect width=\"640\" height=\"392\" fill=\"#fff\"/>\n",
    );
    svg += &text(LEFT, 22.0, "start", title);
    for power in lowest as u32..=highest as u32 {
        let (at, time) = (y(power.into()), Duration::from_nanos(10u64.pow(power)));
        svg += &line([LEFT, RIGHT], [at; 2], GRID);
        svg += &text(LEFT - 8.0, at + 4.0, "end", &format!("{time:?}"));
    }
    for rate in (0..=ticks as u32).map(|tick| f64::from(tick) * step) {
        svg += &line([x(rate); 2], [TOP, BOTTOM], GRID);
        svg += &text(x(rate), BOTTOM + 18.0, "middle", &(rate as f32).to_string());
    }
    svg += &text(LEFT.midpoint(RIGHT), BOTTOM + 40.0, "middle", "calls offered each second");
    svg += &line([LEFT, RIGHT], [y(power(target)); 2], MARK);
    svg += &text(LEFT + 6.0, y(power(target)) + 14.0, "start", &format!("target {target:?}"));
    if let Some(rate) = best {
        svg += &line([x(rate); 2], [TOP, BOTTOM], MARK);
        svg += &text(x(rate) - 6.0, BOTTOM - 8.0, "end", &format!("{rate:.0} a second"));
    }
    for (name, quantile, colour, key) in
        [("median", 0.5, "#0072b2", LEFT), ("99th percentile", 0.99, "#d55e00", LEFT + 90.0)]
    {
        let style = format!("fill=\"none\" stroke=\"{colour}\" stroke-width=\"2\"");
        svg += &line([key, key + 18.0], [40.0; 2], &style);
        svg += &text(key + 24.0, 44.0, "start", name);
        let points = || answered().map(|it| (x(rate(it)), y(power(it.latency(quantile)))));
        let path = String::from_iter(points().map(|(x, y)| format!("{x:.1},{y:.1} ")));
        svg += &format!("<polyline points=\"{path}\" {style}/>\n");
        svg.extend(points().map(|(x, y)| {
            format!("<circle cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"3\" fill=\"{colour}\"/>\n")
        }));
    }
    svg + "</svg>\n"
}
