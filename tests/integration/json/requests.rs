//! Where a request keeps its inputs, and which signature it is for.

use tensorcast::json::{Request, read_inputs};

use super::*;

#[test]
fn every_form_gives_the_same_inputs() {
    let two = Reader::of(&[("x", "INT32"), ("y", "INT32")]);
    for text in [
        r#"{"x": [1, 2], "y": [3, 4]}"#,
        r#" {"signature_name": "any", "\u0078": [1, 2], "y:0": [3, 4]} "#,
        r#"{"inputs": {"x": [1, 2], "y": [3, 4]}, "id": null, "signature_name": ""}"#,
        r#"{"instances": [{"x": 1, "y": 3}, {"y": 4, "x": 2}]}"#,
        r#"{"context": {"a": [{}]}, "instances": [{"x": 1, "y": 3}, {"x": 2, "y": 4}]}"#,
    ] {
        assert_eq!(two.all(text), [Tensor::from(vec![1, 2]), Tensor::from(vec![3, 4])], "{text}");
    }
    let one = Reader::of(&[("x", "INT32")]);
    for text in [
        "\u{feff} [[1, 2]]\r\n",
        r#"{"inputs": [[1, 2]], "parameters": {"top": 1}}"#,
        r#"{"instances": [[1, 2]]}"#,
        r#"{"instances": [{"x": [1, 2]}]}"#,
    ] {
        assert_eq!(one.one(text), Tensor::from_vec([1, 2], vec![1, 2]).unwrap(), "{text}");
    }
}

#[test]
fn the_signatures_name_is_handed_over_or_refused() {
    let name =
        |text: &str| Request::parse(text.as_bytes()).unwrap().signature_name().map(String::from);
    assert_eq!(name(r#"{"instances": [1], "signature_name": "a\/b"}"#).as_deref(), Some("a/b"));
    for text in [r#"{"signature_name": ""}"#, r#"{"inputs": {"signature_name": "a"}}"#, "[1]"] {
        assert_eq!(name(text), None, "{text}");
    }

    let reader = Reader::of(&[("x", "INT32")]);
    let ask = |name: &str| {
        read_inputs(format!(r#"{{"signature_name": "{name}", "x": 1}}"#).as_bytes(), &reader.0)
    };
    assert!(ask("").is_ok() && ask("serving_default").is_ok());
    assert_fails(ask("other"), Code::InvalidArgument, &["signature_name", "other"]);
    reader.refuses(r#"{"signature_name": null, "inputs": 1}"#, "must be a string");
    reader.refuses(r#"{"signature_name": "a", "signature_name": "b"}"#, "given twice");
}

#[test]
fn an_input_may_have_the_name_of_a_requests_key() {
    let (first, second) = (Tensor::from(vec![1, 2]), Tensor::from(vec![3, 4]));
    for name in ["inputs", "instances", "examples", "signature_name", "context", "b64"] {
        let alone = Reader::of(&[(name, "INT32")]);
        for text in [
            r#"{"@": [1, 2]}"#,
            r#"{"inputs": [1, 2], "signature_name": "serving_default", "id": 7}"#,
            r#"{"inputs": {"@": [1, 2]}}"#,
            r#"{"instances": [1, 2], "id": 7}"#,
            r#"{"instances": [{"@": 1}, {"@": 2}]}"#,
        ] {
            assert_eq!(alone.one(&text.replace('@', name)), first, "{name} in {text}");
        }
        let pair = Reader::of(&[(name, "INT32"), ("mask", "INT32")]);
        for text in [
            r#"{"@": [1, 2], "mask": [3, 4]}"#,
            r#"{"inputs": {"@": [1, 2], "mask": [3, 4]}, "id": 7}"#,
            r#"{"instances": [{"@": 1, "mask": 3}, {"@": 2, "mask": 4}]}"#,
        ] {
            let expected = [first.clone(), second.clone()];
            assert_eq!(pair.all(&text.replace('@', name)), expected, "{name} in {text}");
        }
        pair.refuses(&format!(r#"{{"{name}": [1], "maks": [2]}}"#), r#"no input "maks""#);
    }
    let both = Reader::of(&[("inputs", "INT32"), ("instances", "INT32")]);
    assert_eq!(both.all(r#"{"inputs": [1, 2], "instances": [3, 4]}"#), [first, second]);

    let text = Reader::of(&[("signature_name", "STRING")]);
    text.refuses(r#"{"signature_name": "a"}"#, "could name the signature or be the input");
    let wrapped = r#"{"signature_name": "a", "inputs": {"signature_name": "b"}}"#;
    assert_eq!(text.one(wrapped), Tensor::scalar(b"b".to_vec()));
}

#[test]
fn a_request_may_have_no_inputs() {
    let none = Reader(Vec::new());
    for text in [
        "{}",
        r#"{"signature_name": "labels", "id": 7}"#,
        r#"{"inputs": {}}"#,
        r#"{"inputs": []}"#,
        r#"{"instances": []}"#,
        r#"{"instances": [{}]}"#,
    ] {
        assert_eq!(none.all(text), []);
    }
    none.refuses(r#"{"x": 1}"#, "the inputs are none");
    none.refuses(r#"{"instances": [1]}"#, "the inputs are none");
}

#[test]
fn nothing_that_may_be_an_input_is_dropped() {
    let reader = Reader::of(&[("x", "INT32"), ("y", "INT32")]);
    for (text, mention) in [
        (r#"{"x": 1, "why": 2}"#, r#"no input "why""#),
        (r#"{"signature_name": "a", "x": 1, "why": 2}"#, r#"no input "why""#),
        (r#"{"inputs": {"x": 1, "why": 2}}"#, r#"no input "why""#),
        (r#"{"inputs": {"x": 1}, "y": 2}"#, r#""y" is outside "inputs""#),
        (r#"{"inputs": {"x": 1, "x:0": 2}}"#, "given twice"),
        (r#"{"inputs": {"x": 1}, "inputs": {"y": 2}}"#, "given twice"),
        (r#"{"inputs": {"x": 1}, "instances": [{"y": 2}]}"#, "both"),
        (r#"{"instances": [{"x": 1, "x": 2}]}"#, "given twice"),
        (r#"{"instances": [{"x": 1}, {"x": 1, "y": 2}]}"#, "only some of the instances"),
        (r#"{"instances": [{"x": 1, "y": 2}, {"x": 1}]}"#, "only some of the instances"),
        (r#"{"instances": [{"x": 1}, 2]}"#, "instance 1: expected an object"),
        (r#"{"instances": [{"x": [1]}, {"x": [1, 2]}]}"#, "rows differ"),
        (r#"{"instances": [1, 2]}"#, "without a name"),
        (r#"{"instances": []}"#, "is empty"),
        (r#"{"instances": {"x": 1}}"#, r#"goes under "inputs""#),
        (r#"{"inputs": [{"x": 1}]}"#, r#"goes under "instances""#),
        (r#"{"x": 1} {"y": 2}"#, "trailing characters"),
        ("", "not valid JSON"),
    ] {
        reader.refuses(text, mention);
    }
}

#[test]
fn a_request_tells_the_names_of_its_inputs() {
    let names = |text: &str| Request::parse(text.as_bytes()).unwrap().input_names().unwrap();
    for text in [
        r#"{"a": 1, "b": NaN}"#,
        r#"{"inputs": {"a": 1, "b": 2}, "id": 7}"#,
        r#"{"signature_name": "", "instances": [{"a": 1, "b": 2}]}"#,
    ] {
        assert_eq!(names(text).unwrap(), ["a", "b"]);
    }
    assert_eq!(names(r#"{"inputs": [1]}"#).unwrap(), ["inputs"]);
    for text in [r#"["{"]"#, r#"{"b64": "YQ=="}"#, r#"{"examples": [{"a": 1}]}"#] {
        assert_eq!(names(text), None);
    }
}

#[test]
fn text_in_another_encoding_is_refused() {
    let refuse =
        |text, mention| assert_fails(Request::parse(text), Code::InvalidArgument, &[mention]);
    refuse(b"\xff\xfe[\0]\0", "UTF-16");
    refuse(b"[\0]\0", "UTF-16");
    refuse(b"[\"caf\xe9\"]", "byte 5 is not UTF-8");
}

#[test]
fn deep_nesting_does_not_use_the_stack() {
    let reader = Reader::of(&[("x", "INT32")]);
    let nested = |depth| format!("{}1{}", "[".repeat(depth), "]".repeat(depth));
    assert_eq!(reader.one(&nested(254)).rank(), 254);
    reader.refuses(&nested(255), "nested 255 deep");
    let deep = nested(1_000_000);
    reader.refuses(&deep, "nested 1000000 deep");
    reader.refuses(&format!("[1, {deep}]"), "rows differ");
    assert_eq!(reader.one(&format!(r#"{{"extra": {deep}, "inputs": 1}}"#)), Tensor::scalar(1));
}
