//! Clients that send prepared bytes on a blocking socket, so that a call's time is the server's.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const SETTINGS: u8 = 4;
const WINDOW_UPDATE: u8 = 8;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;

fn connect(address: &str) -> io::Result<BufReader<TcpStream>> {
    let stream = TcpStream::connect(address)?;
    stream.set_nodelay(true).map(|()| BufReader::new(stream))
}

/// Returns a function that posts the body, and returns the reply's.
pub fn rest(
    address: &str,
    path: &str,
    body: &str,
) -> io::Result<impl FnMut() -> io::Result<Vec<u8>> + use<>> {
    let request = format!(
        "POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    );
    let (mut stream, mut line) = (connect(address)?, String::new());
    Ok(move || {
        stream.get_mut().write_all(request.as_bytes())?;
        let mut length = 0;
        loop {
            line.clear();
            if stream.read_line(&mut line)? <= "\r\n".len() {
                let mut reply = vec![0; length];
                return stream.read_exact(&mut reply).map(|()| reply);
            }
            if let Some(digits) = line.strip_prefix("content-length: ") {
                length = digits.trim().parse().map_err(io::Error::other)?;
            }
        }
    })
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload]
        .concat()
}

/// Returns a function that calls the method, and returns the reply's message.
pub fn grpc(
    address: &str,
    path: &str,
    message: &[u8],
) -> io::Result<impl FnMut() -> io::Result<Vec<u8>> + use<>> {
    let mut stream = connect(address)?;
    let (settings, window) =
        (frame(SETTINGS, 0, 0, &[]), frame(WINDOW_UPDATE, 0, 0, &(1u32 << 30).to_be_bytes()));
    stream
        .get_mut()
        .write_all(&[&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], &settings, &window].concat())?;

    // As with any client, the first request adds its headers to the table, and later ones refer to them.
    let fields = [
        (":path", path),
        (":authority", "localhost"),
        ("content-type", "application/grpc"),
        ("grpc-timeout", "600S"),
    ];
    let literal = |(name, value): (&str, &str)| {
        [&[0x40, name.len() as u8], name.as_bytes(), &[value.len() as u8], value.as_bytes()]
            .concat()
    };
    let post_over_http = [0x83, 0x86];
    let first = [&post_over_http[..], &fields.map(literal).concat()].concat();
    let later = [&post_over_http[..], &[65, 64, 63, 62].map(|index| 0x80 | index)].concat();
    let (framed, mut ids) =
        ([&[0][..], &(message.len() as u32).to_be_bytes(), message].concat(), (1..).step_by(2));
    Ok(move || {
        let id = ids.next().expect("they do not end");
        let headers = frame(HEADERS, END_HEADERS, id, if id == 1 { &first } else { &later });
        stream.get_mut().write_all(&[headers, frame(DATA, END_STREAM, id, &framed)].concat())?;
        let (mut head, mut reply) = ([0; 9], Vec::new());
        loop {
            stream.read_exact(&mut head)?;
            let mut payload = vec![0; u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize];
            stream.read_exact(&mut payload)?;
            match (head[3], head[4]) {
                (SETTINGS, 0) => stream.get_mut().write_all(&frame(SETTINGS, 1, 0, &[]))?,
                (DATA, _) => reply = payload.split_off(5),
                (HEADERS, flags) if flags & END_STREAM != 0 => return Ok(reply),
                _ => {}
            }
        }
    })
}
