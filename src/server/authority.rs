//! Lets gRPC's C, C++ and Python clients in on a Unix socket.
//!
//! They send the socket's path as the `:authority`, with `%2F` for each slash, and the `h2` crate
//! refuses such a request. So each `%` there is changed before `h2` sees it. The length stays the
//! same, which keeps the two ends' header tables in step.

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
/// The name as those clients spell it: its length, and its text without compression.
const NAME: &[u8] = b"\x0a:authority";
const HEADERS_FRAMES: [u8; 2] = [0x1, 0x9];

/// Follows the frames that a client sends, however their bytes are split.
#[derive(Default)]
pub struct AuthorityMender {
    /// The bytes of the preface that have come. Any other start is not HTTP/2.
    preface: usize,
    is_other_protocol: bool,
    /// The start of the next frame's header.
    header: Vec<u8>,
    /// The bytes of the current frame that are still to come.
    payload: usize,
    is_headers: bool,
    field: Field,
}

enum Field {
    /// This many bytes of [`NAME`] have just gone by.
    Name(usize),
    /// The rest of a length that did not fit in its first byte.
    LongLength,
    /// This many bytes of the authority are still to come.
    Value(usize),
}

impl Default for Field {
    fn default() -> Self {
        Self::Name(0)
    }
}

impl AuthorityMender {
    pub fn mend(&mut self, mut bytes: &mut [u8]) {
        while !bytes.is_empty() && !self.is_other_protocol {
            let (part, rest) = bytes.split_at_mut(self.payload.clamp(1, bytes.len()));
            bytes = rest;
            if self.payload > 0 {
                self.payload -= part.len();
                if self.is_headers {
                    part.iter_mut().for_each(|byte| self.field.advance(byte));
                }
            } else if self.preface < PREFACE.len() {
                self.is_other_protocol = part[0] != PREFACE[self.preface];
                self.preface += 1;
            } else {
                self.header.push(part[0]);
                if let [a, b, c, kind, _, _, _, _, _] = self.header[..] {
                    self.payload = u32::from_be_bytes([0, a, b, c]) as usize;
                    self.is_headers = HEADERS_FRAMES.contains(&kind);
                    self.header.clear();
                }
            }
        }
    }
}

impl Field {
    fn advance(&mut self, byte: &mut u8) {
        *self = match (&*self, *byte) {
            (&Self::Name(matched), _) if matched < NAME.len() => {
                Self::Name(if *byte == NAME[matched] {
                    matched + 1
                } else {
                    (*byte == NAME[0]).into()
                })
            }
            (Self::Name(_), 1..0x7f) => Self::Value((*byte).into()),
            (Self::Name(_), 0x7f) => Self::LongLength,
            (Self::LongLength, ..0x80) => Self::Value(0x7f + usize::from(*byte)),
            (&Self::Value(left), _) => {
                if *byte == b'%' {
                    *byte = b'-';
                }
                if left > 1 { Self::Value(left - 1) } else { Self::default() }
            }
            // The value is compressed, or too long for a socket's path.
            _ => Self::default(),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_authority_changes_however_the_bytes_are_split() {
        let frame = |kind, authority: &str| {
            let payload = [b"%\x40\x0a:authority\x05", authority.as_bytes(), b"%"].concat();
            [&[0, 0, payload.len() as u8, kind, 0, 0, 0, 0, 1][..], &payload].concat()
        };
        let stream = |authority| {
            [PREFACE, &frame(0, "a%2Fb"), &frame(1, authority), &frame(0, "a%2Fb")].concat()
        };
        for size in 1..120 {
            let (mut bytes, mut mender) = (stream("a%2Fb"), AuthorityMender::default());
            bytes.chunks_mut(size).for_each(|chunk| mender.mend(chunk));
            assert_eq!(bytes, stream("a-2Fb"));
        }
    }
}
