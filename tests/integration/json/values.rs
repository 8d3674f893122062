//! The elements and shapes of a request's tensors.

use tensorcast::{Complex, DType, bf16, f16};

use super::*;

fn reader(dtype: &str) -> Reader {
    Reader::of(&[("x", dtype)])
}

/// The value that `text` has in a float dtype.
#[track_caller]
fn float(reader: &Reader, text: &str) -> f64 {
    reader.one(text).cast(DType::F64).unwrap().as_slice().unwrap()[0]
}

#[test]
fn digits_are_rounded_once() {
    for (dtype, bits) in [("FLOAT", 24), ("HALF", 11), ("BFLOAT16", 8)] {
        let (reader, step) = (reader(dtype), 0.5f64.powi(bits - 1));
        // The first is halfway from an even value to an odd one, and the second the other way round.
        for (low, even) in [(1.0, 1.0), (1.0 + step, 1.0 + 2.0 * step)] {
            let tie = format!("{:.30}", low + step / 2.0);
            let below = format!(
                "{}4{}",
                tie.trim_end_matches(['0']).strip_suffix('5').unwrap(),
                "9".repeat(30)
            );
            assert_eq!(float(&reader, &tie), even, "{dtype}");
            assert_eq!(float(&reader, &format!("{tie}1")), low + step, "{dtype}");
            assert_eq!(float(&reader, &format!("-{tie}1")), -low - step, "{dtype}");
            assert_eq!(float(&reader, &below), low, "{dtype}");
        }
    }
    let single = reader("FLOAT");
    // Rust rounds its literals once. By way of a double, the first would be its neighbour.
    assert_eq!(single.one("7.038531e-26"), Tensor::scalar(7.038531e-26f32));
    assert_eq!(
        single.one("1152921573326323713"),
        Tensor::scalar(((1u64 << 60) + (1 << 37)) as f32)
    );
    assert_eq!(float(&single, "1435774380"), 1435774336.0);
    assert_eq!(float(&single, &format!("{:.110e}", 0.5f64.powi(150))), 0.0);
    assert!(float(&single, "-0").is_sign_negative());
    assert_eq!(
        reader("DOUBLE").one("2.2250738585072011e-308"),
        Tensor::scalar(f64::MIN_POSITIVE.next_down())
    );
}

#[test]
fn a_float_that_would_become_infinite_is_refused() {
    assert_eq!(reader("HALF").one("65519.99999999999999999"), Tensor::scalar(f16::MAX));
    assert_eq!(reader("BFLOAT16").one("3.39e38"), Tensor::scalar(bf16::MAX));
    for (dtype, text) in [
        ("HALF", "65520"),
        ("BFLOAT16", "-3.4e38"),
        ("FLOAT", "3.5e38"),
        ("DOUBLE", "1e309"),
        ("COMPLEX64", "[0, 1e39]"),
    ] {
        reader(dtype).refuses(text, "too large");
    }
}

#[test]
fn integers_are_exact() {
    let signed = reader("INT64");
    let text = "[-9223372036854775808, 9007199254740993, 3.0, 1.5e2, -0.0, 1E0]";
    assert_eq!(signed.one(text), Tensor::from(vec![i64::MIN, (1 << 53) + 1, 3, 150, 0, 1]));
    assert_eq!(reader("UINT64").one("18446744073709551615"), Tensor::scalar(u64::MAX));
    for text in [
        "9223372036854775808",
        "9007199254740993.0",
        "1.00000000000000000001",
        "1e-999",
        "NaN",
        "true",
        "\"1\"",
        "null",
    ] {
        signed.refuses(text, &format!("is {text}, which is not a value of dtype int64"));
    }
    reader("UINT8").refuses("[255, -1]", "element 1");
    reader("BOOL").refuses("[true, 1]", "element 1");
}

#[test]
fn a_bare_nan_is_a_float_and_nothing_else() {
    let single = reader("FLOAT");
    for text in ["NaN", "-NaN", "\"NaN\""] {
        assert!(float(&single, text).is_nan());
    }
    let infinities = Tensor::from([f32::INFINITY, f32::NEG_INFINITY].repeat(3));
    assert_eq!(
        single.one(r#"[Infinity,-Infinity, Inf, -Inf, "Infinity", "-Infinity"]"#),
        infinities
    );
    assert_eq!(
        single.one("[0E0, 1E0, -1E000000, 10E0]"),
        Tensor::from(vec![0f32, 1.0, -1.0, 10.0])
    );
    for text in ["1NaN", "0.NaN", "NaN1", "nan", "{NaN: 1}"] {
        single.refuses(text, "not valid JSON");
    }
    single.refuses("[NaN, Infinity, ?]", "column 17");

    let text = reader("STRING");
    assert_eq!(
        text.one(r#"["NaN", "\\", "\" NaN 0E0"]"#),
        strings(&[b"NaN", b"\\", b"\" NaN 0E0"])
    );
    text.refuses(r#"["a", NaN]"#, "element 1 is NaN");
}

#[test]
fn any_string_may_be_base64() {
    let (reader, binary): (_, &[u8]) = (reader("STRING"), b"\xfb\xff");
    for text in [
        r#"[{"b64": "+/8="}, "é"]"#,
        r#"{"instances": [{ "b64" : "+\/8" }, "\u00e9"]}"#,
        r#"{"instances": [{"x": {"b64": "+/\r\n8=\n"}}, {"x": {"b64": "w6k="}}]}"#,
        r#"{"inputs": {"x": [{"b64": "+/8="}, "é"]}}"#,
    ] {
        assert_eq!(reader.one(text), strings(&[binary, "é".as_bytes()]), "{text}");
    }
    for text in
        [r#"{"b64": "+/8="}"#, r#"{"inputs": {"b64": "+/8="}}"#, r#"{"x": {"b64": "+/8="}}"#]
    {
        assert_eq!(reader.one(text), Tensor::scalar(binary.to_vec()), "{text}");
    }
    reader.refuses(r#"[{"b64": "-_8="}]"#, "not base64");
    reader.refuses(r#"{"x": [{"b64": "YQ==", "more": 1}]}"#, "not a value of dtype string");
    reader.refuses(r#"{"x": [{"b64": 1}]}"#, "not a value of dtype string");
    reader.refuses(r#"["\ud83d"]"#, "surrogate");
    self::reader("FLOAT").refuses(r#"[{"b64": "YQ=="}]"#, "not a value of dtype float32");
}

#[test]
fn the_nesting_is_the_shape() {
    let reader = reader("INT32");
    assert_eq!(reader.one("[ [ [1], [2], [3] ],\n[ [4], [5], [6] ] ]").shape(), [2, 3, 1]);
    assert_eq!(reader.one("[[], []]").shape(), [2, 0]);
    for text in ["[[1], 2]", "[1, [2]]", "[[], [1]]", "[[1], []]", "[[], [[]]]", "[[1], {}]"] {
        reader.refuses(text, "rows differ");
    }
    let pairs = self::reader("COMPLEX128").one(r#"{"instances": [{"x": [1, 2]}, {"x": [3, 4]}]}"#);
    assert_eq!(pairs, Tensor::from(vec![Complex::new(1.0, 2.0), Complex::new(3.0, 4.0)]));
}

#[test]
fn an_undeclared_dtype_is_tensorflows_default() {
    let reader = reader("");
    for (text, dtype) in [
        ("[[1], [-2]]", DType::I32),
        (r#"{"instances": [{"x": 1}, {"x": 2.5}]}"#, DType::F32),
        ("[NaN, 1]", DType::F32),
        ("[]", DType::F32),
        ("[false]", DType::Bool),
        (r#"[{"b64": ""}]"#, DType::String),
    ] {
        assert_eq!(reader.one(text).dtype(), dtype, "{text}");
    }
}
