//! What a simulated server was fitted to, and so what it can speak of.

use serde::Serialize;

use crate::error::Result;
use crate::input::{Node, Table, as_percent};

#[derive(Clone, Serialize)]
pub struct Fitted {
    /// The run's id.
    pub run: String,
    /// That run was itself simulated.
    pub simulated: bool,
    /// The median, end to end, over the requests that were held out.
    #[serde(serialize_with = "as_percent")]
    pub error: f64,
    /// The least and the most, as the server counted them.
    pub prompt_tokens: [u64; 2],
    pub output_tokens: [u64; 2],
}

impl Fitted {
    pub(super) fn read(node: &Node) -> Result<Self> {
        let table = Table::of(node, "run simulated error prompt_tokens output_tokens")?;
        let require = |key| table.require(key, "it, or remove [fitted]");
        let tokens = |key| require(key)?.range(|node| node.whole(0..=u64::MAX));
        Ok(Self {
            run: require("run")?.name()?,
            simulated: table.switch("simulated", false)?,
            error: require("error")?.percent(0.0..=f64::MAX)?,
            prompt_tokens: tokens("prompt_tokens")?,
            output_tokens: tokens("output_tokens")?,
        })
    }
}
