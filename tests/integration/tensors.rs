//! Making, reading and printing tensors.

use tensorcast::{Code, DType, Tensor, bf16, f16};

use crate::support::assert_fails;

#[test]
fn a_vec_is_taken_and_cloned_without_a_copy() {
    let values = vec![1.5f32; 12];
    let address = values.as_ptr();
    let tensor = Tensor::from_vec([3, 4], values).unwrap();
    assert_eq!(
        tensor.clone().reshape([2, 6]).unwrap().as_slice::<f32>().unwrap().as_ptr(),
        address
    );
}

#[test]
fn a_wrong_count_or_dtype_is_an_error() {
    assert_fails(
        Tensor::from_vec([2, 2], vec![1, 2, 3]),
        Code::InvalidArgument,
        &["[2, 2]", "4", "3"],
    );
    assert_fails(
        Tensor::scalar(1i32).as_slice::<f32>(),
        Code::InvalidArgument,
        &["float32", "int32"],
    );
    assert_fails(Tensor::scalar(b"x".to_vec()).cast(DType::F32), Code::Unimplemented, &["string"]);
}

#[test]
fn an_absurd_shape_is_an_error() {
    for dtype in [DType::F32, DType::Bool, DType::String] {
        for shape in [&[usize::MAX, 2][..], &[1 << 25, 1 << 25], &[0, usize::MAX, usize::MAX]] {
            assert_fails(Tensor::zeros(dtype, shape), Code::ResourceExhausted, &["shape"]);
        }
    }
}

#[test]
fn half_floats_keep_their_values() {
    let halves = Tensor::from(vec![f16::from_f32(0.5), f16::MAX]);
    assert_eq!(halves.cast(DType::F32).unwrap(), Tensor::from(vec![0.5f32, 65504.0]));
    assert_eq!(
        Tensor::scalar(3.0f32).cast(DType::BF16).unwrap(),
        Tensor::scalar(bf16::from_bits(0x4040))
    );
}

#[test]
fn tensors_print_readably() {
    let cube = Tensor::from_vec([2, 2, 2], (1..=8).collect()).unwrap();
    assert_eq!(cube.to_string(), "[[[1, 2],\n  [3, 4]],\n\n [[5, 6],\n  [7, 8]]]");
    assert_eq!(format!("{:.2}", Tensor::from(vec![1.0f32 / 3.0, f32::NAN])), "[0.33, NaN]");
    assert_eq!(format!("{:?}", Tensor::scalar(true)), "bool[] true");
    assert_eq!(
        Tensor::from_strings([2], [&b"a\n"[..], b"\xff"]).unwrap().to_string(),
        r#"["a\n", b"\xff"]"#
    );
    let long = Tensor::from((0..2000).collect::<Vec<i32>>());
    assert_eq!(long.to_string(), "[0, 1, 2, ..., 1997, 1998, 1999]");
    assert_eq!(format!("{long:#}").matches(',').count(), 1999);
}

#[test]
fn a_checked_cast_rounds_once_and_refuses_any_other_change() {
    // Just above halfway from 1 to the next value, by less than a `float32` can show.
    let above = |bits: i32| Tensor::scalar(1.0 + 0.5f64.powi(bits) + 0.5f64.powi(50));
    assert_eq!(
        above(11).checked_cast(DType::F16).unwrap(),
        Tensor::scalar(f16::ONE + f16::EPSILON)
    );
    assert_eq!(
        above(8).checked_cast(DType::BF16).unwrap(),
        Tensor::scalar(bf16::ONE + bf16::EPSILON)
    );
    let infinite = Tensor::scalar(f64::INFINITY);
    assert_eq!(infinite.checked_cast(DType::F16).unwrap(), Tensor::scalar(f16::INFINITY));
    for (tensor, dtype) in [
        (infinite, DType::I64),
        (Tensor::scalar(f32::NAN), DType::I32),
        (Tensor::scalar(0.5f32), DType::I32),
        (Tensor::scalar(65520f32), DType::F16),
        (Tensor::scalar(u64::MAX), DType::I64),
        (Tensor::scalar(i64::MAX), DType::F64),
        (Tensor::scalar((1 << 24) + 1), DType::F32),
        (Tensor::scalar(tensorcast::Complex::new(0.0, 1e39)), DType::Complex64),
        (Tensor::scalar(true), DType::U8),
    ] {
        assert_fails(tensor.checked_cast(dtype), Code::InvalidArgument, &[&dtype.to_string()]);
    }
}
