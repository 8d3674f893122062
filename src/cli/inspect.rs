//! `tensorcast inspect`.

use clap::Args;
use serde_json::{Value, json};
use tensorcast::{ModelInfo, NodeInfo, Result, SignatureInfo, TensorSpec, VariableInfo};

use crate::choice::default_signature;
use crate::options::{ModelOptions, RuntimeOptions};
use crate::table::Table;

#[derive(Args)]
pub struct Inspect {
    #[command(flatten)]
    model: ModelOptions,
    /// List the nodes of a signature instead, by the names that --fetch takes
    #[arg(long)]
    nodes: bool,
    /// The signature whose nodes to list [default: serving_default, or the only one]
    #[arg(long, value_name = "NAME", requires = "nodes")]
    signature: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    runtime: RuntimeOptions,
}

impl Inspect {
    pub async fn execute(self) -> Result<String> {
        let runtime = self.runtime.start().await?;
        let model = self.model.load(&runtime).no_signatures().copy_files(false).await?;
        if self.nodes {
            let signature = self.signature.as_deref().unwrap_or(default_signature(model.info()));
            return Ok(list_nodes(signature, model.nodes(signature).await?, self.json));
        }
        Ok(if self.json { format!("{:#}\n", as_json(model.info())) } else { as_text(model.info()) })
    }
}

fn list_nodes(signature: &str, nodes: Vec<NodeInfo>, as_json: bool) -> String {
    if as_json {
        let entry = |NodeInfo { name, op, inputs, outputs, within, .. }| json!({ "name": name, "op": op, "inputs": inputs, "outputs": outputs, "within": within });
        return format!("{:#}\n", Value::from_iter(nodes.into_iter().map(entry)));
    }
    let row = |NodeInfo { name, op, inputs, within, .. }| {
        let place = within.map(|outer| format!(" (in {outer})")).unwrap_or_default();
        vec![name, op, inputs.join(", ") + &place]
    };
    let (title, rows) =
        (format!("The nodes of {signature:?}"), nodes.into_iter().map(row).collect());
    Table { title, headings: &["name", "op", "inputs"], rows }.to_text().trim_start().to_owned()
}

fn as_text(info: &ModelInfo) -> String {
    let mut lines = vec![info.path().display().to_string()];
    lines.extend(
        info.tensorflow_version()
            .map(|version| format!("saved by TensorFlow {}", version.escape_debug())),
    );
    lines.extend(
        (!info.tags().is_empty())
            .then(|| format!("tags: {}", info.tags().join(", ").escape_debug())),
    );
    for signature in info.signatures() {
        lines.push(format!("\nsignature {}", signature.name().escape_debug()));
        lines.extend(signature.inputs().iter().map(|input| format!("  input   {input}")));
        lines.extend(signature.outputs().iter().map(|output| format!("  output  {output}")));
        lines.extend(
            signature.unsupported().iter().map(|missing| format!("  unsupported: {missing}")),
        );
    }
    lines.push(format!("\nvariables: {}", info.variables().len()));
    let variable = |variable: &VariableInfo| {
        format!("  {}{}", variable.spec(), if variable.is_written() { " (written)" } else { "" })
    };
    lines.extend(info.variables().iter().map(variable));
    lines.join("\n") + "\n"
}

fn as_json(info: &ModelInfo) -> Value {
    let spec = |spec: &TensorSpec| {
        let dtype = spec.dtype().map(|dtype| dtype.to_string());
        json!({ "name": spec.name(), "dtype": dtype, "shape": spec.shape().dims() })
    };
    let signature = |signature: &SignatureInfo| {
        json!({
            "name": signature.name(),
            "inputs": signature.inputs().iter().map(spec).collect::<Value>(),
            "outputs": signature.outputs().iter().map(spec).collect::<Value>(),
            "unsupported": signature.unsupported(),
        })
    };
    let variable = |variable: &VariableInfo| {
        let mut entry = spec(variable.spec());
        entry["written"] = variable.is_written().into();
        entry
    };
    json!({
        "path": info.path().to_string_lossy(),
        "tags": info.tags(),
        "tensorflow_version": info.tensorflow_version(),
        "signatures": info.signatures().iter().map(signature).collect::<Value>(),
        "variables": info.variables().iter().map(variable).collect::<Value>(),
    })
}
