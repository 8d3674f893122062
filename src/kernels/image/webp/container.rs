//! The RIFF container (RFC 9649, section 2).

use super::invalid;
use crate::error::Result;

const HAS_ALPHA: u8 = 0x10;
const IS_ANIMATED: u8 = 0x02;
const RESERVED_FLAGS: u8 = 0xc1;

pub const LOSSY: [u8; 4] = *b"VP8 ";
pub const LOSSLESS: [u8; 4] = *b"VP8L";
const ALPHA: [u8; 4] = *b"ALPH";
const EXTENDED: [u8; 4] = *b"VP8X";

#[derive(Clone, Copy)]
pub struct Chunk<'a> {
    pub kind: [u8; 4],
    pub data: &'a [u8],
}

/// Takes the first chunk of `rest`.
fn next_chunk<'a>(rest: &mut &'a [u8]) -> Result<Chunk<'a>> {
    let chunk = rest.split_at_checked(8).and_then(|(header, body)| {
        let (data, after) = body.split_at_checked(number(&header[4..]))?;
        *rest = after.get(data.len() % 2..).unwrap_or_default();
        Some(Chunk { kind: *header.first_chunk()?, data })
    });
    chunk.ok_or_else(|| invalid("it is cut short"))
}

fn number(bytes: &[u8]) -> usize {
    bytes.iter().rfold(0, |number, &byte| number << 8 | usize::from(byte))
}

/// One compressed image.
pub struct Bitstream<'a> {
    pub image: Chunk<'a>,
    /// The alpha channel of a lossy image.
    pub alpha: Option<&'a [u8]>,
    /// The height and width.
    pub size: [usize; 2],
    pub has_alpha: bool,
}

impl<'a> Bitstream<'a> {
    fn new(image: Chunk<'a>, alpha: Option<&'a [u8]>) -> Result<Self> {
        let (size, is_translucent) = match (image.kind, image.data) {
            (LOSSLESS, &[0x2f, a, b, c, d @ ..0x20, ..]) => {
                let bits = number(&[a, b, c, d]);
                ([bits >> 14, bits].map(|side| (side & 0x3fff) + 1), bits >> 28 != 0)
            }
            // A lossy image must be a key frame, of one of the four profiles, and meant to be
            // shown.
            (LOSSY, &[tag, _, _, 0x9d, 0x01, 0x2a, a, b, c, d, ..]) if tag & 0x19 == 0x10 => {
                ([[c, d], [a, b]].map(|side| number(&side) & 0x3fff), false)
            }
            _ => return Err(invalid("an image's header is not valid")),
        };
        if size.contains(&0) {
            return Err(invalid("it is empty"));
        }
        Ok(Self { image, alpha, size, has_alpha: is_translucent || alpha.is_some() })
    }

    /// A file of this image alone.
    pub fn to_file(&self, with_alpha: bool) -> Vec<u8> {
        let mut header = vec![if with_alpha { HAS_ALPHA } else { 0 }, 0, 0, 0];
        header.extend(
            self.size.iter().rev().flat_map(|side| (side - 1).to_le_bytes().into_iter().take(3)),
        );
        let alpha = self.alpha.map(|data| Chunk { kind: ALPHA, data });
        let mut file = b"RIFF\0\0\0\0WEBP".to_vec();
        for Chunk { kind, data } in
            [Some(Chunk { kind: EXTENDED, data: &header }), alpha, Some(self.image)]
                .into_iter()
                .flatten()
        {
            file.extend(kind.into_iter().chain((data.len() as u32).to_le_bytes()));
            file.extend_from_slice(data);
            file.resize(file.len().next_multiple_of(2), 0);
        }
        let length = file.len() as u32 - 8;
        file[4..8].copy_from_slice(&length.to_le_bytes());
        file
    }
}

pub struct Frame<'a> {
    pub bitstream: Bitstream<'a>,
    /// The frame's top and left on the canvas.
    pub origin: [usize; 2],
    pub blends: bool,
    /// Whether the frame's area is cleared before the next frame.
    pub is_disposed: bool,
}

pub enum Contents<'a> {
    Still(Bitstream<'a>),
    /// The chunks of an animation, for [`frames`].
    Animation(&'a [u8]),
}

pub struct Container<'a> {
    pub size: [usize; 2],
    pub has_alpha: bool,
    pub contents: Contents<'a>,
}

impl<'a> Container<'a> {
    pub fn parse(mut file: &'a [u8]) -> Result<Self> {
        let mut rest = next_chunk(&mut file)?.data.get(4..).unwrap_or_default();
        let first = next_chunk(&mut rest)?;
        let (EXTENDED, header @ &[flags, _, _, _, _, _, _, _, _, _]) = (first.kind, first.data)
        else {
            let still = Bitstream::new(first, None)?;
            return Ok(Self {
                size: still.size,
                has_alpha: still.has_alpha,
                contents: Contents::Still(still),
            });
        };
        let (size, has_alpha) =
            ([7, 4].map(|at| number(&header[at..at + 3]) + 1), flags & HAS_ALPHA != 0);
        if flags & IS_ANIMATED != 0 {
            if flags & RESERVED_FLAGS != 0 {
                return Err(invalid("it has a reserved flag"));
            }
            return Ok(Self { size, has_alpha, contents: Contents::Animation(rest) });
        }
        let still = find_image(rest)?;
        if still.size != size {
            return Err(invalid("its image is not the size of its canvas"));
        }
        // A lossless image says for itself whether it has alpha.
        let has_alpha = still.has_alpha || has_alpha && still.image.kind == LOSSY;
        Ok(Self { size, has_alpha, contents: Contents::Still(still) })
    }
}

fn find_image(mut rest: &[u8]) -> Result<Bitstream<'_>> {
    let mut alpha = None;
    loop {
        match next_chunk(&mut rest)? {
            image @ Chunk { kind: LOSSY | LOSSLESS, .. } => return Bitstream::new(image, alpha),
            Chunk { kind: ALPHA, data } => alpha = Some(data),
            _ => {}
        }
    }
}

/// The frames among an animation's chunks.
pub fn frames(mut rest: &[u8], canvas: [usize; 2]) -> Result<Vec<Frame<'_>>> {
    let (mut frames, mut has_begun) = (Vec::new(), false);
    while !rest.is_empty() {
        let Chunk { kind, data } = next_chunk(&mut rest)?;
        match (&kind, data.split_first_chunk::<16>()) {
            (b"ANIM", _) if data.len() >= 6 => has_begun = true,
            (b"ANMF", Some((header, chunks))) if has_begun => {
                let (bitstream, origin) =
                    (find_image(chunks)?, [3, 0].map(|at| 2 * number(&header[at..at + 3])));
                if (0..2).any(|axis| origin[axis] + bitstream.size[axis] > canvas[axis]) {
                    return Err(invalid("a frame is not inside the canvas"));
                }
                frames.push(Frame {
                    bitstream,
                    origin,
                    blends: header[15] & 2 == 0,
                    is_disposed: header[15] & 1 != 0,
                });
            }
            (b"ANIM" | b"ANMF" | &(EXTENDED | ALPHA | LOSSY | LOSSLESS), _) => {
                return Err(invalid("a chunk is too short or out of place"));
            }
            _ => {}
        }
    }
    if frames.is_empty() { Err(invalid("it has no frame")) } else { Ok(frames) }
}
