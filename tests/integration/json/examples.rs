//! Requests to classify or regress.

use super::*;

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn serialized(reader: &Reader, text: &str) -> Vec<String> {
    reader.one(text).as_slice::<Vec<u8>>().unwrap().iter().map(|bytes| hex(bytes)).collect()
}

/// The bytes are those of `tf.train.Example.SerializeToString`.
#[test]
fn features_are_serialized_as_tensorflow_does() {
    let reader = Reader::of(&[("x", "STRING")]);
    for (features, bytes) in [
        (r#""a": 35.5"#, "0a0f0a0d0a0161120812060a0400000e42"),
        (r#""a": [1.0, 1e2, -Infinity]"#, "0a170a150a01611210120e0a0c0000803f0000c842000080ff"),
        (r#""a": [1, -1, 300]"#, "0a180a160a016112111a0f0a0d01ffffffffffffffffff01ac02"),
        (r#""a": [true, 0]"#, "0a0d0a0b0a016112061a040a020100"),
        (r#""a": ["NaN", {"b64": "gP4="}]"#, "0a120a100a0161120b0a090a034e614e0a0280fe"),
        (r#""a": []"#, "0a070a050a01611200"),
        (r#""": """#, "0a0a0a080a0012040a020a00"),
        ("", ""),
    ] {
        assert_eq!(serialized(&reader, &format!(r#"{{"examples": [{{{features}}}]}}"#)), [bytes]);
    }
}

#[test]
fn the_context_comes_before_each_example_whatever_the_input_is_called() {
    let (context, own) = ("0a0a0a080a0012040a020a00", "0a070a050a01611200");
    let text = r#"{"examples": [{"a": []}, {}], "id": 7, "context": {"": ""}}"#;
    for name in ["inputs", "examples", "context"] {
        let examples = serialized(&Reader::of(&[(name, "STRING")]), text);
        assert_eq!(examples, [format!("{context}{own}"), context.to_owned()]);
    }
}

#[test]
fn an_input_called_examples_may_be_serialized_already() {
    let reader = Reader::of(&[("examples", "STRING")]);
    for text in [r#"{"examples": [{"b64": "CgA="}]}"#, r#"{"instances": [{"b64": "CgA="}]}"#] {
        assert_eq!(serialized(&reader, text), ["0a00"]);
    }
}

#[test]
fn bad_examples_are_explained() {
    let reader = Reader::of(&[("x", "STRING")]);
    for (examples, mention) in [
        ("[]", "is empty"),
        (r#"{"a": 1}"#, "must be an array"),
        ("[{}, 1]", "example 1: expected an object"),
        (
            r#"[{"a": [1, 2.5]}]"#,
            r#"feature "a": element 1 is 2.5, but those before it are integers"#,
        ),
        (r#"[{"a": ["b", NaN]}]"#, "are strings"),
        (r#"[{"a": null}]"#, "null is not"),
        (r#"[{"a": [[1]]}]"#, "[1] is not"),
        (r#"[{"a": {"b": 1}}]"#, "is not"),
        (r#"[{"a": 9223372036854775808}]"#, "int64"),
        (r#"[{"a": 1e39}]"#, "too large for float32"),
        (r#"[{"a": 1, "a": 2}]"#, "given twice"),
        (r#"[{"a": 1}], "context": {"a": 2}"#, r#"in the "context" too"#),
        (r#"[{"a": 1}], "context": [1]"#, r#""context": expected an object"#),
        (r#"[{"a": 1}], "instances": ["b"]"#, "both"),
    ] {
        reader.refuses(&format!(r#"{{"examples": {examples}}}"#), mention);
    }
    let text = r#"{"examples": [{"x": 1.0}]}"#;
    Reader::of(&[("x", "FLOAT")]).refuses(text, "for an input of strings");
    Reader::of(&[("x", "STRING"), ("y", "STRING")]).refuses(text, "make one input");
}

#[test]
fn a_context_is_not_copied_without_bound() {
    let (feature, examples) = ("a".repeat(1 << 20), "{}, ".repeat(100_000));
    let text = format!(r#"{{"context": {{"a": "{feature}"}}, "examples": [{examples}{{}}]}}"#);
    let read = Reader::of(&[("x", "STRING")]).read(&text);
    assert_fails(read, Code::ResourceExhausted, &["context", "100001 examples"]);
}
