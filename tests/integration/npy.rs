//! Files that numpy wrote.

use std::fs;
use std::io::{BufWriter, Cursor};

use tensorcast::{Code, Complex, DType, Tensor, npy};

use crate::support::{arrays, assert_fails, fixture};

fn counting(dtype: DType) -> Tensor {
    Tensor::from_vec([2, 3, 4], (0..24).collect()).unwrap().cast(dtype).unwrap()
}

#[test]
fn every_form_reads_as_the_same_values() {
    use DType::*;
    let codes = "f2 f4 f8 i1 i2 i4 i8 u1 u2 u4 u8".split(' ');
    let words = Tensor::from_strings([2, 2], ["", "naïve", "a\0b", "🦀"]).unwrap();
    for file in ["npy/stored.npz", "npy/compressed.npz"] {
        let arrays = arrays(fixture(file));
        for (code, dtype) in
            codes.clone().zip([F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64])
        {
            assert_eq!(arrays[&format!("<{code}")], counting(dtype));
            assert_eq!(arrays[&format!(">{code}")], counting(dtype));
        }
        assert_eq!(arrays["fortran"], counting(I32));
        assert_eq!(arrays["bool"], counting(Bool));
        assert_eq!(arrays["scalar"], Tensor::scalar(1.5f32));
        assert_eq!(arrays["empty"], Tensor::zeros(I64, [0, 3]).unwrap());
        for name in ["S", "U", "U_big_fortran"] {
            assert_eq!(arrays[name], words);
        }
    }
    for version in [2, 3] {
        let file = fs::read(fixture(&format!("npy/version{version}.npy"))).unwrap();
        assert_eq!(npy::read_npy(&file[..]).unwrap(), counting(I64));
    }
}

#[test]
fn what_is_written_reads_back() {
    let (arrays, mut file) = (arrays(fixture("npy/stored.npz")), Cursor::new(Vec::new()));
    npy::write_npz(&mut file, arrays.iter().map(|(name, tensor)| (name.as_str(), tensor))).unwrap();
    assert_eq!(arrays, npy::read_npz(file).unwrap().into_iter().collect());

    let mut written = Vec::new();
    npy::write_npy(&mut written, &counting(DType::BF16)).unwrap();
    assert_eq!(written[128..], fs::read(fixture("npy/counting.npy")).unwrap()[128..]);
    assert_fails(
        npy::write_npy(Vec::new(), &Tensor::scalar(b"a\0".to_vec())),
        Code::InvalidArgument,
        &["NUL"],
    );
}

#[test]
fn what_has_no_tensor_is_refused_by_name() {
    let read = |name| npy::read_npy(&fs::read(fixture(name)).unwrap()[..]);
    assert_fails(read("npy/objects.npy"), Code::Unimplemented, &["pickled", "astype"]);
    assert_fails(read("npy/dates.npy"), Code::Unimplemented, &["<M8"]);
    assert_fails(read("npy/bfloat16.npy"), Code::Unimplemented, &["bfloat16", "astype"]);
    let bzip2 = npy::read_npz(fs::File::open(fixture("npy/bzip2.npz")).unwrap());
    assert_fails(bzip2, Code::Unimplemented, &["savez"]);
}

#[test]
fn what_numpy_could_not_load_is_refused_before_anything_is_written() {
    let (plain, deep) = (Tensor::scalar(1), Tensor::zeros(DType::F32, [1; 65]).unwrap());
    let long = "x".repeat(1 << 16);
    for (name, tensor, mention) in [
        ("first", &plain, "another array"),
        ("a\0b", &plain, "NUL"),
        (&long, &plain, "longer"),
        ("deep", &deep, "rank 65"),
    ] {
        let mut file = Cursor::new(Vec::new());
        let outcome = npy::write_npz(&mut file, [("first", &plain), (name, tensor)]);
        assert_fails(outcome, Code::InvalidArgument, &[mention]);
        assert!(file.get_ref().is_empty());
    }
}

#[test]
fn a_buffered_write_that_fails_is_an_error() {
    let mut room = [0; 100];
    assert!(npy::write_npy(BufWriter::new(&mut room[..]), &Tensor::scalar(1)).is_err());
}

#[test]
fn zip64_and_streamed_archives_are_read() {
    for file in ["npy/zip64.npz", "npy/streamed.npz"] {
        assert_eq!(arrays(fixture(file))["naïve"], counting(DType::I64));
    }
}

#[test]
fn complex_numbers_are_read_written_and_shown() {
    let numbers = Tensor::from(vec![Complex::new(1.0f32, -2.5), Complex::new(0.0, 3.0)]);
    assert_eq!(numbers.to_string(), "[1.0-2.5j, 0.0+3.0j]");
    assert_eq!(numbers.cast(DType::I32).unwrap(), Tensor::from(vec![1, 0]));
    let arrays = arrays(fixture("npy/complex.npz"));
    for (code, dtype) in [("c8", DType::Complex64), ("c16", DType::Complex128)] {
        let (numbers, mut written) = (numbers.cast(dtype).unwrap(), Vec::new());
        assert_eq!(arrays[&format!("<{code}")], numbers);
        assert_eq!(arrays[&format!(">{code}")], numbers);
        npy::write_npy(&mut written, &numbers).unwrap();
        assert_eq!(npy::read_npy(&written[..]).unwrap(), numbers);
    }
}

#[test]
fn a_flipped_value_in_an_archive_fails_its_checksum() {
    let (values, mut file) = (Tensor::from(b"the values".to_vec()), Cursor::new(Vec::new()));
    npy::write_npz(&mut file, [("x", &values)]).unwrap();
    let at = file.get_ref().windows(10).position(|bytes| bytes == b"the values").unwrap();
    file.get_mut()[at] ^= 1;
    assert_fails(npy::read_npz(file), Code::DataLoss, &["\"x\"", "checksum"]);
}

#[test]
fn damage_is_an_error_and_never_another_value() {
    let single = fs::read(fixture("npy/counting.npy")).unwrap();
    for len in 0..single.len() {
        assert_fails(npy::read_npy(&single[..len]), Code::DataLoss, &["truncated"]);
    }
    let mut rng = fastrand::Rng::with_seed(1);
    for file in ["npy/stored.npz", "npy/compressed.npz"] {
        let (whole, expected) = (fs::read(fixture(file)).unwrap(), arrays(fixture(file)));
        for _ in 0..200 {
            let mut damaged = whole.clone();
            damaged[rng.usize(..whole.len())] ^= 1 << rng.u8(..8);
            // No checksum covers the names in an archive's directory, so go by the values.
            for (name, tensor) in npy::read_npz(Cursor::new(damaged)).unwrap_or_default() {
                assert!(expected.values().any(|known| *known == tensor), "{name}");
            }
        }
    }
}
