//! The tokens of a group of calls: how many, how fast, and at what price.

use schemars::JsonSchema;
use serde::Serialize;

use crate::record::Observed;

/// The counts are of completed calls, and unknown if any of them lacks one.
#[derive(Debug, Serialize, JsonSchema)]
pub struct TokenRates {
    /// A part of `output_tokens`.
    pub reasoning_tokens: Option<u64>,
    /// These two are counted over `span_s`, as `completed_per_hour` is.
    pub output_tokens_per_s: Option<f64>,
    pub prompt_tokens_per_s: Option<f64>,
    /// One over the median time per token.
    pub output_tokens_per_s_per_user: Option<f64>,
    /// The median of each call's prompt tokens over its TTFT.
    pub prompt_tokens_per_s_per_user: Option<f64>,
    /// Each of these two bears the workload's whole `price_per_hour`. Null for a part of the load.
    pub cost_per_million_output_tokens: Option<f64>,
    pub cost_per_million_prompt_tokens: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct TokenSum {
    /// The answers that came with a count had this many tokens.
    pub counted: u64,
    /// These answers came with no count.
    pub uncounted: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Tokens {
    pub output: TokenSum,
    pub reasoning: TokenSum,
    pub prompt: TokenSum,
    pub cached: TokenSum,
    /// These answers are vectors or scores, which have no output tokens.
    pub tokenless: u64,
    answers: u64,
}

impl TokenSum {
    fn add(&mut self, tokens: Option<u64>) {
        self.counted = self.counted.saturating_add(tokens.unwrap_or(0));
        self.uncounted += u64::from(tokens.is_none());
    }

    pub fn total(self) -> Option<u64> {
        (self.uncounted == 0).then_some(self.counted)
    }
}

impl Tokens {
    pub fn add(&mut self, answer: &Observed) {
        self.answers += 1;
        self.prompt.add(answer.prompt_tokens);
        self.cached.add(answer.cached_tokens);
        if answer.results.is_some() {
            return self.tokenless += 1;
        }
        self.output.add(answer.output_tokens);
        self.reasoning.add(answer.reasoning_tokens);
    }

    /// Counts the answers that are made of tokens.
    pub fn generated(&self) -> u64 {
        self.answers - self.tokenless
    }

    pub fn are_all_tokenless(&self) -> bool {
        self.tokenless > 0 && self.generated() == 0
    }

    pub fn output_total(&self) -> Option<u64> {
        self.output.total().filter(|_| !self.are_all_tokenless())
    }

    /// `paces_ms` are the median times for one output token and for a thousand prompt tokens.
    pub fn rates(&self, span_s: f64, paces_ms: [Option<f64>; 2], price: Option<f64>) -> TokenRates {
        let per_s =
            |tokens: Option<u64>| tokens.filter(|_| span_s > 0.0).map(|all| all as f64 / span_s);
        let (output, prompt) = (per_s(self.output_total()), per_s(self.prompt.total()));
        let [token_ms, thousand_ms] = paces_ms.map(|pace| pace.filter(|&ms| ms > 0.0));
        TokenRates {
            reasoning_tokens: self.reasoning.total().filter(|_| self.generated() > 0),
            output_tokens_per_s: output,
            prompt_tokens_per_s: prompt,
            output_tokens_per_s_per_user: token_ms.map(|ms| 1e3 / ms),
            prompt_tokens_per_s_per_user: thousand_ms.map(|ms| 1e6 / ms),
            cost_per_million_output_tokens: cost_per_million(price, output),
            cost_per_million_prompt_tokens: cost_per_million(price, prompt),
        }
    }
}

pub fn cost_per_million(price_per_hour: Option<f64>, tokens_per_s: Option<f64>) -> Option<f64> {
    Some(price_per_hour? * 1e6 / (tokens_per_s.filter(|&rate| rate > 0.0)? * 3600.0))
}
