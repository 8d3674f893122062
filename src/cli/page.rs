//! A plan as one HTML page, with no script and nothing to fetch.

use std::collections::HashMap;
use std::time::Duration;

use tensorcast::plan::{Plan, PlannedOp};

use crate::plan::{end_name, summary, tables};
use crate::table::{self, Table, shortened};

/// A browser is slow to draw more ops than this.
const MAX_OPS: usize = 5000;
const TABLE_ROWS: usize = 15;

/// Escapes text for HTML. All text from a model or a cluster file must go through this function.
fn escaped(text: &str) -> String {
    let text = table::printable(text).replace('&', "&amp;").replace('"', "&quot;");
    text.replace('<', "&lt;").replace('>', "&gt;").replace('\'', "&#39;")
}

pub fn render(model: &str, plan: &Plan) -> String {
    let answer =
        |(name, text): (&str, String)| format!("<dt>{name}</dt><dd>{}</dd>\n", escaped(&text));
    let answers = String::from_iter(summary(plan).into_iter().map(answer));
    let mut tables = tables(plan, TABLE_ROWS).into_iter().map(|table| as_html(&table));
    let (devices, others) = (tables.next().unwrap_or_default(), String::from_iter(tables));
    let cut = |which: &str| match plan.ops.len() {
        count if count > MAX_OPS => {
            format!(" Only the {which} {MAX_OPS} of {count} ops are drawn.")
        }
        _ => String::new(),
    };
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Plan for {model}</title>
<style>{style}</style>
<h1>Plan for {model}</h1>
<dl>{answers}</dl>
{devices}
<h2>Timeline</h2>
<p>One call. Arrows are transfers, and red marks the critical path. An op in a loop is drawn once, for all its iterations. Point at anything for its details.{}</p>
<div class="scroll">{}</div>
<h2>Partitioned graph</h2>
<p>The ops after fusion, in a column for each device. Arrows cross between devices.{}</p>
<div class="scroll graph">{}</div>
{others}</html>
"#,
        cut("longest"),
        timeline(plan),
        cut("first"),
        graph(plan),
        model = escaped(model),
        style = include_str!("page.css"),
    )
}

fn as_html(table: &Table) -> String {
    let row = |tag: &str, cells: &mut dyn Iterator<Item = &str>| {
        let cell = |(cell, heading): (&str, &&str)| {
            let class = if heading.starts_with('>') { r#" class="number""# } else { "" };
            format!("<{tag}{class}>{}</{tag}>", escaped(cell))
        };
        format!("<tr>{}</tr>\n", String::from_iter(cells.zip(table.headings).map(cell)))
    };
    if table.rows.is_empty() {
        return String::new();
    }
    let head = row("th", &mut table.headings.iter().map(|heading| heading.trim_start_matches('>')));
    let body = table.rows.iter().map(|cells| row("td", &mut cells.iter().map(String::as_str)));
    let (title, body) = (escaped(&table.title), String::from_iter(body));
    format!("<h2>{title}</h2>\n<div class=\"scroll\"><table>\n{head}{body}</table></div>\n")
}

/// The scope of a node, without the scopes that TensorFlow's own functions add to a layer's.
fn layer(name: &str) -> &str {
    let is_inner = |part: &str| {
        let stem = part.trim_end_matches(|it: char| it.is_ascii_digit() || it == '_');
        matches!(stem, "Tensordot" | "einsum" | "batchnorm" | "moments" | "Gelu" | "XlaCallModule")
    };
    let mut scope = name.rsplit_once('/').map_or("", |(scope, _)| scope);
    while is_inner(scope.rsplit('/').next().unwrap_or_default()) {
        scope = scope.rsplit_once('/').map_or("", |(outer, _)| outer);
    }
    if scope.is_empty() { name } else { scope }
}

/// Draws an op's box, with its layer and its op as far as there is room, and the details in a tooltip.
/// The colour depends on the op.
fn draw(op: &PlannedOp, [x, y, width, height]: [f64; 4]) -> String {
    /// The advance of the labels' monospaced font.
    const CHARACTER: f64 = 6.1;
    let family = op.op.split('+').next().unwrap_or_default();
    let hue = family.bytes().fold(0, |hue, byte| (hue * 31 + usize::from(byte)) % 359);
    let details = [
        op.name.clone(),
        format!("{} → {}", op.op, op.result),
        format!("{} from {}", table::time(op.duration), table::time(op.start)),
        format!("{}, {} moved", table::amount(op.operations, "FLOP"), table::bytes(op.bytes_moved)),
        format!("runs: {}", table::count(op.runs)),
    ];
    let details = details.map(|line| escaped(&line)).join("\n");
    let room = ((width - 8.0) / CHARACTER) as usize;
    let ops: String = match op.op.chars().count() {
        count if count <= room => op.op.clone(),
        _ => op.op.chars().take(room.saturating_sub(1)).chain(['…']).collect(),
    };
    let place = format!(r#"x="{x:.2}" y="{y}" width="{width:.2}" height="{height}""#);
    // An inner drawing clips its text, whatever the font.
    let labels = (room >= 6).then(|| {
        let layer = text(4.0, height / 2.0 - 3.0, "start", &shortened(layer(&op.name), room));
        format!("<svg {place}>{layer}{}</svg>", text(4.0, height / 2.0 + 10.0, "start", &ops))
    });
    format!(
        "<g class=\"op\"><title>{details}</title><rect {place} fill=\"hsl({hue} 60% 72%)\"/>{}</g>\n",
        labels.unwrap_or_default()
    )
}

fn text(x: f64, y: f64, anchor: &str, text: &str) -> String {
    match text {
        "" => String::new(),
        _ => format!(r#"<text x="{x:.1}" y="{y}" text-anchor="{anchor}">{}</text>"#, escaped(text)),
    }
}

fn rectangle(class: &str, [x, y, width, height]: [f64; 4]) -> String {
    format!(
        "<rect class=\"{class}\" x=\"{x:.2}\" y=\"{y}\" width=\"{width:.2}\" height=\"{height}\"/>\n"
    )
}

fn timeline(plan: &Plan) -> String {
    const WIDTH: f64 = 1100.0;
    const ROW: f64 = 46.0;
    let has_caller = plan.transfers.iter().any(|it| it.from.is_none() || it.to.is_none());
    let rows: Vec<_> =
        has_caller.then_some(None).into_iter().chain((0..plan.devices.len()).map(Some)).collect();
    let names = Vec::from_iter(rows.iter().map(|&row| shortened(&end_name(plan, row), 44)));
    let left = 12.0 + 6.2 * names.iter().map(|name| name.chars().count()).max().unwrap_or(0) as f64;
    let (span, total) = (WIDTH - left - 25.0, plan.latency.as_secs_f64().max(1e-9));
    let x = |time: Duration| left + span * time.as_secs_f64() / total;
    let y = |device: Option<usize>| {
        24.0 + ROW * device.map_or(0, |it| it + usize::from(has_caller)) as f64
    };
    let height = 24.0 + ROW * rows.len() as f64;

    let mut svg = format!(
        "<svg class=\"timeline\" viewBox=\"0 0 {WIDTH} {height}\" role=\"img\" aria-label=\"Timeline\">\
         <marker id=\"arrow\" viewBox=\"0 0 6 6\" refX=\"6\" refY=\"3\" markerWidth=\"5\" \
         markerHeight=\"5\" orient=\"auto\"><path d=\"M0 0L6 3L0 6z\"/></marker>\n"
    );
    let power = 10f64.powf((total / 4.0).log10().floor());
    let step =
        [5.0, 2.0].map(|it| it * power).into_iter().find(|it| total / it >= 4.0).unwrap_or(power);
    let ticks = (0..).map(|tick| f64::from(tick) * step).take_while(|&tick| tick <= total);
    for tick in ticks.filter_map(|tick| Duration::try_from_secs_f64(tick).ok()) {
        svg += &format!("<path class=\"tick\" d=\"M{:.1} 16V{height}\"/>", x(tick));
        svg += &text(x(tick), 11.0, "middle", &table::time(tick));
    }
    for (&row, name) in rows.iter().zip(&names) {
        svg += &(rectangle("lane", [left, y(row), span, 28.0])
            + &text(left - 8.0, y(row) + 18.0, "end", name));
    }
    let mut ops = Vec::from_iter(&plan.ops);
    ops.sort_by_key(|op| std::cmp::Reverse(op.duration));
    for op in ops.into_iter().take(MAX_OPS) {
        let (x, y, width) = (x(op.start), y(Some(op.device)), x(op.duration) - left);
        svg += &draw(op, [x, y, width, 28.0]);
        if op.is_critical {
            svg += &rectangle("critical", [x, y + 29.0, width, 3.0]);
        }
    }
    for transfer in plan.transfers.iter().take(MAX_OPS) {
        let (from, to) = (y(transfer.from), y(transfer.to));
        let (from, to) = if from < to { (from + 20.0, to + 2.0) } else { (from + 8.0, to + 26.0) };
        svg += &format!(
            "<path class=\"transfer\" d=\"M{:.1} {from}L{:.1} {to}\"><title>{}\n{} in {}</title></path>\n",
            x(transfer.start),
            x(transfer.start.saturating_add(transfer.duration)),
            escaped(&transfer.name),
            table::bytes(transfer.bytes as f64 * transfer.count),
            table::time(transfer.duration),
        );
    }
    svg + "</svg>"
}

/// Draws the graph. Each op is one level below the lowest of its inputs, or lower if that level is
/// crowded.
fn graph(plan: &Plan) -> String {
    const BOX: [f64; 2] = [166.0, 32.0];
    const CELL: [f64; 2] = [178.0, 46.0];
    let ops = &plan.ops[..plan.ops.len().min(MAX_OPS)];
    let used = (0..plan.devices.len()).filter(|&device| ops.iter().any(|op| op.device == device));
    let columns = (6 / used.count().max(1)).max(2);
    let (mut cells, mut taken) = (Vec::<(usize, usize)>::new(), HashMap::new());
    let mut widths = vec![0; plan.devices.len()];
    for op in ops {
        let lowest = op.inputs.iter().map(|&input| (cells[input], ops[input].device)).max();
        let mut level = lowest.map_or(0, |((level, _), _)| level + 1);
        // An op stays under its input if it can, so that a chain is a straight line.
        let under = lowest.filter(|(_, device)| *device == op.device).map(|((_, place), _)| place);
        let place = loop {
            let row: &mut Vec<usize> = taken.entry((op.device, level)).or_default();
            match under.into_iter().chain(0..columns).find(|place| !row.contains(place)) {
                Some(place) => break *row.push_mut(place),
                None => level += 1,
            }
        };
        widths[op.device] = widths[op.device].max(place + 1);
        cells.push((level, place));
    }
    let height =
        34.0 + CELL[1] * cells.iter().map(|(level, _)| level + 1).max().unwrap_or(0) as f64;
    let (mut svg, mut lefts, mut right) = (String::new(), Vec::new(), 0.0);
    for (device, &count) in widths.iter().enumerate() {
        lefts.push(right);
        if count > 0 {
            let (name, width) = (end_name(plan, Some(device)), CELL[0] * count as f64);
            svg += &rectangle("lane", [right, 0.0, width, height]);
            svg += &text(right + 6.0, 17.0, "start", &shortened(&name, 28 * count));
            right += width + 12.0;
        }
    }
    let corner = |index: usize| {
        let (level, place) = cells[index];
        (lefts[ops[index].device] + 6.0 + CELL[0] * place as f64, 30.0 + CELL[1] * level as f64)
    };
    for (index, op) in ops.iter().enumerate() {
        for &input in &op.inputs {
            let class = if ops[input].device == op.device { "edge" } else { "transfer" };
            let ((x0, y0), (x1, y1)) = (corner(input), corner(index));
            let (x0, y0, x1) = (x0 + BOX[0] / 2.0, y0 + BOX[1], x1 + BOX[0] / 2.0);
            // An edge that skips levels of one column goes around the boxes there.
            let detour = if x0 == x1 && y1 - y0 > CELL[1] { BOX[0] * 0.72 } else { 0.0 };
            let (first, second) = ((x0 + detour, y0 + 12.0), (x1 + detour, y1 - 12.0));
            svg += &format!(
                "<path class=\"{class}\" d=\"M{x0} {y0}C{} {} {} {} {x1} {y1}\"/>\n",
                first.0, first.1, second.0, second.1
            );
        }
    }
    for (index, op) in ops.iter().enumerate() {
        let (x, y) = corner(index);
        svg += &draw(op, [x, y, BOX[0], BOX[1]]);
    }
    format!(
        "<svg width=\"{right}\" height=\"{height}\" role=\"img\" aria-label=\"Graph\">\n{svg}</svg>"
    )
}
