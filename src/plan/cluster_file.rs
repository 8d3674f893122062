//! The cluster file. Every mistake in it is reported with its line, and with what would be right.

use std::collections::HashSet;
use std::fmt::Display;
use std::time::Duration;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::cluster::{full_name, pattern};
use super::quantity::Unit;
use super::{Cluster, DeviceProperties, Link};
use crate::device::DeviceName;
use crate::error::{Error, Result, choices, ensure, error};

const DEVICE_KEYS: &[&str] = &[
    "name",
    "type",
    "vendor",
    "model",
    "cores",
    "frequency",
    "memory",
    "bandwidth",
    "flops",
    "cache",
    "cache_bandwidth",
    "op_overhead",
    "launch_overhead",
    "processor",
];
const LINK_KEYS: &[&str] = &["between", "latency", "bandwidth"];

type Item<'a> = Spanned<DeValue<'a>>;

pub fn parse(text: &str) -> Result<Cluster> {
    let text = text.trim_start_matches('\u{feff}');
    let root = DeTable::parse(text).map_err(|error| {
        let at = error.span().map_or(0, |span| span.start);
        // Text that was copied from a page may have curly quotes, or spaces that are not plain.
        let start = text.get(..at).and_then(|before| before.rfind('\n')).map_or(0, |end| end + 1);
        let hint =
            match text[start..].lines().next().and_then(|it| it.chars().find(|c| !c.is_ascii())) {
                Some(odd) => {
                    format!("the line has U+{:04X}, which may need retyping", u32::from(odd))
                }
                None => "write key = \"value\", with text and units in quotes".to_owned(),
            };
        mistake(text, at, format_args!("{}; {hint}", error.message().trim_end()))
    })?;
    let root = TomlTable { text, start: 0, entries: root.get_ref() }.only(&["device", "link"])?;
    let (mut cluster, mut names) = (Cluster::new(), HashSet::new());
    for table in root.tables("device", DEVICE_KEYS)? {
        let (name, properties) = table.device()?;
        if !names.insert(full_name(name)?) {
            return Err(table.wrong("name", format_args!("there is a device {name:?} already")));
        }
        cluster = cluster.device(name, properties);
    }
    ensure!(!names.is_empty(), "it has no devices; begin each with a line [[device]]");
    // Callers are on the host CPU, whether or not the file lists that device.
    names.insert(DeviceName::localhost().host_cpu());
    for table in root.tables("link", LINK_KEYS)? {
        let ([one, other], link) = (table.ends(&cluster, &names)?, table.link()?);
        cluster = cluster.link(one, other, link);
    }
    Ok(cluster)
}

fn mistake(text: &str, offset: usize, what: impl Display) -> Error {
    let line = text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1;
    error!(InvalidArgument, "line {line}: {what}")
}

#[derive(Clone, Copy)]
struct TomlTable<'a> {
    text: &'a str,
    start: usize,
    entries: &'a DeTable<'a>,
}

impl<'a> TomlTable<'a> {
    fn only(self, keys: &[&str]) -> Result<Self> {
        let unknown = self.entries.keys().filter(|key| !keys.contains(&key.get_ref().as_ref()));
        unknown.min_by_key(|key| key.span().start).map_or(Ok(self), |key| {
            let what = format!("unknown key {:?}; the keys are {}", key.get_ref(), choices(keys));
            Err(mistake(self.text, key.span().start, what))
        })
    }

    fn get(&self, key: &str) -> Option<&'a Item<'a>> {
        self.entries.get(key)
    }

    /// Returns an error at a key's line, or at the table's line if the key is missing.
    fn wrong(&self, key: &str, what: impl Display) -> Error {
        mistake(self.text, self.get(key).map_or(self.start, |item| item.span().start), what)
    }

    /// Reads an optional value. `help` shows the user how to write the value.
    fn read<T>(
        &self,
        key: &str,
        help: &str,
        convert: impl FnOnce(&'a DeValue<'a>) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(item) = self.get(key) else { return Ok(None) };
        convert(item.get_ref()).map(Some).ok_or_else(|| {
            let written = self.text[item.span()].lines().next().unwrap_or_default();
            let written: String = written.chars().filter(|c| !c.is_control()).take(60).collect();
            self.wrong(key, format_args!("{key} cannot be {written}; write it like {help}"))
        })
    }

    fn tables(&self, key: &str, keys: &[&str]) -> Result<Vec<Self>> {
        let table = |item: &'a Item<'a>| {
            let entries = item.get_ref().as_table()?;
            Some(Self { text: self.text, start: item.span().start, entries })
        };
        let list = |value: &'a DeValue<'a>| value.as_array()?.iter().map(table).collect();
        let tables: Option<Vec<_>> = self.read(key, &format!("[[{key}]], once for each"), list)?;
        tables.into_iter().flatten().map(|table| table.only(keys)).collect()
    }

    fn text(&self, key: &str) -> Result<Option<&'a str>> {
        self.read(key, "\"text\", in quotes", DeValue::as_str)
    }

    fn amount(&self, key: &str, unit: Unit) -> Result<Option<f64>> {
        let range = if unit == Unit::Seconds { 0.0..=1e6 } else { 1.0..=1e19 };
        let convert = |value: &DeValue| unit.parse(value.as_str()?).filter(|x| range.contains(x));
        self.read(key, unit.help(), convert)
    }

    fn bytes(&self, key: &str, unit: Unit) -> Result<Option<u64>> {
        Ok(self.amount(key, unit)?.map(|bytes| bytes.round() as u64))
    }

    fn time(&self, key: &str) -> Result<Option<Duration>> {
        Ok(self.amount(key, Unit::Seconds)?.map(Duration::from_secs_f64))
    }

    fn device(&self) -> Result<(&'a str, DeviceProperties)> {
        let missing = || self.wrong("name", "this device needs a name, such as name = \"GPU:0\"");
        let name = self.text("name")?.ok_or_else(missing)?.trim();
        let full = full_name(name).map_err(|error| self.wrong("name", error.message()))?;
        let device_type = full.device_type().unwrap_or_default();
        // A device with a miscased type would not be the one that nodes and callers mean.
        if let Some(meant) = ["CPU", "GPU"].iter().find(|it| it.eq_ignore_ascii_case(device_type))
            && *meant != device_type
        {
            return Err(self.wrong("name", format_args!("write the type in {name:?} as {meant}")));
        }
        let help = format!("{device_type:?}, as in the name, or leave it out");
        self.read("type", &help, |value| value.as_str().filter(|given| *given == device_type))?;
        let count = |value: &DeValue| {
            let written = value.as_integer().map(|number| (number.as_str(), number.radix()));
            let (digits, radix) = written.or(value.as_str().map(|text| (text.trim(), 10)))?;
            u32::from_str_radix(digits, radix).ok().filter(|&count| count > 0)
        };
        let owned = |key| Ok(self.text(key)?.map(str::to_owned));
        let properties = DeviceProperties {
            vendor: owned("vendor")?,
            model: owned("model")?,
            cores: self.read("cores", "8, a whole number from 1 up", count)?,
            frequency: self.amount("frequency", Unit::Hertz)?,
            memory: self.bytes("memory", Unit::Bytes)?,
            bandwidth: self.amount("bandwidth", Unit::BytesPerSecond)?,
            flops: self.amount("flops", Unit::Flops)?,
            cache: self.bytes("cache", Unit::Bytes)?,
            cache_bandwidth: self.amount("cache_bandwidth", Unit::BytesPerSecond)?,
            op_overhead: self.time("op_overhead")?,
            launch_overhead: self.time("launch_overhead")?,
            processor: owned("processor")?,
            ..DeviceProperties::new(device_type)
        };
        Ok((name, properties))
    }

    fn ends(&self, cluster: &Cluster, names: &HashSet<DeviceName>) -> Result<[&'a str; 2]> {
        const HELP: &str = r#"["CPU:0", "/device:GPU:*"]"#;
        let pair = |value: &'a DeValue<'a>| match &value.as_array()?[..] {
            [one, other] => {
                Some([one.get_ref().as_str()?.trim(), other.get_ref().as_str()?.trim()])
            }
            _ => None,
        };
        let missing = || self.wrong("between", format_args!("this link needs between = {HELP}"));
        let ends = self.read("between", HELP, pair)?.ok_or_else(missing)?;
        for end in ends {
            if !pattern(end).is_ok_and(|pattern| names.iter().any(|name| pattern.matches(name))) {
                let known = choices(cluster.devices().map(|(name, _)| name));
                let what = format!(
                    "{end:?} matches no device; the devices are {known}, and a pattern is like \
                     \"/device:GPU:*\" or \"/job:worker\""
                );
                return Err(self.wrong("between", what));
            }
        }
        Ok(ends)
    }

    fn link(&self) -> Result<Link> {
        let latency = self.time("latency")?.unwrap_or_default();
        Ok(Link { latency, bytes_per_second: self.bytes("bandwidth", Unit::BytesPerSecond)? })
    }
}
