//! Protobuf's text format, translated to the binary one so that there is one decoder for both.

mod lexer;

use lexer::{Lexer, Token};
use prost::encoding::{WireType, encode_key, encode_varint};

use super::schema::{self, Kind, MAX_DEPTH, Schema};
use crate::error::{Result, bail, choices, ensure, error};

/// Translates text to the binary format. An error names the line.
pub fn text_to_binary(text: &[u8], schema: &Schema) -> Result<Vec<u8>> {
    let is_wide = matches!(text, [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, ..] | [_, 0, ..]);
    ensure!(!is_wide, "the text is UTF-16 or UTF-32; save it as UTF-8");
    let mut lexer = Lexer::new(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text));
    message(&mut lexer, schema, Token::End, 0)
        .map_err(|error| error.within(format_args!("line {}", lexer.line())))
}

fn message(lexer: &mut Lexer, schema: &Schema, end: Token, depth: usize) -> Result<Vec<u8>> {
    ensure!(depth <= MAX_DEPTH, "messages are nested more than {MAX_DEPTH} deep");
    let (mut bytes, mut given) = (Vec::new(), Vec::new());
    loop {
        let name = match lexer.next()? {
            token if token == end => return Ok(bytes),
            Token::Word(name) => name,
            Token::Mark(b',' | b';') => continue,
            // Brackets hold the type of an `Any`.
            Token::Mark(b'[') => lexer.until(b']')?.trim(),
            Token::End => bail!(DataLoss, "the file is truncated: it ends inside a message"),
            other => bail!(InvalidArgument, "expected a field name, found {other}"),
        };
        let field =
            schema.fields.iter().find(|field| field.0 == name).map(|&(_, tag, kind)| (tag, kind));
        let known = || choices(schema.fields.iter().map(|field| field.0));
        ensure!(
            field.is_some() || !schema.is_complete,
            "there is no field {name:?} here; the fields are {}",
            known()
        );
        let (tag, mut kind) = field.unwrap_or((0, Kind::Unread));
        let is_single = matches!(kind, Kind::Once(_));
        if let Kind::Once(inner) = kind {
            ensure!(!given.contains(&tag), "{name:?} is given twice");
            given.push(tag);
            kind = *inner;
        }

        lexer.skip(b':');
        let mut value = |lexer: &mut Lexer| value(lexer, tag, kind, &mut bytes, depth);
        if is_single || !lexer.skip(b'[') {
            value(lexer)?;
            continue;
        }
        while !lexer.skip(b']') {
            value(lexer)?;
            lexer.skip(b',');
        }
    }
}

fn value(lexer: &mut Lexer, tag: u32, kind: Kind, out: &mut Vec<u8>, depth: usize) -> Result<()> {
    let mut put = |wire: WireType, bytes: &[u8]| {
        encode_key(tag, wire, out);
        if wire == WireType::LengthDelimited {
            encode_varint(bytes.len() as u64, out);
        }
        out.extend_from_slice(bytes);
    };
    let closing = |opening| Token::Mark(if opening == b'{' { b'}' } else { b'>' });
    match (lexer.next()?, kind) {
        (Token::Mark(opening @ (b'{' | b'<')), Kind::Message(schema)) => {
            put(WireType::LengthDelimited, &message(lexer, schema, closing(opening), depth + 1)?);
        }
        (Token::Mark(opening @ (b'{' | b'<')), Kind::Unread) => {
            message(lexer, &schema::UNREAD, closing(opening), depth + 1)?;
        }
        (Token::Word(_) | Token::Text(_), Kind::Unread) => {}
        (Token::Text(bytes), Kind::Bytes) => put(WireType::LengthDelimited, &bytes),
        (Token::Word(word), Kind::Float) => {
            put(WireType::ThirtyTwoBit, &float::<f32>(word)?.to_le_bytes())
        }
        (Token::Word(word), Kind::Double) => {
            put(WireType::SixtyFourBit, &float::<f64>(word)?.to_le_bytes())
        }
        (Token::Word(word), Kind::Int { .. } | Kind::Bool | Kind::DataType | Kind::SpecClass) => {
            let mut varint = Vec::new();
            encode_varint(integer(word, kind)? as u64, &mut varint);
            put(WireType::Varint, &varint);
        }
        (Token::End, _) => bail!(DataLoss, "the file is truncated: it ends before a value"),
        (other, _) => bail!(InvalidArgument, "{other} is not a value for this field"),
    }
    Ok(())
}

fn float<T: std::str::FromStr>(word: &str) -> Result<T> {
    let parsed = word.parse().ok().or_else(|| word.strip_suffix(['f', 'F'])?.parse().ok());
    parsed.ok_or_else(|| error!(InvalidArgument, "{word:?} is not a number"))
}

fn integer(word: &str, kind: Kind) -> Result<i128> {
    let number = || {
        let (sign, digits) = word.strip_prefix('-').map_or((1, word), |digits| (-1, digits));
        let magnitude = match digits.as_bytes() {
            [b'0', b'x' | b'X', ..] => u64::from_str_radix(&digits[2..], 16),
            [b'0', _, ..] => u64::from_str_radix(digits, 8),
            _ => digits.parse(),
        };
        Some(sign * i128::from(magnitude.ok()?))
    };
    let value = match (kind, word) {
        (Kind::Int { min, max }, _) => {
            number().filter(|value| (min.into()..=max.into()).contains(value))
        }
        (Kind::Bool, "true" | "True" | "t" | "1") => Some(1),
        (Kind::Bool, "false" | "False" | "f" | "0") => Some(0),
        (Kind::DataType, _) => schema::data_type(word).or_else(number),
        (Kind::SpecClass, "SPARSE_TENSOR_SPEC") => Some(1),
        (Kind::SpecClass, "RAGGED_TENSOR_SPEC") => Some(3),
        // We treat all other classes alike.
        (Kind::SpecClass, _) => number().or(Some(0)),
        _ => None,
    };
    value.ok_or_else(|| error!(InvalidArgument, "{word:?} is not a value for this field"))
}

#[cfg(test)]
mod tests {
    use super::schema::{GRAPH_DEF, SAVED_MODEL};
    use prost::Message;

    use super::super::{FunctionDef, GraphDef, SavedModel};
    use super::*;

    fn graph(text: &str) -> Result<GraphDef> {
        text_to_binary(text.as_bytes(), &GRAPH_DEF)
            .map(|bytes| GraphDef::decode(&bytes[..]).unwrap())
    }

    /// Functions stay encoded, with fields that we drop from the text, so they are compared decoded.
    fn decode_model(bytes: &[u8]) -> (SavedModel, Vec<FunctionDef>) {
        let mut model = SavedModel::decode(bytes).unwrap();
        let library = model.meta_graphs[0].graph_def.as_mut().unwrap().library.take().unwrap();
        (
            model,
            library.function.into_iter().map(|bytes| FunctionDef::decode(bytes).unwrap()).collect(),
        )
    }

    #[test]
    fn tensorflows_text_and_binary_forms_decode_alike() {
        let read = |name| {
            std::fs::read(format!("{}/tests/fixtures/models/{name}", env!("CARGO_MANIFEST_DIR")))
                .unwrap()
        };
        let translated = text_to_binary(&read("text/saved_model.pbtxt"), &SAVED_MODEL).unwrap();
        assert!(decode_model(&translated) == decode_model(&read("text.pb")));
    }

    #[test]
    fn the_looser_spellings_mean_the_same() {
        let plain = r#"node { name: "aé\n" input: "x" input: "y"
            attr { key: "k" value { list { i: 16 i: -8 f: 1.5 b: true } } } }"#;
        let loose = "\u{feff}# note\r\nnode: < name: '\\x61' \"\\u00e9\\12\"; input: ['x', 'y'],
            attr [{key: 'k' value {list {i: [0x10, -010] f: 15e-1f b: t}}}] >";
        assert_eq!(graph(plain).unwrap(), graph(loose).unwrap());
    }

    #[test]
    fn an_asset_may_be_spelled_out() {
        let model = |any: &str| {
            let text = format!(
                "meta_graphs {{ collection_def {{ value {{ any_list {{ value {{ {any} }} }} }} }} }}"
            );
            text_to_binary(text.as_bytes(), &SAVED_MODEL).unwrap()
        };
        let packed = r#"type_url: "type.googleapis.com/tensorflow.AssetFileDef"
            value: "\n\016\n\014asset_path:0\022\tvocab.txt""#;
        let spelled = r#"[type.googleapis.com/tensorflow.AssetFileDef] {
            tensor_info { name: "asset_path:0" } filename: "vocab.txt" }"#;
        assert_eq!(model(spelled), model(packed));
    }

    #[test]
    fn a_dtype_that_is_not_supported_still_has_its_number() {
        let with =
            |dtype| graph(&format!("node {{ attr {{ value {{ type: {dtype} }} }} }}")).unwrap();
        for (name, number) in [("DT_INT2", "31"), ("DT_FLOAT4_E2M1FN_REF", "133")] {
            assert_eq!(with(name), with(number));
        }
    }

    #[test]
    fn mistakes_are_reported_with_their_line() {
        for (text, mention) in [
            (
                "node {\n inptu: 'x' }",
                "line 2: there is no field \"inptu\" here; the fields are \"name\"",
            ),
            ("node {\n\n name: 'x\n' }", "line 3: a string is not closed"),
            ("node { name: 'x'", "truncated"),
            ("node { input: ['x', ", "truncated"),
            ("node { name: 3 }", "\"3\" is not a value"),
            ("versions { producer: 2147483648 }", "\"2147483648\" is not a value"),
            ("node { attr { value { type: DT_FLAOT } } }", "\"DT_FLAOT\" is not a value"),
            ("node { name: '\\777' }", "invalid escape"),
            (&"debug_info {".repeat(200), "nested"),
        ] {
            let error = graph(text).unwrap_err();
            assert!(error.message().contains(mention), "{error}");
        }
    }
}
