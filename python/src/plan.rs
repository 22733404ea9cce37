//! The planner.

use std::path::PathBuf;

use kvferry::plan::{Model, Options, parse_tokens};
use pyo3::prelude::*;

use crate::raise;

#[derive(FromPyObject)]
pub enum Config {
    Json((String,)),
    File(PathBuf),
}

/// Gives the plan as `kvferry plan --json` prints it.
#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "they are the Python function's")]
pub fn plan(
    config: Config,
    ctx: &str,
    batch: u64,
    tp: u32,
    pp: u32,
    kv_dtype: &str,
    gpu_capacity: u64,
    link_gbps: f64,
) -> PyResult<String> {
    let model = match config {
        Config::Json((text,)) => Model::from_json(&text),
        Config::File(path) => Model::load(path),
    };
    let mut options = Options::default();
    (options.batch, options.tp, options.pp) = (batch, tp, pp);
    (options.gpu_capacity, options.link_gbps) = (gpu_capacity, link_gbps);
    options.kv_dtype = kv_dtype.parse().map_err(raise)?;
    let plan = model.and_then(|model| model.plan(parse_tokens(ctx)?, &options)).map_err(raise)?;
    Ok(serde_json::json!(plan).to_string())
}
