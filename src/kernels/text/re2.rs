//! Compiles RE2's syntax, by rewriting it as the `regex` crate's.
//!
//! Every literal is written by its number, so that nothing has a meaning that RE2 does not give it.

use std::sync::LazyLock;

use regex::bytes::RegexBuilder;
use regex_syntax::hir::{self, ClassUnicode, HirKind};

use super::search::Pattern;
use super::strings::excerpt;
use crate::error::{Result, ensure, error};

const MAX_PATTERN_BYTES: usize = 1 << 16;
const MAX_COMPILED_BYTES: usize = 16 << 20;
const MAX_REPEATS: usize = 1000;
/// RE2 takes the three bytes of a surrogate for a character.
const SURROGATE: &str = r"\xed[\xa0-\xbf][\x80-\xbf]";
/// A class with all that is beyond ASCII also matches these encodings that are too long or too high.
const LAX: &str = r"(?:\xe0[\x80-\x9f]|(?:\xf0[\x80-\x8f]|\xf4[\x90-\xbf])[\x80-\xbf])[\x80-\xbf]";

/// A version of Unicode, as the characters that came after it. They have no category or script.
pub type Unicode = LazyLock<ClassUnicode>;

/// The version in TensorFlow's RE2.
pub static UNICODE: Unicode = LazyLock::new(|| later_than("15.1"));

pub fn later_than(version: &str) -> ClassUnicode {
    members(&format!(r"\P{{Age={version}}}")).unwrap_or_else(ClassUnicode::empty)
}

/// The members of a class in the syntax of the `regex` crate, if it is valid and has several.
fn members(class: &str) -> Option<ClassUnicode> {
    match regex_syntax::parse(class).ok()?.into_kind() {
        HirKind::Class(hir::Class::Unicode(members)) => Some(members),
        _ => None,
    }
}

/// With `whole`, the expression matches only an entire string.
pub fn compile(pattern: &[u8], whole: bool) -> Result<Pattern> {
    compile_for(&UNICODE, pattern, whole)
}

pub fn compile_for(unicode: &Unicode, pattern: &[u8], whole: bool) -> Result<Pattern> {
    ensure!(pattern.len() <= MAX_PATTERN_BYTES, "the pattern is over {MAX_PATTERN_BYTES} bytes");
    let invalid = |why| error!(InvalidArgument, "the pattern {} {why}", excerpt(pattern));
    let body = str::from_utf8(pattern).ok().and_then(|rest| Reader { rest, unicode }.expression());
    let body = body.ok_or_else(|| invalid("is not valid"))?;
    let source = if whole { format!(r"\A(?:{body})\z") } else { body };
    let regex = RegexBuilder::new(&source).size_limit(MAX_COMPILED_BYTES).build();
    Pattern::new(regex.map_err(|error| match error {
        regex::Error::CompiledTooBig(_) => invalid("is too large"),
        _ => invalid("is not valid"),
    })?)
}

fn literal(symbol: char) -> String {
    format!(r"\x{{{:x}}}", u32::from(symbol))
}

/// A set of characters. The `regex` crate's classes cannot hold surrogates.
struct Class {
    source: String,
    has_surrogates: bool,
}

impl Class {
    /// An expression for the bytes that RE2 matches with the class.
    fn expression(&self) -> String {
        let Self { source, has_surrogates } = self;
        let missing = || regex_syntax::parse(&format!(r"[^{source}\x00-\x7f]")).ok();
        match has_surrogates {
            true if missing().is_some_and(|hir| hir.properties().minimum_len().is_none()) => {
                format!("(?:{source}|(?-u:{SURROGATE}|{LAX}))")
            }
            true => format!("(?:{source}|(?-u:{SURROGATE}))"),
            false => source.clone(),
        }
    }
}

/// A parser of RE2's syntax. Its methods return `None` for bad syntax, unless they say otherwise.
struct Reader<'a> {
    rest: &'a str,
    unicode: &'a Unicode,
}

impl<'a> Reader<'a> {
    fn next(&mut self) -> Option<char> {
        let symbol = self.rest.chars().next()?;
        self.take(symbol.len_utf8()).map(|_| symbol)
    }

    fn take(&mut self, len: usize) -> Option<&'a str> {
        let taken;
        (taken, self.rest) = self.rest.split_at_checked(len)?;
        Some(taken)
    }

    fn eat(&mut self, prefix: &str) -> bool {
        self.rest.starts_with(prefix) && self.take(prefix.len()).is_some()
    }

    fn until(&mut self, end: &str) -> Option<&'a str> {
        let taken;
        (taken, self.rest) = self.rest.split_once(end)?;
        Some(taken)
    }

    fn expression(mut self) -> Option<String> {
        let (mut out, mut depth, mut repeated) = (String::new(), 0usize, false);
        while !self.rest.is_empty() {
            if let Some(operator) = self.repetition() {
                let mut counts = operator.split(['{', ',', '}']).filter_map(|n| n.parse().ok());
                if repeated || counts.any(|count: usize| count > MAX_REPEATS) {
                    return None;
                }
                out += operator;
                out += if self.eat("?") { "?" } else { "" };
                repeated = true;
                continue;
            }
            repeated = false;
            if let Some(class) = self.named_class() {
                out += &class.expression();
                continue;
            }
            out += &match self.next()? {
                '\\' => self.escape()?,
                '[' => self.class()?.expression(),
                '.' => format!("(?:.|(?-u:{SURROGATE}|{LAX}))"),
                '(' => {
                    let opening = self.group()?;
                    depth += usize::from(!opening.ends_with(')'));
                    opening
                }
                ')' => {
                    depth = depth.checked_sub(1)?;
                    ")".into()
                }
                symbol @ ('|' | '^' | '$') => symbol.into(),
                symbol => literal(symbol),
            };
        }
        (depth == 0).then_some(out)
    }

    /// A repetition operator, if one is next. Any other brace is a literal.
    fn repetition(&mut self) -> Option<&'a str> {
        if self.rest.starts_with(['*', '+', '?']) {
            return self.take(1);
        }
        let inside = self.rest.strip_prefix('{')?;
        let (counts, after) = inside.split_at(inside.find(|c| !matches!(c, '0'..='9' | ','))?);
        let is_count = |text: &str| text.parse::<u32>().is_ok_and(|n| n.to_string() == text);
        let (least, most) = counts.split_once(',').unwrap_or((counts, ""));
        let valid =
            after.starts_with('}') && is_count(least) && (most.is_empty() || is_count(most));
        valid.then(|| self.take(counts.len() + 2))?
    }

    fn group(&mut self) -> Option<String> {
        if self.eat("?P<") || self.eat("?<") {
            let name = self.until(">")?;
            let valid = !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '_');
            return valid.then(|| "(".into());
        }
        if !self.eat("?") {
            return Some("(".into());
        }
        let flags = self.take(self.rest.find(|c| !"imsU-".contains(c))?)?;
        let end = self.next().filter(|end| matches!(end, ':' | ')'))?;
        Some(format!("(?{flags}{end}"))
    }

    /// A class such as `\d` or `\p{Greek}`, if one is next. The Perl classes are ASCII in RE2.
    fn named_class(&mut self) -> Option<Class> {
        let mut after = Self { rest: self.rest.strip_prefix('\\')?, ..*self };
        let letter = after.next()?;
        let (mut negated, mut has_surrogates) = (letter.is_ascii_uppercase(), false);
        let members = match letter.to_ascii_lowercase() {
            'd' => "0-9".into(),
            's' => r"\t\n\f\r ".into(),
            'w' => "0-9A-Za-z_".into(),
            'p' => {
                let name = if after.eat("{") { after.until("}")? } else { after.take(1)? };
                negated ^= name.starts_with('^');
                let name = name.strip_prefix('^').unwrap_or(name);
                has_surrogates = matches!(name, "Any" | "C" | "Cs");
                self.property(name)?
            }
            _ => return None,
        };
        *self = after;
        let source = format!("[{}{members}]", if negated { "^" } else { "" });
        Some(Class { source, has_surrogates: has_surrogates != negated })
    }

    /// The members of a category or a script.
    fn property(&self, name: &str) -> Option<String> {
        let class = match name {
            "Any" => return Some(r"\p{Any}".into()),
            "Cs" => return Some(r"\P{Any}".into()),
            // RE2 leaves out the code points that are not assigned.
            "C" => r"[\p{Cc}\p{Cf}\p{Co}]".into(),
            // Unicode 16 moved this mark from one category to the other.
            "Mn" => r"[\p{Mn}\x{1171e}]".into(),
            "Mc" => r"[\p{Mc}--\x{1171e}]".into(),
            _ if !name.chars().all(|c| c.is_ascii_alphabetic() || c == '_') => return None,
            _ => format!(r"\p{{{name}}}"),
        };
        let Some(mut later) = members(&class) else { return Some(class) };
        later.intersect(self.unicode);
        let runs = later.iter().map(|run| literal(run.start()) + "-" + &literal(run.end()));
        Some(format!(r"[{class}--[\P{{Any}}{}]]", String::from_iter(runs)))
    }

    /// Translates what follows a backslash outside brackets.
    fn escape(&mut self) -> Option<String> {
        let special =
            [("A", r"\A"), ("z", r"\z"), ("b", r"(?-u:\b)"), ("B", r"(?-u:\B)"), ("C", "(?s-u:.)")];
        if let Some((_, meaning)) = special.into_iter().find(|(letter, _)| self.eat(letter)) {
            return Some(meaning.into());
        }
        if self.eat("Q") {
            let quoted = self.until(r"\E").or_else(|| self.take(self.rest.len()))?;
            return Some(quoted.chars().map(literal).collect());
        }
        self.escaped_symbol().map(literal)
    }

    fn escaped_symbol(&mut self) -> Option<char> {
        let number = |digits, radix| char::from_u32(u32::from_str_radix(digits, radix).ok()?);
        let octal =
            self.rest.bytes().take(3).take_while(|byte| matches!(byte, b'0'..=b'7')).count();
        // A single digit other than 0 would be a backreference.
        if octal > 1 || self.rest.starts_with('0') {
            return number(self.take(octal)?, 8);
        }
        Some(match self.next()? {
            'x' => number(if self.eat("{") { self.until("}")? } else { self.take(2)? }, 16)?,
            'a' => '\x07',
            'f' => '\x0c',
            'n' => '\n',
            'r' => '\r',
            't' => '\t',
            'v' => '\x0b',
            symbol if symbol.is_ascii() && !symbol.is_ascii_alphanumeric() => symbol,
            _ => return None,
        })
    }

    /// Translates what follows an opening bracket.
    fn class(&mut self) -> Option<Class> {
        const POSIX: &str =
            "alnum alpha ascii blank cntrl digit graph lower print punct space upper word xdigit";
        let (negated, mut has_surrogates) = (self.eat("^"), false);
        let mut out = String::from(if negated { "[^" } else { "[" });
        loop {
            if self.rest.starts_with("[:") && self.rest[2..].contains(":]") {
                let name = self.take(2).and_then(|_| self.until(":]"))?;
                POSIX.split(' ').find(|&known| known == name.strip_prefix('^').unwrap_or(name))?;
                out += &format!("[:{name}:]");
                has_surrogates |= name.starts_with('^');
            } else if let Some(class) = self.named_class() {
                out += &class.source;
                has_surrogates |= class.has_surrogates;
            } else {
                let first = self.member()?;
                out += &literal(first);
                if !self.rest.starts_with("-]") && self.eat("-") {
                    let last = self.member()?;
                    out = out + "-" + &literal(last);
                    has_surrogates |= first < '\u{e000}' && last >= '\u{e000}';
                }
            }
            if self.eat("]") {
                return Some(Class {
                    source: out + "]",
                    has_surrogates: has_surrogates != negated,
                });
            }
        }
    }

    fn member(&mut self) -> Option<char> {
        if self.eat("\\") { self.escaped_symbol() } else { self.next() }
    }
}
