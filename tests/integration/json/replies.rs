//! Outputs as JSON.

use tensorcast::json::{Reply, write_outputs};
use tensorcast::{Complex, DType, bf16, f16};

use super::*;

#[track_caller]
fn check(name: &str, tensor: impl Into<Tensor>, expected: &str) {
    let text = write_outputs([(name, &tensor.into())]).unwrap();
    assert_eq!(text, format!(r#"{{"{name}":{expected}}}"#));
}

#[test]
fn each_dtype_is_written_in_full() {
    check("y", vec![0.1f32, -0.0, f32::NAN, f32::NEG_INFINITY], r#"[0.1,-0.0,"NaN","-Infinity"]"#);
    check("y", vec![0.1 + 0.2, f64::INFINITY], r#"[0.30000000000000004,"Infinity"]"#);
    check("y", vec![f16::MAX], "[65504.0]");
    check("y", vec![bf16::ONE], "[1.0]");
    check("y", vec![u64::MAX], "[18446744073709551615]");
    check("y", vec![i8::MIN], "[-128]");
    check("y", Tensor::scalar(true), "true");
    check("y", vec![Complex::new(0.1f32, f32::NAN)], r#"[[0.1,"NaN"]]"#);
    check("y", Tensor::from_vec([2, 1, 2], vec![1, 2, 3, 4]).unwrap(), "[[[1,2]],[[3,4]]]");
}

#[test]
fn bytes_are_base64_if_they_are_not_text_or_their_name_says_so() {
    let values = strings(&[b"a\n", b"\xfb\xff", b""]);
    check("bytes", values.clone(), r#"["a\n",{"b64":"+/8="},""]"#);
    for name in ["mask_bytes", "mask_bytes:0"] {
        check(name, values.clone(), r#"[{"b64":"YQo="},{"b64":"+/8="},{"b64":""}]"#);
    }
    check("size_bytes", vec![1u8], "[1]");
}

#[test]
fn a_tensor_without_elements_is_written_only_while_that_is_short() {
    let empty = |shape: &[usize]| Tensor::zeros(DType::F32, shape).unwrap();
    check("y", empty(&[2, 0, 3]), "[[],[]]");
    check("y", empty(&[0, 1 << 30]), "[]");
    for shape in [&[1 << 30, 0][..], &[1 << 15, 1 << 15, 0]] {
        let tensor = empty(shape);
        assert_fails(Reply::new([("y", &tensor)]), Code::ResourceExhausted, &["output \"y\""]);
    }
}

#[test]
fn a_writers_error_keeps_its_kind() {
    let (tensor, mut room) = (Tensor::from(vec![1; 100]), [0; 10]);
    let written = Reply::new([("y", &tensor)]).unwrap().write_to(&mut room[..]);
    assert_eq!(written.unwrap_err().kind(), std::io::ErrorKind::WriteZero);
}
