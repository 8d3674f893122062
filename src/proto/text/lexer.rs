//! The tokens of protobuf's text format.

use std::fmt;

use crate::error::{Result, bail, error};

#[derive(PartialEq)]
pub enum Token<'a> {
    /// A name or a number.
    Word(&'a str),
    /// Quoted strings, with neighbours joined and escapes resolved.
    Text(Vec<u8>),
    Mark(u8),
    End,
}

impl fmt::Display for Token<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Word(word) => write!(f, "{word:?}"),
            Self::Text(_) => f.write_str("a string"),
            Self::Mark(mark) => write!(f, "'{}'", mark.escape_ascii()),
            Self::End => f.write_str("the end of the file"),
        }
    }
}

pub struct Lexer<'a> {
    text: &'a [u8],
    rest: &'a [u8],
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a [u8]) -> Self {
        Self { text, rest: text }
    }

    pub fn line(&self) -> usize {
        1 + self.text[..self.text.len() - self.rest.len()]
            .iter()
            .filter(|&&byte| byte == b'\n')
            .count()
    }

    /// Takes at most `limit` bytes that pass `test`. Only ASCII is returned as text.
    fn take(&mut self, limit: usize, test: impl Fn(u8) -> bool) -> &'a str {
        let len = self.rest.iter().take(limit).take_while(|&&byte| test(byte)).count();
        let (taken, rest) = self.rest.split_at(len);
        self.rest = rest;
        str::from_utf8(taken).unwrap_or_default()
    }

    /// The next byte after any space and comments.
    fn peek(&mut self) -> Option<u8> {
        loop {
            self.rest = self.rest.trim_ascii_start();
            match self.rest.first() {
                Some(b'#') => self.take(usize::MAX, |byte| !matches!(byte, b'\n' | b'\r')),
                next => return next.copied(),
            };
        }
    }

    /// Passes over `mark` if it is next.
    pub fn skip(&mut self, mark: u8) -> bool {
        self.peek() == Some(mark) && self.rest.split_off_first().is_some()
    }

    pub fn until(&mut self, mark: u8) -> Result<&'a str> {
        let text = self.take(usize::MAX, |byte| byte != mark);
        self.byte().map(|_| text)
    }

    fn byte(&mut self) -> Result<u8> {
        self.rest
            .split_off_first()
            .copied()
            .ok_or_else(|| error!(DataLoss, "the file is truncated"))
    }

    pub fn next(&mut self) -> Result<Token<'a>> {
        let in_word = |byte: u8| byte.is_ascii_alphanumeric() || b"_.+-".contains(&byte);
        Ok(match self.peek() {
            None => Token::End,
            Some(b'"' | b'\'') => {
                let mut bytes = Vec::new();
                while let Some(b'"' | b'\'') = self.peek() {
                    self.string(&mut bytes)?;
                }
                Token::Text(bytes)
            }
            Some(byte) if in_word(byte) => Token::Word(self.take(usize::MAX, in_word)),
            Some(_) => Token::Mark(self.byte()?),
        })
    }

    fn string(&mut self, bytes: &mut Vec<u8>) -> Result<()> {
        let quote = self.byte()?;
        loop {
            if self.rest.first() == Some(&b'\n') {
                bail!(InvalidArgument, "a string is not closed");
            }
            match self.byte()? {
                b'\\' => self.escape(bytes)?,
                byte if byte == quote => return Ok(()),
                byte => bytes.push(byte),
            }
        }
    }

    fn number(&mut self, radix: u32, digits: usize) -> Option<u32> {
        u32::from_str_radix(self.take(digits, |byte| char::from(byte).is_digit(radix)), radix).ok()
    }

    fn escape(&mut self, bytes: &mut Vec<u8>) -> Result<()> {
        const SIMPLE: [&[u8; 11]; 2] = [b"abfnrtv\\'\"?", b"\x07\x08\x0c\n\r\t\x0b\\'\"?"];
        let value = match self.number(8, 3) {
            Some(octal) => Some(octal),
            None => match self.byte()? {
                b'x' | b'X' => self.number(16, 2),
                unicode @ (b'u' | b'U') => match self
                    .number(16, if unicode == b'u' { 4 } else { 8 })
                    .and_then(char::from_u32)
                {
                    Some(point) => {
                        bytes.extend(point.to_string().bytes());
                        return Ok(());
                    }
                    None => None,
                },
                letter => SIMPLE[0]
                    .iter()
                    .position(|&known| known == letter)
                    .map(|at| SIMPLE[1][at].into()),
            },
        };
        let byte = value.and_then(|value| u8::try_from(value).ok());
        bytes.push(byte.ok_or_else(|| error!(InvalidArgument, "a string has an invalid escape"))?);
        Ok(())
    }
}
