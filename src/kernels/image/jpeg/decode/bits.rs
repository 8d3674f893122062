//! Reading Huffman-coded data. Past its end, all bits are zero.

use super::codebook::{Codebook, Entry, LOOKAHEAD};
use super::source::{Fault, Source};

pub trait Bits {
    fn symbol(&mut self, book: &Codebook) -> Result<Entry, Fault>;

    /// Takes from 1 to 15 bits.
    fn take(&mut self, count: u8) -> Result<u32, Fault>;

    /// A symbol, and the value of the amplitude after it.
    #[inline(always)]
    fn coefficient(&mut self, book: &Codebook) -> Result<(Entry, i16), Fault> {
        let entry = self.symbol(book)?;
        Ok((entry, if entry.size == 0 { 0 } else { extend(self.take(entry.size)?, entry.size) }))
    }
}

/// The value of the lowest `size` bits, of which a leading zero means a negative one.
#[inline(always)]
fn extend(bits: u32, size: u8) -> i16 {
    let mask = (1 << (size % 16)) - 1;
    let bits = bits & mask;
    std::hint::select_unpredictable(bits > mask / 2, bits, bits.wrapping_sub(mask)) as i16
}

/// The bits that have been fetched and not yet used, from the top down.
#[derive(Clone, Copy, Default)]
pub struct Window {
    bits: u64,
    count: u32,
}

impl Window {
    #[inline(always)]
    fn take(&mut self, count: u8) -> u32 {
        let taken = self.bits.wrapping_shr(u32::from(count).wrapping_neg());
        self.bits = self.bits.wrapping_shl(count.into());
        self.count -= u32::from(count);
        taken as u32
    }
}

/// A position in data that is wholly in memory.
#[derive(Clone, Copy, Default)]
pub struct Cursor {
    window: Window,
    fetched: usize,
}

/// Reads data that a marker ends. Its window always holds enough for a look-up, so that fetching
/// and looking up need not wait for each other.
pub struct Buffered<'a> {
    /// The data has no stuffed bytes, and ends with `PADDING`.
    pub data: &'a [u8],
    pub cursor: Cursor,
}

impl Buffered<'_> {
    pub const PADDING: [u8; 8] = [0; 8];

    pub fn start(data: &[u8]) -> Cursor {
        let mut reader = Buffered { data, cursor: Cursor::default() };
        reader.fetch();
        reader.cursor
    }

    #[inline(always)]
    pub fn is_overrun(&self) -> bool {
        let Cursor { window, fetched } = self.cursor;
        8 * (fetched + Self::PADDING.len()) > 8 * self.data.len() + window.count as usize
    }

    #[inline(always)]
    fn fetch(&mut self) {
        let Cursor { window, fetched } = &mut self.cursor;
        if let Some(bytes) = self.data.get(*fetched..*fetched + 8).and_then(<[u8]>::first_chunk) {
            window.bits |= u64::from_be_bytes(*bytes) >> window.count;
        }
        *fetched += (63 - window.count as usize) / 8;
        window.count |= 56;
    }

    #[inline(always)]
    fn peek(&mut self, book: &Codebook) -> Entry {
        let short = book.short(self.cursor.window.bits);
        self.fetch();
        short.unwrap_or_else(|| {
            std::hint::cold_path();
            book.long(self.cursor.window.bits)
        })
    }
}

impl Bits for Buffered<'_> {
    #[inline(always)]
    fn symbol(&mut self, book: &Codebook) -> Result<Entry, Fault> {
        let entry = self.peek(book);
        self.cursor.window.take(entry.length);
        Ok(entry)
    }

    #[inline(always)]
    fn take(&mut self, count: u8) -> Result<u32, Fault> {
        if self.cursor.window.count < u32::from(count) + LOOKAHEAD {
            self.fetch();
        }
        Ok(self.cursor.window.take(count))
    }

    #[inline(always)]
    fn coefficient(&mut self, book: &Codebook) -> Result<(Entry, i16), Fault> {
        let entry = self.peek(book);
        Ok((entry, extend(self.cursor.window.take(entry.total), entry.size)))
    }
}

/// The state of reading data that runs to the end of the file.
#[derive(Clone, Copy, Default)]
pub struct Stream {
    window: Window,
    /// Whether this MCU is so far from the end that it fetches early, and six bytes at a time.
    pub is_eager: bool,
    pub is_overrun: bool,
}

/// Reads a file that is cut short. Which MCU meets the end decides the pixels, so this fetches
/// each byte at the same moment as libjpeg-turbo.
pub struct Streamed<'a, 'file> {
    pub stream: Stream,
    pub source: &'a mut Source<'file>,
}

impl Streamed<'_, '_> {
    /// Fetches if there are fewer than `wanted` bits, or if the stream is eager and few bits are
    /// left.
    #[inline(always)]
    fn fetch(&mut self, wanted: u32) -> Result<(), Fault> {
        let Stream { window, is_eager, .. } = &mut self.stream;
        if window.count >= if *is_eager { 17 } else { wanted } {
            return Ok(());
        }
        let bytes = if *is_eager { 6 } else { (64 - window.count) / 8 };
        let (bits, bytes) = self.source.coded_bytes(bytes)?;
        window.bits |= bits >> window.count;
        window.count += 8 * bytes;
        Ok(())
    }

    #[inline(always)]
    fn consume(&mut self, count: u8) -> u32 {
        let Stream { window, is_overrun, .. } = &mut self.stream;
        if window.count < count.into() {
            std::hint::cold_path();
            (window.count, *is_overrun) = (57, true);
        }
        window.take(count)
    }

    /// Reads a code of more than eight bits, fetching for one bit at a time.
    #[inline(always)]
    fn long_symbol(&mut self, book: &Codebook) -> Result<Entry, Fault> {
        std::hint::cold_path();
        let (mut code, mut length) = (u64::from(self.take(9)?), 9);
        loop {
            let entry = book.find(code << (64 - length));
            if entry.length == length {
                return Ok(entry);
            }
            (code, length) = (code << 1 | u64::from(self.take(1)?), length + 1);
        }
    }
}

impl Bits for Streamed<'_, '_> {
    #[inline(always)]
    fn symbol(&mut self, book: &Codebook) -> Result<Entry, Fault> {
        self.fetch(8)?;
        let entry = book.find(self.stream.window.bits);
        if entry.length > 8 && self.stream.window.count < entry.length.into() {
            return self.long_symbol(book);
        }
        self.consume(entry.length);
        Ok(entry)
    }

    #[inline(always)]
    fn take(&mut self, count: u8) -> Result<u32, Fault> {
        self.fetch(count.into())?;
        Ok(self.consume(count))
    }
}
