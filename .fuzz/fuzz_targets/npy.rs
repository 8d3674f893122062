//! `.npy` and `.npz` files. An array that is read must be the same once written and read again.
#![no_main]

use std::io::Cursor;

use tensorcast::{Tensor, npy};

fn written(tensor: &Tensor) -> Vec<u8> {
    let mut bytes = Vec::new();
    npy::write_npy(&mut bytes, tensor).unwrap();
    bytes
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let archived = npy::read_npz(Cursor::new(input)).into_iter().flatten();
    for tensor in archived.map(|(_, tensor)| tensor).chain(npy::read_npy(input)) {
        let bytes = written(&tensor);
        assert_eq!(written(&npy::read_npy(&bytes[..]).unwrap()), bytes);
    }
});
