//! What a simulated server was fitted to, which limits the loads that it can predict.

use serde::Serialize;

use crate::input::shape::*;
use crate::input::{as_percent, settings};

const IF_MISSING: &str = "it, or remove [fitted]";

settings! {
    #[derive(Clone, Serialize)]
    pub struct Fitted, fn read(node) {
        /// The id of the run that the server was fitted to
        pub run: String = name(), required IF_MISSING;
        /// Whether that run was itself simulated
        pub simulated: bool = switch(), default false;
        /// The median error of end-to-end times, over the requests that were held out
        #[serde(serialize_with = "as_percent")]
        pub error: f64 = percent(0.0..=f64::MAX), required IF_MISSING;
        /// The least and the most that the real server may take, as multiples of the simulated times
        pub slowness: Option<[f64; 2]> = range(number(0.01..=100.0));
        /// The shortest and the longest prompt of the run, as the server counted them
        pub prompt_tokens: [u64; 2] = range(whole(0..=u64::MAX)), required IF_MISSING;
        /// The shortest and the longest answer of the run, as the server counted them
        pub output_tokens: [u64; 2] = range(whole(0..=u64::MAX)), required IF_MISSING;
    }
}
