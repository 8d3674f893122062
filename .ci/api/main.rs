//! Prints a crate's public items, one a line, from the JSON that rustdoc writes.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let json = std::env::args_os().nth(1).ok_or("usage: list-api CRATE.json")?;
    print!("{}", public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?);
    Ok(())
}
