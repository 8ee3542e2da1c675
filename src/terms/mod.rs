//! Plain types that every layer shares. They have no I/O and read no settings.

mod allowance;
mod api;
mod content;
mod error_body;
mod gateway;
mod handling;
mod outcome;
mod priority;
mod prompt;
mod random;
mod repeat;
mod server_kind;
mod shard;
mod warning;
mod work;

pub use allowance::{Allowance, Lease};
pub use api::Api;
pub use content::Content;
pub use error_body::{error_code, error_json, error_message, error_text, filled, is_error};
pub use gateway::{Gauges, Served, Shed};
pub use handling::{AbandonedQueued, AbandonedRunning, Handling, HeadersSent};
pub use outcome::{Ending, Hint, Outcome, Progress};
pub use priority::Priority;
pub use prompt::{DOCUMENT, Prompt, add_images, image_part, message};
pub use random::{Dice, Purpose, Random};
pub use repeat::{CacheState, FEWEST_JUDGED_CALLS, MOST_CALLS, Repeat};
pub use server_kind::{NO_SUCH_MODEL, PER_REQUEST_FLAG, SIMULATED_BUILD, ServerKind};
pub use shard::Shard;
pub use warning::{Warning, WarningCode};
pub use work::Work;
