//! Numbers with units, as people write them: `16 GiB`, `900 GB/s`, `19.5 TFLOPS`, `10 µs`.

#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    Bytes,
    BytesPerSecond,
    Flops,
    Hertz,
    Seconds,
}

impl Unit {
    /// Returns an example of a value, and the other units that the value could have.
    pub fn help(self) -> &'static str {
        match self {
            Self::Bytes => r#""16 GiB", in B, kB, MB, GB, TB, KiB, MiB, GiB or TiB"#,
            Self::BytesPerSecond => {
                r#""900 GB/s", in B/s, kB/s, MB/s, GB/s, TB/s, MiB/s, GiB/s, Mbit/s or Gbit/s"#
            }
            Self::Flops => r#""19.5 TFLOP/s", in FLOP/s, MFLOP/s, GFLOP/s, TFLOP/s or PFLOP/s"#,
            Self::Hertz => r#""2.5 GHz", in Hz, kHz, MHz or GHz"#,
            Self::Seconds => r#""10 us", in ns, us, ms or s"#,
        }
    }

    /// Parses a quantity into base units: bytes, hertz, seconds and so on. The result is finite and
    /// not negative.
    pub fn parse(self, text: &str) -> Option<f64> {
        let text = text.trim();
        let is_numeric =
            |c: char| c.is_ascii_digit() || matches!(c, '.' | '_' | 'e' | 'E' | '+' | '-');
        let (number, unit) = text.split_at(text.find(|c| !is_numeric(c))?);
        let unit: String = unit.split_whitespace().collect();
        let value = number.replace('_', "").parse::<f64>().ok()? * self.scale(&unit)?;
        (value.is_finite() && value >= 0.0).then_some(value)
    }

    fn scale(self, unit: &str) -> Option<f64> {
        let lower = unit.to_lowercase();
        let rate = ["/s", "/sec", "ps"].iter().find_map(|per| lower.strip_suffix(per));
        match self {
            Self::Bytes => prefix(lower.strip_suffix('b')?),
            Self::BytesPerSecond => match (rate?.strip_suffix("bit"), rate?.strip_suffix('b')) {
                (Some(multiple), _) => Some(prefix(multiple)? / 8.0),
                (_, multiple) if unit.contains('B') => prefix(multiple?),
                // `Gb/s` and `gbps` are bits, but `gb/s` could be either.
                _ if unit == lower && !unit.ends_with("ps") => None,
                (_, multiple) => Some(prefix(multiple?)? / 8.0),
            },
            Self::Flops => prefix(
                ["flop/s", "flops/s", "flops"].iter().find_map(|end| lower.strip_suffix(end))?,
            ),
            Self::Hertz => prefix(lower.strip_suffix("hz")?),
            Self::Seconds => match lower.as_str() {
                "ns" => Some(1e-9),
                "us" | "\u{b5}s" | "\u{3bc}s" => Some(1e-6),
                "ms" => Some(1e-3),
                "s" => Some(1.0),
                _ => None,
            },
        }
    }
}

fn prefix(text: &str) -> Option<f64> {
    let (letter, base) = match text.strip_suffix('i') {
        Some("") => return None,
        Some(letter) => (letter, 1024f64),
        None => (text, 1000f64),
    };
    let power = ["", "k", "m", "g", "t", "p"].iter().position(|known| *known == letter)?;
    Some(base.powi(power as i32))
}
